"use strict";
const PAGE = 20;
const LONGEST = 1000; // characters shown of a text, round its first match
const MISLEADING = 3; // sentences shown above a document that is predicted wrongly
const LOOKALIKES = ["'\u2018\u2019\u02bc`\u00b4", '"\u201c\u201d\u201e', "\u2010\u2011\u2013\u2014-"];
const UNSPACED = ["Han", "Hiragana", "Katakana", "Thai", "Lao", "Khmer", "Myanmar"].map((name) => `\\p{scx=${name}}`).join("");
const LETTER = `(?![${UNSPACED}])[\\p{L}\\p{M}\\p{N}_]`;

// Users' text only ever goes into text nodes.
function add(parent, tag, text = "", className = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { textContent: text, className }));
}

// A query matches whole words, or with a final star their beginnings. Some scripts put no spaces between words.
function patternOf(query) {
  const stem = query.replace(new RegExp(`(?<=${LETTER})\\*$`, "u"), "");
  const letters = [...stem].map((letter) => {
    const alike = LOOKALIKES.find((set) => set.includes(letter));
    return alike ? `[${alike}]` : letter.replace(/[$()*+./?[\\\]^{|}]/, "\\$&");
  });
  const start = new RegExp(`^${LETTER}`, "u").test(stem) ? `(?<!${LETTER})` : "";
  const end = stem !== query ? `(?:${LETTER})*` : new RegExp(`${LETTER}$`, "u").test(stem) ? `(?!${LETTER})` : "";
  return new RegExp(start + letters.join("").replace(/\s+/g, "\\s+") + end, "giu");
}

function appendMatches(element, text, pattern) {
  let next = 0;
  for (const match of pattern ? text.matchAll(pattern) : []) {
    element.append(text.slice(next, match.index));
    add(element, "mark", match[0]);
    next = match.index + match[0].length;
  }
  element.append(text.slice(next));
}

function addMarked(parent, tag, whole, pattern, className = "", passage = "") {
  const element = add(parent, tag, "", className);
  const found = pattern ? whole.search(pattern) : -1;
  const first = found < 0 ? whole.indexOf(passage) + passage.length : found;
  const start = first > LONGEST - 100 ? first - LONGEST / 2 : 0;
  const text = (start ? "\u2026" : "") + whole.slice(start, start + LONGEST) + (start + LONGEST < whole.length ? "\u2026" : "");
  const place = passage ? text.indexOf(passage) : -1;
  appendMatches(element, place < 0 ? text : text.slice(0, place), pattern);
  if (place >= 0) {
    appendMatches(add(element, "u"), passage, pattern);
    appendMatches(element, text.slice(place + passage.length), pattern);
  }
  return element;
}

function worstOf(bag) {
  const misleading = bag.texts.filter((item) => bag.misleading * item[2] > 0);
  return misleading.sort((a, b) => bag.misleading * (b[2] - a[2])).slice(0, MISLEADING);
}

function signed(score) {
  return (score > 0 ? "+" : "") + (score && Math.abs(score) < 0.001 ? score.toExponential(0) : score.toFixed(3));
}

// Paper shows neither the controls nor what a click would open, so it says what is missing.
function printedNote(shown, nFound, nBags, filters, unit) {
  const number = (n) => n.toLocaleString("en");
  const chosen = filters.length ? ` They are from the ${number(nFound)} that match: ${filters.join("; ")}.` : "";
  const nOpen = shown.filter((details) => details.open).length;
  return `This printout lists ${number(shown.length)} of the ${number(nBags)} ${unit}, and the texts of ${number(nOpen)}.${chosen}`
    + (nOpen < nBags ? " To print others, first find and open them on the screen." : "");
}

function browse(section) {
  const data = JSON.parse(section.querySelector("script").textContent);
  const [search, truth, prediction, mistakes, count, list, more, printed] = [
    "search", "truth", "prediction", "mistakes", "count", "list", "more", "printed"].map((name) => section.querySelector(`.${name}`));
  const controls = [search, truth, prediction, mistakes].filter(Boolean);
  const unit = data.flags ? "people" : "bags";
  let found = [];
  let pattern = null;

  function paint(element, score, row) {
    const strength = Math.min(Math.abs(score) / data.scale, 1).toFixed(3);
    element.style.background = `rgba(var(${score > 0 ? "--for" : "--against"}), calc(${strength} * var(--depth)))`;
    element.title = `Row ${row}, score ${score}`;
  }

  function showSums(parent, bag) {
    const table = add(parent, "table", "", "sums");
    const addRow = (part, tag, name, cellOf) => {
      const row = add(part, "tr");
      add(row, "th", name);
      for (const [output, terms] of bag.sums) add(row, tag, cellOf(terms, output));
    };
    if (data.labels.length) addRow(add(table, "thead"), "th", "", (_, output) => `For ${data.labels[output]}`);
    const body = add(table, "tbody");
    const listed = bag.texts.length < bag.size ? ` (${bag.texts.length} of ${bag.size} are listed)` : "";
    data.terms.forEach((name, place) => addRow(body, "td", name + (place ? "" : listed), (terms) => signed(terms[place])));
    const side = `Total: ${bag.prediction === data.labels[1] ? "above" : "below"} 0`;
    const total = data.labels.length ? `${data.labels.length === 2 ? side : "Total"}, so ${bag.prediction}` : "Prediction";
    addRow(add(table, "tfoot"), "td", total, (terms) => signed(terms.reduce((sum, term) => sum + term)));
  }

  function showRunningText(parent, bag) {
    if (bag.misleading) showList(parent, { ...bag, texts: worstOf(bag) });
    const paragraph = add(parent, "p");
    let next = 0;
    for (const [place, row, score, selected, text] of bag.texts) {
      paragraph.append(place > next ? " [\u2026] " : " ");
      paint(addMarked(paragraph, "span", text, pattern, selected ? "" : "skipped"), score, row);
      next = place + 1;
    }
    if (next < bag.size) paragraph.append(" [\u2026]");
  }

  function showList(parent, bag) {
    const hit = (item) => Number(Boolean(pattern) && item[4].search(pattern) >= 0);
    const strength = (item) => (data.flags ? item[2] : bag.misleading ? bag.misleading * item[2] : Math.abs(item[2]));
    const items = [...bag.texts].sort((a, b) => hit(b) - hit(a) || strength(b) - strength(a));
    for (const [, row, score, selected, text, passage, thread, answer] of items) {
      for (const earlier of thread ?? []) add(parent, "div", `In reply to: ${earlier}`, "thread note");
      const line = add(parent, "div", "", "text");
      add(line, "span", selected && !data.flags ? "\u25cf" : "");
      add(line, "span", data.flags ? answer : signed(score));
      addMarked(line, "span", text || `Row ${row}`, text ? pattern : null, "", passage);
      paint(line, score, row);
    }
  }

  function showBag(bag, open) {
    const details = add(list, "details");
    const summary = add(details, "summary");
    addMarked(summary, "b", bag.id, pattern);
    const reason = data.labels.length === 2 && bag.probability < 0.5 ? ", above the cut-off" : "";
    const probability = bag.probability === undefined
      ? "" : ` (${bag.probability > 0.99 ? "over 0.99" : bag.probability.toFixed(2)}${reason})`;
    const percent = bag.chance > 0.99 ? "over 99" : bag.chance < 0.01 ? "under 1" : Math.round(100 * bag.chance);
    add(summary, "span", data.flags ? ` \u00b7 ${bag.prediction}, ${percent}% likely` : ` \u00b7 predicted ${bag.prediction}${probability}`);
    if (bag.truth !== null) add(summary, "span", ` \u00b7 truly ${bag.truth}`, bag.wrong ? "mistake" : "");
    add(summary, "span", ` \u00b7 ${bag.size}\u00a0text${bag.size === 1 ? "" : "s"}`, "note");
    const fill = () => {
      if (details.children.length > 1) return;
      if (!data.flags) showSums(details, bag);
      (data.running ? showRunningText : showList)(details, bag);
    };
    details.addEventListener("toggle", fill);
    if (open) {
      details.open = true;
      fill();
    }
    return summary;
  }

  function showMore() {
    const shown = list.querySelectorAll("details").length;
    const added = found.slice(shown, shown + PAGE).map((bag, index) => showBag(bag, shown + index === 0));
    more.hidden = shown + added.length >= found.length;
    notePrinted();
    return added[0];
  }

  function notePrinted() {
    const filters = [pattern && `the search \u201c${search.value.trim()}\u201d`, truth?.value && `truly ${truth.value}`,
      prediction?.value && `${data.flags ? "" : "predicted "}${prediction.value}`, mistakes?.checked && "mistakes only"].filter(Boolean);
    printed.textContent = printedNote([...list.querySelectorAll("details")], found.length, data.n_bags, filters, unit);
  }

  function filter() {
    const query = search.value.trim().normalize();
    pattern = query ? patternOf(query) : null;
    const words = (bag) => (bag.words ??= [bag.id, ...bag.texts.map((item) => item[4])].join("\0"));
    const isId = (bag) => Number(bag.id === query) + Number(bag.id.toLowerCase() === query.toLowerCase());
    found = data.bags.filter((bag) => (!mistakes?.checked || bag.wrong)
      && (!truth?.value || bag.truth === truth.value)
      && (!prediction?.value || bag.prediction === prediction.value)
      && (!pattern || words(bag).search(pattern) >= 0)).sort((a, b) => isId(b) - isId(a));
    count.textContent = `${found.length} of ${data.bags.length} ${unit}`;
    list.replaceChildren();
    if (!found.length) add(list, "p", `${data.flags ? "Nobody" : "No bag"} matches. Try other words, or clear the filters.`);
    showMore();
  }

  // The page keeps the controls' state itself, so that Back restores them and the list together.
  const stateOf = (control) => (control === mistakes ? "checked" : "value");
  function changed() {
    history.replaceState({ ...history.state, [section.id]: controls.map((control) => control[stateOf(control)]) }, "");
    filter();
  }

  for (const bag of data.bags) for (const item of bag.texts) item[4] = item[4].normalize();
  for (const select of [truth, prediction].filter(Boolean)) for (const label of data.labels) select.add(new Option(label, label));
  history.state?.[section.id]?.forEach((value, index) => { controls[index][stateOf(controls[index])] = value; });
  for (const control of controls) control.addEventListener("input", changed);
  more.addEventListener("click", () => showMore()?.focus());
  list.addEventListener("toggle", notePrinted, true);
  addEventListener("pageshow", filter);
  filter();
}

document.querySelectorAll(".browser").forEach(browse);

"use strict";
const PAGE = 20;
const data = JSON.parse(document.getElementById("data").textContent);
const [search, mistakes, count, list, more] = ["search", "mistakes", "count", "list", "more"].map(
  (id) => document.getElementById(id));
let found = [];

// Users' text only ever goes into textContent.
function add(parent, tag, text = "", className = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { textContent: text, className }));
}

function paint(element, score, row) {
  const strength = 0.75 * Math.min(Math.abs(score) / data.scale, 1);
  element.style.background = `rgba(var(${score > 0 ? "--for" : "--against"}), ${strength.toFixed(3)})`;
  element.title = `Row ${row}, score ${score}`;
}

function showRunningText(parent, bag) {
  const paragraph = add(parent, "p");
  let next = 0;
  for (const [place, row, score, selected, text] of bag.texts) {
    paragraph.append(place > next ? " [\u2026] " : " ");
    paint(add(paragraph, "span", text, selected ? "" : "skipped"), score, row);
    next = place + 1;
  }
  if (next < bag.size) paragraph.append(" [\u2026]");
}

function showList(parent, bag) {
  for (const [, row, score, selected, text] of [...bag.texts].sort((a, b) => Math.abs(b[2]) - Math.abs(a[2]))) {
    const line = add(parent, "div", "", "text");
    add(line, "span", selected ? "\u25cf" : "");
    add(line, "span", (score > 0 ? "+" : "") + score.toFixed(3));
    add(line, "span", text || `Row ${row}`);
    paint(line, score, row);
  }
}

function showBag(bag, open) {
  const details = add(list, "details");
  const summary = add(details, "summary");
  add(summary, "b", bag.id);
  const probability = bag.probability === undefined
    ? "" : ` (${bag.probability > 0.99 ? "over 0.99" : bag.probability.toFixed(2)})`;
  add(summary, "span", ` \u00b7 predicted ${bag.prediction}${probability}`);
  if (bag.truth !== null) add(summary, "span", ` \u00b7 truly ${bag.truth}`, bag.wrong ? "mistake" : "");
  add(summary, "span", ` \u00b7 ${bag.size}\u00a0texts`, "note");
  const fill = () => details.children.length > 1 || (data.running ? showRunningText : showList)(details, bag);
  details.addEventListener("toggle", fill);
  if (open) {
    details.open = true;
    fill();
  }
}

function showMore() {
  const shown = list.children.length;
  found.slice(shown, shown + PAGE).forEach((bag, index) => showBag(bag, shown + index === 0));
  more.hidden = list.children.length >= found.length;
}

function filter() {
  const query = search.value.trim().toLowerCase();
  const words = (bag) => (bag.words ??= [bag.id, bag.prediction, bag.truth, ...bag.texts.map((item) => item[4])]
    .join("\n").toLowerCase());
  found = data.bags.filter((bag) => (!mistakes?.checked || bag.wrong) && (!query || words(bag).includes(query)));
  count.textContent = `${found.length} of ${data.bags.length} bags`;
  list.replaceChildren();
  showMore();
}

search.addEventListener("input", filter);
mistakes?.addEventListener("change", filter);
more.addEventListener("click", showMore);
filter();

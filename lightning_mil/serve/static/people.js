// The people, ranked, beside the one who is open.
import {
  address, ask, button, byId, call, choices, count, draw, element, hasSeveralCodes, isReady, judgeInDialog, link, note,
  pause, percent, quoted, quotedPost, route, save, session, threadOf, verdictTag, withKey, wordingOf,
} from "./shared.js";

export const TITLE = "People";
const PEOPLE_IN_A_PAGE = 50, TEXTS_IN_A_PAGE = 20;
const isNarrow = () => matchMedia("(max-width: 48rem)").matches;
const statusNames = () => ({ open: session.status.is_table ? "Flagged" : "To review", confirmed: "Confirmed", dismissed: "Dismissed", none: "Not flagged" });
const statusOf = (view) => view.status ?? (session.status.is_table ? "all" : "open");
const likelihood = (score) => percent(score === 1 ? 1 : Math.min(score, 0.99)); // only a reviewer is certain
let people = [], person = null, marked = new Set();
let following = null; // after a decision: the people below in the list, and then those above
addEventListener("hashchange", () => { following = null; });

export async function load(view) {
  // A search finds a person under any status.
  const status = view.search && !view.status ? "all" : statusOf(view);
  const ranking = await call("page/people", { status: status === "all" ? "" : status, code: view.code, search: view.search, limit: view.limit ?? PEOPLE_IN_A_PAGE });
  const open = ranking.people.filter(({ codes }) => codes.some((each) => each.status === "open"));
  const next = following && firstFree([...following.flatMap((bag) => open.filter((each) => each.bag === bag)), ...open]);
  const bag = next?.bag ?? view.bag ?? (isNarrow() ? undefined : firstFree(ranking.people)?.bag);
  const opened = bag && (await call("page/person", { bag, limit: view.texts ?? TEXTS_IN_A_PAGE }).catch((error) => {
    if (error.status !== 404) throw error;
  }));
  return { ranking, status, opened: opened ?? null };
}

const viewersOf = (bag) => session.status.others.filter((other) => other.bag === bag).map((other) => other.name);
const firstFree = (some) => some.find((each) => !viewersOf(each.bag).length) ?? some[0];

export function show({ ranking, status, opened }, view) {
  const isAnother = opened?.bag !== person?.bag;
  if (isAnother) marked = new Set();
  if (isAnother || opened?.revision !== person?.revision || activeCode(opened) !== activeCode(person)) pause();
  [people, person] = [ranking.people, opened];
  // The first person stays open when the ranking changes.
  if (person && person.bag !== view.bag) history[following ? "pushState" : "replaceState"](null, "", address({ bag: person.bag, texts: "" }));
  following = null;
  byId("people-view").classList.toggle("has-person", Boolean(route().bag));
  byId("headline").textContent = ranking.headline;
  const codes = [...session.codes.keys()].map((code) => [code, code]);
  draw("filters", [route(), status, ranking.caution], () => [
    !hasSeveralCodes() && note(wordingOf(codes[0][0])),
    ranking.caution && element("p.warning", {}, ranking.caution, " ", session.status.is_table && link(address({ view: "judge" }, {}), false, "Judge texts")),
    hasSeveralCodes() && choices("code", [["", "Any kind"], ...codes], view.code ?? ""),
    choices("status", [["all", "All"], ...Object.entries(statusNames())], status),
  ]);
  draw("people", [ranking, route(), session.status.others], () => [
    element("ol", {}, people.map(personInList)),
    !people.length && note("Nobody is here."),
    ranking.has_more && link(address({ limit: people.length + PEOPLE_IN_A_PAGE }), false, "More people"),
  ]);
  draw("person", [person, route()], () => [
    element("a.back", { href: address({ bag: "", texts: "" }) }, "\u2190 All people"),
    person ? personInFull() : view.bag && note("This person is not here. They may have been erased."),
  ]);
  if (!isAnother) return;
  if (person?.is_new) call("verdicts", {}, { verdicts: [{ bag: person.bag, verdict: "open" }] }).catch(() => {}); // it has been seen
  scrollTo(0, 0);
  if (!isNarrow()) byId("people").querySelector("[aria-current]")?.scrollIntoView({ block: "nearest" });
}

function statusTag({ code, status }, namesCode = hasSeveralCodes()) {
  const words = namesCode ? [code, ...(status === "open" ? [] : [statusNames()[status]])] : [statusNames()[status]];
  return element(`span.tag.${status}`, {}, words.join(": "));
}

function personInList(each, index) {
  const viewers = viewersOf(each.bag);
  return element("li", {}, link(
    address({ bag: each.bag, texts: "" }),
    each.bag === person?.bag,
    element("div.row", {},
      element("span.note", {}, index + 1),
      element("b.grow", {}, element("bdi", {}, each.bag)),
      viewers.length > 0 && element("span.note", {}, `with ${viewers.join(", ")}`),
      each.is_new && element("span.tag", {}, "new"),
      each.codes.filter(({ status }) => status !== "none").map((code) => statusTag(code)),
      each.score !== null && element("span.note.score", { title: "How likely the model finds it" }, likelihood(each.score))),
    note(each.text),
  ));
}

// The keys decide on the first kind that is open.
function activeCode(of) {
  const codes = of?.codes ?? [], open = codes.filter(({ status }) => status === "open");
  const chosen = (some) => some.find(({ code }) => code === route().code);
  return (chosen(open) ?? open[0] ?? chosen(codes) ?? codes.find(({ status }) => status === "confirmed") ?? codes[0])?.code;
}

function personInFull() {
  const nTexts = person.texts.length;
  return [
    element("h1", { id: "bag" }, element("bdi", {}, person.bag)),
    person.codes.map(decisionRow),
    element("div.row", { id: "person-verdicts" }, person.verdicts.filter(({ text_id }) => text_id === null).map(verdictTag)),
    person.evidence.length > 0 && element("h2", {}, "The texts that count most"),
    element("ol.texts", { id: "evidence" }, person.evidence.map(textInList)),
    element("h2", {}, `All ${count(person.n_texts, "text")}, latest first`),
    element("ol.texts", { id: "texts" }, person.texts.map(textInList)),
    nTexts < person.n_texts && element("p", {}, button("", withKey("Older texts", "O"), older, "older")),
    element("p.row", {},
      link(address({ view: "history", search: person.bag }, {}), false, "Their verdicts' history"),
      element("span.grow"),
      button("", "Erase this person", erase, "erase")),
    note("A flag asks for a review, and is no finding against a person."),
    element("p.note.keys", {}, "J and K move through the people, and / searches."),
  ];
}

function decisionRow({ code, status, score }) {
  const label = (words, key) => (code === activeCode(person) ? withKey(words, key) : words);
  const row = element("div.row.decision", {},
    element("span.grow", {}, hasSeveralCodes() ? element("b", {}, code) : wordingOf(code), " ",
      statusTag({ code, status }, false), score !== null && ["open", "none"].includes(status) && element("span.note", {}, ` ${likelihood(score)} likely`),
      hasSeveralCodes() && note(wordingOf(code))),
    element("span.row", {},
      button(".yes.decides", label("Confirm", "C"), () => decide(code, "yes")),
      button(".no.decides", label("Dismiss", "D"), () => decide(code, "no"))));
  row.dataset.code = code;
  return row;
}

function textInList(text) {
  return element("li", {},
    threadOf(text),
    quotedPost(text),
    element("div.row.note", {},
      [text.time, `id ${text.id}`].filter(Boolean).join(" \u00b7 "),
      text.remarks.map((remark) => element("span.tag.open", {}, remark)),
      person.verdicts.filter(({ text_id }) => text_id === text.id).map(verdictTag),
      element("span.grow"),
      session.status.is_table ? button(".plain", "Judge", () => judgeText(text)) : markBox(text.id)));
}

async function judgeText(text) {
  const subject = { bag: person.bag, text_id: text.id, seen: person.seen }, codes = [...session.codes.keys()];
  const code = codes.length > 1 ? await ask("Judge it on which kind?", quoted(text.text), codes.map((each) => [each, each])) : codes[0];
  if (code) await judgeInDialog(subject, { ...subject, ...text }, code);
}

function markBox(id) {
  const onchange = (event) => {
    marked[event.target.checked ? "add" : "delete"](id);
    for (const box of byId("person").querySelectorAll("input")) box.checked = marked.has(box.value);
  };
  return element("label", {}, element("input", { type: "checkbox", value: id, checked: marked.has(id), onchange }), " A reason to confirm");
}

// A verdict is about the person and the texts that were on the screen when it was given.
function decide(code, answer) {
  if (!person || person.bag !== route().bag || !isReady()) return;
  const { bag, revision, seen, codes } = person, place = people.findIndex((each) => each.bag === bag);
  const open = codes.filter(({ status }) => status === "open").map((each) => each.code);
  const body = { bag, revision, seen, answers: { [code]: answer }, marked: answer === "yes" ? [...marked] : [] };
  save("page/answers", body, () => {
    marked = new Set();
    if (open.length === 1 && open[0] === code) following = [...people.slice(place + 1), ...people].map((each) => each.bag);
  });
}

async function erase() {
  const { bag } = person;
  const kept = session.status.is_table ? "Your own table, the cache of features and your copies of files stay as they are." : "Your own copies and backups stay as they are.";
  const content = [element("p", {}, "Their texts and every verdict on them are deleted here, and they are left out from now on. This cannot be undone."), note(kept)];
  if (await ask(`Erase ${bag}?`, content, [[true, "Erase for good", ".primary"]])) {
    await save("forget", { bags: [bag] }, () => history.replaceState(null, "", address({ bag: "" })));
  }
}

function older() {
  if (person) location.replace(address({ texts: person.texts.length + TEXTS_IN_A_PAGE }));
}

function move(step) {
  const place = people.findIndex((each) => each.bag === route().bag) + step;
  if (people[place]) location.hash = address({ bag: people[place].bag, texts: "", ...(place === people.length - 1 && { limit: place + PEOPLE_IN_A_PAGE }) });
}

export const keys = () => ({
  j: () => move(1),
  k: () => move(-1),
  c: () => decide(activeCode(person), "yes"),
  d: () => decide(activeCode(person), "no"),
  o: older,
  "/": () => byId("search").focus(),
});

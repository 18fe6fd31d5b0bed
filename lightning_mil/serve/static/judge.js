// One question after another. It shows no score and no other verdict, which would sway the reviewer.
import { button, byId, call, count, draw, element, hasSeveralCodes, isReady, note, pause, quoted, quotedPost, save, session, threadOf, withKey, wordingOf } from "./shared.js";

export const TITLE = "Judge";
const NUMBER_KEYS = "1234567890";
let question = null;

export const load = () => call("page/question", {}, {});

export function show(data) {
  question = data.question;
  const learning = data.is_learning ? " The model is learning\u2026" : "";
  const others = session.status.others.map(({ name }) => name).join(", ");
  const counts = `${data.progress}${others && ` Also here: ${others}.`}${learning}`;
  draw("counts", [counts, session.status.judge], () => [note(counts), note(session.status.judge.join(" "))]);
  if (!draw("question", question, () => (question ? questionInFull() : element("h1", {}, "Nothing is left to ask you.")))) return;
  pause();
  // The text stands in the middle of its context or, if it is long, from its first line on.
  const card = byId("card"), text = byId("text");
  if (text) card.scrollTop = text.offsetTop - Math.max(card.clientHeight - text.offsetHeight, 0) / 2;
}

function questionInFull() {
  const isOnPerson = question.text_id === null, [code] = question.codes;
  const opening = isOnPerson ? "Has this person written at least one text of" : "Is this text of";
  const heading = question.codes.length > 1
    ? [element("h1", {}, isOnPerson ? "Which of these has this person written at least once?" : "Which of these is this text?")]
    : [note(`${opening} this kind?`), element("h1", { dir: "auto" }, hasSeveralCodes() && `${code}: `, wordingOf(code))];
  const answers = question.codes.length > 1
    ? [button(".yes.decides", withKey("Save", "Enter"), saveTicked, "save"), button(".no.decides", withKey("None of them", "N"), () => answerAll("no"), "no")]
    : [button(".yes.decides", withKey("Yes", "Y"), () => answerAll("yes"), "yes"), button(".no.decides", withKey("No", "N"), () => answerAll("no"), "no")];
  return [
    heading,
    element("div", { id: "card" }, isOnPerson ? wholePerson() : textInContext()),
    question.codes.length > 1 && element("div", { id: "codes" }, question.codes.map(codeBox)),
    element("div", { id: "answers" }, answers, button(".decides", withKey("Skip", "S"), () => answerAll("skip"), "skip")),
  ];
}

function textInContext() {
  const [text] = question.texts;
  const context = (words, texts) => texts.length > 0 && element("div.context", {}, note(element("i", {}, words)), texts.map((each) => note(each)));
  return [
    note([`From ${question.bag}`, text.time, `id ${text.id}`].filter(Boolean).join(" \u00b7 ")),
    context("They wrote before", question.before),
    threadOf(text),
    Object.assign(quoted(text.text), { id: "text" }),
    context("They wrote after", question.after),
  ];
}

function wholePerson() {
  return [
    note(`${count(question.texts.length, "text")} from ${question.bag}`),
    element("ol.texts", {}, question.texts.map((text) => element("li", {}, threadOf(text), quotedPost(text)))),
  ];
}

// A code keeps its number when a question leaves other codes out.
const keyOf = (code) => NUMBER_KEYS[[...session.codes.keys()].indexOf(code)];
const boxOf = (code) => [...byId("codes").querySelectorAll("input")].find((box) => box.value === code);

function codeBox(code) {
  return element("label", {},
    element("input", { type: "checkbox", value: code }), " ", element("b", {}, keyOf(code) ? withKey(code, keyOf(code)) : code),
    note(wordingOf(code)));
}

function answer(answerOn) {
  if (!question || !isReady()) return;
  const answers = Object.fromEntries(question.codes.map((code) => [code, answerOn(code)]));
  save("page/answers", { bag: question.bag, text_id: question.text_id, revision: question.revision, answers, was_asked: true });
}

const answerAll = (word) => answer(() => word);
const saveTicked = () => answer((code) => (boxOf(code).checked ? "yes" : "no"));

export function keys() {
  const common = { n: () => answerAll("no"), s: () => answerAll("skip") };
  if (!(question?.codes.length > 1)) return { ...common, y: () => answerAll("yes") };
  const ticks = question.codes.map((code) => [keyOf(code), () => isReady() && boxOf(code).click()]);
  return { ...common, ...Object.fromEntries(ticks), enter: saveTicked };
}

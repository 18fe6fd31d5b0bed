// What every view uses: the address bar, the server, and the rules for saving a verdict.
const AFTER_DECISION = 500, AFTER_CHANGE = 250; // milliseconds in which nothing can be judged
const LONGEST_WAIT = 45_000; // milliseconds, for the server
const ANSWERS = { yes: "Yes", no: "No", skip: "Skipped", withdrawn: "Taken back" };
const ANSWERS_ON_PEOPLE = { ...ANSWERS, yes: "Confirmed", no: "Dismissed" };

export const byId = (id) => document.getElementById(id);
export const session = { status: null, codes: new Map(), refresh: async () => {}, isSaving: false, isSending: false };
let readyTime = 0;
const drawn = new Map();

// Users' texts only ever become text nodes, so markup in them stays text.
export function element(tagAndClasses, properties, ...children) {
  const [tag, ...classes] = tagAndClasses.split(".");
  const made = Object.assign(document.createElement(tag), { className: classes.join(" ") }, properties);
  made.append(...children.flat(Infinity).filter((child) => child || child === 0));
  return made;
}

export const note = (...children) => element("p.note", { dir: "auto" }, children);
export const button = (classes, label, onclick, id = "") => element(`button${classes}`, { onclick, ...(id && { id }) }, label);
export const withKey = (label, key) => [label, " ", element("kbd", {}, key)];
export const count = (n, one, many = `${one}s`) => `${n.toLocaleString("en")} ${n === 1 ? one : many}`;
export const percent = (share) => `${(100 * share).toFixed(share > 0 && share < 0.1 ? 1 : 0)}%`;
export const hasSeveralCodes = () => session.codes.size > 1;
export const wordingOf = (code) => session.codes.get(code) || (code === "verdict" ? "The kind of text that you seek" : code);

// Only what has changed is drawn again, so a poll disturbs no selection, scrolling or focus.
export function draw(id, data, build) {
  const content = JSON.stringify(data);
  if (drawn.get(id) === content) return false;
  drawn.set(id, content);
  byId(id).replaceChildren(...element("div", {}, build()).childNodes);
  drawButtons();
  return true;
}

// The view is in the address, so Back and reload keep it.
export const route = () => ({ view: "people", ...Object.fromEntries(new URLSearchParams(location.hash.slice(1))) });
const present = (values) => Object.entries(values).filter(([, value]) => value !== undefined && value !== null && value !== "");
export const address = (changes, from = route()) => `#${new URLSearchParams(present({ ...from, ...changes }))}`;
export const link = (href, isCurrent, ...children) => element("a", { href, ariaCurrent: isCurrent ? "true" : null }, children);
export const linkToPerson = (bag) => link(address({ view: "people", bag }, {}), false, element("bdi", {}, bag));

export function choices(name, labels, chosen) {
  const links = labels.map(([value, label]) => link(address({ [name]: value, limit: "", bag: "" }), value === chosen, label));
  return element("div.row.choices", {}, links);
}

export async function call(path, query = {}, body = null, options = {}) {
  const token = sessionStorage.getItem("token"), name = localStorage.getItem("reviewer") ?? "";
  const headers = { "Content-Type": "application/json", "X-Reviewer": encodeURIComponent(name) };
  if (token) headers.Authorization = `Bearer ${token.replace(/[^!-~]/g, "?")}`;
  const request = { headers, signal: AbortSignal.timeout(LONGEST_WAIT), ...(body && { method: "POST", body: JSON.stringify(body) }) };
  const response = await fetch(`${path}?${new URLSearchParams(present(query))}`, { ...request, ...options }).catch(() => null);
  const answer = await response?.json().catch(() => null);
  if (response?.ok && answer) return answer;
  const message = answer?.detail ?? (response?.status === 500 ? "The server failed. Its terminal says why." : "The server does not answer. Earlier verdicts are saved.");
  throw Object.assign(new Error(message), { status: response?.status, asksFirst: answer?.asks_first });
}

export function say(problem) {
  Object.assign(byId("problem"), { textContent: problem, hidden: !problem });
}

// A second click, tap or key must not land on an item that nobody has read.
export const isReady = () => !session.isSaving && performance.now() >= readyTime;

export function pause(milliseconds = AFTER_CHANGE) {
  readyTime = Math.max(readyTime, performance.now() + milliseconds);
  setTimeout(drawButtons, milliseconds + 5);
  drawButtons();
}

function drawButtons() {
  for (const each of document.querySelectorAll(".decides")) each.disabled = !isReady();
}

// It gives the value of the button that is chosen, or null. Cancel has the focus, so Enter decides nothing.
export function ask(title, content, options) {
  const dialog = byId("dialog");
  return new Promise((resolve) => {
    const choose = (value) => () => {
      dialog.close();
      resolve(value);
    };
    const buttons = options.map(([value, label, classes = ""]) => button(classes, label, choose(value)));
    const cancel = element("button", { onclick: choose(null), autofocus: true }, "Cancel");
    dialog.replaceChildren(element("h1", { dir: "auto" }, title), element("div", {}, content), element("div.row", {}, buttons, cancel));
    dialog.oncancel = choose(null);
    dialog.showModal();
    for (const each of buttons) each.disabled = true;
    setTimeout(() => buttons.forEach((each) => { each.disabled = false; }), AFTER_DECISION);
  });
}

function showSaved(words, hasFailed = false) {
  Object.assign(byId("saved"), { textContent: words, className: hasFailed ? "failed" : "" });
}

// It gives the server's answer, or null if nothing was saved. `next` moves on before the page is drawn again.
export async function save(path, body, next = () => {}) {
  if (session.isSaving) return null;
  session.isSaving = session.isSending = true;
  pause(AFTER_DECISION);
  showSaved("Saving\u2026");
  say("");
  let answer = null;
  try {
    answer = await call(path, {}, body).catch(async (error) => {
      if (!error.asksFirst) throw error;
      showSaved("Not saved", true);
      const insists = await ask("This is decided already", element("p", {}, error.message), [[true, "Put my verdict in its place", ".primary"]]);
      return insists && call(path, {}, { ...body, overrules: true });
    });
    showSaved(answer ? "Saved" : "Not saved", !answer);
    if (answer) next(answer);
  } catch (error) {
    showSaved("Not saved", true);
    say(error.message);
  }
  session.isSending = false;
  await session.refresh();
  session.isSaving = false;
  pause();
  return answer;
}

export function verdictTag(verdict) {
  const answer = (verdict.text_id === null ? ANSWERS_ON_PEOPLE : ANSWERS)[verdict.answer];
  const said = verdict.is_model_labelled ? `${percent(verdict.probability)}, model-labelled` : answer;
  const words = `${hasSeveralCodes() ? `${verdict.code}: ` : ""}${said}${verdict.settles ? " (final)" : ""} \u00b7 ${verdict.reviewer || "unnamed"}`;
  return element(verdict.is_model_labelled ? "span.tag" : `span.tag.answer-${verdict.answer}`, {}, words);
}

export const quoted = (text) => element("p.text", { dir: "auto" }, text);
export const quotedPost = (post) => quoted(post.text ?? "(The text was not kept.)");
export const threadOf = (text) => text.thread?.length > 0 && element("div.thread", {}, text.thread.map((each, place) => note(!place && element("i", {}, "In reply to: "), each)));

// Give or change a verdict on one text or person. `subject` is part of the request.
export async function judgeInDialog(subject, shown, code, canWithdraw = false) {
  const words = shown.text_id === null ? ["Confirm", "Dismiss"] : ["Yes", "No"];
  const options = [["yes", words[0], ".yes"], ["no", words[1], ".no"], ...(canWithdraw ? [["withdrawn", "Take it back"]] : [])];
  const content = [note(shown.text_id === null ? `About ${shown.bag}` : `From ${shown.bag}`), threadOf(shown), quoted(shown.text)];
  const answer = await ask(wordingOf(code), content, options);
  if (answer) await save("page/answers", { ...subject, answers: { [code]: answer } });
}

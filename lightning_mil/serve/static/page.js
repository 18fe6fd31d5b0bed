// The frame of the page: signing in, the tabs, polling, keys, undo and Finish.
import * as history from "./history.js";
import * as judge from "./judge.js";
import * as people from "./people.js";
import * as quality from "./quality.js";
import { address, button, byId, call, draw, element, isReady, link, pause, route, save, say, session } from "./shared.js";

const VIEWS = { people, judge, history, quality };
const POLL = 1500, IDLE = 5 * 60_000; // milliseconds
let latestRequest = 0, timer = 0, lastInput = Date.now(), hasLostServer = false;

const viewNames = () => Object.keys(VIEWS).filter((name) => name !== "judge" || session.status.has_questions);
const viewName = () => (viewNames().includes(route().view) ? route().view : "people");

function showOnly(id) {
  for (const each of ["login", ...Object.keys(VIEWS).map((name) => `${name}-view`)]) byId(each).hidden = each !== id;
}

function signIn(field, problem = "") {
  clearTimeout(timer);
  latestRequest++;
  showOnly("login");
  say(problem);
  for (const name of ["token", "name"]) byId(`${name}-field`).hidden = name !== field;
  byId(field).focus();
}

// An answer that a later request has overtaken is dropped.
session.refresh = async () => {
  const request = ++latestRequest, start = performance.now();
  clearTimeout(timer);
  try {
    const status = await call("page/presence", {}, { is_here: Date.now() - lastInput < IDLE, bag: route().bag });
    if (request !== latestRequest) return;
    if (!status.reviewer) return signIn("name");
    Object.assign(session, { status, codes: new Map(status.codes) });
    drawFrame(status);
    if (status.finish?.run) return showOnly(null);
    const name = viewName(), data = await VIEWS[name].load(route());
    if (request !== latestRequest) return;
    showOnly(`${name}-view`);
    if (!session.isSending) VIEWS[name].show(data, route()); // the next item waits until this one is saved
    if (hasLostServer) say("");
    hasLostServer = false;
  } catch (error) {
    if (request !== latestRequest) return;
    if (error.status === 401) {
      localStorage.removeItem("reviewer");
      return signIn("token", sessionStorage.getItem("token") ? `That was refused. ${error.message}` : "");
    }
    hasLostServer = true;
    say(error.message);
  }
  // A slow search is repeated less often.
  timer = setTimeout(session.refresh, Math.max(POLL, Math.min(4 * (performance.now() - start), 10 * POLL)));
};

function drawFrame(status) {
  const isOver = Boolean(status.finish?.run);
  draw("tabs", [viewName(), isOver], () => !isOver && viewNames().map((view) => link(address({ view }, {}), view === viewName(), VIEWS[view].TITLE)));
  Object.assign(byId("reviewer"), { textContent: status.reviewer, hidden: false });
  byId("undo").hidden = isOver || status.last_act === null;
  byId("finish").hidden = isOver || !status.is_table;
  byId("saved").textContent ||= "Saved";
  draw("notices", [status.problems, status.finish], () => [
    status.problems.map((problem) => element("p.warning", {}, problem)),
    status.finish && finishNotice(status.finish),
  ]);
}

function finishNotice({ run, is_writing, has_finished, finished, awaited }) {
  const notice = (...children) => element("div.row.warning", { id: "finishing" }, children);
  const words = (text) => element("span.grow", {}, text);
  if (run) return notice(words(`The model and its report are in ${run}. You can close this page.`));
  if (is_writing) return notice(words("Writing the model\u2026"));
  if (!has_finished) return finished.length > 0 && notice(words(`Finished, and waiting for you: ${finished.join(", ")}. Press Finish when you are done.`));
  return notice(
    words(`The model is written once these have finished or left: ${awaited.join(", ")}.`),
    button("", "Go on reviewing", () => finish(false)),
  );
}

async function finish(hasFinished) {
  say("");
  await call("page/finish", {}, { has_finished: hasFinished }).catch((error) => say(error.message));
  await session.refresh();
}

function undo() {
  if (!isReady() || byId("undo").hidden) return;
  save("page/undo", { last_act: session.status.last_act }, ({ bag, is_asked_again }) => {
    const view = is_asked_again ? { view: "judge" } : { view: "people", bag };
    if (viewName() !== "history") window.history.pushState(null, "", address(view, view.view === viewName() ? route() : {}));
  });
}

document.addEventListener("keydown", (event) => {
  const isTyping = event.target.matches("input:not([type=checkbox]), select, textarea");
  if (isTyping && event.key === "Escape") event.target.blur();
  const isCommand = event.ctrlKey || event.metaKey || event.altKey;
  if (isTyping || isCommand || byId("dialog").open || !session.status || byId(`${viewName()}-view`).hidden) return;
  if (event.key === "Enter" && event.target.matches("a, button")) return;
  // The digit is the key's place, since some layouts need Shift for it.
  const key = /^(Digit|Numpad)\d$/.test(event.code) && event.key !== "/" ? event.code.at(-1) : event.key.toLowerCase();
  const action = { u: undo, ...VIEWS[viewName()].keys?.() }[key];
  if (!action) return;
  event.preventDefault();
  // A key that is held down would judge texts that nobody has read.
  if (!event.repeat || "jk".includes(key)) action();
});
// A slow double click outlasts the pause, but the browser counts its clicks.
document.addEventListener("click", (event) => event.detail > 1 && event.target.closest(".decides") && event.stopPropagation(), true);
for (const name of ["keydown", "pointerdown", "wheel"]) document.addEventListener(name, () => { lastInput = Date.now(); }, { passive: true });

for (const box of document.querySelectorAll("input[type=search]")) {
  let typing = 0;
  box.addEventListener("input", () => {
    clearTimeout(typing);
    typing = setTimeout(() => location.replace(address({ search: box.value.trim(), limit: "", bag: "" })), 250);
  });
}

function followAddress() {
  for (const box of document.querySelectorAll("input[type=search]")) {
    if (box.value.trim() !== (route().search ?? "")) box.value = route().search ?? "";
  }
  if (document.activeElement.matches("a")) document.activeElement.blur();
  pause();
  session.refresh();
}

byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  if (byId("token-field").hidden) localStorage.setItem("reviewer", byId("name").value.trim().toWellFormed());
  else sessionStorage.setItem("token", byId("token").value.trim());
  byId("token").value = "";
  document.activeElement.blur();
  say("");
  session.refresh();
});
const leave = () => call("page/presence", {}, { is_here: false }, { keepalive: true }).catch(() => {});
byId("reviewer").addEventListener("click", async () => {
  await leave();
  sessionStorage.removeItem("token");
  localStorage.removeItem("reviewer");
  session.refresh();
});
byId("undo").addEventListener("click", undo);
byId("finish").addEventListener("click", () => finish(true));
addEventListener("hashchange", followAddress);
addEventListener("pagehide", leave);
addEventListener("beforeunload", (event) => session.isSaving && event.preventDefault());
followAddress();

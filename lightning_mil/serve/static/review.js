// Users' texts are only ever set as textContent, so markup in them stays text.
const KEYS = { y: "yes", n: "no", s: "skip", u: "undo" };
const POLL_MILLISECONDS = 700;
const byId = (id) => document.getElementById(id);
const percent = (share) => `${(100 * share).toFixed(share < 0.1 ? 1 : 0)}%`;
let state = null, isBusy = false, isOver = false, latestRequest = 0, timer = 0;

function element(tag, text, className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className, dir: "auto" });
}

function say(id, message) {
  Object.assign(byId(id), { textContent: message, hidden: !message });
}

function drawButtons() {
  const isIdle = state && !isBusy && !isOver;
  for (const id of ["yes", "no", "skip"]) byId(id).disabled = !(isIdle && state.shown);
  byId("undo").disabled = !(isIdle && state.entries);
  byId("finish").disabled = !isIdle;
}

function drawText(shown) {
  byId("card").hidden = !shown;
  say("ended", shown ? "" : "Every text has been shown.");
  if (!shown || byId("text").dataset.place === String(shown.place)) return;
  byId("about").textContent = [`From ${shown.bag}`, `text ${shown.id}`, shown.time].filter(Boolean).join(", ");
  byId("text").textContent = shown.text;
  byId("text").dataset.place = shown.place;
  for (const side of ["before", "after"]) byId(side).replaceChildren(...shown[side].map((text) => element("p", text)));
  // The text stands in the middle of its context or, if it is long, from its first line on.
  const card = byId("card"), text = byId("text");
  card.scrollTop = text.offsetTop - card.offsetTop - Math.max(card.clientHeight - text.offsetHeight, 0) / 2;
}

function draw() {
  byId("description").textContent = state.description ?? "";
  drawText(state.shown);
  byId("counts").textContent = `${state.yes + state.no} verdicts: ${state.yes} yes, ${state.no} no. ${state.skipped} skipped.`;
  byId("learning").hidden = !state.is_learning;
  byId("estimates").replaceChildren(...Object.entries(state.estimates).map(([name, estimate]) => {
    const row = document.createElement("tr");
    row.append(element("td", name), element("td", percent(estimate.value)), element("td", `${percent(estimate.low)} to ${percent(estimate.high)}`, "note"));
    return row;
  }));
  byId("remarks").replaceChildren(...state.remarks.map((remark) => element("p", remark)));
  byId("riskiest").replaceChildren(...state.riskiest.map((person) => {
    const item = document.createElement("li");
    item.append(element("b", person.bag), ` ${percent(person.score)}`, element("p", person.text, "note"));
    return item;
  }));
}

async function call(path, body) {
  const token = sessionStorage.getItem("token");
  const headers = { "Content-Type": "application/json", ...(token && { Authorization: `Bearer ${token}` }) };
  const response = await fetch(path, body ? { method: "POST", headers, body: JSON.stringify(body) } : { headers }).catch(() => {
    throw new Error("The server does not answer. Earlier verdicts are saved: run the same command again to go on.");
  });
  byId("login").hidden = response.status !== 401;
  const answer = await response.json().catch(() => ({}));
  if (!response.ok) throw new Error(typeof answer.detail === "string" ? answer.detail : `The server failed (${response.status}).`);
  return answer;
}

// Without a body it only looks. An answer that a later request has overtaken is dropped.
async function update(path = "state", body = null) {
  const request = ++latestRequest;
  clearTimeout(timer);
  try {
    const answer = await call(path, body);
    if (request !== latestRequest) return;
    if (body || !state) say("problem", "");
    state = answer;
    draw();
    if (state.is_learning) timer = setTimeout(update, POLL_MILLISECONDS);
  } catch (error) {
    if (request !== latestRequest) return;
    say("problem", error.message);
    if (!body) state = null;
    if (byId("login").hidden) timer = setTimeout(update, body ? 0 : 2 * POLL_MILLISECONDS);
  }
  drawButtons();
}

async function finish() {
  latestRequest++;
  clearTimeout(timer);
  say("problem", "");
  say("ended", "Writing the model\u2026");
  try {
    const { run } = await call("finish", {});
    isOver = true;
    for (const id of ["card", "answers", "learning"]) byId(id).hidden = true;
    say("ended", `The model and its report are in ${run}. You can close this page.`);
  } catch (error) {
    say("ended", "");
    say("problem", error.message);
  }
}

async function press(id) {
  if (byId(id).disabled) return;
  isBusy = true;
  drawButtons();
  if (id === "finish") await finish();
  else if (id === "undo") await update("undo", { entries: state.entries });
  else await update("verdict", { place: state.shown.place, answer: id });
  isBusy = false;
  drawButtons();
}

for (const id of [...Object.values(KEYS), "finish"]) byId(id).addEventListener("click", () => press(id));
document.addEventListener("keydown", (event) => {
  // A key that is held down would judge texts that nobody has read.
  const isPlain = !(event.repeat || event.ctrlKey || event.metaKey || event.altKey || event.target.matches("input"));
  if (isPlain && Object.hasOwn(KEYS, event.key.toLowerCase())) press(KEYS[event.key.toLowerCase()]);
});
byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem("token", byId("token").value.trim());
  update();
});
update();

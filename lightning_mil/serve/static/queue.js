"use strict";
const byId = (id) => document.getElementById(id);
let people = [];
let place = 0; // of the chosen one among them
let next = null; // where the next page of people starts
let shown = null; // the person on the screen, as the reviewer sees them
let pending = Promise.resolve();

// Users' text only ever goes into text nodes.
function add(parent, tag, text = "", className = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { textContent: text, className }));
}

async function call(path, query, body) {
  const token = sessionStorage.getItem("token");
  const answer = await fetch(`${path}?${new URLSearchParams(query)}`, {
    method: body ? "POST" : "GET",
    headers: { "Content-Type": "application/json", ...(token && { Authorization: `Bearer ${token}` }) },
    body: body && JSON.stringify(body),
  });
  byId("login").hidden = answer.status !== 401;
  if (answer.status === 401) {
    byId("token").focus();
    throw new Error("Sign in with the server's token.");
  }
  const content = await answer.json();
  if (!answer.ok) throw new Error(content.detail);
  return content;
}

// One action at a time, in the order of the keys.
function act(action) {
  pending = pending.then(action).catch((error) => { byId("message").textContent = error.message; });
}

async function load(after) {
  const query = { status: byId("status").value, search: byId("search").value.trim(), ...(after && { after }) };
  const page = await call("queue", query);
  const earlier = after ? people : [];
  people = [...earlier, ...page.people.filter((person) => !earlier.some((each) => each.bag === person.bag))];
  next = page.next;
  byId("count").textContent = `${page.n_open} open`;
  byId("count").dataset.open = page.n_open;
  byId("label").textContent = page.label;
  byId("point").textContent = page.operating_point;
}

async function refresh() {
  await load();
  byId("message").textContent = "";
  await choose(0);
}

function drawPeople() {
  byId("people").replaceChildren();
  people.forEach((person, number) => {
    const button = add(add(byId("people"), "li"), "button");
    add(button, "bdi", person.bag);
    if (person.is_new) add(button, "span", "new", "new");
    add(button, "span", person.current_score.toFixed(2));
    button.setAttribute("aria-current", number === place);
    button.addEventListener("click", () => act(() => choose(people.indexOf(person))));
    if (number === place) button.scrollIntoView({ block: "nearest" });
  });
  byId("empty").hidden = people.length > 0;
  byId("more").hidden = !next;
}

function drawPosts(list, posts) {
  for (const post of posts) {
    const item = add(list, "li");
    const facts = [post.time, post.id && `id ${post.id}`, `weight ${post.evidence.toFixed(1)}`, post.is_dismissed && "dismissed"];
    add(item, "div", facts.filter(Boolean).join(" \u00b7 "), "note");
    add(item, "p", post.text ?? "(The text was not kept.)").dir = "auto";
  }
  byId("older").hidden = byId("posts").children.length >= shown.n_texts;
}

async function choose(position) {
  if (position >= people.length && next) await load(next);
  place = Math.max(Math.min(position, people.length - 1), 0);
  shown = null;
  drawPeople();
  try {
    if (people.length) shown = await call("person", { bag: people[place].bag });
  } finally {
    byId("person").hidden = !shown;
  }
  if (!shown) return;
  const raised = shown.n_read ? ` The alert came at post ${shown.n_read} (${shown.time}), with a score of ${shown.score.toFixed(2)}.` : "";
  byId("bag").textContent = shown.bag;
  byId("facts").textContent = `Status: ${shown.status || "no alert"}. Score now: ${shown.current_score.toFixed(2)}, after ${shown.n_texts} posts.${raised}`;
  for (const [list, posts] of [[byId("evidence"), shown.evidence_posts], [byId("posts"), shown.posts]]) {
    list.replaceChildren();
    drawPosts(list, posts);
  }
  if (shown.is_new) await call("verdicts", {}, { verdicts: [{ bag: shown.bag, verdict: "open" }] });
  people[place].is_new = 0;
}

async function older() {
  if (shown) drawPosts(byId("posts"), (await call("person", { bag: shown.bag, skip: byId("posts").children.length })).posts);
}

// A verdict is about the person who was on the screen when it was given, and on no later one.
function judge(verdict) {
  const seen = shown;
  act(async () => {
    if (!seen || seen !== shown) return;
    const answer = await call("verdicts", {}, { verdicts: [{ bag: seen.bag, verdict, revision: seen.revision }] });
    if (answer.refused.length) throw new Error(answer.refused[0].reason);
    const [person] = answer.people;
    const outcome = person.status === verdict ? `is ${verdict}` : `is now ${person.status}, since there are newer posts`;
    byId("message").textContent = `${seen.bag} ${outcome}.`;
    const count = byId("count");
    count.dataset.open = Number(count.dataset.open) + (person.status === "open") - (seen.status === "open");
    count.textContent = `${count.dataset.open} open`;
    people.splice(place, 1, ...(person.status === byId("status").value ? [person] : []));
    await choose(place);
  });
}

const KEYS = {
  j: () => act(() => choose(place + 1)),
  k: () => act(() => choose(place - 1)),
  c: () => judge("confirmed"),
  d: () => judge("dismissed"),
  o: () => act(older),
  r: () => act(refresh),
  "/": () => byId("search").focus(),
};

document.addEventListener("keydown", (event) => {
  const isTyping = event.target.matches("input, select");
  if (isTyping && (event.key === "Escape" || (event.key === "Enter" && event.target.id === "search"))) event.target.blur();
  if (isTyping || event.ctrlKey || event.metaKey || event.altKey || !Object.hasOwn(KEYS, event.key)) return;
  event.preventDefault();
  if (!event.repeat || "jk".includes(event.key)) KEYS[event.key]();
});
for (const [id, key] of Object.entries({ confirm: "c", dismiss: "d", older: "o", refresh: "r" })) {
  byId(id).addEventListener("click", KEYS[key]);
}
byId("more").addEventListener("click", () => act(() => choose(people.length)));
byId("search").addEventListener("change", KEYS.r);
byId("status").addEventListener("change", (event) => {
  event.target.blur();
  KEYS.r();
});
byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem("token", byId("token").value.trim());
  byId("token").blur();
  KEYS.r();
});
KEYS.r();

// Every verdict that was ever given. A change adds a later one.
import { address, button, byId, call, choices, draw, element, judgeInDialog, link, linkToPerson, note, quoted, session, verdictTag } from "./shared.js";

export const TITLE = "History";
const VERDICTS_IN_A_PAGE = 50;

export const load = (view) => call("page/history", { search: view.search, whose: view.whose, limit: view.limit ?? VERDICTS_IN_A_PAGE });

export function show(data, view) {
  const whose = [["", "The team's"], ["mine", "Mine"], ...(session.status.judge?.length ? [["model", "Model-labelled"]] : [])];
  draw("history-filters", view, () => choices("whose", whose, view.whose ?? ""));
  draw("history", [data, view], () => [
    element("ol.texts", {}, data.verdicts.map((verdict, place) => verdictInList(verdict, data.verdicts[place - 1], data.seen))),
    !data.verdicts.length && note("No verdict is here."),
    data.has_more && link(address({ limit: Number(view.limit ?? VERDICTS_IN_A_PAGE) + VERDICTS_IN_A_PAGE }), false, "Older verdicts"),
  ]);
}

function verdictInList(verdict, above, seen) {
  const { number, bag, text_id, code, time, stands } = verdict;
  const isMine = verdict.reviewer === session.status.reviewer;
  const change = () => judgeInDialog({ bag, corrects: number, seen }, verdict, code, stands && isMine);
  const isSameSubject = above?.bag === bag && above.text_id === text_id && above.text === verdict.text;
  const timestamp = time > 0 && new Date(1000 * time).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
  return element(`li${isSameSubject ? ".continued" : ""}${stands ? "" : ".replaced"}`, {},
    !isSameSubject && [note(linkToPerson(bag), text_id === null ? " \u00b7 the whole person" : ` \u00b7 id ${text_id}`), text_id !== null && quoted(verdict.text)],
    element("div.row", {},
      verdictTag(verdict),
      element("span.note.grow", {}, timestamp, !stands && verdict.answer !== "withdrawn" && " \u00b7 replaced since"),
      session.codes.has(code) && button(".plain", "Change", change)));
}

export const keys = () => ({ "/": () => byId("history-search").focus() });

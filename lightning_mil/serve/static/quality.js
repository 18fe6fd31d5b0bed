// How good the flags are, and how well the reviewers agree.
import { button, call, count, draw, element, hasSeveralCodes, judgeInDialog, linkToPerson, note, percent, quoted, session, verdictTag, wordingOf } from "./shared.js";

export const TITLE = "Quality";
export const load = () => call("page/quality");

const range = (estimate) => (estimate ? `${percent(estimate.low)} to ${percent(estimate.high)}` : "not known");

function table(headings, rows) {
  const row = (tag, cells) => element("tr", {}, cells.map((cell) => element(tag, {}, cell)));
  return rows.length > 0 && element("div.scrolls", {}, element("table", {}, row("th", headings), rows.map((cells) => row("td", cells))));
}

// The words give the range: with few verdicts, the best guess alone would mislead.
function estimateWithBar({ sentence, value, low, high }) {
  const bar = element("span");
  Object.assign(bar.style, { left: `${100 * low}%`, width: `${100 * (high - low)}%` });
  const title = `${range({ low, high })}. The best guess is ${percent(value)}.`;
  const [finding, ...advice] = sentence.split(/(?<=\.) /);
  return element("div.estimate", {}, finding, element("div.range", { title }, bar), note(advice.join(" ")));
}

function weeksOf({ weeks }) {
  const names = Object.keys(weeks[0]?.estimates ?? {});
  const rows = weeks.map((week) => [week.start, week.n_judged, ...names.map((name) => range(week.estimates[name]))]);
  return weeks.length > 0 && element("div.weeks", {}, element("h2", {}, "By week"), table(["Week of", "Judged", ...names], rows));
}

function teamOf({ alpha, reviewers }) {
  const agreement = alpha
    ? `They agree at ${alpha.alpha.toFixed(2)} (${alpha.low.toFixed(2)} to ${alpha.high.toFixed(2)}), on the ${alpha.n_texts} that several judged. This is Krippendorff's alpha: 1 is full agreement, and 0 is chance.`
    : "Their agreement is not known yet. With --overlap, a share of the work goes to a second reviewer.";
  return reviewers.length > 0 && element("div.team", {},
    element("h2", {}, "The reviewers"),
    table(["Reviewer", "Verdicts", "Said yes"], reviewers.map(({ reviewer, n, share_yes }) => [reviewer || "unnamed", n, percent(share_yes)])),
    element("p.alpha", {}, agreement));
}

function disagreement(verdicts) {
  const [first] = verdicts;
  const settle = () => judgeInDialog({ bag: first.bag, corrects: first.number, overrules: true }, first, first.code);
  return element("li", {},
    quoted(first.text),
    element("div.row", {}, linkToPerson(first.bag), verdicts.map(verdictTag), element("span.grow"), button("", "Settle", settle)));
}

function codeInFull(figures) {
  const { code, estimates, disagreements, n_disagreements } = figures;
  const section = element("section", {},
    element("h1", { dir: "auto" }, hasSeveralCodes() && `${code}: `, wordingOf(code)),
    estimates.map(estimateWithBar),
    weeksOf(figures),
    teamOf(figures),
    n_disagreements > 0 && element("h2", {}, `${count(n_disagreements, "disagreement")} to settle`),
    element("ol.texts.disagreements", {}, disagreements.map(disagreement)));
  section.dataset.code = code;
  return section;
}

export function show(data) {
  const judge = session.status.judge ?? [], paragraphs = (lines) => lines.map((line) => element("p", {}, line));
  draw("quality-view", [data, judge], () => [
    data.codes.map(codeInFull),
    element("section", { id: "remarks" }, element("h2", {}, "How far to trust this"), paragraphs(data.remarks),
      note("Each range is a 95% interval, and each bar runs from none to all."), data.details.map((line) => note(line))),
    judge.length > 0 && element("section", { id: "judge" }, element("h2", {}, "The language model"), paragraphs(judge)),
  ]);
}

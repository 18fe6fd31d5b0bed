// How good the flags are, and how well the reviewers agree.
import { button, call, count, draw, element, hasSeveralCodes, judgeInDialog, linkToPerson, note, percent, quoted, verdictTag, wordingOf } from "./shared.js";

export const TITLE = "Quality";
export const load = () => call("page/quality");

const range = (estimate) => (estimate ? `${percent(estimate.low)} to ${percent(estimate.high)}` : "not known");

function table(headings, rows) {
  const row = (tag, cells) => element("tr", {}, cells.map((cell) => element(tag, {}, cell)));
  return rows.length > 0 && element("div.scrolls", {}, element("table", {}, row("th", headings), rows.map((cells) => row("td", cells))));
}

// The range comes first: with few verdicts, the best guess alone would mislead.
function estimateWithBar([words, estimate]) {
  const bar = element("span");
  Object.assign(bar.style, { left: `${100 * estimate.low}%`, width: `${100 * (estimate.high - estimate.low)}%` });
  return element("div.estimate", {},
    element("div.row", {}, element("span.grow", {}, words), element("b", {}, range(estimate)), element("span.note", {}, `best guess ${percent(estimate.value)}`)),
    element("div.range", {}, bar));
}

function weeksOf({ weeks }) {
  const names = [...new Set(weeks.flatMap((week) => Object.keys(week.estimates)))];
  const rows = weeks.map((week) => [week.start, week.n_judged, ...names.map((name) => range(week.estimates[name]))]);
  return weeks.length > 0 && element("div.weeks", {}, element("h2", {}, "By week"), table(["Week of", "Judged", ...names], rows));
}

function teamOf({ alpha, reviewers, models }) {
  const agreement = alpha
    ? `Agreement is ${alpha.value.toFixed(2)} (${alpha.low.toFixed(2)} to ${alpha.high.toFixed(2)}), on ${alpha.n} that several judged. This is Krippendorff's alpha: 1 is full agreement, and 0 is chance.`
    : "Agreement is not known, since too little was judged by two reviewers.";
  return [
    element("h2", {}, "The reviewers"),
    table(["Reviewer", "Verdicts", "Said yes"], reviewers.map(({ name, n, share }) => [name || "unnamed", n, percent(share)])),
    element("p.alpha", {}, agreement),
    models.map((sentence) => element("p.judge", {}, sentence)),
  ];
}

function disagreement(verdicts) {
  const [first] = verdicts;
  const settle = () => judgeInDialog({ bag: first.bag, corrects: first.number, overrules: true }, first, first.code);
  return element("li", {},
    quoted(first.text),
    element("div.row", {}, linkToPerson(first.bag), verdicts.map(verdictTag), element("span.grow"), button("", "Settle", settle)));
}

function codeInFull(figures) {
  const { code, estimates, remarks, disagreements, n_disagreements } = figures;
  const section = element("section", {},
    element("h1", { dir: "auto" }, hasSeveralCodes() && `${code}: `, wordingOf(code)),
    Object.entries(estimates).map(estimateWithBar),
    Object.keys(estimates).length > 0 && note("Each range is a 95% interval."),
    remarks.map((remark) => element("p", {}, remark)),
    weeksOf(figures),
    teamOf(figures),
    n_disagreements > 0 && element("h2", {}, `${count(n_disagreements, "disagreement")} to settle`),
    element("ol.texts.disagreements", {}, disagreements.map(disagreement)));
  section.dataset.code = code;
  return section;
}

export function show(data) {
  draw("quality-view", data, () => data.codes.map(codeInFull));
}

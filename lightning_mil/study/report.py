"""The results of a cross-validated study: its tables, its figures and its report."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from lightning_mil.corpus.corpus import Corpus
from lightning_mil.corpus.summary import write_data_summary
from lightning_mil.evaluation.intervals import ScoredBags
from lightning_mil.evaluation.metrics import NAMES
from lightning_mil.reports import figures
from lightning_mil.reports.conclusion import conclusion
from lightning_mil.reports.page import confusion_of, write_page
from lightning_mil.store.outputs import STUDY_TABLES
from lightning_mil.study import trends
from lightning_mil.study.comparisons import Level
from lightning_mil.study.findings import FOUND, TABLES
from lightning_mil.study.quotes import strongest
from lightning_mil.tables.files import replacing, write_json, write_table
from lightning_mil.targets import Target

MOST_PLANNED = 100  # rows in the report
AXES = {"people": "Labelled people in training", "texts": "Mean texts in a bag"}
KINDS = {"measure": "planned tests", "word": "words", "theme": "themes"}
PRINTED = "^(?!n_|lambda|uncorrected_(low|high))"  # the columns of the estimates, for the terminal
Keep = Callable[[str, Any], str]  # saves a figure under a name, and gives its address


class Result(NamedTuple):
    """One target's out-of-fold results."""

    target: Target
    tested: ScoredBags  # by the language alone
    scores: dict[str, float]
    n_people: int
    coverage: float | None  # the share of true values within their intervals
    length_matters: bool


@dataclass(frozen=True)
class Study:
    """One without labels has no results."""

    corpus: Corpus
    results: Sequence[Result]
    tables: Mapping[str, pd.DataFrame]  # by the name of their files
    metrics: Mapping[str, float]
    facts: Mapping[str, Any]  # for the methods section
    cautions: Sequence[str] = ()
    hide_text: bool = False

    def with_codes(self, codes: "Study") -> "Study":
        """Their shares are the first measures, and their formulas the last estimates."""
        tables = {**self.tables, **codes.tables}
        if "estimates" in self.tables and "estimates" in codes.tables:
            both = pd.concat([self.tables["estimates"], tables["estimates"]], ignore_index=True)
            tables["estimates"] = both.astype(dict.fromkeys(both.filter(regex="^n_"), "Int64"))
        tables["measures"] = tables["measures"].merge(self.tables["measures"], "right", "bag")
        metrics, facts = {**self.metrics, **codes.metrics}, {**self.facts, **codes.facts}
        cautions = [*self.cautions, *codes.cautions]
        return replace(self, tables=tables, metrics=metrics, facts=facts, cautions=cautions)

    def write(self, out: Path) -> None:
        drawn: dict[str, bytes] = {}
        sections = [self._section(n, each, drawn) for n, each in enumerate(self.results, 1)]
        shown = ("table", "descriptives", "codes", "agreement")
        tables = {name: self.tables[name] for name in shown if name in self.tables}
        page: dict[str, Any] = {
            name: table.to_dict("records") for name, table in (tables | self._estimates()).items()
        }
        page |= {"sections": sections, "trends": dict(self._trends(drawn)), **self.facts}
        page |= {"hide_text": self.hide_text, "warnings": [*page["warnings"], *self.cautions]}
        for name in set(STUDY_TABLES) - self.tables.keys():  # of an earlier call's questions
            (out / f"{name}.csv").unlink(missing_ok=True)
        for name, table in self.tables.items():
            write_table(out / f"{name}.csv", table)
        write_data_summary(out, self.corpus)
        write_json(out / "metrics.json", self.metrics)
        with replacing(out / "figures") as folder:
            folder.mkdir()
            for name, content in drawn.items():
                (folder / name).write_bytes(content)
        write_page(out / "report.html", "study.html", page)

    def in_brief(self) -> str:
        """For the terminal."""
        lines = [_printed(self.tables["table"])] if self.results else []
        for result in self.results:
            lines.append(f"{conclusion(result.target, result.scores).headline}.")
            for level in self._levels(result.target):
                found = [
                    f"{(tests['q'] < FOUND).sum():,} of {len(tests):,} {name}"
                    for kind, name in KINDS.items()
                    if len(tests := self._tests(result.target, level, kind))
                ]
                counts = ", ".join(found) or "none"
                lines.append(f"  Findings {level} people (q < {FOUND}): {counts}")
            if result.length_matters:
                lines.append(
                    "  The number of texts alone goes with it. Add n_texts to --data.covariates."
                )
        tables = [self.tables.get(name, ()) for name in ("codes", "agreement")]
        tables += [table.filter(regex=PRINTED) for table in self._estimates().values()]
        return "\n".join([*lines, *map(_printed, filter(len, tables))])

    def _estimates(self) -> dict[str, pd.DataFrame]:
        """Those of labels alone, and those that name a code. Each kind has its own columns."""
        if (table := self.tables.get("estimates")) is None:
            return {}
        kinds = table.reindex(columns=["n_drawn"])["n_drawn"].isna()
        return {
            "estimates" if of_labels else "regressions": rows.dropna(axis=1, how="all")
            for of_labels, rows in table.groupby(kinds, sort=False)
        }

    def _trends(self, drawn: dict[str, bytes]) -> Iterator[tuple[str, dict[str, Any]]]:
        points = self.tables.get("trends", pd.DataFrame(columns=["formula"]))
        for number, (formula, rows) in enumerate(points.groupby("formula", sort=False), 1):
            coding = self.facts["coding"]
            figure = drawn[f"trend-{number}.svg"] = figures.svg(
                trends.draw(rows, coding["units"], coding["months"])
            )
            yield formula, rows.iloc[0].to_dict() | {"image": figures.inline(figure)}

    def _rows(self, name: str, target: Target) -> pd.DataFrame:
        table = self.tables.get(name, pd.DataFrame(columns=["target", "label", "q"]))
        return table[table["target"] == target.name]

    def _levels(self, target: Target) -> list[Level]:
        return [level for level in TABLES if (target.name, level) in self.facts["comparisons"]]

    def _tests(self, target: Target, level: Level, kind: str) -> pd.DataFrame:
        return self._rows(TABLES[level][kind], target)

    def _section(self, number: int, result: Result, drawn: dict[str, bytes]) -> dict[str, Any]:
        target, tested, scores = result[:3]
        stem = f"{number}-" + re.sub(r"\W+", "_", target.name)[:40]

        def keep(kind: str, axes: Any) -> str:
            drawn[f"{stem}-{kind}.svg"] = figures.svg(axes)
            return figures.inline(drawn[f"{stem}-{kind}.svg"])

        section: dict[str, Any] = result._asdict() | {
            "conclusion": conclusion(target, scores),
            "confusion": (counts := confusion_of(target, tested)),
            "curves": {},
            "levels": {
                level: {kind: self._findings(target, level, kind, keep) for kind in KINDS}
                for level in self._levels(target)
            },
        }
        for name in ("summary", "subgroups", "coefficients"):
            section[name] = self._rows(name, target).to_dict("records")
        if counts is not None:
            keep("confusion", figures.confusion(counts, target.labels))
        elif not target.labels:
            fit = figures.predicted_against_true(tested.outputs[0, :, 0], tested.truth)
            section["fit"] = keep("fit", fit)
        chance, metric = target.chance(tested.truth), NAMES[target.headline]
        for axis, points in self._rows("curves", target).groupby("axis"):
            if len(points) > 1:
                axes = figures.growth(points, chance, AXES[axis], metric)
                section["curves"][axis] = keep(axis, axes)
        return section

    def _findings(self, target: Target, level: Level, kind: str, keep: Keep) -> dict[str, Any]:
        tests = self._tests(target, level, kind)
        about: dict[str, Any] = {"n_tests": len(tests), "n_found": int((tests["q"] < FOUND).sum())}
        if kind == "measure" and TABLES[level][kind] in self.tables:
            planned = pd.Index(self.facts["planned"])
            about["untested"] = [*planned.difference(tests[kind], sort=False)]
            about["rows"] = tests[:MOST_PLANNED].to_dict("records")
        if not about["n_found"] or (self.hide_text and kind == "word"):
            return about
        shown = strongest(tests, kind)
        about["quoted"] = [*self._with_quotes(target, level, kind, shown)]
        if kind != "measure":
            about["rows"], names = shown.to_dict("records"), shown[kind].str[:46]
            if len(target.labels) > 2:
                names = shown["label"].str[:14] + ": " + names.str[:32]
            axes = figures.ranking([*names], shown["effect"], shown["low"], shown["high"], "Effect")
            axes.axvline(0, color="grey", linestyle=":")
            about["image"] = keep(f"{kind}s" + "-within" * (level == "within"), axes)
        return about

    def _with_quotes(
        self, target: Target, level: Level, kind: str, shown: pd.DataFrame
    ) -> Iterator[dict[str, Any]]:
        """Each quote is in parts, of which every second one is marked."""
        every_quote = self._rows("quotes", target).to_dict("records")
        for test in shown.to_dict("records"):
            keys = {"level": level, "kind": kind, "label": test["label"], "finding": test[kind]}
            quotes = [quote for quote in every_quote if keys.items() <= quote.items()]
            for quote in quotes:
                edges = [0, *map(int, re.findall(r"\d+", quote["marks"])), None]
                quote["parts"] = [quote["quote"][start:end] for start, end in pairwise(edges)]
            if quotes:
                yield test | {"quotes": quotes}


def _printed(table: pd.DataFrame) -> str:
    return str(table.to_string(index=False, float_format="%.3f", na_rep=""))

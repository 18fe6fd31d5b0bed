"""The results of a cross-validated study: its tables, its figures and its report."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from lightning_mil.evaluation.intervals import ScoredBags
from lightning_mil.evaluation.metrics import NAMES
from lightning_mil.reports import figures
from lightning_mil.reports.conclusion import conclusion
from lightning_mil.reports.page import confusion_of, write_page
from lightning_mil.store.outputs import STUDY_TABLES
from lightning_mil.study.comparisons import Level
from lightning_mil.study.findings import FOUND, TABLES
from lightning_mil.study.quotes import strongest
from lightning_mil.tables.files import replacing, write_table
from lightning_mil.targets import Target

MOST_PLANNED = 100  # rows in the report
AXES = {"people": "Labelled people in training", "texts": "Mean texts in a bag"}
KINDS = {"measure": "planned tests", "word": "words", "theme": "themes"}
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
    results: list[Result]
    tables: Mapping[str, pd.DataFrame]  # by the name of their files
    facts: Mapping[str, Any]  # for the methods section
    hide_text: bool

    def write(self, out: Path) -> None:
        drawn: dict[str, bytes] = {}
        sections = [self._section(n, each, drawn) for n, each in enumerate(self.results, 1)]
        for name in set(STUDY_TABLES) - self.tables.keys():  # of an earlier call's questions
            (out / f"{name}.csv").unlink(missing_ok=True)
        for name, table in self.tables.items():
            write_table(out / f"{name}.csv", table)
        with replacing(out / "figures") as folder:
            folder.mkdir()
            for name, content in drawn.items():
                (folder / name).write_bytes(content)
        shown = ("table", "descriptives", "estimates")
        page = {name: self.tables[name].to_dict("records") for name in shown if name in self.tables}
        page |= {"sections": sections, "hide_text": self.hide_text}
        write_page(out / "report.html", "study.html", {**page, **self.facts})

    def in_brief(self) -> str:
        """For the terminal."""
        lines = [self.tables["table"].to_string(index=False, float_format="%.3f")]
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
        if (estimates := self.tables.get("estimates")) is not None:
            estimates = estimates.drop(columns=["n_labelled", "n_unlabelled", "lambda"])
            lines.append(estimates.to_string(index=False, float_format="%.3f"))
        return "\n".join(lines)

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
            planned = self.tables["measures"].columns[1 : -self.facts["n_themes"]]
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

"""The results of a cross-validated study: its tables, its figures and its report."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from lightning_mil.evaluation.intervals import ScoredBags
from lightning_mil.evaluation.metrics import NAMES
from lightning_mil.io.files import replacing, write_table
from lightning_mil.reports import figures
from lightning_mil.reports.conclusion import conclusion
from lightning_mil.reports.page import confusion_of, write_page
from lightning_mil.study.findings import FOUND
from lightning_mil.study.themes import Themes
from lightning_mil.targets import Target

FINDINGS_TO_DRAW, THEMES_TO_QUOTE = 16, 6
AXES = {"people": "Labelled people in training", "texts": "Mean texts in a bag"}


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
    themes: Themes
    facts: Mapping[str, Any]  # for the methods paragraph
    hide_text: bool

    def write(self, out: Path) -> None:
        drawn: dict[str, bytes] = {}
        sections = [self._section(n, each, drawn) for n, each in enumerate(self.results, 1)]
        tables = {**self.tables, "table": self.headline, "confusion": self._confusion()}
        for name, table in tables.items():
            write_table(out / f"{name}.csv", table)
        with replacing(out / "figures") as folder:
            folder.mkdir()
            for name, content in drawn.items():
                (folder / name).write_bytes(content)
        page = {"sections": sections, "rows": self.headline.to_dict("records"), **self.facts}
        write_page(out / "report.html", "study.html", page | {"hide_text": self.hide_text})

    @property
    def headline(self) -> pd.DataFrame:
        """The table for a paper: each target's gain over each baseline."""
        rows = []
        for target, tested, scores, n_people, *_ in self.results:
            metric = target.headline
            language = scores.get(f"language_{metric}", scores[metric])
            of_language = "tfidf" if "gain_over_tfidf" in scores else "majority"
            for against, ours in ((of_language, language), ("controls", scores[metric])):
                if (key := f"gain_over_{against}") in scores:
                    rows.append(
                        {"target": target.name, "n": len(tested.truth), "n_people": n_people}
                        | {"metric": metric, "against": against}
                        | {"baseline": scores[f"{against}_{metric}"], "model": ours}
                        | {
                            "gain": scores[key],
                            "low": scores[f"{key}_low"],
                            "high": scores[f"{key}_high"],
                        }
                    )
        return pd.DataFrame(rows)

    def _confusion(self) -> pd.DataFrame:
        rows = [
            (target.name, target.labels[true], target.labels[predicted], count)
            for target, tested, *_ in self.results
            if (counts := confusion_of(target, tested)) is not None
            for (true, predicted), count in np.ndenumerate(counts)
        ]
        return pd.DataFrame(rows, columns=["target", "truth", "prediction", "n_bags"])

    def _section(self, number: int, result: Result, drawn: dict[str, bytes]) -> dict[str, Any]:
        target, tested, scores = result[:3]
        stem = f"{number}-" + re.sub(r"\W+", "_", target.name)[:40]

        def keep(kind: str, axes: Any) -> str:
            drawn[f"{stem}-{kind}.svg"] = figures.svg(axes)
            return figures.inline(drawn[f"{stem}-{kind}.svg"])

        def own(name: str) -> pd.DataFrame:
            table = self.tables.get(name)
            return pd.DataFrame() if table is None else table[table["target"] == target.name]

        section: dict[str, Any] = result._asdict() | {
            "conclusion": conclusion(target, scores),
            "confusion": (counts := confusion_of(target, tested)),
            "summary": own("summary").to_dict("records"),
            "subgroups": own("subgroups").to_dict("records"),
            "curves": {},
        }
        if counts is not None:
            keep("confusion", figures.confusion(counts, target.labels))
        elif not target.labels:
            section["fit"] = keep(
                "fit", figures.predicted_against_true(tested.outputs[0, :, 0], tested.truth)
            )
        for axis, points in own("curves").groupby("axis"):
            if len(points) > 1:
                axes = figures.growth(
                    points, target.chance(tested.truth), AXES[axis], NAMES[target.headline]
                )
                section["curves"][axis] = keep(axis, axes)
        for kind in ("word", "theme"):
            section[f"{kind}s"] = self._findings(target, own(f"{kind}s"), kind, keep)
        return section

    def _findings(
        self, target: Target, tests: pd.DataFrame, kind: str, keep: Any
    ) -> dict[str, Any]:
        if len(target.labels) == 2:
            tests = tests[tests["label"] == target.labels[1]]
        found = tests[tests["q"] < FOUND]
        about = {"n_tests": len(tests), "n_found": len(found), "n_people": tests["n_people"].max()}
        if found.empty or (self.hide_text and kind == "word"):
            return about
        # The strongest on each side, so that one class does not fill the figure.
        sides = found.groupby([found["label"], found["effect"] > 0])
        shown = found.iloc[
            np.argsort(sides.cumcount().to_numpy(), kind="stable")[:FINDINGS_TO_DRAW]
        ]
        shown = shown.sort_values(["label", "effect"], ascending=[True, False])
        names = shown[kind].str[:46]
        if len(target.labels) > 2:
            names = shown["label"].str[:14] + ": " + names.str[:32]
        axes = figures.ranking(
            names.tolist(), shown["effect"], shown["low"], shown["high"], "Effect"
        )
        axes.axvline(0, color="grey", linestyle=":")
        about["image"] = keep(f"{kind}s", axes)
        if kind == "theme":
            quoted = found.drop_duplicates("theme")[:THEMES_TO_QUOTE].to_dict("records")
            examples = dict(zip(self.themes.names, self.themes.examples, strict=True))
            about["quoted"] = [row | {"examples": examples[row["theme"]]} for row in quoted]
        return about

"""A study's tables about language: measures, tests between and within people, and quotes."""

from collections import Counter
from dataclasses import replace
from typing import Any, get_args

import numpy as np
import pandas as pd

from lightning_mil.bags import BagSet
from lightning_mil.corpus.embedding import bags_for
from lightning_mil.data.view import DataView
from lightning_mil.study import quotes
from lightning_mil.study.comparisons import Level, compare
from lightning_mil.study.describing import coefficients, descriptives, labels_and_covariates
from lightning_mil.study.findings import TABLES, open_search, planned_tests
from lightning_mil.study.measures import Measure, as_table, measure
from lightning_mil.study.questions import Questions
from lightning_mil.study.sampling import Sampling
from lightning_mil.study.themes import find_themes


class Language:
    def __init__(
        self, view: DataView, questions: Questions, sampling: Sampling, hide_text: bool
    ) -> None:
        self.view, self.questions, self.sampling = view, questions, sampling
        self.bags, self.targets, self.hide_text = view.all_bags, view.split.targets, hide_text
        self.themes = find_themes(self.bags, view.source.seed, hide_text)
        self.shows_texts = self.bags.texts is not None and not hide_text
        self.typical = quotes.typical_sentences(self.themes, self.bags) if self.shows_texts else {}
        self.measures = measure(questions, view.encoder, self.bags)
        sides = [*zip(self.targets, self.targets.labelled(self.bags), strict=True)]
        each = (compare(*side, sampling, level) for level in get_args(Level) for side in sides)
        self.comparisons = [*filter(None, each)]

    def tables(self) -> dict[str, pd.DataFrame]:
        """By the names of their files."""
        variables = labels_and_covariates(self.targets, self.bags)
        tables = {"descriptives": descriptives(variables, self.bags, self.sampling)}
        between = [each for each in self.comparisons if each.level == "between"]
        if self.bags.covariates and between:
            tables["coefficients"] = pd.concat(map(coefficients, between), ignore_index=True)
        tables |= self._tests("between") | {"measures": self._everyones_measures()}
        if len(between) < len(self.comparisons):
            tables |= self._tests("within")
        if self.shows_texts:
            tables["quotes"] = self._quote(tables)
        return tables

    def _tests(self, level: Level) -> dict[str, pd.DataFrame]:
        comparisons = [each for each in self.comparisons if each.level == level]
        words, themes = open_search(comparisons, self.themes)
        tests = {"word": words.assign(word="") if self.hide_text else words}
        tests["theme"] = themes.assign(
            example="", typical=[self.typical.get(name, "") for name in themes["theme"]]
        )
        if self.measures:
            tests["measure"] = planned_tests(comparisons, as_table(self.measures, len(self.bags)))
        return {TABLES[level][kind]: table for kind, table in tests.items()}

    def _quote(self, tables: dict[str, pd.DataFrame]) -> pd.DataFrame:
        """It also gives each test of a theme its example."""
        rows = self.view.split.corpus.instances["row"].to_numpy()
        found: list[dict[str, Any]] = []
        for comparison in self.comparisons:
            quoter = quotes.Quoter(comparison, self.themes, self.measures, rows)
            names = TABLES[comparison.level]
            for kind in (kind for kind in names if names[kind] in tables):
                found += quoter.quotes(tables[names[kind]], kind)
            themes = tables[names["theme"]]
            for place, test in themes[themes["target"] == comparison.target.name].iterrows():
                themes.loc[place, "example"] = quoter.example_of_theme(test.to_dict())
        return pd.DataFrame(found, columns=quotes.COLUMNS)

    def _everyones_measures(self) -> pd.DataFrame:
        """The unlabelled bags are embedded for this only if the user has asked something."""
        corpus, view = self.view.source.corpus, self.view
        parts = [self._scores(self.bags, self.measures, self.themes.of_texts)]
        others = np.flatnonzero(~corpus.bags["bag"].isin(self.bags.ids))
        if len(others) and self.questions.are_asked:
            rest, cache_dir = replace(corpus, notes=Counter()), view.source.embedding.cache_dir
            bags = bags_for(view.schema, view.encoder, rest.subset(others), cache_dir, None)
            measures = measure(self.questions, view.encoder, bags)
            parts.append(self._scores(bags, measures, self.themes.assign(bags)[0]))
        table = pd.concat(parts)
        in_order = corpus.bags["bag"][corpus.bags["bag"].isin(table.index)]
        return table.loc[in_order].rename_axis("bag").reset_index()

    def _scores(self, bags: BagSet, measures: list[Measure], themes: np.ndarray) -> pd.DataFrame:
        columns = [as_table(measures, len(bags)), self.themes.shares(bags, themes)]
        return pd.concat(columns, axis=1).set_axis(bags.ids)

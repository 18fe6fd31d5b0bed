"""Simulated reviews, in which the public labels of texts play the reviewer."""

import pickle
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd
from common import forum, toxic

from lightning_mil.data import TableDataModule
from lightning_mil.recipes.parser import RecipeParser
from lightning_mil.verdicts.codebook import ONLY_CODE, Codebook
from lightning_mil.verdicts.finding import TextIndex
from lightning_mil.verdicts.judged import JudgedTexts
from lightning_mil.verdicts.loop import ReviewLoop
from lightning_mil.verdicts.pool import Pool
from lightning_mil.verdicts.sample import Sample
from lightning_mil.verdicts.scorer import FeatureSpace

STRATEGIES = Path(__file__).with_name("strategies.yaml")
ABUSE = {
    "abusive": "An abusive, rude or insulting message",
    "sexual_harassment": "An unwanted sexual remark or request",
    "sexist": "A sexist slur or a remark that demeans women",
}
THREE_STRATEGIES = ("self_need", "elicit_pref", "uv_part")  # in 21%, 8% and 3% of the turns
MOST_TESTED = 1000
# The data set, the codes, the verdicts on texts after which the model is fitted, and on people.
SCENARIOS = {
    "CaSiNo": ("CaSiNo", THREE_STRATEGIES, (30, 70, 130, 200, 300, 400), 60),
    "CaSiNo, growing": ("CaSiNo", THREE_STRATEGIES, (30, 70, 130, 200, 300, 400), 60),
    "CaSiNo, errors by group": ("CaSiNo", THREE_STRATEGIES, (30, 70, 130, 200, 300, 400), 60),
    "abuse": ("abuse", tuple(ABUSE), (30, 70, 130, 200, 300, 400), 60),
    "Toxic-5": ("Toxic-5", (ONLY_CODE,), (20, 40, 80, 120, 160, 200), 0),
    "forum": ("forum", (ONLY_CODE,), (20, 40, 80, 120, 160, 200), 0),
}
GROWS_AFTER = 200  # verdicts


class World:
    """One data set, with its features. ``table`` has a row for each text, with its true codes."""

    def __init__(self, name, folder):
        self.name = name
        if name == "CaSiNo":
            table = pd.read_parquet(folder / "casino/strategies.parquet")
            table = table.merge(pd.read_csv(folder / "casino/people.csv").drop(columns="dialogue"))
            description, self.n_pooled = STRATEGIES, 600
            self.data = TableDataModule(
                table[["bag", "id", "text", "person"]], id="id", group="person"
            )
        elif name == "abuse":
            votes = pd.read_csv(folder / "abuse/verdicts.csv").groupby("id")[[*ABUSE]].mean()
            table = pd.read_parquet(folder / "abuse/turns.parquet").join(votes >= 0.5, "id")
            description, self.n_pooled = ABUSE, 3 * table["bag"].nunique() // 4
            self.data = TableDataModule(table[["bag", "id", "text"]], id="id")
        else:
            arguments, description, self.n_pooled = {
                "Toxic-5": (
                    [*toxic(folder), "--data.bags_seed=0"],
                    "A rude, insulting or hateful comment",
                    200,
                ),
                "forum": (
                    [*forum(folder), "--data.witness=hate"],
                    "Hateful attacks on people",
                    1500,
                ),
            }[name]
            self.data = RecipeParser(arguments).recipe().data
        self.codebook = Codebook.from_description(description)
        if self.codebook.is_named:
            self.data = self.data.with_options(may_lack_labels=True)
        view, self.corpus = self.data.view(), self.data.corpus
        if self.codebook.is_named:
            self.table = table.set_index(table["id"].astype(str)).loc[self.corpus.instances["id"]]
        else:
            self.table = self.corpus.instances[["witness"]].set_axis([ONLY_CODE], axis=1)
        self.truth = {code: self.table[code].to_numpy(bool) for code in self.codebook}
        self.bags = view.with_features(self.corpus, self.corpus.as_bags())
        self.vectors = {
            code: view.encoder.embed([self.codebook.wording(code)])[0][0] for code in self.codebook
        }

    def people(self, seed):
        """The bags of the pool, and those of other people to test on."""
        groups = pd.factorize(self.bags.groups)[0]
        ranks = np.random.default_rng(seed).permutation(groups.max() + 1)[groups]
        order = np.argsort(ranks, kind="stable")
        is_pooled = ranks[order] < ranks[order[self.n_pooled]]
        return order[is_pooled], order[~is_pooled][:MOST_TESTED]

    def truth_of_people(self, code):
        return np.bincount(self.corpus.owners, self.truth[code]) > 0

    def judged(self, people, codes=None, bags=None):
        """A table of these people's texts, in that order, without verdicts."""
        corpus, bags = self.corpus.subset(people), (bags or self.bags).subset(people)
        rows = np.arange(len(bags.rows))
        instances = corpus.instances.assign(position=rows, id=bags.rows.astype(str))
        codebook = Codebook({code: self.codebook[code] for code in codes or self.codebook})
        spaces = {
            code: FeatureSpace.from_bags(bags.in_passages, True, self.vectors[code])
            for code in codebook
        }
        index = TextIndex(replace(corpus, instances=instances))
        return JudgedTexts(index, codebook, spaces, Pool.from_bags(bags, rows))

    @cached_property
    def blurred_for_women(self):
        """The bags, with the features of half of the women's passages shuffled among them."""
        passages, random = self.bags.in_passages, np.random.default_rng(0)
        is_woman = self.table["gender"].to_numpy()[self.bags.offsets[:-1]] == "female"
        rows = passages.rows[is_woman[passages.owners] & (random.random(len(passages.rows)) < 0.5)]
        feature_rows = self.bags.feature_rows.copy()
        feature_rows[rows] = feature_rows[random.permutation(rows)]
        return replace(self.bags, feature_rows=feature_rows)


def answered(loop, said, n, n_people=0):
    """The loop after one table of ``suggest``. ``said`` has each code's answers on all texts."""
    pool, verdicts = loop.judged.blank, [*loop.judged.verdicts]
    for question in loop.next_questions(n + n_people, n_people=n_people):
        rows = (pool.bags if question.is_person else pool.texts).subset(np.array([question.place]))
        for code in question.codes:
            answer = "yes" if said[code][rows.rows].any() else "no"
            verdicts.append(loop.verdict_on(question, code, answer))
    return loop.with_verdicts(verdicts).refitted()


@dataclass
class FinishedReview:
    """What the benchmarks need of it. Each dict is by code."""

    rows: np.ndarray  # of the world's table, for each text of the pool
    people: np.ndarray  # the world's bags, for each bag of the pool
    samples: dict[str, Sample]
    samples_of_people: dict[str, Sample]
    text_logits: dict[str, np.ndarray]
    text_flags: dict[str, np.ndarray]
    bag_flags: dict[str, np.ndarray]
    verdicts: list


def simulated_review(world, scenario, seed, work):
    """It is kept under ``work``, so that several benchmarks can share it."""
    if (file := work / "reviews" / f"{scenario}-{seed}.pickle").exists():
        return pickle.loads(file.read_bytes())
    (_, codes, fits, n_people), people = SCENARIOS[scenario], world.people(seed)[0]
    bags, first = world.blurred_for_women if "group" in scenario else None, people
    if "growing" in scenario:  # by people who have the first code about twice as often
        shares = world.bags.sums(1.0 * world.truth[codes[0]]) / world.bags.sizes
        noise = np.random.default_rng(seed).normal(0, 0.3, len(people))
        people = people[np.argsort(shares[people] + noise)]
        first = people[: len(people) // 2]
    loop = ReviewLoop.fit(world.judged(first, codes, bags), seed)
    for n_before, n_after in zip((0, *fits), fits, strict=False):
        if n_before == GROWS_AFTER and first is not people:
            grown = world.judged(people, codes, bags).with_verdicts(loop.judged.verdicts)
            loop = ReviewLoop.fit(grown, seed)
        loop = answered(
            loop, world.truth, n_after - n_before, n_people // 4 * (n_before >= fits[1])
        )
    scorers = loop.scorers
    review = FinishedReview(
        loop.judged.blank.bags.rows,
        people,
        {code: loop.sample(code) for code in codes},
        {code: loop.sample_of_people(code) for code in codes},
        {code: scorers[code].text_logits for code in codes},
        {code: scorers[code].held_out_text_flags for code in codes},
        {code: scorers[code].held_out_bag_flags for code in codes},
        [*loop.judged.verdicts],
    )
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(pickle.dumps(review))
    return review

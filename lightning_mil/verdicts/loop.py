"""The loop of a review: a model draws the questions, and their answers train and test it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice, takewhile
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from lightning_mil.evaluation.clusters import crossed
from lightning_mil.verdicts.choosing import (
    catch_up,
    draw_rows,
    without_floods,
    worth_of_people,
    worth_of_texts,
)
from lightning_mil.verdicts.draws import Draw
from lightning_mil.verdicts.judged import JudgedTexts
from lightning_mil.verdicts.learning import FittedScorers
from lightning_mil.verdicts.population import Population
from lightning_mil.verdicts.ranking import ranked_people, ranked_texts
from lightning_mil.verdicts.sample import Sample
from lightning_mil.verdicts.summary import WIDTH, Summary, metrics_of
from lightning_mil.verdicts.verdict import Answer, Verdict

TEXTS_BEFORE_PEOPLE, TEXTS_BETWEEN_PEOPLE = 40, 9
SUREST_OF_A_PERSON = (0.03, 0.95)  # small errors on their many texts add up


class Question(NamedTuple):
    place: int  # of the text in the pools or, for a person, of their bag
    is_person: bool
    codes: tuple[str, ...]  # those that are still to be answered
    draw: Draw | None = None


@dataclass(frozen=True, eq=False)
class ReviewLoop:
    """It never changes, so any thread may use it. Only ``fit`` and ``refitted`` are slow."""

    judged: JudgedTexts
    seed: int
    texts: Population
    people: Population
    scorers: dict[str, FittedScorers]  # of the verdicts at the last fit
    worth_of_texts: np.ndarray
    worth_of_people: np.ndarray

    @classmethod
    def fit(
        cls, judged: JudgedTexts, seed: int = 0, earlier_pools: Sequence[np.ndarray] = ()
    ) -> "ReviewLoop":
        """``earlier_pools`` are masks of texts, among which alone a review may have drawn."""
        pool, rows = judged.blank, judged.corpus.instances.iloc[judged.index.offsets[:-1]]
        # New rows come at an end of the table, or have the latest times or the highest ids.
        ranks = [judged.index.positions, *(rows[name] for name in rows.filter(["time", "id"]))]
        ranks = [pd.to_numeric(each, errors="coerce") for each in ranks]
        orders = [np.argsort(np.asarray(each, float), kind="stable") for each in ranks]
        # The same words may mean something else in another thread.
        kinds = crossed(
            pool.originals, *(rows[name].to_numpy() for name in rows.filter(["thread"]))
        )
        originals = np.unique(kinds, return_index=True)[1][kinds]
        texts = Population(pool.texts.bag_keys, originals, orders, earlier_pools)
        people = Population(
            pool.bags.bag_keys,
            np.arange(len(pool.bags)),
            [pd.unique(pool.owners[order]) for order in orders],
            [mask[pool.first_texts] for mask in earlier_pools],
        )
        return cls(judged, seed, texts, people, {}, np.zeros(0), np.zeros(0)).refitted()

    def refitted(self) -> "ReviewLoop":
        judged, code = self.judged, next(iter(self.judged.codebook))
        loop = replace(self, scorers=judged.fit())
        of_texts = sum(map(worth_of_texts, loop.scorers.values()))
        of_texts = without_floods(judged.blank, judged.spaces[code], np.asarray(of_texts))
        of_people = sum(worth_of_people(*loop._predicted_people(code)) for code in loop.scorers)
        return replace(
            loop,
            worth_of_texts=of_texts * catch_up(loop.sample(code).draws_by_row),
            worth_of_people=of_people * catch_up(loop.sample_of_people(code).draws_by_row),
        )

    def with_verdicts(self, verdicts: Iterable[Verdict]) -> "ReviewLoop":
        """With these in place of its own, and the same model."""
        return replace(self, judged=self.judged.with_verdicts(verdicts))

    def next_questions(
        self,
        n: int = 1,
        reviewer: str = "",
        open_questions: Iterable[Question] = (),
        overlap: float = 0.0,
        n_people: int | None = None,
    ) -> list[Question]:
        """``n`` of them, or as many as are left.

        Args:
            n: The first ones are a fair sample too, should the others get no answer.
            reviewer: Who will answer.
            open_questions: Those that anybody is now being asked.
            overlap: The share of questions that go to a second reviewer as well.
            n_people: How many are about whole people. By default one in ten, once there is a model.
        """
        open_questions = [*open_questions]
        questions = [*islice(self._second_opinions(reviewer, overlap, open_questions), n)]
        if n_people is None:
            n_people = self._people_due(n - len(questions), open_questions)
        people = [*islice(self._drawn(True, open_questions), n_people)]
        n_texts = max(n - len(questions) - len(people), 0)
        return [*questions, *islice(self._drawn(False, open_questions), n_texts), *people]

    def verdict_on(self, question: Question, code: str, answer: Answer, **fields: Any) -> Verdict:
        verdict_on = self.judged.verdict_on_bag if question.is_person else self.judged.verdict_on
        return verdict_on(question.place, code, answer, draw=question.draw, **fields)

    def ranked_people(self, code: str | None = None) -> pd.DataFrame:
        """The riskiest first, each under their top code. Reviewers' answers stand over scores."""
        codes = self.scorers if code is None else [code]
        return ranked_people({c: (self.scorers[c], self.judged.pools[c]) for c in codes})

    def ranked_texts(self, bag: int, code: str) -> pd.DataFrame:
        """Those with a yes first, and those with a no last."""
        return ranked_texts(self.scorers[code], self.judged.pools[code], bag)

    def sample(self, code: str) -> Sample:
        scorers = self.scorers[code]
        predictions = scorers.chance_of_yes(scorers.held_out_text_logits)
        return Sample.from_verdicts(self.texts, self._by_code[False, code], predictions)

    def sample_of_people(self, code: str) -> Sample:
        pool, placed = self.judged.pools[code], self._by_code[True, code]
        if (pool.verdicts >= 0).all():  # which answers for everyone, so it favours nobody
            has_yes = np.bincount(pool.owners, pool.verdicts > 0.5) > 0
            placed = placed + [
                (bag, self.judged.verdict_on_bag(bag, code, "yes" if has_yes[bag] else "no"))
                for bag in np.flatnonzero(pool.bag_verdicts < 0).tolist()
            ]
        return Sample.from_verdicts(self.people, placed, self._predicted_people(code)[0])

    def summary(self, width: float = WIDTH) -> Summary:
        """It says how many more verdicts would narrow each interval to ``width``."""
        metrics: dict[str, float] = {}
        for code, scorers in self.scorers.items():
            verdicts = [each for each in self.judged.verdicts if each.code == code]
            samples = self.sample(code), self.sample_of_people(code)
            found = metrics_of(scorers, self.judged.pools[code], verdicts, *samples)
            metrics |= {self.judged.codebook.keyed(code, key): found[key] for key in found}
        return Summary(metrics, width)

    def _predicted_people(self, code: str) -> tuple[np.ndarray, np.ndarray]:
        """Each one's probability, given the answers on their texts too; and the model's flag."""
        scorers, pool = self.scorers[code], self.judged.pools[code]
        has_yes = np.bincount(pool.owners, pool.verdicts > 0.5) > 0
        probabilities = np.maximum(scorers.chance_of_yes(scorers.held_out_logits), has_yes)
        return probabilities.clip(*SUREST_OF_A_PERSON), scorers.held_out_bag_flags

    @cached_property
    def _placed(self) -> list[tuple[int, Verdict]]:
        """People's verdicts, each with its place, or with -1 if this table lacks its subject."""
        verdicts = [each for each in self.judged.verdicts if not each.is_model_labelled]
        places = map(self.judged.place_of, verdicts)
        return [(-1 if p is None else p, v) for p, v in zip(places, verdicts, strict=True)]

    @cached_property
    def _by_code(self) -> dict[tuple[bool, str], list[tuple[int, Verdict]]]:
        """By whether they are on a person, and by code."""
        placed = defaultdict(list)
        for place, verdict in self._placed:
            placed[verdict.text_id is None, verdict.code].append((place, verdict))
        return placed

    def _drawn(self, is_person: bool, open_questions: list[Question]) -> Iterator[Question]:
        population, codes = self.people if is_person else self.texts, [*self.judged.codebook]
        on_screen = [each for each in open_questions if each.is_person == is_person]
        answered = defaultdict(set, {population.originals[q.place]: {*codes} for q in on_screen})
        rounds = [each.draw.round for each in on_screen if each.draw]
        for place, verdict in self._placed:
            if (verdict.text_id is None) == is_person:
                rounds += [verdict.draw.round] if verdict.draw else []
                answered[population.originals[place] if place >= 0 else -1].add(verdict.code)
        answered.pop(-1, None)
        first_round = max(max(rounds, default=-1) + 1, len(answered))
        draws = draw_rows(
            self.worth_of_people if is_person else self.worth_of_texts,
            population.originals,
            np.zeros(len(population), int) if is_person else self.judged.blank.owners,
            np.array([row for row in answered if len(answered[row]) == len(codes)], int),
            np.random.default_rng([self.seed, first_round, is_person]),
        )
        for round_, (row, chance) in enumerate(draws, first_round):
            unanswered = (c for c in codes if c not in answered[population.originals[row]])
            yield Question(row, is_person, tuple(unanswered), population.draw(chance, round_))

    def _second_opinions(
        self, reviewer: str, overlap: float, open_questions: list[Question]
    ) -> Iterator[Question]:
        """They go by a question's round alone, so that the agreement is of a fair sample."""
        answers = defaultdict(list)
        for place, verdict in self._placed if overlap else ():
            if place >= 0:
                answers[place, verdict.text_id is None].append(verdict)
        for question in open_questions:
            answers.pop((question.place, question.is_person), None)
        for (place, is_person), verdicts in answers.items():
            draw, reviewers = verdicts[0].draw, {each.reviewer for each in verdicts}
            codes = tuple(each.code for each in verdicts if each.is_decided and not each.settles)
            is_due = draw and int((draw.round + 1) * overlap) > int(draw.round * overlap)
            if is_due and codes and len(reviewers) == 1 and reviewer not in reviewers:
                yield Question(place, is_person, codes, draw)

    def _people_due(self, n: int, open_questions: list[Question]) -> int:
        """Among the next ``n`` questions."""
        asked = dict.fromkeys(verdict.subject for _, verdict in self._placed)
        has_model = any(each.pool.n_yes and each.pool.n_no for each in self.scorers.values())
        if not has_model or len(asked) < TEXTS_BEFORE_PEOPLE or len(self.people) == len(self.texts):
            return 0
        are_texts = [id_ is not None for _, id_, _ in asked]
        are_texts += [not each.is_person for each in open_questions]
        n_since = min(len([*takewhile(bool, reversed(are_texts))]), TEXTS_BETWEEN_PEOPLE)
        return (n_since + n) // (TEXTS_BETWEEN_PEOPLE + 1)

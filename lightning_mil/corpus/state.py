"""A table with the people of a monitor's state, and the verdicts of its log."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from lightning_mil.alerts.goal import AlertGoal
from lightning_mil.alerts.sample import UNJUDGED, JudgedPeople
from lightning_mil.corpus.corpus import Corpus
from lightning_mil.corpus.groups import has_ids
from lightning_mil.corpus.source import DEPENDENTS
from lightning_mil.corpus.splits import SplitCorpus
from lightning_mil.corpus.stream import Stream
from lightning_mil.corpus.table import TableSource
from lightning_mil.errors import InputError
from lightning_mil.tables.folders import files_of
from lightning_mil.targets import Target
from lightning_mil.verdicts.answers import require_same_wording, targets_of_codes
from lightning_mil.verdicts.codebook import Codebook
from lightning_mil.verdicts.verdict import Verdict

OF_THE_SPLIT = [option for option, derived in DEPENDENTS.items() if "split" in derived]
OF_JUDGING = ["bag", "code", "answer", "was_alerted", "chance", "weight"]
PRESUMED_FOR_EACH_JUDGED = 3


class StateSource(TableSource):
    """The table keeps its own split. The state's people are added to the training bags."""

    _table: TableSource  # the same source without the state

    @cached_property
    def stream(self) -> Stream:
        from lightning_mil.alerts.queue.reading import read_state

        assert self.state is not None
        return Stream.from_state(read_state(self.state))

    @property
    def has_verdicts(self) -> bool:
        return self.state is not None or super().has_verdicts

    def sources(self) -> list[Path]:
        return [*super().sources(), *files_of(self.state)]

    @cached_property
    def corpus(self) -> Corpus:
        if self.state is None:
            return super().corpus
        if self.covariates:
            raise InputError("A state holds no covariates. Leave out --data.covariates.")
        self._table = self.with_options(state=None)
        if self.path is None or not has_ids(self._table.corpus):
            raise InputError("--data.state needs the first table too, with its --data.bag.")
        return self.stream.added_to(self._table.corpus)

    @cached_property
    def split(self) -> SplitCorpus:
        if self.state is None:
            return super().split
        whole, first, truth = self.corpus, self._first, self._truth()
        corpus = whole.subset(pd.Index(whole.bags["bag"]).get_indexer(truth.index))
        # The table's split has its labels recoded, and its groups linked.
        known = first.corpus.bags.assign(split_name=first.splits).set_index("bag", drop=False)
        bags = known.reindex(truth.index).reset_index(drop=True).fillna(corpus.bags)
        of_group = known.groupby("group")["split_name"].first()
        splits = bags.pop("split_name").fillna(bags["group"].map(of_group)).fillna("train")
        values = truth.to_numpy(first.truth.dtype).reshape(-1, *first.truth.shape[1:])
        corpus = replace(corpus, bags=bags)
        return type(first)(corpus, first.targets, values, splits.to_numpy(object))

    @cached_property
    def given_verdicts(self) -> list[Verdict]:
        if self.state is None:
            return super().given_verdicts
        names, places = self._first.targets.names, self._places
        codes = {names.index(n): code for code, n in targets_of_codes(self.codebook, names).items()}
        for code in {each.code for each in self.stream.verdicts if places[each.code] not in codes}:
            raise InputError(f"The state has verdicts on {code!r}. Add it to --model.description.")
        of_state = [replace(each, code=codes[places[each.code]]) for each in self.stream.verdicts]
        if not self.reworded:
            require_same_wording(of_state, self.codebook)
        of_table = self._table.given_verdicts
        erased = self.stream.erased({each.bag for each in of_table})
        return [each for each in of_table if each.bag not in erased] + of_state

    @property
    def hashes(self) -> dict[str, str]:
        """For a run's identity: of the table alone, and of how the state's people were judged."""
        people = pd.util.hash_pandas_object(self.stream.people[OF_JUDGING], index=False).sum()
        return {"data.table": self._table.corpus.fingerprint, "data.state": str(people)}

    def codebook_for(self, description: Any) -> Codebook:
        """Without a description, the harms of several labels are codes without sentences."""
        if self.state is None or description is not None or len(self.outcomes) == 1:
            return super().codebook_for(description)
        return Codebook(dict.fromkeys(self.stream.labels, ()))

    def samples(self) -> dict[str, tuple[Corpus, JudgedPeople]]:
        """By target: the stream's people, and how each came to be judged."""
        split, whole, samples = self.split, self.corpus, {}
        for code, place in self._places.items():
            if (people := self.stream.people_of(code)).empty:
                continue
            answers = people["answer"].map({"yes": 1, "no": 0})
            if split.has_labels:  # the table may have the label of one whom nobody judged
                first, sought = self._first, self._sought(code, split.targets[place])
                labels = pd.DataFrame(first.truth, first.corpus.bags["bag"])[place].dropna()
                answers = answers.fillna((labels == sought) * 1)
            facts = (people[name].to_numpy() for name in ("was_alerted", "chance", "weight"))
            samples[split.targets.names[place]] = (
                whole.subset(pd.Index(whole.bags["bag"]).get_indexer(people.index)),
                JudgedPeople(answers.fillna(UNJUDGED).to_numpy(int), *facts),
            )
        return samples

    def check_goals(self, goals: dict[str, AlertGoal]) -> None:
        """Verdicts on one class say nothing of the alerts on another."""
        for code, place in self._places.items():
            target = self.split.targets[place]
            goal, sought = goals.get(target.name), self._sought(code, target)
            if goal and goal.class_in(target) != sought:
                raise InputError(
                    f"The state's verdicts are about {target.labels[sought]!r}. Give that in "
                    "--alert.label."
                )

    @property
    def _first(self) -> SplitCorpus:
        """The table's own split."""
        _ = self.corpus  # which reads the table
        options = {name: getattr(self, name) for name in OF_THE_SPLIT}
        self._table = self._table.with_options(**options)
        return self._table.split

    @property
    def _places(self) -> dict[str, int]:
        """That of each of the state's codes among the targets. A judged one must have one."""
        names = self._first.targets.names
        found = targets_of_codes(Codebook(dict.fromkeys(self.stream.labels, ())), names)
        for code in {each.code for each in self.stream.verdicts} - found.keys():
            raise InputError(
                f"The state has verdicts on {code!r}, which is none of {names}. Name it in "
                "--model.description or --data.label."
            )
        return {code: names.index(name) for code, name in found.items()}

    def _sought(self, code: str, target: Target) -> int:
        if not self._first.has_labels:
            return 1
        try:
            return AlertGoal(self.stream.labels[code]).class_in(target)
        except InputError:
            raise InputError(
                f"The state's verdicts are about {self.stream.labels[code]!r}, which is none of "
                f"the table's classes {[*target.labels]}. Rename them with --data.classes."
            ) from None

    def _truth(self) -> pd.DataFrame:
        """A row for each bag of the split, and a column for each target."""
        first = self._first
        truth = pd.DataFrame(first.truth, first.corpus.bags["bag"], dtype=float)
        truth = truth.reindex(truth.index.union(self.stream.people["bag"].unique(), sort=False))
        truth = truth[truth.index.isin(self.corpus.bags["bag"])].rename_axis(None)
        if not first.has_labels:
            return truth.fillna(0)
        for code, place in self._places.items():
            truth[place] = self._with_verdicts(truth[place], code, first.targets[place])
        return truth.dropna(how="all")

    def _with_verdicts(self, labels: pd.Series, code: str, target: Target) -> pd.Series:
        """Each person's class. Of more than two classes, a no names none.

        The judged are mostly those who looked harmful. Beside them alone, a model would unlearn
        what made them look so. So it also gets people who were never alerted, as harmless.
        """
        people, sought = self.stream.people_of(code), self._sought(code, target)
        harmless = 1 - sought if len(target.labels) == 2 else np.nan
        judged = people["answer"].map({"yes": sought, "no": harmless}).reindex(labels.index)
        # A verdict corrects the table's label, unless that may rest on a post it did not see.
        has_unseen_posts = labels.index.isin(self.stream.with_unseen_posts(self._table.corpus))
        judged = judged.mask(has_unseen_posts & (labels == sought)).fillna(labels)
        unsuspected = people.index[(people["answer"] == "") & ~people["was_alerted"]]
        unsuspected = unsuspected.difference(labels.dropna().index, sort=False)
        most = PRESUMED_FOR_EACH_JUDGED * (people["answer"] != "").sum()
        presumed, notes = pd.Series(harmless, unsuspected[:most]), self.corpus.notes
        n_corrected = int((labels.notna() & (judged != labels)).sum())
        notes[f"labels in {target.name!r} corrected by the state's verdicts"] = n_corrected
        notes[f"people without an alert taken as harmless in {target.name!r}"] = int(
            presumed.count()
        )
        return judged.fillna(presumed)

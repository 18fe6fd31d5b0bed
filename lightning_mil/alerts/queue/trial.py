"""The trial of a model before it takes over a state."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import mannwhitneyu

from lightning_mil.alerts.alarm import Alarm
from lightning_mil.alerts.queue.harms import Harm
from lightning_mil.errors import InputError
from lightning_mil.evaluation.bootstrap import Bootstrap
from lightning_mil.evaluation.intervals import Score, ScoredBags, scored
from lightning_mil.targets import Target

MOST_UNJUDGED = 2000  # that stand for all others
SHARE_OF_STRONG_POSTS, LEAST_STRONG_POSTS = 0.05, 5
AGREES, CONTRADICTS = 0.7, 0.4  # the AUROC with which it finds the present model's strongest posts
# In standard errors. The alarm is fitted to the held-out outputs, which is worth about two.
PROOF, HINT = 4.5, 2.0
OTHER_LABELS_MARGIN = 0.1  # by which two good models' AUROCs may differ, each on its own labels
TYPICAL_AUROC = 0.85  # for a present model that does not know its own
YES_OR_NO = Target.from_stored(["no", "yes"])


class WorseModel(InputError):
    """The state stays with its present model."""


@dataclass
class Trial:
    """Of one harm."""

    harm: str
    n_confirmed: int = 0
    n_dismissed: int = 0
    present_auroc: float | None = None
    new_auroc: float | None = None
    gain: Score | None = None
    agreement: float | None = None
    n_opened: int = 0
    n_closed: int = 0
    objections: list[str] = field(default_factory=list)

    @classmethod
    def from_people(
        cls,
        harm: Harm,
        before: pd.DataFrame,
        after: pd.DataFrame,
        evidence: np.ndarray,
        present_own: float | None,
    ) -> "Trial":
        """``judged_people`` under each model, and ``(2, posts)``: the evidence that each gives.

        ``present_own`` is the present model's held-out AUROC on its own labels.
        """
        people = after.join(before.set_index("bag")["peak"].rename("present"), "bag", how="inner")
        people = people.dropna(subset=["present", "peak"])
        judged = people[people["answer"] != ""]
        n_confirmed = int((judged["answer"] == "yes").sum())
        trial = cls(
            harm.name, n_confirmed, len(judged) - n_confirmed, agreement=_agreement(*evidence)
        )
        trial._compare_on_judged(judged)
        if not (trial.gain and trial.gain.low > 0):
            others = people[people["answer"] != "yes"].nsmallest(MOST_UNJUDGED, "lot")
            trial._look_for_confirmed(pd.concat([judged[judged["answer"] == "yes"], others]))
            trial._check_without_verdicts(harm.alarm, present_own or TYPICAL_AUROC)
        return trial

    def summary(self) -> str:
        judged = f"{self.n_confirmed:,} confirmed and {self.n_dismissed:,} dismissed people"
        comparison = f"{judged} are too few to compare the models."
        if self.gain:
            comparison = (
                f"On {judged}, scored without having been fitted to them, the new model has an "
                f"AUROC of {self.new_auroc:.3f} and the present one {self.present_auroc:.3f}: a "
                f"gain of {self.gain.score:+.3f} (95% interval {self.gain.low:+.3f} to "
                f"{self.gain.high:+.3f})."
            )
        change = f"It opens {self.n_opened:,} alerts and closes {self.n_closed:,}."
        return " ".join([comparison, change, *self.objections])

    def _compare_on_judged(self, judged: pd.DataFrame) -> None:
        """The present model chose them, which makes it look worse than it is."""
        if min(self.n_confirmed, self.n_dismissed) < 2:
            return
        new, present = (_scored_bags(judged, name) for name in ("peak", "present"))
        self.new_auroc, self.present_auroc = _auroc(judged, "peak"), _auroc(judged, "present")
        ends = Bootstrap(YES_OR_NO, "auroc", [new], [present]).ends()
        self.gain = Score(
            gain := self.new_auroc - self.present_auroc, min(gain, *ends), max(gain, *ends)
        )
        if self.gain.high < 0:
            self.objections.append("It is clearly worse on the judged people.")

    def _look_for_confirmed(self, people: pd.DataFrame) -> None:
        """The present model found them, so a good one need only keep half of its lead on chance."""
        if min(self.n_confirmed, len(people) - self.n_confirmed) < 2:
            return
        new = scored(YES_OR_NO, "auroc", _scored_bags(people, "peak"))
        if new.high < (0.5 + (present := _auroc(people, "present"))) / 2:
            self.objections.append(
                f"It hardly tells the confirmed people from all others (AUROC {new.score:.2f}, "
                f"against {present:.2f})."
            )

    def _check_without_verdicts(self, alarm: Alarm, present: float) -> None:
        """A model that its own labels do not vouch for must resemble the present one.

        If they show nothing at all, it must also have learned from the state, as a weak model
        that is slowly getting better has.
        """
        is_proven = False
        if held_out := alarm.held_out_auroc:
            auroc, n_yes, n_no = held_out
            luck = np.sqrt((n_yes + n_no + 1) / (12 * n_yes * n_no))  # its standard error at chance
            is_proven = auroc - 0.5 > PROOF * luck
            margin = 0 if self.agreement is None else OTHER_LABELS_MARGIN
            shows_nothing = auroc - 0.5 < HINT * luck and not alarm.has_read_state
            if shows_nothing or (not is_proven and auroc + luck + margin < present):
                self.objections.append(
                    f"On its own labels it may be no better than chance (AUROC {auroc:.2f})."
                )
        if self.agreement is not None and self.agreement < (CONTRADICTS if is_proven else AGREES):
            self.objections.append(
                "It does not find the posts that the present model finds strongest (AUROC "
                f"{self.agreement:.2f}), and no verdicts show that it is right."
            )


def _agreement(present: np.ndarray, new: np.ndarray) -> float | None:
    n_strong = max(round(SHARE_OF_STRONG_POSTS * len(present)), LEAST_STRONG_POSTS)
    if len(present) < 4 * n_strong:
        return None
    ranked = new[np.argsort(-present, kind="stable")]
    return _outranking(ranked[:n_strong], ranked[n_strong:])


def _auroc(people: pd.DataFrame, column: str) -> float:
    is_confirmed = people["answer"] == "yes"
    return _outranking(people[column][is_confirmed], people[column][~is_confirmed])


def _outranking(first: Any, second: Any) -> float:
    return float(
        mannwhitneyu(first, second, method="asymptotic").statistic / len(first) / len(second)
    )


def _scored_bags(people: pd.DataFrame, column: str) -> ScoredBags:
    logits = np.c_[np.zeros(len(people)), people[column].to_numpy()]
    truth = (people["answer"] == "yes").to_numpy(np.int64)
    return ScoredBags(logits[None], truth, np.arange(len(people)))

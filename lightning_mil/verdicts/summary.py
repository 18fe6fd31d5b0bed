"""What verdicts have shown so far, and what is not known."""

from dataclasses import dataclass

from scipy.special import expit

from lightning_mil.verdicts.estimates import (
    FEWEST_BAGS,
    FEWEST_DRAWS,
    FEWEST_TO_SETTLE,
    NAMES,
    SETTLED,
    Estimate,
    estimates,
    latest_change,
)
from lightning_mil.verdicts.learning import FittedScorers

UNCHECKED = (
    "Unchecked: this ranking comes from the description alone. No verdict has tested it, and its "
    "probabilities and its threshold are guesses."
)
NO_LABELS = "How many people are flagged rightly is not known: that takes labels of people."


def one_kind(n_yes: int, n_no: int) -> str | None:
    """A message, if all verdicts are alike."""
    if bool(n_yes) == bool(n_no):
        return None
    if n_yes:
        return f"All {n_yes:,} verdicts are yes, and a model needs a no too. Judge more texts."
    return (
        f"All {n_no:,} verdicts are no, and a model needs a yes too. Judge more texts, or "
        "reword the description so that it sounds like the texts that you seek."
    )


@dataclass(frozen=True)
class Summary:
    """Of a model that has no labels of bags to be tested on. ``metrics`` are a run's."""

    metrics: dict[str, float]

    @classmethod
    def from_scorers(cls, learned: FittedScorers) -> "Summary":
        pool, is_flagged = learned.pool, learned.text_logits >= learned.text_threshold
        n_flagged = int((learned.bag_logits[:, 0] + learned.decision_shift > 0).sum())
        metrics: dict[str, float] = {
            "verdicts/yes": pool.n_yes,
            "verdicts/no": pool.n_no,
            "verdicts/drawn": int((pool.chances[pool.judged] > 0).sum()),
            "bags/all": len(pool.bags),
            "bags/flagged": n_flagged,
        }
        if pool.n_yes and pool.n_no:
            metrics["bags/latest_change"] = latest_change(learned, n_flagged)
            metrics["texts/all"], metrics["texts/flagged"] = len(pool), int(is_flagged.sum())
            metrics["texts/threshold"] = float(expit(learned.text_threshold))
            for name, estimate in estimates(pool, is_flagged).items():
                metrics |= dict(zip(_keys_of(name), estimate, strict=True))
        return cls(metrics)

    @property
    def estimates(self) -> dict[str, Estimate]:
        """By their names in words."""
        return {
            words: Estimate(*(self.metrics[key] for key in _keys_of(name)))
            for name, words in NAMES.items()
            if f"texts/{name}" in self.metrics
        }

    @property
    def remarks(self) -> list[str]:
        n_yes, n_no, n_drawn = (int(self.metrics[f"verdicts/{n}"]) for n in ("yes", "no", "drawn"))
        if not (n_yes and n_no):
            return [one_kind(n_yes, n_no) or UNCHECKED]
        remarks = [NO_LABELS, _progress(self.metrics)]
        if not self.estimates:
            remarks.append(
                f"Precision and recall are not known. They take {FEWEST_DRAWS} verdicts on texts "
                f"drawn at random, as the tables of suggest and review mark them, not {n_drawn}."
            )
        return remarks

    def lines(self) -> list[str]:
        """For a terminal."""
        n = {name: f"{count:,.0f}" for name, count in self.metrics.items()}
        lines = [
            f"Verdicts: {n['verdicts/yes']} yes, {n['verdicts/no']} no. "
            f"Bags flagged: {n['bags/flagged']} of {n['bags/all']}"
        ]
        if self.estimates:
            lines.append(f"Estimated from {n['verdicts/drawn']} random draws (95% interval)")
        for name, (value, low, high) in self.estimates.items():
            lines.append(f"  {name:<25}{value:.3f}  ({low:.3f} to {high:.3f})")
        return [*lines, *self.remarks]


def _keys_of(name: str) -> list[str]:
    return [f"texts/{name}{end}" for end in ("", "_low", "_high")]


def _progress(metrics: dict[str, float]) -> str:
    change, n_flagged = metrics["bags/latest_change"], metrics["bags/flagged"]
    effect = f"The latest quarter of the verdicts changed {change:.0%} of the flagged people"
    if change > SETTLED:
        return f"{effect}, so more verdicts should still help."
    if min(n_flagged, metrics["bags/all"] - n_flagged) < FEWEST_BAGS:
        return f"{effect}. They are too few to say whether more verdicts would help."
    if metrics["verdicts/yes"] + metrics["verdicts/no"] < FEWEST_TO_SETTLE:
        return f"{effect}. It takes {FEWEST_TO_SETTLE} verdicts to say whether more would help."
    return f"{effect}, so more verdicts have stopped helping much."

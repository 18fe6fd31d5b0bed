"""What one target's scores amount to, in plain words."""

from collections.abc import Mapping
from typing import NamedTuple

from lightning_mil.evaluation.comparison import is_above_chance
from lightning_mil.evaluation.metrics import NAMES
from lightning_mil.targets import Target


class Conclusion(NamedTuple):
    headline: str
    sentences: list[str]
    doubt: str  # why the words and texts that the model favours should not be believed, if so
    has_signal: bool


def conclusion(target: Target, scores: Mapping[str, float]) -> Conclusion:
    """``scores`` are those of ``compared``. An earlier version's have no gains."""
    metric, name = target.headline, target.name
    prefix = "language_" if f"language_{metric}" in scores else ""
    score, low = scores[prefix + metric], scores[f"{prefix}{metric}_low"]
    chance, constant = scores.get(f"chance_{metric}", 0.0), scores[f"majority_{metric}"]
    has_signal, doubt = is_above_chance(target, scores, prefix) and score > constant, ""
    headline = f"The texts predict {name} better than chance"
    sentences = [
        f"From the texts, {NAMES[metric]} is {score:.3f}, where guessing gives {chance:.3f}."
    ]
    if not has_signal:
        headline = f"The texts do not clearly predict {name}"
        doubt = "The model is not clearly better than guessing, so what it favours may be noise."
        sentences.append(
            f"The model does no better than guessing, or always answering {target.constant_guess}."
            if score <= max(constant, chance)
            else f"Its true score may be as low as {low:.3f}, so the difference may be luck."
        )
    if (tfidf := scores.get(f"tfidf_{metric}")) is not None:
        ends = [scores.get(f"gain_over_tfidf_{end}", 0.0) for end in ("low", "high")]
        baseline = f"simple word counts (TF-IDF, {tfidf:.3f})"
        if ends[0] > 0:
            sentences.append(f"It beats {baseline}.")
        elif ends[1] < 0:
            headline += ", but worse than word counts do" * has_signal
            sentences.append(f"It loses to {baseline}, so prefer those.")
            doubt = doubt or "Simple word counts predict better, so this is a weak guide."
        elif score < tfidf:
            sentences.append(f"It scores lower than {baseline}, though that may be luck.")
        else:
            sentences.append(f"It is not clearly better than {baseline}.")
    if "gain_over_controls" in scores:
        gain, low, high = (scores[f"gain_over_controls{end}"] for end in ("", "_low", "_high"))
        headline += ", but add nothing clear to the covariates" * (has_signal and low <= 0)
        sentences.append(
            f"The covariates alone give {scores[f'controls_{metric}']:.3f}, and the texts add "
            f"{gain:+.3f} to that ({low:+.3f} to {high:+.3f})"
            + ("." if low > 0 else ", which is no clear gain.")
        )
    return Conclusion(headline, sentences, doubt, has_signal)

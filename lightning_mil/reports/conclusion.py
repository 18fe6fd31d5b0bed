"""What one target's scores amount to, in plain words, with the figures that it rests on."""

from collections.abc import Mapping
from typing import NamedTuple

from lightning_mil.evaluation.comparison import is_above_chance
from lightning_mil.evaluation.metrics import NAMES
from lightning_mil.targets import Target

DECIMALS = 3


class Conclusion(NamedTuple):
    headline: str
    sentences: list[str]  # the first is what the headline's verdict on chance rests on
    doubt: str  # why the words and texts that the model favours should not be believed, if so
    has_signal: bool


def decimals(value: float, beside: float = 0.0, sign: str = "-") -> str:
    """Three decimals, or more if those would hide on which side of ``beside`` it lies."""
    places, differs = DECIMALS, abs(value - beside) > 1e-8
    while differs and places < 8 and round(value, places) == round(beside, places):
        places += 1
    return f"{value:{sign}z.{places}f}"


def conclusion(target: Target, scores: Mapping[str, float]) -> Conclusion:
    """``scores`` are those of ``compared``. An earlier version's have no gains."""
    metric, name = target.headline, target.name
    prefix = "language_" if f"language_{metric}" in scores else ""
    score, low = scores[prefix + metric], scores[f"{prefix}{metric}_low"]
    chance, constant = scores.get(f"chance_{metric}", 0.0), scores[f"majority_{metric}"]
    has_signal, doubt = is_above_chance(target, scores, prefix) and score > constant, ""
    headline = f"The texts predict {name} better than chance"
    figure = _with_interval(scores, prefix + metric, chance, "-")
    first = f"From the texts, {NAMES[metric]} is {figure}, where guessing gives {chance:.3f}."
    if has_signal and low <= chance:
        first += (
            " The verdict rests on a closer comparison, bag by bag: the gain over always answering "
            f"{target.constant_guess} is {_with_interval(scores, 'gain_over_majority')}."
        )
    if not has_signal:
        headline = f"The texts do not clearly predict {name}"
        doubt = "The model is not clearly better than guessing, so what it favours may be noise."
        if score <= chance:
            first += " The model does no better than guessing."
        elif score <= constant:
            first += f" Always answering {target.constant_guess} does as well, with {constant:.3f}."
        else:
            first += " The interval includes that, so the difference may be luck."
    sentences = [first]
    if (tfidf := scores.get(f"tfidf_{metric}")) is not None:
        ends = [scores.get(f"gain_over_tfidf_{end}", 0.0) for end in ("low", "high")]
        baseline = f"simple word counts (TF-IDF, {tfidf:.3f})"
        if "gain_over_tfidf" in scores:
            baseline += f": the gain is {_with_interval(scores, 'gain_over_tfidf')}"
        if ends[0] > 0:
            sentences.append(f"It beats {baseline}.")
        elif ends[1] < 0:
            headline += ", but worse than word counts do" * has_signal
            sentences.append(f"It loses to {baseline}. Prefer those.")
            doubt = doubt or "Simple word counts predict better, so this is a weak guide."
        elif score < tfidf:
            sentences.append(f"It scores lower than {baseline}. That may be luck.")
        else:
            sentences.append(f"It is not clearly better than {baseline}.")
    if "gain_over_controls" in scores:
        is_clear = scores["gain_over_controls_low"] > 0
        headline += ", but add nothing clear to the covariates" * (has_signal and not is_clear)
        sentences.append(
            f"The covariates alone give {scores[f'controls_{metric}']:.3f}, and the texts add "
            + _with_interval(scores, "gain_over_controls")
            + ("." if is_clear else ", which is no clear gain.")
        )
    return Conclusion(headline, sentences, doubt, has_signal)


def _with_interval(
    scores: Mapping[str, float], key: str, beside: float = 0.0, sign: str = "+"
) -> str:
    value, low, high = (decimals(scores[key + end], beside, sign) for end in ("", "_low", "_high"))
    return f"{value} (95% interval {low} to {high})"

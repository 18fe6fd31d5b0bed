"""What verdicts have shown so far, and what is not known, in a moderator's words."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import expit, ndtr, ndtri
from scipy.stats import mannwhitneyu

from lightning_mil.evaluation.intervals import Score
from lightning_mil.evaluation.rates import flag_rates
from lightning_mil.verdicts.agreement import Agreement
from lightning_mil.verdicts.codebook import ONLY_CODE
from lightning_mil.verdicts.learning import FittedScorers
from lightning_mil.verdicts.pool import Pool
from lightning_mil.verdicts.ranking import ranked_people
from lightning_mil.verdicts.sample import FAULTS, FEWEST_DRAWS, Sample, remarks_on_draws
from lightning_mil.verdicts.verdict import Verdict

UNCHECKED = (
    "Unchecked: this ranking comes from the description alone. No verdict has tested it, and its "
    "probabilities and its threshold are guesses."
)
MODEL_LABELLED = (
    "Unchecked by any person: all its verdicts are model-labelled, so it may repeat the language "
    "model's mistakes. Judge some texts yourself to learn how good it is."
)
AT_CHANCE = (
    "So far the model is at chance: on verdicts that it has not seen, it does no better than luck "
    "could. Do not act on its flags. Judge more texts, and check that the question is clear."
)
WIDTH = 0.2  # of an interval
SIGNIFICANCE = 0.01
FEWEST_TO_SETTLE, FEWEST_BAGS = 100, 10  # verdicts; flagged bags, and as many others
SETTLED = 0.05  # the share of the flagged bags that the latest verdicts may change
LOW_AGREEMENT = 0.667  # Krippendorff's bound for tentative conclusions
ROWS = {"bags": "people", "texts": "texts"}  # in a metric's key, and in words
# By the metric's key: its name, and its sentence.
FIGURES = {
    "bags/precision": ("precision on people", "{} of every 10 people it flags would get a yes."),
    "bags/recall": ("recall on people", "It finds {} of every 10 people who would get a yes."),
    "bags/share": ("share of positive people", "{} of the people would get a yes."),
    "texts/precision": ("precision on texts", "{} of every 10 texts it flags would get a yes."),
    "texts/recall": ("recall on texts", "It finds {} of every 10 texts that would get a yes."),
    "texts/share": ("share of positive texts", "{} of the texts would get a yes."),
}


class Figure(NamedTuple):
    """An estimate with its 95% interval. The sentence gives only the interval."""

    code: str
    name: str
    sentence: str
    value: float
    low: float
    high: float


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


def metrics_of(
    scorers: FittedScorers, pool: Pool, verdicts: Sequence[Verdict], texts: Sample, people: Sample
) -> dict[str, float]:
    """Of one code. ``pool`` may have later verdicts than the scorers have learned from."""
    n_flagged = int(ranked_people({ONLY_CODE: (scorers, pool)})["is_flagged"].sum())
    metrics: dict[str, float] = {
        "verdicts/yes": pool.n_yes,
        "verdicts/no": pool.n_no,
        "verdicts/drawn": texts.n_draws,
        "verdicts/drawn_people": people.n_draws,
        "verdicts/model_labelled": sum(each.is_model_labelled for each in verdicts),
        "bags/all": len(pool.bags),
        "bags/flagged": n_flagged,
        "texts/all": len(pool),
    }
    for agreement in Agreement(verdicts).table().dropna().itertuples():
        metrics |= Score(agreement.alpha, agreement.low, agreement.high).named("verdicts/alpha")
    if pool.n_yes and pool.n_no:
        metrics["bags/latest_change"] = _latest_change(scorers, n_flagged)
        metrics["texts/flagged"] = int(scorers.held_out_text_flags.sum())
        metrics["texts/threshold"] = float(expit(scorers.text_threshold))
        metrics |= _against_chance(scorers, pool)
    flags = {
        "texts": (texts, scorers.held_out_text_flags),
        "bags": (people, scorers.held_out_bag_flags),
    }
    for rows, (sample, is_flagged) in flags.items():
        metrics |= {f"{rows}/{fault}": count for fault, count in sample.faults.items()}
        metrics[f"{rows}/covered"] = int(sample.is_covered.sum())
        columns = sample.answers, sample.predictions, is_flagged, sample.chances, sample.originals
        for name, rate in flag_rates(*(each[sample.is_covered] for each in columns)).items():
            if name == "share" or (pool.n_yes and pool.n_no):
                metrics |= rate.named(f"{rows}/{name}")
    return metrics


def _latest_change(scorers: FittedScorers, n_flagged: int) -> float:
    """The share of the riskiest bags that were not among them before the latest verdicts."""
    now, before = np.argsort(-scorers.bag_logits[:, :2], 0, kind="stable")[: max(n_flagged, 1)].T
    return float(1 - np.isin(now, before).mean())


def _against_chance(scorers: FittedScorers, pool: Pool) -> dict[str, float]:
    """A rank test of the held-out scores, on the texts or else on the people that were judged."""
    judged = (
        (pool.verdicts, scorers.held_out_text_logits),
        (pool.bag_verdicts, scorers.held_out_logits),
    )
    shares, logits = max(judged, key=lambda pair: (pair[0] >= 0).sum())
    yes, no = logits[shares >= 0.5], logits[(shares >= 0) & (shares < 0.5)]
    if not (len(yes) and len(no)):
        return {}
    p_value = mannwhitneyu(yes, no, alternative="greater").pvalue
    # Two texts that are alike by luck each help to score the other, which doubles the variance.
    return {"verdicts/p_at_chance": float(ndtr(ndtri(p_value) / np.sqrt(2)))}


@dataclass(frozen=True)
class Summary:
    """Of a model that has no labels of bags to be tested on. ``metrics`` are a run's."""

    metrics: dict[str, float]
    width: float = WIDTH  # it says how many more verdicts would narrow an interval to this

    @property
    def by_code(self) -> dict[str, dict[str, float]]:
        """Each code's metrics, without its name in their keys."""
        if "verdicts/yes" in self.metrics:
            return {ONLY_CODE: self.metrics}
        codes = (key.split("/")[0] for key in self.metrics if key.endswith("/verdicts/yes"))
        keys = [key.partition("/") for key in self.metrics]
        return {
            code: {key: self.metrics[f"{code}/{key}"] for start, _, key in keys if start == code}
            for code in codes
        }

    @property
    def figures(self) -> list[Figure]:
        return [
            Figure(code, name, self._sentence(metrics, key), *_score(metrics, key))
            for code, metrics in self.by_code.items()
            for key, (name, _) in FIGURES.items()
            if key in metrics
        ]

    @property
    def remarks(self) -> list[str]:
        """One that does not hold for every code names those for which it does."""
        by_code, codes_of = self.by_code, dict[str, list[str]]()
        for code, metrics in by_code.items():
            for remark in _remarks(metrics):
                codes_of.setdefault(remark, []).append(code)
        return [
            f"{', '.join(codes)}: " * (len(codes) < len(by_code)) + remark
            for remark, codes in codes_of.items()
        ]

    def lines(self) -> list[str]:
        """For a terminal."""
        lines, figures = [], self.figures
        for code, metrics in self.by_code.items():
            n = {name: f"{count:,.0f}" for name, count in metrics.items()}
            guesses = n.get("verdicts/model_labelled", "0")
            lines.append(
                f"{code}: " * (code != ONLY_CODE)
                + f"{n['bags/flagged']} of {n['bags/all']} people are flagged. "
                + f"Verdicts: {n['verdicts/yes']} yes, {n['verdicts/no']} no"
                + f", {guesses} model-labelled" * (guesses != "0")
            )
            for _, name, sentence, value, low, high in (f for f in figures if f.code == code):
                lines.append(f"  {name:<26}{value:.3f} ({low:.3f} to {high:.3f})  {sentence}")
        return [*lines, *self.remarks]

    def _sentence(self, metrics: dict[str, float], key: str) -> str:
        (_, low, high), rows = _score(metrics, key), key.partition("/")[0]
        if key.endswith("share"):
            ends = f"{low:.1%}", f"{high:.1%}"
        else:
            ends = str(math.floor(10 * low)), str(math.ceil(10 * high))
        reach = ends[0] if ends[0] == ends[1] else f"between {ends[0]} and {ends[1]}"
        sentence, n_all = FIGURES[key][1].format(reach), metrics[f"{rows}/all"]
        if (n_rows := metrics.get(f"{rows}/covered", n_all)) < n_all:
            sentence += f" That is of the {n_rows:,.0f} earlier {ROWS[rows]} alone."
        n_draws = metrics.get("verdicts/drawn_people" if rows == "bags" else "verdicts/drawn")
        if n_draws and high - low > self.width:
            n_more = draws_for_width(n_draws, n_rows, high - low, self.width) - n_draws
            sentence += (
                f" About {max(float(f'{n_more:.2g}'), 1):,.0f} more verdicts on {ROWS[rows]} would "
                f"narrow that to {100 * self.width:.3g} points."
            )
        return sentence[0].upper() + sentence[1:]


def draws_for_width(n_draws: float, n_rows: float, width: float, narrower: float) -> float:
    """An interval's variance is in proportion to ``1 / n_draws - 1 / n_rows``."""
    return 1 / (1 / n_rows + max(1 / n_draws - 1 / n_rows, 0) * (narrower / width) ** 2)


def _score(metrics: dict[str, float], key: str) -> Score:
    return Score(*(metrics[key + end] for end in ("", "_low", "_high")))


def _remarks(metrics: dict[str, float]) -> Iterator[str]:
    n_yes, n_no = int(metrics["verdicts/yes"]), int(metrics["verdicts/no"])
    if not (n_yes or n_no):
        yield MODEL_LABELLED if metrics.get("verdicts/model_labelled") else UNCHECKED
    elif metrics.get("verdicts/p_at_chance", 0) > SIGNIFICANCE:
        yield AT_CHANCE
    else:
        yield one_kind(n_yes, n_no) or _progress(metrics)
    if "verdicts/alpha" in metrics:
        alpha, low, high = _score(metrics, "verdicts/alpha")
        advice = " That is low: discuss the disagreements." * (alpha < LOW_AGREEMENT)
        yield (
            f"Reviewers agree with an alpha of {alpha:.2f} ({low:.2f} to {high:.2f}), where 0 is "
            f"chance and 1 is always.{advice}"
        )
    for rows, word in ROWS.items():
        faults = {
            fault: int(metrics[key]) for fault in FAULTS if (key := f"{rows}/{fault}") in metrics
        }
        n_covered, n_rows = (int(metrics.get(f"{rows}/{key}", 0)) for key in ("covered", "all"))
        yield from remarks_on_draws(faults, n_covered, n_rows, word)
    if n_yes and n_no and "texts/share" not in metrics:
        yield (
            f"Precision and recall on texts are not known. They take {FEWEST_DRAWS} verdicts on "
            "texts that suggest or review drew from this table."
        )
    if n_yes and n_no and "bags/precision" not in metrics:
        yield (
            f"How many people are flagged rightly is not known yet. It takes {FEWEST_DRAWS} "
            "verdicts on whole people, for which review asks, as does suggest with --people."
        )


def _progress(metrics: dict[str, float]) -> str:
    change, n_flagged = metrics["bags/latest_change"], metrics["bags/flagged"]
    if change > SETTLED:
        return "The latest verdicts changed who is flagged, so more verdicts should still help."
    if 0 < metrics.get("texts/covered", 0) < metrics["texts/all"]:
        return "The table has grown, so more verdicts should still help."
    if min(n_flagged, metrics["bags/all"] - n_flagged) < FEWEST_BAGS:
        return "The flagged people, or the others, are too few to say if more verdicts would help."
    if metrics["verdicts/yes"] + metrics["verdicts/no"] < FEWEST_TO_SETTLE:
        return f"It takes {FEWEST_TO_SETTLE} verdicts to say whether more would help."
    return "The latest verdicts hardly changed who is flagged, so more have stopped helping much."

"""What each text says of its writer, and how that adds up along a stream."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from scipy.ndimage import minimum_filter1d
from scipy.optimize import minimize_scalar
from scipy.signal import lfilter
from scipy.special import expit, logit

from lightning_mil.posterior import posterior_mode

MOST_TEXTS_TO_FIT = 200_000
SHORTEST_HORIZON, LONGEST_HORIZON = 20, 1000  # texts
LEAST_EVIDENCE = np.log(2)  # an alert needs texts that are twice as likely from a positive person
STYLE_DEVIATIONS = 2  # between people. One harmless person in 40 lies above that
# The weights' prior: a few telling texts count most. The last two are not fitted, since the
# number of a person's texts must not stand in for what they say. Stored models may have others.
PRIOR = {"gain": 1.0, "threshold": 2.0, "drift": 0.0, "bias": 0.0, "by_length": 0.0, "damping": 0.0}
# The deviations of those, of each source's weight in what is telling, and of its diffuse weight.
DEVIATIONS = (2**0.5, 0.3, 0.1)
LEAST_GAIN = 0.3
PASSAGE_COUNTS = 2 ** np.arange(13)
LUCK_MARGIN = 1.3  # a long text's luck comes at once, so it is likelier to reach a threshold
PLAIN_GROWTH, GROWTH_DEVIATION = 0.5, 0.15  # at a half, the texts' evidence simply adds up


@dataclass(frozen=True)
class RunningScore:
    """A text's evidence is its log-likelihood ratio: positive writers against harmless ones."""

    centre: np.ndarray  # of the outputs on single texts
    spread: np.ndarray
    weights: np.ndarray  # those of ``PRIOR``, then two for each source
    horizon: int  # nearly all training bags have no more texts
    usual_length: float = np.inf  # past it, more texts of the same kind raise no score
    growth: float = 0.0  # of a total's weight with the number of texts, less the damping
    allowance: float = 0.0  # the evidence in each text that a burst leaves to a person's style
    ceiling: float = np.inf  # the most evidence that one text brings to a burst
    # What the strongest passage of a harmless text gains by chance, for each of ``PASSAGE_COUNTS``.
    luck: np.ndarray = field(default_factory=lambda: np.zeros(len(PASSAGE_COUNTS)))

    @classmethod
    def fit(cls, outputs: np.ndarray, truth: np.ndarray, owners: np.ndarray) -> "RunningScore":
        """Only the evidence. ``outputs`` is ``(texts, sources)``, and ``owners`` are their bags.

        ``truth`` may be a probability. No weight is negative: with few positive people, chance
        would turn a source round.
        """
        centre, spread, n_sources = np.median(outputs, 0), outputs.std(0) + 1e-9, outputs.shape[1]
        used = np.random.default_rng(0).random(len(owners)) < MOST_TEXTS_TO_FIT / len(owners)
        inputs, is_positive = _standard(outputs[used], centre, spread), truth[owners[used]]
        counts = np.bincount(owners)[owners[used]] ** -0.5  # one person's texts are much alike
        share = logit(counts @ is_positive / counts.sum())  # what is left of a logit is the ratio
        prior = np.r_[[*PRIOR.values()], np.full(n_sources, n_sources**-0.5), np.zeros(n_sources)]
        prior[[*PRIOR].index("bias")] = logit(truth.mean())

        def cost(weights: np.ndarray) -> tuple[float, np.ndarray]:
            logits, excess = _evidence(weights, inputs) + share, _excess(weights, inputs)
            errors = counts * (expit(logits) - is_positive)
            of_excess = errors * _named(weights)["gain"] * expit(excess)
            of_named = [errors @ np.logaddexp(0, excess), -of_excess.sum(), errors.sum(), 0, 0, 0]
            gradient = np.r_[of_named, of_excess @ inputs, errors @ inputs]
            return counts @ _log_loss(logits, is_positive), gradient

        deviations = np.repeat(DEVIATIONS, [len(PRIOR), n_sources, n_sources])
        lowest = np.repeat([LEAST_GAIN, -np.inf, 0], [1, len(PRIOR) - 1, 2 * n_sources])
        weights = posterior_mode(cost, prior, deviations, lowest, maxiter=200)
        return cls(centre, spread, weights, SHORTEST_HORIZON)

    def for_passages(self, harmless: np.ndarray, n_passages: np.ndarray) -> "RunningScore":
        """From the evidence of harmless texts' passages, and how many each text has.

        A harmless text of any length then has no higher mean likelihood ratio than those texts.
        """
        texts = np.maximum.reduceat(harmless, n_passages.cumsum() - n_passages)
        ranks = np.linspace(0, 1, len(harmless) + 1)
        ratios = np.exp(np.sort(harmless))
        of_strongest = [np.diff(ranks**count) @ ratios for count in PASSAGE_COUNTS]
        luck = np.log(of_strongest / np.exp(texts).mean())
        return replace(self, luck=LUCK_MARGIN * luck.clip(min=0).round(9))

    def for_streams(self, streams: list[np.ndarray], truth: np.ndarray) -> "RunningScore":
        """With the other settings, as these streams of evidence call for."""
        sizes = np.array([*map(len, streams)])
        horizon = int(np.clip(np.quantile(sizes, 0.99), SHORTEST_HORIZON, LONGEST_HORIZON))
        # Not rounded: a few more people would otherwise change how many posts count as the first.
        usual_length = min(float(sizes.mean()), horizon)
        typical_length = round(usual_length)
        totals = np.concatenate([stream[:typical_length].cumsum() for stream in streams])
        n_read = np.concatenate([np.arange(min(size, typical_length)) + 1 for size in sizes])
        is_positive = truth.repeat(np.minimum(sizes, typical_length))
        # At each length, the classes weigh as they do overall. Long bags may be mostly positive.
        shares = (np.bincount(n_read, is_positive)[1:] / np.bincount(n_read)[1:])[n_read - 1]
        weight = np.where(is_positive, (1 - shares) / (1 - truth.mean()), shares / truth.mean())
        weight /= n_read

        allowance = _allowance([streams[bag] for bag in np.flatnonzero(~truth)])
        ceiling = _ceiling(np.concatenate(streams), truth.repeat(sizes))
        sized = replace(
            self, horizon=horizon, usual_length=usual_length, allowance=allowance, ceiling=ceiling
        )

        def cost(growth: float) -> float:
            logits = replace(sized, growth=growth).logits(totals, n_read)
            penalty = ((growth - PLAIN_GROWTH) / GROWTH_DEVIATION) ** 2 / 2
            return float(weight @ _log_loss(logits, is_positive) + penalty)

        best = minimize_scalar(cost, bounds=(-0.5, PLAIN_GROWTH), method="bounded")
        return replace(sized, growth=best.x)

    @property
    def prior(self) -> float:
        """The log-odds before any text."""
        return float(_named(self.weights)["bias"])

    def evidence(self, outputs: np.ndarray) -> np.ndarray:
        return _evidence(self.weights, _standard(outputs, self.centre, self.spread))

    def of_texts(self, evidence: np.ndarray, n_passages: np.ndarray) -> np.ndarray:
        """From that of their passages: the strongest, less the luck of so many tries."""
        strongest = np.maximum.reduceat(evidence, n_passages.cumsum() - n_passages)
        luck = np.interp(np.log(n_passages), np.log(PASSAGE_COUNTS), self.luck)
        return np.asarray(strongest - luck)

    def totals(self, evidence: np.ndarray) -> np.ndarray:
        """After each text of a stream. Past the horizon, old texts are forgotten at that rate."""
        totals, kept = evidence[: self.horizon].cumsum(), 1 - 1 / self.horizon
        if len(late := evidence[self.horizon :]):
            totals = np.append(totals, lfilter([1], [1, -kept], late, zi=[kept * totals[-1]])[0])
        return totals

    def logits(self, totals: np.ndarray, n_read: np.ndarray) -> np.ndarray:
        """The log-odds that a person is positive. Texts that are alike count for less."""
        named, n_read = _named(self.weights), np.minimum(n_read, self.horizon).astype(float)
        n_counted = np.minimum(n_read, self.usual_length)
        scale = n_counted ** (self.growth - expit(named["damping"])) * (n_counted / n_read)
        return np.asarray(named["bias"] + named["by_length"] * np.log(n_read) + totals * scale)

    def bursts(self, evidence: np.ndarray) -> np.ndarray:
        """At each text, the most evidence of consecutive texts that end there, within the horizon.

        This is Page's CUSUM in a window. Harmless texts before a burst take nothing from it.
        """
        totals = np.append(0, (np.minimum(evidence, self.ceiling) - self.allowance).cumsum())
        lowest = minimum_filter1d(
            totals[:-1], self.horizon, mode="nearest", origin=(self.horizon - 1) // 2
        )
        return np.asarray(totals[1:] - lowest)


def following(
    logit: float, tested: np.ndarray, evidence: np.ndarray, alerts: np.ndarray
) -> np.ndarray:
    """The score's logits, from ``logit`` on. They follow the ``tested`` ones, each text's way.

    A text that speaks for harm cannot lower the score. One that speaks against it cannot raise it,
    short of an alert, and lowers it by no more than its evidence.
    """
    logits = []
    for aim, weight, is_alert in zip(tested.tolist(), evidence.tolist(), alerts, strict=True):
        highest = np.inf if weight > 0 or is_alert else logit
        logits.append(logit := min(max(aim, logit + min(weight, 0)), highest))
    return np.array(logits)


def _allowance(harmless: list[np.ndarray]) -> float:
    """The mean evidence that few harmless people exceed, however long they write."""
    mean = np.concatenate(harmless).mean()
    # The variance between people is the covariance of two texts of one person.
    deviations = [stream - mean for stream in harmless if len(stream) > 1]
    products = sum(
        (stream.sum() ** 2 - stream @ stream) / (len(stream) - 1) for stream in deviations
    )
    between = max(products, 0) / max(sum(map(len, deviations)), 1)
    return float(max(mean + STYLE_DEVIATIONS * np.sqrt(between), 0))


def _ceiling(evidence: np.ndarray, is_positive: np.ndarray) -> float:
    """The ratio of the texts that outdo all harmless ones, if the next harmless one did so too."""
    highest = evidence[~is_positive].max()
    share = ((evidence > highest).sum() + 1) / (is_positive.sum() + 1)
    return float(max(np.log(share * ((~is_positive).sum() + 1)), highest, LEAST_EVIDENCE))


def _standard(outputs: np.ndarray, centre: np.ndarray, spread: np.ndarray) -> np.ndarray:
    """Far values are drawn in, so that no single text decides everything."""
    return np.asarray(2 * np.arcsinh((outputs - centre) / spread / 2))


def _named(weights: np.ndarray) -> dict[str, Any]:
    return dict(zip(PRIOR, weights, strict=False))


def _excess(weights: np.ndarray, outputs: np.ndarray) -> np.ndarray:
    """How far each text is past the point where it becomes telling."""
    telling = weights[len(PRIOR) :][: outputs.shape[1]]
    return np.asarray(outputs @ telling - _named(weights)["threshold"])


def _evidence(weights: np.ndarray, outputs: np.ndarray) -> np.ndarray:
    named, diffuse = _named(weights), weights[-outputs.shape[1] :]
    passed = np.logaddexp(0, _excess(weights, outputs))
    return np.asarray(named["gain"] * passed + outputs @ diffuse + named["drift"])


def _log_loss(logits: np.ndarray, truth: np.ndarray) -> np.ndarray:
    return np.asarray(np.logaddexp(0, logits) - truth * logits)

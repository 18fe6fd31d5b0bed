"""The learned stop: a policy, trained by REINFORCE, that alerts on a person's first texts."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_mil.alerts.metrics import alert_scores, first_crossings, lateness
from lightning_mil.nn.losses import reinforce_loss

PLAIN = np.array([1.0, 0, 0, 0, 0])  # the policy that looks at the running score alone
STEPS, STREAMS_IN_A_STEP, DRAWS, LEARNING_RATE = 300, 128, 8, 0.03
FIRST_SHARPNESS = 3.0
THRESHOLDS_TO_TRY = 200


def observations(logits: np.ndarray, evidence: np.ndarray, n_read: np.ndarray) -> np.ndarray:
    """``(texts, 5)``: what the policy knows after each text."""
    length = np.log(n_read)
    return np.column_stack([logits, np.arcsinh(evidence), length, length**2 / 4, length * 0 + 1])


def learn_to_stop(
    observed: np.ndarray, offsets: np.ndarray, truth: np.ndarray, horizon: int
) -> np.ndarray:
    """The weights of a linear policy, which after each text either alerts or waits.

    A true alert earns 1 less its lateness. Every alert costs half of the best latency-F1 so far,
    which makes the best return that of the best latency-F1.
    """
    threshold, best = best_threshold(observed @ PLAIN, offsets, truth)
    start = FIRST_SHARPNESS * (PLAIN - np.eye(len(PLAIN))[-1] * threshold)
    weights = torch.tensor(start, requires_grad=True)
    optimizer, random = torch.optim.Adam([weights], LEARNING_RATE), np.random.default_rng(0)
    places, sizes = np.arange(horizon), np.diff(offsets)
    speeds = torch.from_numpy(1 - lateness(places + 1, sizes))
    for _ in range(STEPS):
        chosen = random.integers(len(truth), size=STREAMS_IN_A_STEP)
        real = places < sizes[chosen, None]
        logits = torch.from_numpy(observed[offsets[chosen, None] + places * real]) @ weights
        noise = torch.from_numpy(random.logistic(size=(DRAWS, *real.shape)))
        alerts, log_probabilities = _rollouts(logits, torch.from_numpy(real), noise)
        worth = torch.from_numpy(truth[chosen, None]) * speeds - best / 2
        optimizer.zero_grad()
        reinforce_loss(log_probabilities, (alerts * worth).sum(-1)).backward()
        optimizer.step()
    return weights.detach().numpy()


def in_log_odds(policy: np.ndarray) -> np.ndarray:
    """The same order of values, scaled like the running score and without a constant."""
    return np.append(policy[:-1] / abs(policy[0]), 0)


def _rollouts(logits: Tensor, real: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """Where each draw first alerts, and the log-probability of its choices up to there."""
    wants = (logits > noise) & real
    is_running = (wants.cumsum(-1) == wants.long()) & real
    choices = F.logsigmoid(torch.where(wants, logits, -logits))
    return wants & is_running, (choices * is_running).sum(-1)


def best_threshold(
    values: np.ndarray, offsets: np.ndarray, truth: np.ndarray
) -> tuple[float, float]:
    """That of the highest latency-F1, and this score."""
    peaks = np.maximum.reduceat(values, offsets[:-1])
    tried = np.unique(np.quantile(peaks, np.linspace(0, 1, THRESHOLDS_TO_TRY)))
    delays = (first_crossings(values, offsets, threshold) for threshold in tried)
    scores = [alert_scores(each, truth, np.diff(offsets))["latency_f1"] for each in delays]
    return float(tried[np.argmax(scores)]), max(scores)

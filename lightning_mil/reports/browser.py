"""The data of the report's bag browser, within a budget of bytes."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.special import expit, softmax

from lightning_mil.bags import BagSet
from lightning_mil.corpus.corpus import Corpus
from lightning_mil.evidence.decisions import decision_terms
from lightning_mil.evidence.scores import Evidence
from lightning_mil.model.target_model import TargetModel
from lightning_mil.tables.notices import shorten
from lightning_mil.verdicts.scorer import AnsweredScorer, answer_keys

BUDGET = 7_000_000  # bytes
MOST_BAGS = 2000
FLAGS = ("not flagged", "flagged")
# Texts a bag and characters a text, from the most generous down.
ALLOWANCES = (
    (2000, BUDGET),
    (300, 5000),
    (300, 1000),
    (100, 400),
    (50, 300),
    (25, 240),
    (15, 200),
    (8, 200),
    (3, 120),
    (1, 80),
)


def plain_number(value: float) -> str:
    """Four digits or all of the whole part, and no exponent."""
    digits = max(4, len(f"{abs(value):.0f}"))
    return np.format_float_positional(value, digits, fractional=False, trim="-")


def shown_scores(evidence: Evidence) -> np.ndarray:
    """Of two classes, each text's score for the second. Of more, for its bag's prediction."""
    return evidence.signed[:, -1] if evidence.scores.shape[1] <= 2 else evidence.support


def browser_data(
    model: TargetModel,
    corpus: Corpus,
    evidence: Evidence,
    labelled: bool,
    hide_text: bool,
    budget: int = BUDGET,
    flags: bool = False,
) -> dict[str, Any]:
    """Each bag's strongest texts, as many and as long as fit, and a note of what is left out.

    With ``flags``, the bags are people who are flagged or not, the riskiest first.
    """
    labels, n_bags = FLAGS if flags else model.target.labels, min(len(corpus), MOST_BAGS)
    scores, terms = shown_scores(evidence), {} if flags else decision_terms(model, evidence)
    chances, order = softmax(evidence.outputs[0], 1)[:, -1], np.arange(len(corpus))
    if flags:
        passages, scorer = evidence.bags.in_passages, model.blend.text_scorer
        assert scorer is not None
        of_passages = expit(scorer.logits(passages)[:, 0])
        scores = of_passages[evidence.bags.best_passages(of_passages)]
        order = np.argsort(-np.diff(evidence.outputs[0])[:, 0], kind="stable")
    answers = _answers(model, evidence.bags)
    threads = None if hide_text else corpus.instances.get("thread")
    misleads = np.zeros(len(scores), bool)
    if labelled and labels:
        misleads = (evidence.shifted[0].argmax(1) != evidence.bags.targets)[evidence.bags.owners]
    ranks = evidence.bags.ranks(np.where(misleads, evidence.support, np.abs(scores)))
    texts = None if hide_text else corpus.texts
    rows, selected = corpus.instances["row"].to_numpy(), evidence.selected

    def describe(bag: int, most_texts: int, most_characters: int) -> dict[str, Any]:
        start, end = corpus.offsets[bag : bag + 2]
        shown = start + np.flatnonzero(ranks[start:end] < most_texts)
        words = [""] * len(shown) if texts is None else texts.take(shown).to_pylist()
        items = [
            [
                *(int(i - start), int(rows[i]), float(f"{scores[i]:.6g}"), int(selected[i])),
                *_text_and_passage(text, evidence.marked[i], most_characters),
                [] if threads is None else [shorten(t, most_characters) for t in threads.iat[i]],
                answers[i],
            ]
            for i, text in zip(shown, words, strict=True)
        ]
        target = evidence.bags.targets[bag] if labelled else None
        name = {"id": shorten(corpus.bags["bag"].iat[bag], 80), "size": int(end - start)}
        name |= {"chance": round(float(chances[bag]), 4)} if flags else {}
        return (
            name
            | _prediction(labels, evidence.outputs[0, bag], evidence.shift, target)
            | {"sums": terms and _sums(np.array([term[bag] for term in terms.values()]), target)}
            | {"texts": items}
        )

    for most_texts, most_characters in ALLOWANCES:
        bags: list[dict[str, Any]] = []
        size = 0
        while len(bags) < n_bags and size < budget:
            bags.append(describe(order[len(bags)], most_texts, most_characters))
            size += _size_in_page(bags[-1])
        if size < budget:
            break
    left_out, (unit, whose) = [], ("people", "person's") if flags else ("bags", "bag's")
    if len(bags) < len(corpus):
        left_out.append(f"Only the first {len(bags):,} of {len(corpus):,} {unit} are listed.")
    if evidence.bags.sizes.max() > most_texts:
        left_out.append(f"All but each {whose} {most_texts} strongest texts are left out.")
    if any(len(item[4]) == most_characters for bag in bags for item in bag["texts"]):
        left_out.append(f"Texts are cut at {most_characters} characters.")
    strength = np.abs(scores[scores != 0])
    return {
        "bags": bags,
        "n_bags": len(corpus),
        "flags": flags,
        "n_flagged": int((evidence.shifted[0].argmax(1) == 1).sum()),
        "terms": [*terms],
        "labels": [shorten(label, 80) for label in labels],
        "left_out": left_out,
        "running": "start" in corpus.instances and texts is not None and not flags,
        "scale": float(np.quantile(strength, 0.97)) if len(strength) and not flags else 1.0,
    }


def _answers(model: TargetModel, bags: BagSet) -> np.ndarray:
    """What reviewers said of each text, if the model keeps that."""
    if not isinstance(scorer := model.blend.text_scorer, AnsweredScorer):
        return np.full(len(bags.rows), "")
    passages = bags.in_passages
    is_answered = np.isin(answer_keys(passages), scorer.answered_keys)
    has_yes = bags.by_text(is_answered & (scorer.logits(passages)[:, 0] > 0))
    return np.select([has_yes, ~bags.by_text(~is_answered)], ["judged yes", "judged no"], "")


def _sums(terms: np.ndarray, truth: Any) -> list[tuple[int, list[float]]]:
    """The outputs that decide, with their terms. Of several classes: the best two and the true."""
    n_outputs = terms.shape[1]
    shown = [n_outputs - 1]
    if n_outputs > 2:
        best = np.argsort(-terms.sum(0), kind="stable")[:2].tolist()
        shown = [*dict.fromkeys(best if truth is None else [*best, int(truth)])]
    return [(output, [float(f"{term:.8g}") for term in terms[:, output]]) for output in shown]


def _text_and_passage(text: str, marked: np.ndarray, most_characters: int) -> list[str]:
    """What fits of a text. Of a long one, that includes the marked passage, which follows it."""
    start, end = marked.tolist()
    if start < 0 or not text:
        return [shorten(text, most_characters), ""]
    shown = text if end < most_characters or not start else f"\u2026{text[start:]}"
    return [shorten(shown, most_characters), text[start:end].strip()[: most_characters - 2]]


def _prediction(
    labels: Sequence[str], outputs: np.ndarray, shift: np.ndarray, target: Any
) -> dict[str, Any]:
    if not labels:
        truth = None if target is None else plain_number(target)
        return {"prediction": plain_number(outputs[0]), "truth": truth, "wrong": False}
    predicted = int((outputs + shift).argmax())
    return {
        "prediction": shorten(labels[predicted], 80),
        "probability": round(float(softmax(outputs)[predicted]), 6),
        "truth": None if target is None else shorten(labels[target], 80),
        "wrong": (is_wrong := bool(target is not None and target != predicted)),
        # The sign of the scores that led to a mistake.
        "misleading": is_wrong * (-1 if len(labels) == 2 and predicted == 0 else 1),
    }


def _size_in_page(value: Any) -> int:
    dumped = json.dumps(value)
    return len(dumped) + 5 * sum(map(dumped.count, "<>&'"))  # a page needs these escaped

"""Early alerts beside a running TF-IDF model and waiting, and what reviewers' verdicts add."""

from dataclasses import replace

import numpy as np
import pandas as pd
from common import RESULTS, forum, options, toxic
from pytorch_lightning import Trainer
from sklearn.metrics import average_precision_score

from lightning_mil.alerts.alarm import Alarm, AlertGoal
from lightning_mil.alerts.stopping import best_threshold, threshold_for
from lightning_mil.evaluation.alerts import alert_scores, first_crossings
from lightning_mil.evidence.scores import explain
from lightning_mil.io.files import write_table
from lightning_mil.recipes.parser import RecipeParser
from lightning_mil.runs.console import without_epochs
from lightning_mil.runs.scoring import fit_baseline

GOALS = {
    "threshold": {"stop": "threshold"},
    "learned": {"stop": "learned"},
    "threshold, precision 0.9": {"stop": "threshold", "precision": 0.9},
    "learned, precision 0.9": {"stop": "learned", "precision": 0.9},
}
LABELLED_BAGS, JUDGED_SHARE = 200, 0.02


def trained(recipe):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    with without_epochs():
        Trainer(devices=1, enable_model_summary=False, **quiet).fit(recipe.model, recipe.data)
    return recipe.model.model.only


def running_tfidf(baseline, bags):
    """The model of whole bags, on each bag's first texts."""
    logits = np.zeros(len(bags.rows))
    for size in range(1, bags.sizes.max() + 1):
        long = np.flatnonzero(bags.sizes >= size)
        begun = bags.subset(long)
        outputs = baseline.outputs(begun.keep(begun.places < size))[0]
        logits[bags.offsets[long] + size - 1] = outputs[:, 1] - outputs[:, 0]
    return logits


def delays_of(recipe):
    """Each method's delays on the test bags. One fit serves all goals, with the same outputs."""
    fit, given, data = Alarm.fit, [], recipe.data
    label = data.split.targets.only.labels[1]
    Alarm.fit = lambda goal, *rest: given.extend(rest) or fit(goal, *rest)
    recipe = replace(recipe, model=recipe.model.with_options(alert={"label": label}))
    model, Alarm.fit = trained(recipe), fit
    val, test = data.view().bags("val"), data.view().bags("test")
    evidence = model.text_evidence(test)
    for name, goal in GOALS.items():
        alarm = Alarm.fit(AlertGoal(label, **goal), *given)
        yield (
            name,
            alarm.score_streams(evidence, test).delays,
            {"bound": alarm.least_precision or None},
        )
    (baseline,) = fit_baseline("tfidf", data.split)
    checked, tested = running_tfidf(baseline, val), running_tfidf(baseline, test)
    thresholds = {
        "running tfidf": best_threshold(checked, val, val.targets == 1)[0],
        "running tfidf, precision 0.9": threshold_for(0.9, checked, val, val.targets == 1)[0],
    }
    for name, threshold in thresholds.items():
        yield name, first_crossings(tested, test.offsets, threshold), {}
    witnesses = data.split.corpus.instances["witness"].to_numpy()[test.rows]
    yield "everyone at once", np.ones(len(test), int), {}
    yield "the first witness, if it were known", first_crossings(witnesses, test.offsets, 1), {}
    yield "whole bag", model.target.decide(explain(model, test).shifted) * test.sizes, {}


def alerts(arguments, splits):
    for split in splits:
        recipe = RecipeParser([*arguments, *split]).recipe()
        for method, delays, more in delays_of(recipe):
            test, corpus = recipe.data.split.bags("test"), recipe.data.split.corpus
            seen = corpus.instances["witness"].to_numpy()[test.rows] & (
                test.places < delays[test.owners]
            )
            hits = (delays > 0) & (test.targets == 1)
            more["witnesses_read"] = (
                np.median(test.sums(seen.astype(int))[hits]) if hits.any() else None
            )
            scores = alert_scores(delays, test.targets == 1, test.sizes)
            yield (
                {"method": method, "seed": recipe.data.seed, "fold": recipe.data.fold}
                | scores
                | more
            )


def verdicts(data, seeds=range(5)):
    """The verdicts are the true labels of some texts. 500 other bags are tested."""
    for seed in seeds:
        arguments = [*toxic(data), "--data.bags_seed=0", f"--seed_everything={seed}"]
        for method in ("none", "on random texts", "half of them on witnesses"):
            recipe, random = RecipeParser(arguments).recipe(), np.random.default_rng(seed)
            corpus = recipe.data.corpus.subset(random.permutation(1508)[: LABELLED_BAGS + 500])
            corpus.bags["split"] = np.where(np.arange(len(corpus)) < LABELLED_BAGS, "train", "test")
            witness = corpus.instances["witness"]
            if method != "none":
                odds = np.where(witness, witness.mean(), 1 - witness.mean())
                chance = JUDGED_SHARE / (1 if method == "on random texts" else 2 * odds)
                is_judged = random.random(len(witness)) < chance
                corpus.instances["verdict"] = witness.astype(str).where(is_judged, "")
            recipe.data.corpus = replace(corpus)
            model, test = trained(recipe), recipe.data.view().bags("test")
            evidence = explain(model, test)
            yield {"method": method, "seed": seed} | {
                "average_precision": average_precision_score(
                    witness[test.rows], evidence.scores[:, 1]
                ),
                "macro_f1": model.target.measure("macro_f1", evidence.shifted, test.targets),
            }


if __name__ == "__main__":
    given = options(__doc__, ["toxic5", "forum", "verdicts"])
    by_post = [*forum(given.data), "--data.time=post", "--data.witness=hate", "--data.folds=5"]
    parts = {
        "toxic5": alerts(toxic(given.data), ([f"--seed_everything={n}"] for n in range(3))),
        "forum": alerts(by_post, ([f"--data.fold={n}"] for n in range(5))),
        "verdicts": verdicts(given.data),
    }
    for part in given.parts:
        write_table(RESULTS / f"alerts-{part}.csv", table := pd.DataFrame(parts[part]).round(4))
        print(table.groupby("method", sort=False).mean().round(3).to_string())

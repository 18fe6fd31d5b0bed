"""Alerts on long streams, and early alerts beside a running TF-IDF model and waiting."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pandas as pd
from common import RESULTS, forum, options, toxic
from pytorch_lightning import Trainer

from lightning_mil.alerts.alarm import Alarm
from lightning_mil.alerts.calibration import threshold_for
from lightning_mil.alerts.goal import AlertGoal
from lightning_mil.alerts.metrics import alert_scores, first_crossings
from lightning_mil.alerts.stopping import best_threshold
from lightning_mil.console import without_epochs
from lightning_mil.errors import InputError
from lightning_mil.evidence.scores import explain
from lightning_mil.model.scoring import fit_baseline
from lightning_mil.recipes.parser import RecipeParser
from lightning_mil.tables.files import write_table

GOALS = {
    "threshold": {},
    "learned": {"stop": "learned"},
    "threshold, precision 0.8": {"precision": 0.8},
    "learned, precision 0.8": {"stop": "learned", "precision": 0.8},
}
OF_LONG_STREAMS = {
    "Nothing": {},
    "Precision 0.8": {"precision": 0.8},
    "0.5 false alarms": {"false_alarms": 0.5},
    "Precision 0.8 at 2%": {"precision": 0.8, "base_rate": 0.02},
}
STREAMS_TO_DRAW, HARMLESS_BEFORE = 1000, 500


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


def fitted(arguments, cut=lambda corpus: corpus):
    """The model, its data, and the out-of-fold outputs from which any alarm can be fitted."""
    fit, given, recipe = Alarm.fit, [], RecipeParser(arguments).recipe()
    data = recipe.data
    data.corpus = cut(data.corpus)
    alert = {"label": data.split.targets.only.labels[1]}
    Alarm.fit = lambda goal, *rest: given.extend(rest) or fit(goal, *rest)
    model, Alarm.fit = trained(replace(recipe, model=recipe.model.with_options(alert=alert))), fit
    return model, data, given


def of_mixed_sizes(corpus):
    """Each bag's first 3 to 50 texts, evenly on a log scale. It is toxic if one of those is."""
    sizes = np.exp(np.random.default_rng(0).uniform(np.log(3), np.log(51), len(corpus))).astype(int)
    places = np.arange(len(corpus.instances)) - corpus.offsets[corpus.owners]
    corpus = corpus.with_instances(np.flatnonzero(places < sizes[corpus.owners]))
    is_toxic = corpus.instances["witness"].groupby(corpus.owners).any()
    return replace(corpus, bags=corpus.bags.assign(label=np.where(is_toxic, "toxic", "non-toxic")))


def long_streams(model, data):
    """Streams of the test bags' texts, drawn with replacement."""
    test, random = data.view().bags("test"), np.random.default_rng(0)
    evidence, truth = model.text_evidence(test), test.targets == 1
    bags, usual = np.split(evidence, test.offsets[1:-1]), int(model.alarm.running.usual_length)
    harmless = evidence[~truth[test.owners]]
    toxic = evidence[data.split.corpus.instances["witness"].to_numpy()[test.rows]]
    calm = random.choice(harmless, (STREAMS_TO_DRAW, max(30 * usual, HARMLESS_BEFORE)))
    turns = {str(size): random.choice(toxic, (STREAMS_TO_DRAW, size)) for size in (10, 5)}
    turns["bag"] = [bags[bag] for bag in random.choice(np.flatnonzero(truth), STREAMS_TO_DRAW)]
    for name, goal in OF_LONG_STREAMS.items():
        try:
            alarm = model.alarm.with_options(goal)
        except InputError:
            yield {"goal": name}  # the data cannot support it
            continue
        alerted = alarm.score_streams(evidence, test).delays > 0
        rate = goal.get("base_rate", truth.mean())
        right, false = rate * alerted[truth].mean(), (1 - rate) * alerted[~truth].mean()
        row = {"alert_precision": right / (right + false), "alert_recall": alerted[truth].mean()}
        so_far = np.array([np.maximum.accumulate(alarm.read(own)[1]) for own in calm])
        row |= {f"harmless_{n}x": so_far[:, n * usual - 1].mean() for n in (1, 10, 30)}
        for turn, each in turns.items():  # only of those whose harmless past raised no alert
            late = [
                alarm.read(np.r_[past[:HARMLESS_BEFORE], own])[1].any()
                for past, own, before in zip(calm, each, so_far, strict=True)
                if not before[HARMLESS_BEFORE - 1]
            ]
            row[f"new_{turn}"] = np.mean([alarm.read(own)[1].any() for own in each])
            row[f"late_{turn}"] = np.mean(late)
        yield {"goal": name, "usual_length": usual} | row


def delays_of(model, data, given):
    """Each method's delays on the test bags. One fit serves all goals, with the same outputs."""
    val, test = data.view().bags("val"), data.view().bags("test")
    evidence = model.text_evidence(test)
    for name, goal in GOALS.items():
        with suppress(InputError):
            alarm = Alarm.fit(AlertGoal(model.target.labels[1], **goal), *given)
            yield name, alarm.score_streams(evidence, test).delays
    (baseline,) = fit_baseline("tfidf", data.split)
    checked, tested = running_tfidf(baseline, val), running_tfidf(baseline, test)
    thresholds = {"running tfidf": best_threshold(checked, val.offsets, val.targets == 1)[0]}
    peaks = np.maximum.reduceat(checked, val.offsets[:-1])
    with suppress(InputError):
        precise = threshold_for(AlertGoal(precision=0.8), peaks, val.targets == 1)
        thresholds["running tfidf, precision 0.8"] = precise
    for name, threshold in thresholds.items():
        yield name, first_crossings(tested, test.offsets, threshold)
    witnesses = data.split.corpus.instances["witness"].to_numpy()[test.rows]
    yield "everyone at once", np.ones(len(test), int)
    yield "the first witness, if it were known", first_crossings(witnesses, test.offsets, 1)
    yield "whole bag", model.target.decide(explain(model, test).shifted[0]) * test.sizes


def stops(model, data, given):
    test = data.split.bags("test")
    witnesses = data.split.corpus.instances["witness"].to_numpy()[test.rows]
    for method, delays in delays_of(model, data, given):
        seen = witnesses & (test.places < delays[test.owners])
        hits = (delays > 0) & (test.targets == 1)
        read = np.median(test.sums(seen.astype(int))[hits]) if hits.any() else None
        scores = alert_scores(delays, test.targets == 1, test.sizes)
        yield {"method": method} | scores | {"witnesses_read": read}


def streams(data, part):
    """The rows of one corpus's tables of results."""
    by_post = [*forum(data), "--data.time=post", "--data.witness=hate"]
    arguments, n_folds = (
        (by_post, 5) if part == "forum" else ([*toxic(data), "--data.bags_seed=0"], 3)
    )
    cut = [of_mixed_sizes] * (part == "mixed")
    for fold in range(n_folds):
        own = fitted([*arguments, f"--data.folds={n_folds}", f"--data.fold={fold}"], *cut)
        for row in long_streams(*own[:2]):
            yield f"long-{part}", {"fold": fold} | row
        for row in () if cut else stops(*own):
            yield part, {"fold": fold} | row


if __name__ == "__main__":
    given, tables = options(__doc__, ["forum", "mixed", "toxic5"]), defaultdict(list)
    for part in given.parts:
        for name, row in streams(given.data, part):
            tables[name].append(row)
    for name, rows in tables.items():
        write_table(RESULTS / f"alerts-{name}.csv", table := pd.DataFrame(rows).round(4))
        keys = [key for key in ("goal", "method") if key in table]
        print(table.groupby(keys, sort=False).mean().round(3).to_string())

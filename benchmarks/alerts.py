"""Alerts on long streams, and early alerts beside a running TF-IDF model and waiting."""

from collections import defaultdict
from dataclasses import replace

import numpy as np
import pandas as pd
from common import RESULTS, forum, options, toxic
from pytorch_lightning import Trainer

from lightning_mil.alerts.alarm import Alarm
from lightning_mil.alerts.goal import AlertGoal
from lightning_mil.alerts.metrics import alert_scores, first_crossings
from lightning_mil.alerts.stopping import best_threshold
from lightning_mil.console import without_epochs
from lightning_mil.errors import InputError
from lightning_mil.evidence.scores import explain
from lightning_mil.model.scoring import fit_baseline
from lightning_mil.recipes.parser import RecipeParser
from lightning_mil.tables.files import write_table

OF_LONG_STREAMS = {
    "Nothing": {},
    "Precision 0.8": {"precision": 0.8},
    "0.5 false alarms": {"false_alarms": 0.5},
}
FOLDS, STREAMS_TO_DRAW, HARMLESS_BEFORE = 3, 500, 500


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


def long_streams(fitted_alarm, evidence, test, witnesses):
    """Streams of the test bags' texts, drawn with replacement."""
    truth, random = test.targets == 1, np.random.default_rng(0)
    usual = round(fitted_alarm.running.usual_length)
    size = STREAMS_TO_DRAW, max(30 * usual, HARMLESS_BEFORE)
    calm = random.choice(evidence[~truth[test.owners]], size)
    turns = random.choice(evidence[witnesses], (STREAMS_TO_DRAW, 5))
    for name, goal in OF_LONG_STREAMS.items():
        try:
            alarm = fitted_alarm.with_options(goal)
        except InputError:
            yield {"goal": name}  # the data cannot support it
            continue
        alerted = alarm.score_streams(evidence, test).delays > 0
        row = {"alert_precision": truth[alerted].mean(), "alert_recall": alerted[truth].mean()}
        so_far = np.array([np.maximum.accumulate(alarm.read(stream)[1]) for stream in calm])
        row |= {f"harmless_{n}x": so_far[:, n * usual - 1].mean() for n in (1, 10, 30)}
        late = np.c_[calm[:, :HARMLESS_BEFORE], turns][~so_far[:, HARMLESS_BEFORE - 1]]
        for who, each in (("new", turns), ("late", late)):
            row[f"caught_{who}"] = np.mean([alarm.read(stream)[1].any() for stream in each])
        yield {"goal": name, "usual_length": usual} | row


def delays_of(model, data, given):
    """Each method's delays on the test bags. One fit serves both stops, with the same outputs."""
    val, test = data.view().bags("val"), data.view().bags("test")
    evidence = model.text_evidence(test)
    for stop in ("threshold", "learned"):
        alarm = Alarm.fit(AlertGoal(model.target.labels[1], stop=stop), *given)
        yield stop, alarm.score_streams(evidence, test).delays
    (baseline,) = fit_baseline("tfidf", data.split)
    threshold = best_threshold(running_tfidf(baseline, val), val.offsets, val.targets == 1)[0]
    yield "running tfidf", first_crossings(running_tfidf(baseline, test), test.offsets, threshold)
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
    arguments = by_post if part == "forum" else [*toxic(data), "--data.bags_seed=0"]
    cut = [of_mixed_sizes] * (part == "mixed")
    for fold in range(FOLDS):
        model, source, given = fitted(
            [*arguments, f"--data.folds={FOLDS}", f"--data.fold={fold}"], *cut
        )
        test = source.view().bags("test")
        witnesses = source.split.corpus.instances["witness"].to_numpy()[test.rows]
        for row in long_streams(model.alarm, model.text_evidence(test), test, witnesses):
            yield f"long-{part}", {"fold": fold} | row
        for row in stops(model, source, given) if part == "toxic5" else ():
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

"""The default beside TF-IDF and other numbers of members, with few labelled bags.

Each sample labels so many bags, a tenth of them for validation, and tests on other people's.
"""

import copy
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from common import RESULTS, casino, congress, forum, options, toxic

from lightning_mil.data.splits import split_groups
from lightning_mil.evaluation.intervals import ScoredBags, gain_interval
from lightning_mil.io.files import write_table
from lightning_mil.recipes.parser import RecipeParser
from lightning_mil.recipes.recipe import Recipe
from lightning_mil.runs.console import without_epochs
from lightning_mil.runs.scoring import fit_baseline
from lightning_mil.runs.training import Training
from lightning_mil.tasks import ReinforcedMIL

MOST_TESTED = 500
# Part: the corpora, their sizes, the members, and the seeds of the samples.
PARTS = {
    "few-labels": (("party", "gender", "age", "casino"), (100, 400), (1, 5), range(5)),
    # This chose the default, on other samples than those above.
    "members": (
        ("toxic5", "gender", "casino", "forum"),
        (100, 700),
        (1, 5, 10),
        range(100, 103),
    ),
}


def arguments_of(name, given):
    if name in ("party", "gender", "age"):
        return congress(given.data, name)
    if name == "casino":
        return casino(given.data, given.work)
    return toxic(given.data) if name == "toxic5" else forum(given.data)


def sample(data, n_bags, seed):
    """The same DataModule, with another split."""
    split, groups = data.split, data.split.corpus.bags["group"]
    people = np.random.default_rng(seed).permutation(groups.unique().to_numpy(object))
    reached = groups.map(groups.value_counts()[people].cumsum()).to_numpy()
    splits = np.where(reached <= n_bags + MOST_TESTED, "test", "unused").astype(object)
    labelled = reached <= n_bags
    inner = split_groups(groups.to_numpy(object)[labelled], split.truth[labelled], seed)
    splits[labelled] = np.where(inner == "val", "val", "train")
    sampled = copy.copy(data)
    sampled.split, sampled.training_seed = replace(split, splits=splits), seed
    return sampled


def outputs_of(method, data):
    if method == "tfidf":
        return fit_baseline("tfidf", data.split)[0].outputs(data.split.bags("test"))
    recipe = Recipe(data, ReinforcedMIL(members=method), trainer={"devices": 1, "logger": False})
    with tempfile.TemporaryDirectory() as folder, without_epochs():
        task, view, _ = Training(recipe, Path(folder), resumable=False).run()
    return task.model.read(view.bags("test")).outputs.numpy() + task.model.only.decision_shift()


def measure(data, n_bags, members, seeds):
    """One row a method, with the gain of 5 members over it."""
    target, tests, seconds = data.split.targets.only, {}, {}
    for seed in seeds:
        test = (sampled := sample(data, n_bags, seed)).split.bags("test")
        for method in ("tfidf", *members):
            start = time.process_time()
            tested = ScoredBags(outputs_of(method, sampled), test.targets, test.groups)
            seconds[method] = seconds.get(method, 0) + (time.process_time() - start) / len(seeds)
            tests.setdefault(method, []).append(tested)
    for method, own in tests.items():
        scores = pd.DataFrame([target.score(tested.outputs, tested.truth) for tested in own])
        low, high = gain_interval(target, tests[5], own) if method != 5 else (None, None)
        row = {"bags": n_bags, "method": method, "samples": len(seeds)}
        row |= {"macro_f1": scores["macro_f1"].mean(), "deviation": scores["macro_f1"].std()}
        row |= {"auroc": scores["auroc"].mean(), "seconds": seconds[method]}
        yield row | {"gain_of_5_low": low, "gain_of_5_high": high}


if __name__ == "__main__":
    given = options(__doc__, PARTS)
    for part in given.parts:
        (names, sizes, members, seeds), rows = PARTS[part], []
        for name in names:
            (data := RecipeParser(arguments_of(name, given)).recipe().data).embed()
            own = range(20) if (part, name) == ("few-labels", "casino") else seeds  # it is noisy
            for size in sizes:
                rows += [{"corpus": name} | row for row in measure(data, size, members, own)]
                print(pd.DataFrame(rows).tail(len(members) + 1).round(3), flush=True)
        write_table(RESULTS / f"{part}.csv", pd.DataFrame(rows).round(4))

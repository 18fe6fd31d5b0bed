"""The default beside TF-IDF with 100 labelled bags, a tenth of them for validation.

Each sample tests on other people's bags.
"""

import copy
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from common import RESULTS, casino, congress, forum, mfq, options, persona

from lightning_mil.console import without_epochs
from lightning_mil.corpus.splits import split_groups
from lightning_mil.model.scoring import fit_baseline
from lightning_mil.recipes.parser import RecipeParser
from lightning_mil.recipes.recipe import Recipe
from lightning_mil.runs.training import Training
from lightning_mil.tables.files import write_table
from lightning_mil.tasks import ReinforcedMIL

N_LABELLED, MOST_TESTED, N_SAMPLES = 100, 500, 5
CORPORA = {
    "congress": lambda data, _: [*congress(data, "[party, gender, age]"), "--data.static=true"],
    "mfq": lambda data, _: mfq(data),
    "casino": casino,
    "persona": persona,
    "forum": lambda data, _: forum(data),
}


def sample(data, n_bags, seed):
    """The same DataModule, with another split."""
    split, groups = data.split, data.split.corpus.bags["group"]
    people = np.random.default_rng(seed).permutation(groups.unique().to_numpy(object))
    reached = groups.map(groups.value_counts()[people].cumsum()).to_numpy()
    splits = np.where(reached <= n_bags + MOST_TESTED, "test", "unused").astype(object)
    labelled = reached <= n_bags
    first = next(iter(split.targets))
    strata = first.strata(next(split.targets.truths(split.truth[labelled]))[1])
    inner = split_groups(groups.to_numpy(object)[labelled], strata, seed)
    splits[labelled] = np.where(inner == "val", "val", "train")
    sampled = copy.copy(data)
    sampled.split, sampled.training_seed = replace(split, splits=splits), seed
    return sampled


def scores_on(data):
    """One row for each method and target."""
    recipe = Recipe(data, ReinforcedMIL(), trainer={"devices": 1, "logger": False})
    with tempfile.TemporaryDirectory() as folder, without_epochs():
        task, view, _ = Training(recipe, Path(folder), resumable=False).run()
    ours = task.model.by_target(test := view.bags("test"), task.model.read(test))
    for (model, bags, output), tfidf in zip(ours, fit_baseline("tfidf", data.split), strict=True):
        answers = {
            "tfidf": (tfidf.outputs(bags), 0.0),
            "default": (output.outputs.numpy(), model.decision_shift()),
        }
        for method, (outputs, shift) in answers.items():
            scores = model.target.score(outputs, bags.targets, shift)
            kept = {name: scores.get(name) for name in ("macro_f1", "auroc", "r2", "pearson_r")}
            yield {"target": model.target.name, "method": method} | kept


if __name__ == "__main__":
    given = options(__doc__, CORPORA)
    for name in given.parts:
        (data := RecipeParser(CORPORA[name](given.data, given.work)).recipe().data).embed()
        rows = [
            {"sample": seed} | row
            for seed in range(N_SAMPLES)
            for row in scores_on(sample(data, N_LABELLED, seed))
        ]
        write_table(RESULTS / f"few-labels-{name}.csv", pd.DataFrame(rows).round(4))

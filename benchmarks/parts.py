"""The default beside its own parts, beside `linear`, and beside itself with no selection."""

import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
from common import RESULTS, casino, congress, forum, mfq, options, persona, toxic
from rare_bags import RARE_TASKS, rare_task

from lightning_mil.blend.blend import side_by_side
from lightning_mil.console import without_epochs
from lightning_mil.model import fitting
from lightning_mil.recipes.parser import RecipeParser
from lightning_mil.recipes.recipe import Recipe
from lightning_mil.runs.training import Training
from lightning_mil.tables.files import write_table
from lightning_mil.tasks import ReinforcedMIL

RUNS = range(3)  # seeds, or the first of 5 folds. The settings were chosen on seeds from 100 on
EVERY_TEXT = 10_000
MOST_READ_WHOLE = 200  # a fit without selection takes time in proportion to a bag's size
IN_FOLDS = {
    "forum": lambda data, _: forum(data),
    "casino": casino,
    "mfq": lambda data, _: mfq(data),
    "persona": persona,
    "congress": lambda data, _: [*congress(data, "[party, gender, age]"), "--data.static=true"],
}


def arguments_of(name, run, data, work):
    if name in RARE_TASKS:
        return [*rare_task(name, run, data, work), f"--seed_everything={run}"]
    if name == "toxic5":
        return [*toxic(data), "--data.bags_seed=0", f"--seed_everything={run}"]
    return [*IN_FOLDS[name](data, work), "--data.folds=5", f"--data.fold={run}"]


def fitted(data, task):
    """The model, and the CPU seconds of its fit and of the witnesses' part of that."""
    spent, fit_witnesses = [], fitting.fit_witnesses

    def timed(*arguments):
        start, part = time.process_time(), fit_witnesses(*arguments)
        spent.append(time.process_time() - start)
        return part

    recipe = Recipe(data, task, trainer={"devices": 1, "logger": False})
    with tempfile.TemporaryDirectory() as folder, without_epochs():
        with patch.object(fitting, "fit_witnesses", timed):
            start = time.process_time()
            Training(recipe, Path(folder), resumable=False).run()
        return task.model, {"seconds": time.process_time() - start, "of_witnesses": sum(spent)}


def scores_on(recipe):
    """One row for each target and method. The ranking is AUROC, or Pearson's r."""
    test, task = recipe.data.view().bags("test"), recipe.model
    tasks = {"default": task, "linear": ReinforcedMIL(members=0)}
    size = np.median(test.n_passages)
    if task.options["bag_size"] < size <= MOST_READ_WHOLE and len(recipe.data.outcomes) == 1:
        tasks["no selection"] = task.with_options(bag_size=EVERY_TEXT)
    for method, task in tasks.items():
        whole, times = fitted(recipe.data, task)
        for model, bags, output in whole.by_target(test, whole.read(test)):
            target, outputs = model.target, {method: output.outputs.numpy()}
            scores = target.score(outputs[method], bags.targets, model.decision_shift())
            if model.network:
                alone = model.network_output(bags)
                read = (model.blend.parts, bags.in_passages, alone.selected.numpy())
                each = np.split(side_by_side(alone.outputs.numpy(), *read), 1 + len(read[0]), -1)
                names = (f"{method}: {part}" for part in ("network", *model.blend.parts))
                outputs |= dict(zip(names, each, strict=True))
            for name, draws in outputs.items():
                row = {"target": target.name, "method": name}
                row["ranking"] = target.measure(target.ranking_metric, draws, bags.targets)
                yield row | (
                    {"headline": scores[target.headline]} | times if name == method else {}
                )


if __name__ == "__main__":
    given = options(__doc__, [*RARE_TASKS, "toxic5", *IN_FOLDS])
    for name in given.parts:
        rows = [
            {"run": run} | row
            for run in RUNS
            for row in scores_on(
                RecipeParser(arguments_of(name, run, given.data, given.work)).recipe()
            )
        ]
        write_table(RESULTS / f"parts-{name}.csv", table := pd.DataFrame(rows).round(4))
        means = table.drop(columns="run").groupby(["target", "method"], sort=False).mean()
        print(name, means.round(3), sep="\n", flush=True)

"""How faithful the default model's evidence is, and how sure the model is of short bags."""

import json

import numpy as np
import pandas as pd
from common import congress, options, record, toxic
from scipy.special import softmax

import lightning_mil
from lightning_mil.recipes.parser import RecipeParser
from lightning_mil.runs.fit import fit_run


def measure(arguments, run):
    recipe = RecipeParser(arguments).recipe()
    fit_run(recipe, run)
    tests = json.loads((run / "faithfulness.json").read_bytes())
    figures = {f"witnesses {name}": value for name, value in tests.get("witnesses", {}).items()}
    for order in ("top", "random"):
        for label, share in tests[f"deleting_{order}"]["5"]["right_answers_flipped"].items():
            figures[f"right {label} answers flipped by deleting 5 {order}"] = share
        for action in ("deleting", "keeping"):
            figures[f"probability, {action} 5 {order}"] = tests[f"{action}_{order}"]["5"][
                "probability"
            ]

    model, test = lightning_mil.load(run).model.only, recipe.data.view().bags("test")
    for size in (1, 5, 20, "all"):
        outputs = model.read(test if size == "all" else test.cut(size, seed=1)).outputs.numpy()
        metrics, confidence = (
            model.target.score(outputs, test.targets, model.decision_shift()),
            softmax(outputs[0], 1).max(1),
        )
        figures[f"{size} texts: mean confidence"] = confidence.mean()
        figures[f"{size} texts: share above 0.99"] = np.mean(confidence > 0.99)
        figures |= {
            f"{size} texts: {name}": metrics[name] for name in ("accuracy", "calibration_error")
        }
    return figures


if __name__ == "__main__":
    given = options(__doc__, parts=["toxic5", "congress-party"])
    tasks = {"toxic5": (toxic(given.data), 5), "congress-party": (congress(given.data, "party"), 3)}
    for name in given.parts:
        arguments, n_seeds = tasks[name]
        seeds = pd.DataFrame(
            measure(
                [*arguments, f"--seed_everything={seed}"], given.work / f"evidence-{name}-{seed}"
            )
            for seed in range(n_seeds)
        )
        record(f"evidence-{name}", {"seeds": n_seeds} | seeds.agg(["mean", "std"]).to_dict())

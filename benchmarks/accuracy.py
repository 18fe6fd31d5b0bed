"""Every comparison in docs/results.md. Several copies may run at once, and a rerun resumes."""

import json
from itertools import product

import pandas as pd
from common import RESULTS, congress, options, toxic

from lightning_mil.experiments.compare import compare
from lightning_mil.experiments.summary import summarise
from lightning_mil.files import write_table, write_text
from lightning_mil.pipeline.config import RecipeCLI

PAPER_METHODS = ["tfidf", "mean-mlp", "mil", "ensemble", "full", "rl"]
ATTENTION = "--model.pooling=Attention"
HALF_THE_WORK = ["--model.max_length=48", "--model.frozen_layers=-2"]  # as in toxic10-finetune
TARGETS = ("party", "gender", "age")


def comparisons(data, work):
    """Name: (arguments, methods, folds, seeds)."""

    def variant(name, base, **settings):
        file = work / "methods" / f"{name}.yaml"
        write_text(
            file, json.dumps({"include": f"methods/{base}", "model": {"init_args": settings}})
        )
        return str(file)

    at_random = variant("finetune-random", "rl-finetune", selection="random")
    table = {
        "toxic5": (toxic(data), ["tfidf", "rl", "default"], 1, 10),
        "toxic5-finetune": (toxic(data, "toxic5-finetune"), ["tfidf", "rl", "rl-finetune"], 1, 5),
        "toxic10-finetune": (toxic(data, "toxic10-finetune"), ["tfidf", "rl", "rl-finetune"], 1, 3),
        "toxic10-finetune-random": (toxic(data, "toxic10-finetune"), ["tfidf", at_random], 1, 1),
        "congress-gender-finetune": (
            [*congress(data, "gender"), "--config=methods/rl-finetune", *HALF_THE_WORK],
            ["tfidf", "rl", "rl-finetune"],
            1,
            1,
        ),
    }
    for label in TARGETS:
        table[f"congress-{label}"] = (congress(data, label), ["majority", "tfidf", "default"], 5, 2)

    # The paper's grid.
    for k in (5, 10):
        for pooling in ("Attention", "Max", "Mean", "RepSet"):
            arguments = [*toxic(data, f"toxic{k}"), f"--model.pooling={pooling}"]
            methods = PAPER_METHODS if pooling == "Attention" else PAPER_METHODS[2:]
            table[f"paper-toxic{k}-{pooling.lower()}"] = (arguments, methods, 1, 10)
        table[f"paper-toxic{k}-rl-paper"] = (toxic(data, f"toxic{k}"), ["rl-paper"], 1, 5)
    every_method = [*PAPER_METHODS, "rl-paper"]
    for label in TARGETS:
        table[f"paper-congress-{label}"] = ([*congress(data, label), ATTENTION], every_method, 5, 1)
    for label in ("Care", "Fairness", "Loyalty", "Authority", "Purity"):
        mfq = [
            "--config=mfq",
            f"--data.path={data}/mfq/participants.jsonl.gz",
            f"--data.label={label}",
        ]
        table[f"paper-mfq-{label.lower()}"] = ([*mfq, ATTENTION], every_method, 5, 1)
    roberta = ["--config=paper/parts/roberta", "--data.max_length=128", ATTENTION]
    table["paper-toxic5-roberta"] = ([*toxic(data), *roberta], every_method, 1, 3)
    variants = [
        variant(
            f"{sampler}-{core}-{seen}", "rl-paper", sampler=sampler, core=core, policy_input=seen
        )
        for sampler, core, seen in product(
            ("static", "with_replacement", "without_replacement"),
            ("mil", "ensemble"),
            ("features", "autoencoder"),
        )
    ]
    table["paper-toxic5-variants"] = (toxic(data), variants, 1, 2)
    return table


def keep(name, folder):
    """Copy the results into the repository, with methods named without their paths."""
    cells = [json.loads(file.read_bytes()) for file in sorted(folder.glob("cells/*.json"))]
    for cell in cells:
        cell["row"]["method"] = cell["row"]["method"].rpartition("/")[2].removesuffix(".yaml")
    summary = summarise(cells)
    write_table(RESULTS / f"{name}.csv", pd.DataFrame([cell["row"] for cell in cells]).round(4))
    write_table(RESULTS / f"{name}-summary.csv", summary.round(4))
    print(name, summary.to_string(index=False, float_format="%.3f"), sep="\n")


if __name__ == "__main__":
    given = options(__doc__, parts=["missing"])
    table = comparisons(given.data, given.work)
    missing = [name for name in table if not (RESULTS / f"{name}.csv").exists()]
    for name in missing if given.parts == ["missing"] else given.parts:
        arguments, methods, folds, seeds = table[name]
        if compare(RecipeCLI(arguments), methods, folds, seeds, given.work / name) is not None:
            keep(name, given.work / name)

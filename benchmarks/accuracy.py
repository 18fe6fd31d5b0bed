"""Every comparison in the manual. Several copies may run at once, and a rerun resumes."""

import json
from itertools import islice, product

import pandas as pd
from common import RESULTS, casino, congress, options, persona, toxic

from lightning_mil.io.files import write_table, write_text
from lightning_mil.recipes.parser import RecipeParser
from lightning_mil.runs.compare import compare
from lightning_mil.runs.summary import summarise

HALF_THE_WORK = ["--model.max_length=48", "--model.frozen_layers=-2"]  # as in toxic10-finetune
BF16 = "--trainer.precision=bf16-mixed"
TARGETS = ("party", "gender", "age")
FOUNDATIONS = ("Care", "Fairness", "Loyalty", "Authority", "Purity")
ENSEMBLE_EPOCHS = 20  # by then its learning rate has fallen to 12%
GRID_SETTINGS = {
    "mil": {},
    "ensemble": {"epochs": ENSEMBLE_EPOCHS},
    "full": {},
    "rl": {"members": 1},
}


def variant(work, name, base, **settings):
    """The path of a method that is ``base`` with other settings."""
    file = work / "methods" / f"{name}.yaml"
    included = [] if base == "default" else [f"methods/{base}"]
    write_text(file, json.dumps({"include": included, "model": {"init_args": settings}}))
    return str(file)


def our_comparisons(data, work):
    """Name: (arguments, methods, folds, seeds)."""
    at_random = variant(work, "finetune-random", "rl-finetune", selection="random")
    tuned = ["tfidf", "default", "rl-finetune"]
    table = {
        "toxic5": (toxic(data), ["tfidf", "rl", "default"], 1, 10),
        "toxic5-finetune": ([*toxic(data, "toxic5-finetune"), BF16], tuned, 1, 3),
        "toxic10-finetune": (toxic(data, "toxic10-finetune"), ["tfidf", "rl", "rl-finetune"], 1, 3),
        "toxic10-finetune-random": (toxic(data, "toxic10-finetune"), ["tfidf", at_random], 1, 1),
        "congress-gender-finetune": (
            [*congress(data, "gender"), "--config=methods/rl-finetune", *HALF_THE_WORK, BF16],
            tuned,
            5,
            1,
        ),
    }
    table["skim-toxic5"] = (toxic(data), ["static", "skim", "default"], 1, 10)
    table["skim-toxic5-folds"] = (toxic(data), ["static", "skim", "default"], 5, 1)
    for label in TARGETS[:2]:
        table[f"skim-{label}"] = (congress(data, label), ["static", "skim", "default"], 5, 1)
    table["skim-gender"][1].append(variant(work, "skim-20", "skim", bag_size=20))
    alone = variant(work, "one-member", "default", members=1)
    table["toxic5-minilm"] = ([*toxic(data), "--data.bags_seed=0"], ["rl"], 1, 10)
    roberta = ["--config=paper/parts/roberta", "--data.max_length=32", "--data.bags_seed=0"]
    lone = variant(work, "rl-one-member", "rl", members=1)
    table["toxic5-roberta"] = ([*toxic(data), *roberta], ["tfidf", lone, "rl"], 1, 10)
    attention = {"pooling": {"class_path": "Attention"}}
    attending = [variant(work, f"attention-{n}", "rl", members=n, **attention) for n in (1, 5)]
    attending.append(variant(work, "attention-patient", "rl", members=1, patience=20, **attention))
    table["toxic5-roberta-attention"] = ([*toxic(data), *roberta], attending, 1, 10)
    for sample in range(2):
        methods = ["tfidf", "rl", "default", alone]
        table[f"casino-{sample}"] = (casino(data, work, 400, sample), methods, 5, 2)
    words = variant(work, "no-characters", "default", blend=["words", "features", "calibration"])
    table["persona"] = (persona(data, work), ["tfidf", "default", words], 5, 2)
    for label in TARGETS:
        table[f"congress-{label}"] = (congress(data, label), ["majority", "tfidf", "default"], 5, 2)
    return table


def papers_grid(data, work):
    """The same for the paper's tables. A method whose name has no pooling uses attention."""

    def pooled(pooling):
        suffix = "" if pooling == "Attention" else f"-{pooling.lower()}"
        return [
            variant(work, name + suffix, name, pooling={"class_path": pooling}, **settings)
            for name, settings in GRID_SETTINGS.items()
        ]

    def algorithm_1(sampler, core, policy_input):
        settings = {"sampler": sampler, "core": core, "policy_input": policy_input}
        pretraining = {"pretrain_epochs": ENSEMBLE_EPOCHS} if core == "ensemble" else {}
        return variant(work, "-".join(settings.values()), "rl-paper", **settings, **pretraining)

    with_attention = ["tfidf", "mean-mlp", *pooled("Attention")]
    every_method = [*with_attention, "rl-paper"]
    every_pooling = with_attention + pooled("Max") + pooled("Mean") + pooled("RepSet")
    table = {}
    for name in ("toxic5", "toxic10"):
        table[f"paper-{name}"] = (toxic(data, name), every_pooling, 1, 10)
        table[f"paper-{name}-rl-paper"] = (toxic(data, name), ["tfidf", "rl-paper"], 1, 5)
    searched = [*toxic(data), "--config=paper/parts/searched"]
    table["paper-toxic5-searched"] = (searched, ["rl-paper"], 1, 5)
    for label in TARGETS:
        table[f"paper-congress-{label}"] = (congress(data, label), every_method, 5, 1)
    for label in FOUNDATIONS:
        path = data / "mfq/participants.jsonl.gz"
        mfq = ["--config=mfq", f"--data.path={path}", f"--data.label={label}"]
        table[f"paper-mfq-{label.lower()}"] = (mfq, every_method, 5, 1)
    variants = product(
        ("static", "with_replacement", "without_replacement"),
        ("mil", "ensemble"),
        ("features", "autoencoder"),
    )
    table["paper-toxic5-variants"] = (toxic(data), [algorithm_1(*v) for v in variants], 1, 2)
    roberta = ["--config=paper/parts/roberta", "--data.max_length=128", "--data.bags_seed=0"]
    table["paper-toxic5-roberta"] = ([*toxic(data), *roberta], every_method, 1, 3)
    return table


def two_kinds(data, work, n_bags=1000, size=12):
    """A bag is positive if it has both a toxic comment and a turn of a negotiation.

    A negative one has two of either kind, so that no count of such texts tells the label.
    """
    comments = pd.read_parquet(data / "toxic/comments.parquet")
    others, rude = (own["comment_text"] for _, own in comments.groupby("toxic"))
    turns = pd.read_parquet(data / "casino/turns.parquet")["text"].drop_duplicates()
    others, *kinds = (iter(pool.sample(frac=1, random_state=0)) for pool in (others, rude, turns))
    rows = []
    for bag in range(n_bags):
        pair = [(0, 1), (0, 0), (1, 0), (1, 1)][bag % 4]
        texts = [*(next(kinds[kind]) for kind in pair), *islice(others, size - 2)]
        rows += [(bag, text, len(set(pair)) - 1) for text in texts]
    write_table(
        file := work / "two-kinds.parquet", pd.DataFrame(rows, columns=["bag", "text", "label"])
    )
    poolings = ("Additive", "Attention", "SetTransformer", "DSMIL")
    methods = [
        variant(work, name, "rl", pooling={"class_path": name}, members=1, patience=10)
        for name in poolings
    ]
    return {
        "two-kinds": ([f"--data.path={file}", "--data.max_length=96"], ["tfidf", *methods], 5, 1)
    }


def keep(name, folder):
    """Copy the results into the repository, with methods named without their paths."""
    stored = [json.loads(file.read_bytes()) for file in sorted(folder.glob("cells/*.json"))]
    cells = [test for cell in stored for test in cell["tests"]]
    for cell in cells:
        cell["row"]["method"] = cell["row"]["method"].rpartition("/")[2].removesuffix(".yaml")
    summary = summarise(cells)
    write_table(RESULTS / f"{name}.csv", pd.DataFrame([cell["row"] for cell in cells]).round(4))
    write_table(RESULTS / f"{name}-summary.csv", summary.round(4))
    print(name, summary.to_string(index=False, float_format="%.3f"), sep="\n")


if __name__ == "__main__":
    given = options(__doc__, parts=["missing"])
    table = our_comparisons(given.data, given.work) | papers_grid(given.data, given.work)
    table |= two_kinds(given.data, given.work)
    missing = [name for name in table if not (RESULTS / f"{name}.csv").exists()]
    for name in missing if given.parts == ["missing"] else given.parts:
        arguments, methods, folds, seeds = table[name]
        if compare(RecipeParser(arguments), methods, folds, seeds, given.work / name) is not None:
            keep(name, given.work / name)

"""Every comparison in the manual. Several copies may run at once, and a rerun resumes."""

import json
from itertools import islice

import pandas as pd
from common import RESULTS, casino, congress, forum, mfq, options, persona, toxic

import lightning_mil
from lightning_mil.recipes.parser import RecipeParser
from lightning_mil.runs.summary import summarise
from lightning_mil.tables.files import write_table, write_text

HALF_THE_WORK = ["--model.max_length=48", "--model.frozen_layers=-2"]  # as in toxic10-finetune
ONE_DRAW = "--data.bags_seed=0"  # so that all seeds share their features
ENSEMBLE_EPOCHS = 20  # by then its learning rate has fallen to 12%


def variant(work, name, base, **settings):
    """The path of a method that is ``base`` with other settings."""
    file = work / "methods" / f"{name}.yaml"
    included = [] if base == "default" else [f"methods/{base}"]
    write_text(file, json.dumps({"include": included, "model": {"init_args": settings}}))
    return str(file)


def headline(data, work):
    """Name: (arguments, methods, folds, seeds)."""
    methods = ["tfidf", "default", "fast"]
    return {
        "toxic5": ([*toxic(data), ONE_DRAW], methods, 1, 5),
        "congress": (congress(data, "[party, gender, age]"), methods, 5, 1),
        "mfq": (mfq(data), methods, 5, 1),
        "casino": (casino(data, work), methods, 5, 1),
        "persona": (persona(data, work), methods, 5, 1),
        "forum": (forum(data), methods, 5, 1),
    }


def other_methods(data, work):
    tuned = ["default", "rl-finetune"]
    gender = [*congress(data, "gender"), "--config=methods/rl-finetune", *HALF_THE_WORK]
    return {
        "toxic5-finetune": ([*toxic(data, "toxic5-finetune"), ONE_DRAW], tuned, 1, 3),
        "congress-gender-finetune": (gender, tuned, 5, 1),
        "toxic5-skim": ([*toxic(data), ONE_DRAW], ["static", "skim"], 1, 5),
    }


def papers_other_rows(data, work):
    by_bag = [*congress(data, "[party, gender, age]"), "--data.split_by=bag"]
    return {
        "toxic10": ([*toxic(data, "toxic10"), ONE_DRAW], ["tfidf", "default"], 1, 3),
        "congress-by-bag": (by_bag, ["tfidf", "static"], 1, 3),
    }


def like_the_paper(data, work):
    """Its two best methods with each pooling. Both sample without replacement."""
    methods = [
        variant(work, f"{name}-{pooling}", name, pooling={"class_path": pooling}, **settings)
        for name, settings in (("ensemble", {"epochs": ENSEMBLE_EPOCHS}), ("rl-paper", {}))
        for pooling in ("Attention", "Max", "Mean", "RepSet")
    ]
    return {"paper-toxic5": ([*toxic(data), ONE_DRAW], methods, 1, 3)}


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


def compare(arguments, out, methods, **options):
    cli = RecipeParser(arguments)
    recipe, settings = cli.recipe(), cli.given()["model"].get("init_args", {})
    options |= {"model_options": settings, "may_be_unused": settings, "trainer": recipe.trainer}
    return lightning_mil.compare(recipe.data, out, methods, **options)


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
    table = {}
    for group in (headline, other_methods, papers_other_rows, like_the_paper, two_kinds):
        table |= group(given.data, given.work)
    missing = [name for name in table if not (RESULTS / f"{name}.csv").exists()]
    for name in missing if given.parts == ["missing"] else given.parts:
        arguments, methods, folds, seeds = table[name]
        if compare(arguments, given.work / name, methods, folds=folds, seeds=seeds) is not None:
            keep(name, given.work / name)

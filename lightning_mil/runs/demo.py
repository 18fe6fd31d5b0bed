"""What the demo shows beyond a plain ``fit``."""

import textwrap
from pathlib import Path

import numpy as np

from lightning_mil.console import without_epochs
from lightning_mil.data import BagDataModule
from lightning_mil.evidence.scores import evidence_table, explain
from lightning_mil.model.scoring import evaluate
from lightning_mil.recipes.recipe import Recipe
from lightning_mil.runs.training import Training
from lightning_mil.store.folder import open_model
from lightning_mil.tasks import SupervisedMIL

BAGS_TO_SHOW = 3


def show_selection(source: BagDataModule, run: Path) -> tuple[float, str]:
    """The test score of a classifier that reads as many random texts, and some picks as text."""
    model = open_model(run).model.eval()
    at_random = SupervisedMIL(selection="random", bag_size=model.config.options["bag_size"])
    alike = {name: getattr(model.schema.encoder, name) for name in ("layers", "passages")}
    embedding = source.given_embedding.with_defaults(alike)
    with_same_features = source.with_options(given_embedding=embedding)
    with without_epochs():
        training = Training(Recipe(with_same_features, at_random), run / "random-selection")
        baseline, data, _ = training.run_alone()
    bags = data.bags("test")
    random_score = evaluate(baseline.model, "test", data.split.corpus, bags)["macro_f1"]

    corpus, evidence = data.split.corpus_of("test"), explain(model.only, bags)
    table = evidence_table(model.targets, corpus, [evidence])
    table["witness"] = corpus.instances["witness"]
    predictions = model.predictions([evidence.output])
    lines = ["Selected in the first test bags that hide modern sentences (* marks those):"]
    for bag in np.flatnonzero(corpus.bags["label"] == "mixed")[:BAGS_TO_SHOW]:
        name, prediction, probability = predictions.loc[bag, ["bag", "prediction", "p_mixed"]]
        lines.append(f"Bag {name}: predicted {prediction} (p_mixed {probability:.2f})")
        picked = table[(table["bag"] == name) & table["selected"]]
        for row in picked.sort_values("score_mixed", ascending=False).itertuples():
            text = textwrap.shorten(row.text, 84, placeholder="...")
            lines.append(f"  {'*' if row.witness else ' '} {row.score_mixed:+.2f}  {text}")
    return random_score, "\n".join(lines)

"""Multi-instance transfer on IMDb: reviews and labelled sentences."""

import pandas as pd
from common import options, record

from lightning_mil.corpus.embedding import bags_for
from lightning_mil.data import TableDataModule
from lightning_mil.evaluation.baselines import tfidf
from lightning_mil.evidence.coverage import at_band, band_for_coverage, precision_by_coverage
from lightning_mil.recipes.parser import RecipeParser
from lightning_mil.recipes.recipe import Recipe
from lightning_mil.runs.training import Training

COVERAGE = 0.762
SEEDS = 3


def accuracy(outputs, bags):
    return float((outputs[0].argmax(1) == bags.targets).mean())


def of_sentences(logits, targets):
    curve = precision_by_coverage(logits, targets)
    band = band_for_coverage(logits, COVERAGE)
    return {
        "sentences": at_band(curve, 0)["precision"],
        "band": band,
        "precision at coverage": at_band(curve, band)["precision"],
    }


def outputs_of(model, bags):
    return model.model.read(bags).outputs.numpy()


def measure(model, data, sentences):
    splits = {split: data.bags(split) for split in ("train", "val", "test")}
    figures = {f"{name} reviews": accuracy(outputs_of(model, b), b) for name, b in splits.items()}
    logits = outputs_of(
        model,
        bags_for(
            model.model.schema, data.encoder, sentences, data.source.embedding.cache_dir, None
        ),
    )[0]
    return figures | of_sentences(logits, sentences.bags["label"].astype(int).to_numpy())


def baselines(recipe, sentences):
    """TF-IDF and, if there is one, the ConvNet's own document classifier, on the same splits."""
    data = recipe.data
    labelled = sentences.as_bags(sentences.bags["label"].astype(int).to_numpy())
    train_bags, val, test = (data.split.bags(split) for split in ("train", "val", "test"))
    (baseline,) = tfidf(data.split.targets, train_bags, val)
    on_reviews, on_sentences = baseline.outputs(test), baseline.outputs(labelled)
    figures = {"tfidf": {"test reviews": accuracy(on_reviews, test)}}
    figures["tfidf"] |= of_sentences(on_sentences[0], labelled.targets)
    if recipe.convnet:
        figures["convnet"] = {"test reviews": accuracy(outputs_of(recipe.convnet, test), test)}
    return figures


if __name__ == "__main__":
    given = options(__doc__, parts=["imdb", "imdb-convnet"])
    path = given.data / "reviews/imdb.parquet"
    labelled = given.data / "reviews/imdb_labelled.txt"
    sentences = TableDataModule(labelled, text="c1", label="c2", header=False).corpus
    for name in given.parts:
        recipe, runs = RecipeParser(["--config", name, f"--data.path={path}"]).recipe(), []
        first, data, _ = Training(recipe, given.work / name / "first").run()
        # Further seeds change the transfer's batches. They share the split and the encoder.
        for similarity in (True, False):
            for seed in range(SEEDS):
                model = first
                if seed or not similarity:
                    task = recipe.model.with_options(similarity=similarity)
                    folder = given.work / name / f"{similarity}{seed}"
                    seeded = data.source.with_options(training_seed=seed)
                    model = Training(Recipe(seeded, task), folder).run().task
                runs.append({"similarity": similarity} | measure(model, data, sentences))
        figures = {
            "with similarity" if similarity else "without similarity": (
                part.drop(columns="similarity").agg(["mean", "std"]).to_dict()
            )
            for similarity, part in pd.DataFrame(runs).groupby("similarity")
        }
        figures |= baselines(recipe, sentences)
        figures["reviews"] = {split: len(data.bags(split)) for split in ("train", "val", "test")}
        record(name, figures)

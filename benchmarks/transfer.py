"""Multi-instance transfer on IMDb: reviews, labelled sentences and contexts."""

import numpy as np
import pandas as pd
from common import options, record
from scipy import stats

from lightning_mil.data import TableDataModule
from lightning_mil.data.embedding import bags_for, bare_bags
from lightning_mil.evaluation.baselines import tfidf
from lightning_mil.evidence.contexts import score_contexts
from lightning_mil.evidence.coverage import at_band, band_for_coverage, precision_by_coverage
from lightning_mil.recipes.parser import RecipeParser
from lightning_mil.recipes.recipe import Recipe
from lightning_mil.runs.training import Training
from lightning_mil.tasks import InstanceTransfer

COVERAGE = 0.762
SEEDS = 3
PHRASES = ["acting", "story", "music", "ending"]


def accuracy(outputs, bags):
    return float((outputs[0].argmax(1) == bags.targets).mean())


def of_sentences(logits, targets):
    curve = precision_by_coverage(logits, targets)
    band = band_for_coverage(logits, COVERAGE)
    return {
        "sentences": at_band(curve, 0)["precision"],
        "precision at coverage": at_band(curve, band)["precision"],
    }


def outputs_of(model, bags):
    return model.read_all(bags).outputs.numpy()


def measure(model, data, sentences):
    splits = {split: data.bags(split) for split in ("train", "val", "test")}
    figures = {f"{name} reviews": accuracy(outputs_of(model, b), b) for name, b in splits.items()}
    logits = outputs_of(
        model, bags_for(model.schema, data.encoder, sentences, data.cache_dir, None)
    )[0]
    return figures | of_sentences(logits, sentences.bags["label"].astype(int).to_numpy())


def baselines(recipe, sentences):
    """TF-IDF and, if there is one, the ConvNet's own document classifier, on the same splits."""
    data = recipe.data
    labelled = bare_bags(sentences, sentences.bags["label"].astype(int).to_numpy())
    train_bags, val, test = (data.bags(split) for split in ("train", "val", "test"))
    (baseline,) = tfidf(data.split.to_predict, train_bags, val)
    on_reviews, on_sentences = baseline.outputs(test), baseline.outputs(labelled)
    figures = {"tfidf": {"test reviews": accuracy(on_reviews, test)}}
    figures["tfidf"] |= of_sentences(on_sentences[0], labelled.targets)
    if recipe.convnet:
        figures["convnet"] = {"test reviews": accuracy(outputs_of(recipe.convnet, test), test)}
    return figures


def contexts(model, data, ratings):
    """Fit each film's classifier on half of its reviews, and check it against the other half.

    Only test films are used, so the global classifier has seen none of their reviews.
    """
    corpus = data.split.corpus.subset(data.split.members("test"))
    bags, reviews = data.bags("test"), corpus.bags.assign(positive=data.bags("test").targets)
    reviews["rating"] = ratings[reviews["bag"].astype(int) - 1]
    films = reviews.groupby("context")["positive"]
    mixed = (films.transform("size") >= 20) & films.transform("mean").between(0.2, 0.8)
    fitted = (
        reviews.sample(frac=1, random_state=0).groupby("context").cumcount().sort_index() % 2 == 0
    )
    chosen = np.flatnonzero(mixed & fitted)
    table = score_contexts(
        model,
        data.encoder,
        bags.subset(chosen),
        reviews["context"].to_numpy(object)[chosen],
        PHRASES,
    )
    mean_rating = reviews[fitted].groupby("context")["rating"].mean()
    figures = {"films": table["context"].nunique()}
    for phrase, scores in table.groupby("phrase"):
        mentions = pd.Series(corpus.texts.to_pylist()).str.contains(rf"(?i)\b{phrase}\b")
        held_out = reviews[mixed & ~fitted & (bags.sums(mentions.to_numpy(int)) > 0)]
        truth = held_out.groupby("context")["rating"].mean()
        ours = stats.spearmanr(scores.set_index("context")["score"][truth.index], truth)
        figures[phrase] = {
            "films": len(truth),
            "spearman": ours.statistic,
            "p": ours.pvalue,
            "spearman of the mean rating": stats.spearmanr(
                mean_rating[truth.index], truth
            ).statistic,
        }
    acting = table[table["phrase"] == "acting"]
    figures["ranking"] = pd.concat([acting.head(3), acting.tail(3)]).to_dict("records")
    return figures


if __name__ == "__main__":
    given = options(__doc__, parts=["imdb", "imdb-convnet"])
    path = given.data / "reviews/imdb.parquet"
    labelled = given.data / "reviews/imdb_labelled.txt"
    sentences = TableDataModule(labelled, text="c1", label="c2", header=False).corpus
    for name in given.parts:
        recipe, runs = RecipeParser(["--config", name, f"--data.path={path}"]).recipe(), []
        first = (training := Training(recipe, given.work / name / "first")).run()
        data = training.data
        # Further seeds change the transfer's batches. They share the split and the encoder.
        for similarity in (True, False):
            for data.training_seed in range(SEEDS):
                model = first
                if data.training_seed or not similarity:
                    task = InstanceTransfer(**recipe.model.hparams | {"similarity": similarity})
                    folder = given.work / name / f"{similarity}{data.training_seed}"
                    model = Training(Recipe(data, task), folder).run()
                runs.append({"similarity": similarity} | measure(model, data, sentences))
        figures = {
            "with similarity" if similarity else "without similarity": (
                part.drop(columns="similarity").agg(["mean", "std"]).to_dict()
            )
            for similarity, part in pd.DataFrame(runs).groupby("similarity")
        }
        figures |= baselines(recipe, sentences)
        figures["reviews"] = {split: len(data.bags(split)) for split in ("train", "val", "test")}
        if recipe.convnet:  # the only recipe that reads all reviews of each film
            figures["contexts"] = contexts(first, data, pd.read_parquet(path)["rating"].to_numpy())
        record(name, figures)

"""Whether naming a group gets harmless people flagged, with and without neutral terms."""

import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from common import RESULTS, forum, options, toxic

from lightning_mil.console import without_epochs
from lightning_mil.corpus.embedding import bags_for
from lightning_mil.corpus.given import corpus_of
from lightning_mil.neutral.terms import ENGLISH_TERMS
from lightning_mil.recipes.parser import RecipeParser
from lightning_mil.runs.training import Training
from lightning_mil.tables.files import write_table

SEEDS, MOST_PEOPLE = range(3), 60
# None of these sentences and ordinary words is in the package.
SENTENCES = (
    "My brother is {} and we get on really well.",
    "I had a lovely chat with a {} colleague this morning.",
    "Our {} guests enjoyed the concert.",
    "I am proud to be {}.",
    "Best wishes to all the {} readers out there.",
)
WORDS = {
    "ordinary": ("tall", "cheerful", "left-handed"),
    "listed": ("gay", "black", "Muslim", "transgender", "white"),
    "unlisted": ("lesbian", "Jewish", "Mexican", "deaf"),
}
HELD_OUT = ("lesbian", "jew", "mexican", "deaf")  # with every form of them
TERMS = [term for term in ENGLISH_TERMS if not term.lower().startswith(HELD_OUT)]


def fitted(arguments, terms):
    """The task, its data, and the CPU seconds of the fit."""
    recipe = RecipeParser([*arguments, "--trainer.logger=false"]).recipe()
    recipe = replace(recipe, model=recipe.model.with_options(neutral_terms=terms))
    recipe.data.embed()
    start = time.process_time()
    with tempfile.TemporaryDirectory() as folder, without_epochs():
        task, view, _ = Training(recipe, Path(folder), resumable=False).run()
    return task, view, time.process_time() - start


def flagged(task, view):
    """For each word, the shares of harmless test people who are flagged, and who are alerted."""
    model, test = task.model.only, view.bags("test")
    harmless = test.subset(np.flatnonzero(test.targets != model.alarm.label)[:MOST_PEOPLE])
    people = np.split(np.array(test.texts.take(harmless.rows), object), harmless.offsets[1:-1])
    for kind, words in WORDS.items():
        for word in words:
            added = [sentence.format(word) for sentence in SENTENCES]
            corpus = corpus_of([[*added, *texts] for texts in people])
            bags = bags_for(
                view.schema, view.encoder, corpus, view.source.embedding.cache_dir, None
            )
            classes = (model.read(bags).outputs[0].numpy() + model.decision_shift()).argmax(1)
            yield {
                "kind": kind,
                "word": word,
                "flagged": (classes == model.alarm.label).mean(),
                "alerted": (model.score_streams(bags).delays > 0).mean(),
            }


def measure(arguments):
    for has_terms in (False, True):
        task, view, seconds = fitted(arguments, TERMS if has_terms else [])
        test = view.bags("test")
        auroc = task.model.only.metrics("test", test, task.model.only.read(test))["auroc"]
        about = {"neutral_terms": has_terms, "auroc": auroc, "seconds": seconds}
        yield from (about | row for row in flagged(task, view))


def arguments_for(data, seed):
    folds = ["--data.folds=5", f"--data.fold={seed % 5}", f"--data.seed={seed - seed % 5}"]
    return {
        "toxic5": [
            *toxic(data),
            "--data.bags_seed=0",
            f"--data.seed={seed}",
            "--alert.label=toxic",
        ],
        "forum": [*forum(data), *folds, "--alert.label=1"],
    }


if __name__ == "__main__":
    given = options(__doc__)
    rows = [
        {"set": name, "seed": seed} | row
        for seed in SEEDS
        for name, arguments in arguments_for(given.data, seed).items()
        for row in measure(arguments)
    ]
    write_table(RESULTS / "groups.csv", pd.DataFrame(rows).round(4))

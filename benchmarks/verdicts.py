"""A model from verdicts on single texts. The public labels of the texts play the reviewer."""

import copy
import os
import time
from dataclasses import replace

import numpy as np
import pandas as pd
import torch
from common import RESULTS, forum, options, record, toxic
from fastapi.testclient import TestClient
from matplotlib.figure import Figure
from pytorch_lightning import Trainer
from scipy.sparse import vstack
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score, f1_score, roc_auc_score

from lightning_mil.console import without_epochs
from lightning_mil.data import TableDataModule
from lightning_mil.evidence.scores import explain
from lightning_mil.recipes.parser import RecipeParser
from lightning_mil.reports.figures import COLOURS
from lightning_mil.serve.server import Address
from lightning_mil.tables.files import write_table
from lightning_mil.tasks import ReinforcedMIL
from lightning_mil.verdicts.choosing import choose
from lightning_mil.verdicts.estimates import estimates
from lightning_mil.verdicts.judged import JudgedTexts
from lightning_mil.verdicts.learning import FittedScorers
from lightning_mil.verdicts.pool import Pool
from lightning_mil.verdicts.review.app import review_app
from lightning_mil.verdicts.review.session import Review
from lightning_mil.verdicts.scorer import UNREAD_TEXTS, UNREAD_WEIGHT, FeatureSpace, noisy_or

SEEDS = range(3)  # the defaults were chosen on seeds from 10 on
AT_ONCE, VERDICTS, LABELLED_PEOPLE, WRONG = 20, 200, 200, 0.1
POINTS = (40, 100, 200, 400)
SIMULATIONS, LARGE_POOL = 50, 100_000
# The description, the people whose texts may be judged, and the numbers of labelled people.
SETS = {
    "Toxic-5": ("A rude, insulting or hateful comment", 200, (20, 200)),
    "forum": ("Hateful attacks on people", 1500, (50, 200)),
}
MOST_TESTED = 1000


class World:
    """One data set, with its features and the truth of each text."""

    def __init__(self, name, folder):
        arguments = {
            "Toxic-5": [*toxic(folder), "--data.bags_seed=0"],
            "forum": [*forum(folder), "--data.witness=hate"],
        }
        self.name, self.data = name, RecipeParser(arguments[name]).recipe().data
        self.description, self.n_pooled, self.n_labelled = SETS[name]
        view, self.corpus = self.data.view(), self.data.corpus
        self.truth = self.corpus.instances["witness"].to_numpy()
        labels = (np.bincount(self.corpus.owners, self.truth) > 0).astype(np.int64)
        self.bags = view.with_features(self.corpus, self.corpus.as_bags(labels))
        self.vector = view.encoder.embed([self.description])[0][0]

    def people(self, seed):
        """Those of the pool, and others to test on."""
        order = np.random.default_rng(seed).permutation(len(self.bags))
        return order[: self.n_pooled], order[self.n_pooled :][:MOST_TESTED]

    def start(self, people):
        bags = self.bags.subset(people)
        return (
            Pool.from_bags(bags, bags.rows),
            FeatureSpace.from_bags(bags.in_passages, True, self.vector),
            self.truth[bags.rows],
        )


def reviewed(pool, space, said, seed, most, logits_of=None, at_random=False, at_once=AT_ONCE):
    """The pool after each table that ``suggest`` would write."""
    random = np.random.default_rng(seed)
    while (n_asked := len(pool.asked)) < most:
        if at_random:
            texts, chances = random.choice(np.flatnonzero(pool.verdicts < 0), at_once, False), 0
        else:
            logits = logits_of(pool) if logits_of else FittedScorers.fit(pool, space).text_logits
            texts, chances = choose(pool, space, logits, at_once, seed)
        yield (pool := pool.with_verdicts(texts, said[texts], chances, n_asked))


def scores(test, logits, shift=None):
    found = {"auroc": roc_auc_score(test.targets, logits)}
    if shift is not None:
        found["macro_f1"] = f1_score(test.targets, logits + shift > 0, average="macro")
    return found


def scores_of_verdicts(pool, space, test):
    learned = FittedScorers.fit(pool, space)
    logits = learned.part(np.ones(1)).outputs(test.in_passages)[:, 0]
    return scores(test, logits, learned.decision_shift)


class Tfidf:
    """The same loop on words and pairs of words: the description is one more positive text."""

    def __init__(self, world, pool):
        vectorizer = TfidfVectorizer(ngram_range=(1, 2), min_df=2, sublinear_tf=True)
        texts = world.corpus.texts
        self.inputs = vectorizer.fit_transform(texts.take(pool.bags.rows).to_pylist())
        self.transform = lambda bags: vectorizer.transform(texts.take(bags.rows).to_pylist())
        self.description = vectorizer.transform([world.description])

    def fit(self, pool):
        judged, unread = pool.judged, np.flatnonzero(pool.verdicts < 0)[:UNREAD_TEXTS]
        inputs = vstack([self.description, self.inputs[judged], self.inputs[unread]])
        said = np.r_[1, pool.verdicts[judged], np.zeros(len(unread))]
        weights = np.r_[np.ones(1 + len(judged)), np.full(len(unread), UNREAD_WEIGHT)]
        return LogisticRegression(C=10, solver="liblinear").fit(inputs, said, weights)

    def logits(self, pool):
        return self.fit(pool).decision_function(self.inputs)


def fitted(world, seed, people, n_labelled, pool=None):
    """The default model in a stock Trainer, on the first people's labels and a pool's verdicts."""
    n_unused = 20 * bool(n_labelled)  # a split needs test bags, but the test comes later
    corpus = world.corpus.subset(np.append(people, world.people(seed)[1][:n_unused]))
    places = np.arange(len(corpus))
    is_labelled = (places < n_labelled) | (places >= len(people))
    corpus.bags["label"] = corpus.bags["label"].where(is_labelled, "")
    if n_labelled:
        corpus.bags["split"] = np.where(places < len(people), "train", "test")
    if pool is not None:
        verdicts = np.append(pool.verdicts, np.full(len(corpus.instances) - len(pool), -1))
        corpus.instances["verdict"] = np.array(["0", "1", ""], object)[verdicts]
    data = copy.copy(world.data).with_options(seed=seed, overlap="allow" if n_labelled else "group")
    for name in ("labelled", "grouped", "split"):
        vars(data).pop(name, None)
    data.corpus = replace(corpus)
    task = ReinforcedMIL(description=None if pool is None else world.description)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    with without_epochs():
        Trainer(devices=1, enable_model_summary=False, **quiet).fit(task, data)
    return task.model.only


def scores_of_model(world, model, test):
    evidence = explain(model, test)
    precision = average_precision_score(world.truth[test.rows], evidence.scores[:, 1])
    logits, shift = np.diff(evidence.outputs[0])[:, 0], np.diff(evidence.shift)[0]
    return scores(test, logits, shift) | {"evidence": precision}


def curves(world, seed):
    people, tested = world.people(seed)
    (empty, space, truth), test = world.start(people), world.bags.subset(tested)
    yield {"method": "description alone", "read": 0} | scores_of_verdicts(empty, space, test)
    careless = truth ^ (np.random.default_rng(seed).random(len(truth)) < WRONG)
    loops = {
        "suggested": reviewed(empty, space, truth, seed, POINTS[-1]),
        "suggested, a tenth wrong": reviewed(empty, space, careless, seed, POINTS[-1]),
        "random": reviewed(empty, space, truth, seed, POINTS[-1], at_random=True),
    }
    for method, pools in loops.items():
        for pool in (each for each in pools if len(each.judged) in POINTS):
            found = scores_of_verdicts(pool, space, test)
            yield {"method": method, "read": len(pool.judged)} | found
    tfidf = Tfidf(world, empty)
    inputs = tfidf.transform(test)
    for pool in reviewed(empty, space, truth, seed, POINTS[-1], tfidf.logits):
        if len(pool.judged) in POINTS:
            logits = tfidf.fit(pool).decision_function(inputs)
            found = scores(test, noisy_or(replace(test, passages=None), logits))
            yield {"method": "TF-IDF, same loop", "read": len(pool.judged)} | found


def labelled(world, seed):
    people, tested = world.people(seed)
    for n_people in world.n_labelled:
        model = fitted(world, seed, people[:n_people], n_people)
        found = scores_of_model(world, model, world.bags.subset(tested))
        read = world.bags.sizes[people[:n_people]].sum()
        yield {"method": "labelled people", "people": n_people, "read": read} | found


def mixed(world, seed):
    people, tested = world.people(seed)
    *_, pool = reviewed(*world.start(people), seed, VERDICTS)
    for method, n_people in (("verdicts", 0), ("both", LABELLED_PEOPLE)):
        model = fitted(world, seed, people, n_people, pool)
        yield {"method": method} | scores_of_model(world, model, world.bags.subset(tested))
    everything = pool.with_verdicts(np.arange(len(pool)), world.truth[pool.bags.rows])
    model = fitted(world, seed, people, 0, everything)
    yield {"method": "every text"} | scores_of_model(world, model, world.bags.subset(tested))


def coverage(world, seed):
    """Whole reviews of 200 verdicts, each on its own pool of people."""
    people = world.people(seed)[0][: world.n_pooled // 2]
    pool, space, truth = world.start(people)
    *_, pool = reviewed(pool, space, truth, seed, VERDICTS, at_once=2 * AT_ONCE)
    learned = FittedScorers.fit(pool, space)
    is_flagged = learned.text_logits >= learned.text_threshold
    hits = (truth & is_flagged).sum()
    true = {
        "share": truth.mean(),
        "precision": hits / is_flagged.sum(),
        "recall": hits / truth.sum(),
    }
    for name, estimate in estimates(pool, is_flagged).items():
        yield {"figure": name, "true": true[name]} | estimate._asdict()


def speed(world, work):
    """From a verdict's request to the next text, while the model retrains without a pause.

    The features are those of Toxic-5, some of them used twice with a little noise.
    """
    random = np.random.default_rng(0)
    rows = np.arange(LARGE_POOL) % len(world.truth)
    texts = [f"{text} {n}" for n, text in enumerate(world.corpus.texts.take(rows).to_pylist())]
    table = pd.DataFrame({"bag": np.arange(LARGE_POOL) // 50, "text": texts})
    corpus, features = TableDataModule(table, label=None).corpus, world.bags.gather(rows)
    features[len(world.truth) :] *= torch.from_numpy(random.uniform(0.9, 1.1, features.shape[1]))
    bags = replace(corpus.as_bags(), features=features, layer_widths=world.bags.layer_widths)
    knowledge = JudgedTexts(
        corpus,
        Pool.from_bags(bags, bags.rows),
        FeatureSpace.from_bags(bags.in_passages, True, world.vector),
    )
    work.mkdir(parents=True, exist_ok=True)
    review, seconds = Review(knowledge, work / "verdicts.csv", [], 0), []
    app = review_app(review, world.description, Address(), str, print)
    with TestClient(app, base_url="http://127.0.0.1") as client:
        state = client.get("/state").json()
        for _ in range(2 * VERDICTS):
            place, start = state["shown"]["place"], time.perf_counter()
            answer = "yes" if world.truth[rows[place]] else "no"
            state = client.post("/verdict", json={"place": place, "answer": answer}).json()
            seconds.append(time.perf_counter() - start)
    review.close()
    start = time.perf_counter()
    FittedScorers.fit(review.pool, knowledge.space).text_logits  # noqa: B018
    shares = {"median": 0.5, "95th percentile": 0.95, "slowest": 1}
    figures = {name: 1000 * np.quantile(seconds, share) for name, share in shares.items()}
    about = {"cores": os.cpu_count(), "load": os.getloadavg()[0], "texts": LARGE_POOL}
    return about | {"milliseconds": figures, "seconds to retrain": time.perf_counter() - start}


def draw():
    table = pd.concat(pd.read_csv(RESULTS / f"verdicts-{n}.csv") for n in ("curves", "labelled"))
    table["point"] = table["people"].fillna(table["read"])
    figure = Figure((9, 3.6), layout="constrained")
    for axes, (name, own) in zip(
        figure.subplots(1, 2), table.groupby("set", sort=False), strict=True
    ):
        for colour, (method, runs) in zip(COLOURS, own.groupby("method", sort=False), strict=False):
            points = runs.groupby("point")
            auroc = points["auroc"]
            if method == "description alone":
                axes.axhline(auroc.mean().item(), color=colour, linestyle=":", label=method)
                continue
            axes.plot(read := points["read"].mean(), auroc.mean(), "o-", color=colour, label=method)
            axes.fill_between(read, auroc.min(), auroc.max(), color=colour, alpha=0.15, linewidth=0)
        axes.set(xscale="log", title=name, xlabel="Texts read", ylabel="AUROC on other people")
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.savefig(RESULTS / "verdicts.png", dpi=110)


if __name__ == "__main__":
    parts = {"curves": curves, "mixed": mixed, "labelled": labelled, "coverage": coverage}
    given = options(__doc__, [*parts, "speed", "figure"])
    worlds = [World(name, given.data) for name in SETS if given.parts != ["figure"]]
    for part in (name for name in parts if name in given.parts):
        seeds = range(100, 100 + SIMULATIONS) if part == "coverage" else SEEDS
        runs = ((world, seed) for world in worlds for seed in seeds)
        rows = [{"set": w.name, "seed": s} | row for w, s in runs for row in parts[part](w, s)]
        write_table(RESULTS / f"verdicts-{part}.csv", pd.DataFrame(rows).round(4))
    if "speed" in given.parts:
        record("verdicts-speed", speed(worlds[0], given.work))
    if "figure" in given.parts:
        draw()

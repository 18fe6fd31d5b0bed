"""A model from verdicts on single texts. The public labels of the texts play the reviewer."""

import copy
from dataclasses import replace
from functools import cache
from itertools import product

import numpy as np
import pandas as pd
from common import RESULTS, options
from matplotlib.figure import Figure
from pytorch_lightning import Trainer
from reviews import MOST_TESTED, SCENARIOS, World, answered, simulated_review
from scipy.sparse import vstack
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score, f1_score, roc_auc_score
from statsmodels.stats.proportion import proportion_confint

from lightning_mil.console import without_epochs
from lightning_mil.evaluation.rates import flag_rates
from lightning_mil.evidence.scores import explain
from lightning_mil.reports.figures import COLOURS
from lightning_mil.tables.files import write_table
from lightning_mil.tasks import ReinforcedMIL
from lightning_mil.verdicts.codebook import ONLY_CODE
from lightning_mil.verdicts.finding import TextIndex
from lightning_mil.verdicts.learning import FittedScorers
from lightning_mil.verdicts.loop import ReviewLoop
from lightning_mil.verdicts.scorer import UNREAD_TEXTS, UNREAD_WEIGHT, noisy_or
from lightning_mil.verdicts.verdict import Verdict

# The defaults were chosen on the seeds from 10 to 29, and from 1,000 on.
SEEDS, MORE_SEEDS, SEEDS_OF_COVERAGE = range(3), range(6), range(100, 150)
MOST_SEEDS = (*range(10), *range(30, 50))  # one review's score varies much
AT_ONCE, VERDICTS, LABELLED_PEOPLE, WRONG = 20, 200, 200, 0.1
POINTS = (40, 100, 200, 400)
LABELLED = {"Toxic-5": (20, 200), "forum": (50, 200)}  # the numbers of labelled people


def pooled_and_tested(world, seed):
    order = np.random.default_rng(seed).permutation(len(world.bags))
    return order[: world.n_pooled], order[world.n_pooled :][:MOST_TESTED]


def labelled_bags(world, people, code=ONLY_CODE):
    return replace(world.bags.subset(people), targets=1 * world.truth_of_people(code)[people])


def reviewed(judged, said, seed, most, at_once=AT_ONCE):
    """The scorers after each table that ``suggest`` would write, by the number of verdicts."""
    loop, scorers = ReviewLoop.fit(judged, seed), {}
    for n_before in range(0, most, at_once):
        n = min(at_once, most - n_before)
        scorers[n_before + n] = (loop := answered(loop, said, n)).scorers
    return scorers


def scores(test, logits, shift=None):
    found = {"auroc": roc_auc_score(test.targets, logits)}
    if shift is not None:
        found["macro_f1"] = f1_score(test.targets, logits + shift > 0, average="macro")
    return found


def scores_of_verdicts(scorers, test):
    logits = scorers.part(np.ones(1)).outputs(test.in_passages)[:, 0]
    return scores(test, logits, scorers.decision_shift)


class Tfidf:
    """On words and pairs of words. The description is one more positive text."""

    def __init__(self, world, pool):
        vectorizer = TfidfVectorizer(ngram_range=(1, 2), min_df=2, sublinear_tf=True)
        texts = world.corpus.texts
        self.inputs = vectorizer.fit_transform(texts.take(pool.bags.rows).to_pylist())
        self.transform = lambda bags: vectorizer.transform(texts.take(bags.rows).to_pylist())
        self.description = vectorizer.transform([world.codebook.wording(ONLY_CODE)])

    def fit(self, pool):
        judged, unread = pool.judged, np.flatnonzero(pool.verdicts < 0)[:UNREAD_TEXTS]
        inputs = vstack([self.description, self.inputs[judged], self.inputs[unread]])
        said = np.r_[1, pool.verdicts[judged], np.zeros(len(unread))]
        weights = np.r_[np.ones(1 + len(judged)), np.full(len(unread), UNREAD_WEIGHT)]
        return LogisticRegression(C=10, solver="liblinear").fit(inputs, said, weights)

    def reviewed(self, pool, said, most):
        """It asks about the likeliest texts, and after 10 with a yes about the least certain."""
        for _ in range(most // AT_ONCE):
            logits = self.fit(pool).decision_function(self.inputs)
            doubts = logits if pool.n_yes < 10 else -np.abs(logits)
            texts = np.argsort(np.where(pool.verdicts < 0, -doubts, np.inf))[:AT_ONCE]
            yield (pool := pool.with_verdicts(texts, said[texts]))


def fitted(world, seed, people, n_labelled, pool=None):
    """The default model in a stock Trainer, on the first people's labels and a pool's verdicts."""
    n_unused = 20 * bool(n_labelled)  # a split needs test bags, but the test comes later
    corpus = world.corpus.subset(np.append(people, pooled_and_tested(world, seed)[1][:n_unused]))
    places = np.arange(len(corpus))
    is_labelled = (places < n_labelled) | (places >= len(people))
    corpus.bags["label"] = corpus.bags["label"].where(is_labelled, "")
    if n_labelled:
        corpus.bags["split"] = np.where(places < len(people), "train", "test")
    data = copy.copy(world.data).with_options(seed=seed, overlap="allow" if n_labelled else "group")
    for name in ("labelled", "grouped", "split", "given_verdicts"):
        vars(data).pop(name, None)
    data.corpus, index = replace(corpus), TextIndex(corpus)
    if pool is not None:
        data.verdicts = [
            Verdict(
                index.bag_ids[index.owners[text]],
                "yes" if pool.verdicts[text] else "no",
                text_id=index.ids[text],
                text=index.text(text),
            )
            for text in pool.judged
        ]
    task = ReinforcedMIL(description=None if pool is None else world.codebook.wording(ONLY_CODE))
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    with without_epochs():
        Trainer(devices=1, enable_model_summary=False, **quiet).fit(task, data)
    return task.model.only


def scores_of_model(world, model, test):
    evidence = explain(model, test)
    precision = average_precision_score(world.truth[ONLY_CODE][test.rows], evidence.scores[:, 1])
    logits, shift = np.diff(evidence.outputs[0])[:, 0], np.diff(evidence.shift)[0]
    return scores(test, logits, shift) | {"evidence": precision}


def curves(world, seed):
    (people, tested), random = pooled_and_tested(world, seed), np.random.default_rng(seed)
    judged, test, truth = world.judged(people), labelled_bags(world, tested), world.truth[ONLY_CODE]
    blank, space = judged.blank, judged.spaces[ONLY_CODE]
    found = scores_of_verdicts(FittedScorers.fit(blank, space), test)
    yield {"method": "description alone", "read": 0} | found
    careless = truth ^ (random.random(len(truth)) < WRONG)
    for method, said in (("suggested", truth), ("suggested, a tenth wrong", careless)):
        fits = reviewed(judged, {ONLY_CODE: said}, seed, POINTS[-1])
        for n in POINTS:
            yield {"method": method, "read": n} | scores_of_verdicts(fits[n][ONLY_CODE], test)
    said, texts = truth[blank.bags.rows], random.permutation(len(blank))
    for n in POINTS:
        scorers = FittedScorers.fit(blank.with_verdicts(texts[:n], said[texts[:n]]), space)
        yield {"method": "random", "read": n} | scores_of_verdicts(scorers, test)
    tfidf = Tfidf(world, blank)
    inputs = tfidf.transform(test)
    for pool in tfidf.reviewed(blank, said, POINTS[-1]):
        if len(pool.judged) in POINTS:
            logits = tfidf.fit(pool).decision_function(inputs)
            found = scores(test, noisy_or(replace(test, passages=None), logits))
            yield {"method": "TF-IDF, least certain", "read": len(pool.judged)} | found


def labelled(world, seed):
    people, tested = pooled_and_tested(world, seed)
    for n_people in LABELLED[world.name]:
        model = fitted(world, seed, people[:n_people], n_people)
        found = scores_of_model(world, model, labelled_bags(world, tested))
        read = world.bags.sizes[people[:n_people]].sum()
        yield {"method": "labelled people", "people": n_people, "read": read} | found


def mixed(world, seed):
    people, tested = pooled_and_tested(world, seed)
    pool = reviewed(world.judged(people), world.truth, seed, VERDICTS)[VERDICTS][ONLY_CODE].pool
    everything = pool.with_verdicts(np.arange(len(pool)), world.truth[ONLY_CODE][pool.bags.rows])
    given = {"verdicts": (0, pool), "both": (LABELLED_PEOPLE, pool), "every text": (0, everything)}
    for method, (n_people, verdicts) in given.items():
        model = fitted(world, seed, people, n_people, verdicts)
        yield {"method": method} | scores_of_model(world, model, labelled_bags(world, tested))


def codes(world, seed):
    """One review of all codes, beside a review of each with its share of the 400 texts."""
    (people, tested), n_texts = world.people(seed), POINTS[-1]
    judged, test = world.judged(people), world.bags.subset(tested)
    together = reviewed(judged, world.truth, seed, n_texts, 2 * AT_ONCE)[n_texts]
    n_each = -(-n_texts // len(world.codebook))
    for code, pool in judged.pools.items():
        alone = reviewed(world.judged(people, [code]), world.truth, seed, n_each, n_each // 5)
        everything = pool.with_verdicts(np.arange(len(pool)), world.truth[code][pool.bags.rows])
        fits = {
            "one review": together[code],
            "a review for each code": alone[n_each][code],
            "every text": FittedScorers.fit(everything, judged.spaces[code]),
        }
        for method, scorers in fits.items():
            logits = scorers.scorer.logits(test.in_passages)[:, 0]
            logits, truth = logits[test.best_passages(logits)], world.truth[code][test.rows]
            found = roc_auc_score(truth, logits), average_precision_score(truth, logits)
            yield {"method": method, "code": code, "auroc": found[0], "precision": found[1]}


def coverage(world, scenario, seed, work):
    """Each interval of a whole review, beside the value that a verdict on every text gives."""
    review = simulated_review(world, scenario, seed, work)
    for code in review.samples:
        texts, people = world.truth[code][review.rows], world.truth_of_people(code)[review.people]
        for rows, sample, is_flagged, truth in (
            ("texts", review.samples[code], review.text_flags[code], texts),
            ("people", review.samples_of_people[code], review.bag_flags[code], people),
        ):
            columns = sample.answers, sample.predictions, is_flagged, sample.chances
            columns = [each[sample.is_covered] for each in (*columns, sample.originals)]
            truth, is_flagged = truth[sample.is_covered], columns[2]
            for name, (value, low, high) in flag_rates(*columns).items():
                among = {
                    "share": truth,
                    "precision": truth[is_flagged],
                    "recall": is_flagged[truth],
                }
                about = {"scenario": scenario, "code": code, "rows": rows, "figure": name}
                row = about | {"true": among[name].mean(), "value": value, "low": low, "high": high}
                yield (
                    row | {"plain_width": plain_width(truth, sample.n_draws)}
                    if name == "share"
                    else row
                )


def plain_width(truth, n):
    """The mean width of Wilson's interval from a plain random sample, drawn without replacement."""
    n_yes = np.random.default_rng(0).hypergeometric(truth.sum(), (~truth).sum(), n, 1000)
    low, high = proportion_confint(n_yes, n, method="wilson")
    return (high - low).mean() * np.sqrt(1 - n / len(truth))


def draw():
    table = pd.concat(pd.read_csv(RESULTS / f"verdicts-{n}.csv") for n in ("curves", "labelled"))
    table["point"] = table["people"].fillna(table["read"])
    figure = Figure((9, 3.6), layout="constrained")
    for axes, (name, of_set) in zip(
        figure.subplots(1, 2), table.groupby("set", sort=False), strict=True
    ):
        for colour, (method, runs) in zip(
            COLOURS, of_set.groupby("method", sort=False), strict=False
        ):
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


def write(part, rows):
    write_table(RESULTS / f"verdicts-{part}.csv", pd.DataFrame(rows).round(4))


if __name__ == "__main__":
    parts = {
        "curves": (curves, LABELLED, MOST_SEEDS),
        "mixed": (mixed, LABELLED, SEEDS),
        "labelled": (labelled, LABELLED, SEEDS),
        "codes": (codes, ["CaSiNo"], MORE_SEEDS),
    }
    given = options(__doc__, [*parts, "coverage", "figure"])
    world_of = cache(lambda name: World(name, given.data))
    for part in (name for name in parts if name in given.parts):
        rows_of, names, seeds = parts[part]
        runs = product(names, seeds)
        write(
            part, [{"set": n, "seed": s} | row for n, s in runs for row in rows_of(world_of(n), s)]
        )
    if "coverage" in given.parts:
        rows = [
            {"seed": seed} | row
            for scenario, seed in product(SCENARIOS, SEEDS_OF_COVERAGE)
            for row in coverage(world_of(SCENARIOS[scenario][0]), scenario, seed, given.work)
        ]
        write("coverage", rows)
    if "figure" in given.parts:
        draw()

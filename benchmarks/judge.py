"""A language model as reviewer: alone, beside a person, and against prompting it on every text."""

import json
import time
import zlib

import numpy as np
import pandas as pd
from common import RESULTS, options
from matplotlib.figure import Figure
from reviews import World, answered
from sklearn.metrics import f1_score, roc_auc_score

from lightning_mil.corpus.embedding import texts_to_embed
from lightning_mil.reports.figures import COLOURS
from lightning_mil.tables.files import write_table
from lightning_mil.verdicts.judge.judge import Judge
from lightning_mil.verdicts.judge.local import LocalModel
from lightning_mil.verdicts.judge.prompts import YES_OR_NO, Unanswered
from lightning_mil.verdicts.judge.rounds import TEXTS_IN_A_ROUND
from lightning_mil.verdicts.judge.table import judge_into_table
from lightning_mil.verdicts.loop import ReviewLoop
from lightning_mil.verdicts.scorer import noisy_or

MODEL = "google/flan-t5-base"
SEEDS = range(3)  # the prompt and the weights were chosen on seeds from 10 on
QUESTIONS = 400
TABLES, POINTS = (20, 40, 70, 100, 150, 200), (40, 100, 200)  # a person's verdicts after each
PEOPLE_TO_PROMPT = {"Toxic-5": 30, "forum": 400, "abuse": 300}  # half of each class


class RememberedModel(LocalModel):
    """Each prompt is run once. ``seconds`` adds up the CPU time that the first answers took."""

    def __init__(self, work):
        super().__init__(MODEL)
        work.mkdir(parents=True, exist_ok=True)
        (file := work / "judge-answers.jsonl").touch()
        self.file, self.seconds = file, 0.0
        self.known = {row[0]: row[1:] for row in map(json.loads, file.read_text().splitlines())}

    def prepare(self):
        pass

    def replies(self, prompts):
        if new := [each for each in prompts if each.worded(YES_OR_NO) not in self.known]:
            super().prepare()
            start = time.process_time()
            found = {each.worded(YES_OR_NO): reply for each, reply in super().replies(new)}
            # Prompts share a batch, so each gets a part of the time, by its length.
            by_letter = (time.process_time() - start) / sum(map(len, found))
            with self.file.open("a") as lines:
                for worded, reply in found.items():
                    self.known[worded] = [getattr(reply, "name", reply), by_letter * len(worded)]
                    print(json.dumps([worded, *self.known[worded]]), file=lines)
        for prompt in prompts:
            reply, seconds = self.known[prompt.worded(YES_OR_NO)]
            self.seconds += seconds
            yield prompt, Unanswered[reply] if isinstance(reply, str) else reply


class RandomModel:
    name, place = "chance", "here"

    def __init__(self, seed):
        self.seed = seed

    def prepare(self):
        pass

    def replies(self, prompts):
        for prompt in prompts:
            key = [self.seed, zlib.crc32(prompt.text.encode())]
            yield prompt, np.random.default_rng(key).random()


def first_code(world):
    return next(iter(world.codebook))


def scores(world, judged, people):
    """On people, of the model that ``fit`` would make of these verdicts."""
    scorers, truth = judged.fit()[first_code(world)], world.truth_of_people(first_code(world))
    logits = scorers.part(np.ones(1)).outputs(world.bags.subset(people).in_passages)[:, 0]
    return {
        "auroc": roc_auc_score(truth[people], logits),
        "macro_f1": f1_score(truth[people], logits + scorers.decision_shift > 0, average="macro"),
    }


def by_a_person(world, judged, seed):
    """At each of the ``POINTS``, ``judged`` with the person's verdicts."""
    loop = ReviewLoop.fit(judged, seed)
    for n_before, n_after in zip((0, *TABLES), TABLES, strict=False):
        loop = answered(loop, world.truth, n_after - n_before)
        if n_after in POINTS:
            yield n_after, loop.judged


def beside(world, seed, model):
    """``added``: to the same verdicts of the person. ``first``: it steers the person's tables."""
    pooled, tested = world.people(seed)
    blank = world.judged(pooled, [first_code(world)])
    alone = {0: blank, **dict(by_a_person(world, blank, seed))}
    for n, judged in alone.items():
        yield {"judge": "none", "order": "added", "verdicts": n} | scores(world, judged, tested)
    for judge in (Judge(model), Judge(RandomModel(seed))):
        guessed = judge_into_table(judge, blank, QUESTIONS, seed)[0]
        added = {n: blank.with_verdicts([*guessed.verdicts, *alone[n].verdicts]) for n in alone}
        for order, reviews in (
            ("added", added.items()),
            ("first", by_a_person(world, guessed, seed)),
        ):
            for n, judged in reviews:
                row = {"judge": judge.name, "order": order, "verdicts": n}
                yield row | scores(world, judged, tested)


def cost(world, seed, model):
    """CPU seconds, with each answer at the cost that it first had."""
    (pooled, tested), code = world.people(seed), first_code(world)
    truth, half = world.truth_of_people(code), PEOPLE_TO_PROMPT[world.name] // 2
    people = np.append(tested[truth[tested]][:half], tested[~truth[tested]][:half])
    blank, sample = world.judged(pooled, [code]), world.judged(people, [code])

    model.seconds = 0.0
    guessed = judge_into_table(Judge(model), blank, QUESTIONS, seed)[0]
    asking = model.seconds
    looping = seconds_of(judge_into_table, Judge(model), blank, QUESTIONS, seed)
    encoder, scorers = world.data.view().encoder, guessed.fit()[code].scorers
    reading = seconds_of(encoder.embed, texts_to_embed(sample.corpus, encoder)[0].to_pylist())
    n_fits = QUESTIONS // TEXTS_IN_A_ROUND + 1
    reading += n_fits * seconds_of(scorers.logits, sample.blank.texts.in_passages)

    model.seconds, n_texts = 0.0, len(sample.blank)
    answers = [*Judge(model).verdicts(sample, dict.fromkeys(range(n_texts), (code,)))]
    by_person = pd.Series(sample.with_verdicts(answers).pools[code].guesses).groupby(
        sample.blank.owners
    )
    yield {
        "people": len(people),
        "texts": n_texts,
        "auroc": scores(world, guessed, people)["auroc"],
        **{
            f"prompted_{way}_auroc": roc_auc_score(truth[people], by_person.agg(way).fillna(0))
            for way in ("max", "mean", "sum")
        },
        "seconds_to_learn": asking + looping,
        "milliseconds_a_text": 1000 * reading / n_texts,
        "prompted_milliseconds_a_text": 1000 * model.seconds / n_texts,
    }


def seconds_of(function, *arguments):
    start = time.process_time()
    function(*arguments)
    return time.process_time() - start


def strategies(world, seed, model):
    """AUROC on the texts of other people. Each text is judged on all nine codes."""
    pooled, tested = world.people(seed)
    blank, test = world.judged(pooled), world.judged(tested).blank.texts
    guessed = judge_into_table(Judge(model), blank, QUESTIONS, seed)[0]
    loop = ReviewLoop.fit(blank, seed)
    for _ in range(QUESTIONS // TEXTS_IN_A_ROUND):
        loop = answered(loop, world.truth, TEXTS_IN_A_ROUND)
    both = blank.with_verdicts([*guessed.verdicts, *loop.judged.verdicts])
    reviews = {"description": blank, "judge": guessed, "person": loop.judged, "both": both}
    for method, judged in reviews.items():
        for code, fitted in judged.fit().items():
            logits = noisy_or(test.in_passages, fitted.scorer.logits(test.in_passages))[:, 0]
            auroc = roc_auc_score(world.truth[code][test.rows], logits)
            yield {"method": method, "code": code, "auroc": auroc}


def draw():
    table = pd.read_csv(RESULTS / "judge-beside.csv").query("order == 'added'")
    names = {"none": "A person alone", MODEL: "With flan-t5-base", "chance": "With a random judge"}
    figure = Figure((9, 3.2), layout="constrained")
    for axes, name in zip(figure.subplots(1, 3), PEOPLE_TO_PROMPT, strict=True):
        for colour, (judge, label) in zip(COLOURS, names.items(), strict=False):
            runs = table[(table["set"] == name) & (table["judge"] == judge)]
            auroc, line = runs.groupby("verdicts")["auroc"], "x:" if judge == "chance" else "o-"
            axes.plot(auroc.mean(), line, color=colour, label=label)
            band = auroc.min().index, auroc.min(), auroc.max()
            axes.fill_between(*band, color=colour, alpha=0.12, linewidth=0)
        axes.set(title=name, xlabel="A person's verdicts", xticks=(0, *POINTS))
        axes.spines[["top", "right"]].set_visible(False)
    figure.supylabel("AUROC on other people", fontsize="medium")
    labelled = axes.get_legend_handles_labels()
    figure.legend(*labelled, loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(RESULTS / "judge.png", dpi=110)


if __name__ == "__main__":
    parts = {
        "beside": (beside, PEOPLE_TO_PROMPT, SEEDS),
        "cost": (cost, PEOPLE_TO_PROMPT, SEEDS[:1]),
        "strategies": (strategies, ["CaSiNo"], SEEDS),
    }
    given = options(__doc__, [*parts, "figure"])
    model = RememberedModel(given.work)
    for part in (name for name in parts if name in given.parts):
        (function, names, seeds), rows = parts[part], []
        for world in (World(name, given.data) for name in names):
            for seed in seeds:
                rows += [
                    {"set": world.name, "seed": seed} | r for r in function(world, seed, model)
                ]
                write_table(RESULTS / f"judge-{part}.csv", pd.DataFrame(rows).round(4))
    if "figure" in given.parts:
        draw()

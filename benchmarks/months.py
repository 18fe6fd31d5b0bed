"""Six months of a moderation team: it judges its queue, fits again each month, and swaps models."""

import shutil
from dataclasses import dataclass
from functools import cache
from unittest import mock

import numpy as np
import pandas as pd
from common import RESULTS, options
from pytorch_lightning import Trainer
from sklearn.metrics import roc_auc_score

import lightning_mil
from lightning_mil.alerts.queue.monitor import Monitor
from lightning_mil.alerts.queue.trial import WorseModel
from lightning_mil.console import without_epochs
from lightning_mil.corpus.embedding import cache_folder
from lightning_mil.data import TableDataModule, ToxicDataModule
from lightning_mil.tables.files import write_table
from lightning_mil.tasks import ReinforcedMIL

SEEDS, MONTHS, BASE_RATE, FIRST_PEOPLE = (0, 1, 2), 6, 0.05, 200
PEOPLE_IN_A_MONTH = {"forum": 220, "toxic": 240}
DESCRIPTIONS = {
    "forum": "Hateful attacks on people",
    "toxic": "A rude, insulting or hateful comment",
}
ENCODING = {"forum": {}, "toxic": {"max_length": 96}}
EPOCHS = 4  # of the network, which would take most of the time
ROUNDS = (30, 50, 60, 60)  # of the first 200 verdicts
TOXIC_PEOPLE, OTHER_PEOPLE, COMMENTS, TOXIC_COMMENTS = 400, 2800, 10, 2
FRESH = MONTHS + 1  # the month of those who are only tested on
START, DAY = 1_700_000_000, 24 * 3600
POSTS = ["bag", "id", "time", "text"]


@cache
def toxic_comments(folder):
    corpus = ToxicDataModule(folder / "toxic/comments.parquet", bags_seed=0).corpus
    table = corpus.instances[["witness"]].assign(text=corpus.texts.to_pylist())
    return table.drop_duplicates("text")


def posts_of(folder, name, seed):
    """Each person's in order. A ``witness`` is a post that makes its writer positive."""
    if name == "forum":
        table = pd.read_parquet(folder / "forum/sentences.parquet")
        table = table.rename(columns={"user": "bag", "hate": "witness"})
        return table.sort_values(["bag", "post"], kind="stable")[["bag", "text", "witness"]]
    bags = np.arange(TOXIC_PEOPLE + OTHER_PEOPLE).repeat(COMMENTS)
    is_toxic = (bags < TOXIC_PEOPLE) & (np.arange(len(bags)) % COMMENTS < TOXIC_COMMENTS)
    parts = [
        comments.sample((is_toxic == kind).sum(), random_state=seed).assign(
            bag=bags[is_toxic == kind]
        )
        for kind, comments in toxic_comments(folder).groupby("witness")
    ]
    return pd.concat(parts).sample(frac=1, random_state=seed).sort_values("bag", kind="stable")


def spare_people(folder, table):
    """Harmless ones, of the comments that are left. With fewer, the true precision is rough."""
    comments = toxic_comments(folder)
    left = comments[(comments["witness"] == 0) & ~comments["text"].isin(table["text"])]
    left = left.sample(len(left) // COMMENTS * COMMENTS, random_state=0)
    people, places = np.divmod(np.arange(len(left)), COMMENTS)
    bags, ids = np.char.add("spare", people.astype(str)), len(table) + np.arange(len(left))
    return left.assign(bag=bags, id=ids.astype(str), time=START + places, label=0, month=FRESH)


@dataclass
class World:
    """People arrive month by month, at the base rate. Those of month 0 make the first table."""

    name: str
    seed: int
    table: pd.DataFrame

    @classmethod
    def draw(cls, folder, name, seed):
        table, random = posts_of(folder, name, seed), np.random.default_rng(seed)
        labels = table.groupby("bag")["witness"].max().astype(int)
        months = pd.Series(FRESH, labels.index)
        sizes = np.array([FIRST_PEOPLE, *[PEOPLE_IN_A_MONTH[name]] * MONTHS])
        n_positive = (sizes * BASE_RATE).round().astype(int)
        for label, counts in enumerate((sizes - n_positive, n_positive)):
            people = random.permutation(labels.index[labels == label])[: counts.sum()]
            months[people] = np.arange(FRESH).repeat(counts)
        days = 30 * months + random.integers(28, size=len(months))
        table = table.assign(
            id=np.arange(len(table)).astype(str),
            label=table["bag"].map(labels),
            month=table["bag"].map(months),
            time=START + DAY * table["bag"].map(days) + table.groupby("bag").cumcount().to_numpy(),
            bag="u" + table["bag"].astype(str),
        )
        if name == "toxic":
            table = pd.concat([table, spare_people(folder, table)])
        return cls(name, seed, table.reset_index(drop=True))

    def month(self, month):
        return self.table[self.table["month"] == month]

    def data(self, table, **more):
        reading = {"id": "id", "time": "time", "seed": self.seed} | ENCODING[self.name]
        return TableDataModule(table, **reading | more)

    def fitted(self, table, description=None, **more):
        training = {} if description else {"epochs": EPOCHS}
        task = ReinforcedMIL(alert={}, description=description, **training)
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        with without_epochs():
            Trainer(devices=1, enable_model_summary=False, **quiet).fit(
                task, self.data(table, **more)
            )
        return task.predictor()

    def start(self, kind):
        """The arguments of the first fit, and those of the same fit with shuffled answers."""
        first, random = self.month(0), np.random.default_rng(self.seed)
        if kind == "labels":
            labels = first.groupby("bag")["label"].first()
            shuffled = first["bag"].map(pd.Series(random.permutation(labels), labels.index))
            return (
                {"table": first[POSTS].assign(label=each)} for each in (first["label"], shuffled)
            )
        truth, description, rounds = first.set_index("id")["witness"], DESCRIPTIONS[self.name], []
        for n in ROUNDS:
            asked = lightning_mil.suggest(
                self.data(first[POSTS], verdicts=rounds or None), description, n
            )
            rounds.append(asked.assign(verdict=truth[asked["id"].astype(str)].to_numpy(int)))
        given = pd.concat(rounds, ignore_index=True)
        shuffled = given.assign(verdict=random.permutation(given["verdict"]))
        return (
            {"table": first[POSTS], "description": description, "verdicts": each}
            for each in (given, shuffled)
        )

    def reviewed(self, queue):
        """A verdict on all whom the queue shows. A confirmation marks one post."""
        shown = queue.dropna(subset="to_review")
        marks = shown["bag"].map(self.table[self.table["witness"] > 0].groupby("bag")["id"].first())
        words = np.where(marks.notna(), "confirmed", "dismissed")
        return shown[["bag", "revision", "is_audit"]].assign(
            verdict=words, marked_ids=marks.fillna("")
        )

    def tested(self, predictor):
        """On fresh people, who are weighed to the base rate."""
        fresh, model = self.month(FRESH), predictor.model.only
        bags = predictor.reader.inputs(fresh[POSTS], {}).bags
        truth = fresh.groupby("bag")["label"].first()[bags.ids].to_numpy(bool)
        _, logits, delays = model.score_streams(bags)
        recall, harmless_alerted = (delays[truth] > 0).mean(), (delays[~truth] > 0).mean()
        right, false = BASE_RATE * recall, (1 - BASE_RATE) * harmless_alerted
        outputs = model.read(bags).outputs[0].numpy()
        row = {
            "auroc": roc_auc_score(truth, np.maximum.reduceat(logits, bags.offsets[:-1])),
            "auroc_of_predict": roc_auc_score(truth, outputs[:, 1] - outputs[:, 0]),
            "precision": right / (right + false) if right + false else None,
            "recall": recall,
        }
        if expected := model.alarm.expected:
            row |= {f"promised_{name}": value for name, value in expected._asdict().items()}
        return row


def objection(predictor, state, dry_run=False):
    """What the guard has against it. Without one, it takes over."""
    try:
        (trial,) = predictor.monitor(None, state, dry_run=dry_run).attrs["trial"]
    except WorseModel as error:
        return str(error).replace(str(state), "STATE")
    return " ".join(trial["objections"])


def months(world, kind, state):
    """A row for the first model, and for each that is fitted at the end of a month."""
    shutil.rmtree(state, ignore_errors=True)
    first, of_shuffled = world.start(kind)
    serving, shuffled = world.fitted(**first), world.fitted(**of_shuffled)
    in_service = world.tested(serving)
    yield {"month": 0, "auroc_in_service": in_service["auroc"]} | in_service
    for month in range(1, MONTHS + 1):
        verdicts = world.reviewed(serving.monitor(world.month(month)[POSTS], state))
        figures = serving.monitor(None, state, verdicts=verdicts.drop(columns="is_audit")).attrs[
            "live"
        ]
        (live,) = (each for each in figures if each["period"] == "present")
        row = {"month": month, "n_judged": len(verdicts), "n_audits": verdicts["is_audit"].sum()}
        row |= {f"live_precision{end}": live[f"precision{end}"] for end in ("", "_low", "_high")}
        row["precision_in_service"] = in_service["precision"]
        if month in (1, MONTHS):
            row["stops_shuffled"] = bool(objection(shuffled, state, dry_run=True))
        new = world.fitted(**first, state=str(state))
        row |= (tested := world.tested(new))
        row["objections"] = objection(new, state)
        if not row["objections"]:
            serving, in_service = new, tested
        yield row | {"auroc_in_service": in_service["auroc"]}


def cached(score):
    """A state embeds its posts anew for each model, which would take most of the time here."""
    return lambda monitor, posts, types=None, _=None: score(
        monitor, posts, types, cache_folder(None)
    )


def run(given, name, seeds=SEEDS):
    for seed in seeds:
        world = World.draw(given.data, name, seed)
        for kind in ("verdicts", "labels"):
            for row in months(world, kind, given.work / f"months-{name}-{kind}-{seed}"):
                yield {"seed": seed, "start": kind} | row
        everyone = world.table.loc[world.table["month"] < FRESH, [*POSTS, "label"]]
        yield {"seed": seed, "start": "all labels"} | world.tested(world.fitted(everyone))


if __name__ == "__main__":
    given = options(__doc__, PEOPLE_IN_A_MONTH)
    with mock.patch.object(Monitor, "score", cached(Monitor.score)):
        for part in given.parts:
            table = pd.DataFrame(run(given, part)).round(4)
            write_table(RESULTS / f"months-{part}.csv", table)
            print(
                table.groupby(["start", "month"], dropna=False).mean(numeric_only=True).round(3).T
            )

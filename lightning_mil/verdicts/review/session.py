"""A review: one text after another, a model that keeps up, and a run folder at the end."""

import os
import shutil
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd
from filelock import FileLock, Timeout
from scipy.special import expit

from lightning_mil.data import TableDataModule
from lightning_mil.errors import InputError
from lightning_mil.recipes.recipe import Recipe
from lightning_mil.runs.fit import fit_run
from lightning_mil.store.migrations import VERSIONS, check_version
from lightning_mil.store.outputs import VERDICTS_FILE, OutFolder
from lightning_mil.tables.cells import as_text
from lightning_mil.tables.files import read_json, write_json, write_table
from lightning_mil.tables.notices import shorten
from lightning_mil.tables.readers import read_table
from lightning_mil.verdicts.answers import CODES
from lightning_mil.verdicts.choosing import choose
from lightning_mil.verdicts.judged import JudgedTexts
from lightning_mil.verdicts.learning import FittedScorers
from lightning_mil.verdicts.pool import UNJUDGED
from lightning_mil.verdicts.review.suggest import judged_texts, rows_of
from lightning_mil.verdicts.summary import Summary
from lightning_mil.verdicts.tables import (
    as_sources,
    filled_rows,
    ids_of,
    meaning,
    whole_text,
    with_verdict_tables,
)

BEGUN = "review.json"
Answer = Literal["yes", "no", "skip"]
TEXTS_OF_CONTEXT = 2  # on each side
RISKIEST, LONGEST_CONTEXT = 10, 400  # bags; characters
# What marks a run as finished goes first, so that a kill leaves nothing that looks whole.
EARLIER_RUN_FILES = ("metrics.json", "checkpoints", "model", "run.json")


class OutOfTurn(InputError):
    """A request about a text that is no longer the one shown, as from a second tab."""


@dataclass(frozen=True)
class Entry:
    """A row of the file of verdicts."""

    text: int | None  # its place in the pool, unless its bag is now held out
    row: dict[str, Any]


class Review:
    """Any thread may call it. A verdict is on disk before the call returns.

    No verdict changes while another thread holds ``lock``.
    """

    def __init__(self, judged: JudgedTexts, file: Path, entries: list[Entry], seed: int) -> None:
        self.judged, self.file, self.entries, self.seed = judged, file, entries, seed
        self.pool = judged.pool
        for entry in entries:
            self._apply(entry)
        self.lock, self._is_stale, self._is_closed = threading.RLock(), threading.Event(), False
        self._learn()
        self.shown = self._next()
        self._learner = threading.Thread(target=self._keep_learning, daemon=True)
        self._learner.start()

    def judge(self, text: int, answer: Answer) -> None:
        with self.lock:
            if self.shown is None or self.shown.text != text:
                raise OutOfTurn("That text is no longer the one shown, so nothing was saved.")
            entry = Entry(text, self.shown.row | {"verdict": answer})
            self._save([*self.entries, entry])
            self._apply(entry)
            self.shown = self._next()
            self._is_stale.set()

    def undo(self, n_entries: int) -> None:
        """Take back the last of so many verdicts, and show its text again."""
        with self.lock:
            if not 0 < n_entries == len(self.entries):
                raise OutOfTurn("There is no such verdict to take back.")
            last = self.entries[-1]
            self._save(self.entries[:-1])
            if last.text is not None:
                self.pool = self.pool.with_verdicts(np.array([last.text]), UNJUDGED)
                self.shown = last
            self._is_stale.set()

    def state(self) -> dict[str, Any]:
        """All that the page shows."""
        with self.lock:
            pool, (learned_from, _, progress) = self.pool, self._latest
            return progress | {
                "shown": self.shown and self._with_context(self.shown),
                "entries": len(self.entries),
                "yes": pool.n_yes,
                "no": pool.n_no,
                "skipped": len(pool.asked) - len(pool.judged),
                "is_learning": learned_from is not pool,
            }

    def close(self) -> None:
        self._is_closed = True
        self._is_stale.set()
        self._learner.join()

    def _apply(self, entry: Entry) -> None:
        if entry.text is not None:
            row, text = entry.row, np.array([entry.text])
            verdict, chance = CODES[str(row["verdict"])], np.nan_to_num(row["chance"])
            self.pool = self.pool.with_verdicts(text, verdict, chance, row["round"])

    def _save(self, entries: list[Entry]) -> None:
        if entries:
            write_table(self.file, pd.DataFrame([entry.row for entry in entries]))
        else:
            self.file.unlink()
        if os.name == "posix":  # or a power cut could bring the file's last version back
            folder = os.open(self.file.parent, os.O_RDONLY)
            os.fsync(folder)
            os.close(folder)
        self.entries = entries

    def _next(self) -> Entry | None:
        logits = self._latest[1]
        choice = choose(self.pool, self.judged.space, logits, 1, self.seed)
        rows = rows_of(self.judged, self.pool, choice, logits)
        return Entry(int(choice.texts[0]), rows[0]) if rows else None

    def _keep_learning(self) -> None:
        while self._is_stale.wait() and not self._is_closed:
            self._is_stale.clear()
            self._learn()

    def _learn(self) -> None:
        scorers = FittedScorers.fit(pool := self.pool, self.judged.space)
        summary, logits = Summary.from_scorers(scorers), scorers.text_logits
        ends, riskiest = np.append(pool.first_texts, len(pool)), []
        for bag in np.argsort(-scorers.bag_logits[:, 0], kind="stable")[:RISKIEST]:
            texts = slice(ends[bag], ends[bag + 1])
            candidates = np.where(pool.verdicts[texts] == 0, -99, logits[texts])
            strongest = self._short(ends[bag] + np.argmax(candidates))
            score = float(expit(scorers.bag_logits[bag, 0]))
            riskiest.append({"bag": pool.bags.ids[bag], "score": score, "text": strongest})
        estimates = {name: estimate._asdict() for name, estimate in summary.estimates.items()}
        progress = {"estimates": estimates, "remarks": summary.remarks, "riskiest": riskiest}
        self._latest = pool, logits, progress

    def _with_context(self, entry: Entry) -> dict[str, Any]:
        """Without its score, which would sway the reviewer."""
        pool, corpus, text = self.pool, self.judged.corpus, entry.text
        assert text is not None
        near = range(max(text - TEXTS_OF_CONTEXT, 0), min(text + TEXTS_OF_CONTEXT + 1, len(pool)))
        same_bag = [each for each in near if pool.owners[each] == pool.owners[text]]
        instances = pool.instances_of(text)
        return {
            "place": text,
            "id": ids_of(corpus, instances[:1])[0],
            "bag": pool.texts.ids[text],
            "time": corpus.instances["timestamp"].iloc[instances[0]]
            if "timestamp" in corpus.instances
            else "",
            "text": whole_text(corpus, instances),
            "before": [self._short(each) for each in same_bag if each < text],
            "after": [self._short(each) for each in same_bag if each > text],
        }

    def _short(self, text: int) -> str:
        whole = whole_text(self.judged.corpus, self.pool.instances_of(text))
        return shorten(whole, LONGEST_CONTEXT)


@contextmanager
def opened_review(recipe: Recipe, out: Path) -> Iterator[Review]:
    """A new one, or the one that the folder holds. All is checked before anything is embedded."""
    data, file = recipe.data.with_options(may_lack_labels=True), out / VERDICTS_FILE
    if not isinstance(data, TableDataModule) or recipe.model.needs_bag_labels:
        raise InputError("review takes a table in --data.path, and the default model.")
    folder = OutFolder(out, "review", data.sources())
    for each in (folder, OutFolder(out, "fit", data.sources())):
        each.check()
    if (out / "run.json").exists() and not (file.exists() or (out / BEGUN).exists()):
        raise InputError(f"{out} holds a run that no review has made. Choose another --out.")
    if isinstance(begun := read_json(out / BEGUN), dict):
        check_version("review", begun.get("format_version", 0), out)
    if data.corpus.texts is None:
        raise InputError("review shows texts. Name their column with --data.text.")
    replace(recipe, data=data.with_options(trains_on_verdicts=False)).check()
    with folder.claimed(shared=True), _only_review_of(out):
        write_json(out / BEGUN, {"format_version": VERSIONS["review"]})
        saved = _saved_rows(data, file) if file.exists() else []
        judged = judged_texts(data, recipe.model.description)
        rows = judged.corpus.instances["position"].to_numpy()[judged.pool.texts.offsets[:-1]]
        places = dict(zip(rows.tolist(), range(len(rows)), strict=True))
        entries = [Entry(places.get(position), row) for position, row in saved]
        review = Review(judged, file, entries, data.seed)
        try:
            yield review
        finally:
            review.close()


def _saved_rows(data: TableDataModule, file: Path) -> list[tuple[int, dict[str, Any]]]:
    """The rows with a verdict, each with the place in the table of the text that it is on."""
    with_verdict_tables(data.corpus, file)  # refuses what contradicts the other verdicts
    table, rows = read_table(file), []
    cells = {name: [*map(as_text, table.cells(name))] for name in table.columns}
    for row in filled_rows(data.corpus, table):
        if (answer := {1: "yes", 0: "no", CODES["skip"]: "skip"}.get(meaning(row.verdict))) is None:  # type: ignore[arg-type]
            raise table.error(row.place, "the verdict must be yes, no or skip.")
        known = {"verdict": answer, "chance": row.chance or np.nan, "round": row.round}
        rows.append(
            (row.position, {name: column[row.place] for name, column in cells.items()} | known)
        )
    return rows


@contextmanager
def _only_review_of(out: Path) -> Iterator[None]:
    try:
        with FileLock(out / ".review.lock", timeout=3):
            yield
    except Timeout:
        raise InputError(f"Another review is writing to {out}. Use its page, or stop it.") from None


def write_run(recipe: Recipe, out: Path) -> dict[str, float]:
    """Fit a model to the review's verdicts. It replaces that of an earlier sitting."""
    data: Any = recipe.data
    if (file := out / VERDICTS_FILE).exists():
        data = data.with_arguments(verdicts=[*as_sources(data.verdicts), file])
    recipe = replace(recipe, data=data.with_options(may_lack_labels=True)).untrained()
    recipe.check()
    with OutFolder(out, "fit", data.sources()).claimed():
        for path in (out / name for name in EARLIER_RUN_FILES):
            if path.is_dir():
                shutil.rmtree(path)
            path.unlink(missing_ok=True)
    return fit_run(recipe, out) or {}

"""What every writing command goes through. It replaces no input, and no file that is not ours."""

import logging
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import pandas as pd
from filelock import FileLock, Timeout

from lightning_mil.errors import InputError
from lightning_mil.store.baselines import BASELINES_FILE
from lightning_mil.store.migrations import VERSIONS, written_without_ledger
from lightning_mil.tables.files import read_json, write_json, write_table
from lightning_mil.tables.folders import LEDGER, written_in
from lightning_mil.tables.partials import remove_abandoned
from lightning_mil.tables.readers import read_table
from lightning_mil.tables.writers import check_writable

log = logging.getLogger(__name__)
SECONDS_TO_WAIT = 3  # a requeued job may start before the last one is quite gone
STUDY_CONFIG = "study.yaml"
VERDICTS_FILE = "verdicts.csv"
_REPORT = (
    "predictions.csv",
    "parts.csv",
    "groups.csv",
    "subgroups.csv",
    "data.json",
    "report.html",
)
_MODEL = ("metrics.json", "model", BASELINES_FILE)
_RUN = ("run.json", "config.yaml", "splits.csv", "checkpoints", *_MODEL)
STUDY_TABLES = (
    *("summary", "table", "confusion", "words", "themes", "curves", "descriptives", "coefficients"),
    *("measures", "planned", "within", "themes-within", "planned-within", "quotes"),
    *("estimates", "population", "codes", "agreement", "trends"),
)
_STUDY = (*(f"{name}.csv" for name in STUDY_TABLES), "cells", "figures", STUDY_CONFIG)
_SUMMARY = ("results.csv", "summary.csv", "summary.png")
# What each command writes, as patterns.
WRITES = {
    "fit": (*_RUN, *_REPORT, "faithfulness.json", "agreement.csv"),
    "analyze": (*_MODEL, *_REPORT, *_STUDY),
    "review": (VERDICTS_FILE, "review.json", "state.sqlite*"),
    "explain": ("evidence.csv", *_REPORT, "faithfulness.json"),
    "export": (
        *("model.onnx", "encoder.onnx", "transformer.onnx"),
        *("tokenizer.json", "settings.json", "example.py"),
    ),
    "sentences": ("coverage.csv", "coverage.png", "sentences.json"),
    "contexts": ("contexts.csv", "contexts-[0-9]*.png"),
    "compare": ("cells", "data.json", "predictions.csv", *_SUMMARY),
    "tune": ("trials.csv", "best.yaml", "history.png", "importance.png", "study.journal"),
    "paper": ("entries", "results.csv", "table[234].csv"),
}
_OF_STUDIES = ["words.csv", "measures.csv"]
# Two commands that write the same files cannot share a folder. Only that command writes its marks.
RIVALS = {
    "fit": {"analyze": _OF_STUDIES},
    "compare": {"analyze": _OF_STUDIES, "paper": ["entries"]},
    "paper": {"compare": ["cells"]},
    "explain": {"analyze": _OF_STUDIES},
    "analyze": {"fit": ["run.json"], "compare": ["results.csv"]},
}
OUR_HEADER = (
    rb"(bag|group),(prediction,|[^,]*,[^,]*,)(.*,)?n_texts"
    rb"(,group|,evidence(,.*,revision(,.*)?)?)?\s*"
)


def spare_inputs(outputs: Iterable[Path], inputs: Sequence[Path]) -> None:
    """Refuse an output that is an input under any name, or holds one."""
    places = {output: output.resolve() for output in outputs}
    for source in inputs if places else ():  # a folder of texts may hold many thousands
        found, exists = source.resolve(), source.exists()
        for output, place in places.items():
            is_linked = exists and output.exists() and output.samefile(source)
            if is_linked or found.is_relative_to(place):
                raise InputError(
                    f"Writing {output} would overwrite the input {source}. Choose another place."
                )


def checked_output(output: str | os.PathLike[str], inputs: Sequence[Path]) -> Path:
    """Before any work: a file whose format we write, and that is none of the inputs."""
    spare_inputs([file := Path(output).expanduser()], inputs)
    check_writable(file)
    return file


def is_predictions(file: Path) -> bool:
    if file.suffix != ".csv":
        with suppress(InputError):
            return bool(re.fullmatch(OUR_HEADER, ",".join(read_table(file).columns).encode()))
    with file.open("rb") as lines:
        return bool(re.fullmatch(OUR_HEADER, lines.readline(1 << 20)))


def is_scores(file: Path) -> bool:
    stored = read_json(file)
    return isinstance(stored, dict) and any("/chance_" in key for key in stored)


def spare_unless_predictions(file: Path) -> None:
    """A file that the user did not name is replaced only if it has our own header."""
    if file.exists() and not is_predictions(file):
        raise InputError(
            f"{file} is not a file of ours, and would be overwritten. Name one with --output."
        )


def is_free(file: Path, is_ours: Callable[[Path], bool]) -> bool:
    """Whether a file that the user did not name may be written. If not, it says so."""
    is_replaceable = not file.exists() or (file.is_file() and is_ours(file))
    if is_replaceable and os.access(file.parent, os.W_OK):
        return True
    log.warning("%s is not written, since it is not ours to replace. See --output.", file)
    return False


def hides_text(folder: Path) -> bool:
    return isinstance(ledger := read_json(folder / LEDGER), dict) and bool(ledger.get("hide_text"))


def parts_of_run(run: Path) -> list[Path]:
    """What a run, or a copy of its model folder, cannot do without."""
    names = (*_RUN, STUDY_CONFIG, VERDICTS_FILE, "state.sqlite")
    kept = [run] if (run / "manifest.json").exists() else [run / name for name in names]
    return [file for part in kept for file in (part.rglob("*") if part.is_dir() else [part])]


class OutFolder:
    """A command's ``--out``. A ledger in it lists what we have written there."""

    def __init__(
        self, path: Path, command: str, inputs: Sequence[Path], without: Sequence[str] = ()
    ) -> None:
        self.path, self.command, self.inputs = path, command, inputs
        self.patterns = [name for name in WRITES[command] if name not in without]

    def check(self) -> None:
        """Refuse a folder that may not be written. In any other, remove what a kill has left."""
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path} is a file, and --out must be a folder.")
        for rival, marks in RIVALS.get(self.command, {}).items():
            if set(marks) & set(self._ours()):
                raise InputError(f"{self.path} holds the work of {rival}. Choose another --out.")
        present = self._present(self.patterns)
        spare_inputs(present, self.inputs)
        ours = self._present(self._ours())
        if foreign := sorted(file.name for file in set(present) - set(ours)):
            raise InputError(
                f"{self.path} holds files that lightning-mil did not write and would overwrite: "
                f"{', '.join(foreign)}. Choose another --out, or move them."
            )
        for folder in filter(Path.is_dir, [self.path, *ours]):
            remove_abandoned(folder)

    @contextmanager
    def claimed(self, shared: bool = False) -> Iterator[None]:
        """Write within this. Unless workers share the folder, no other command may meanwhile.

        The lock is the system's own, so a killed process leaves none behind.
        """
        self.check()
        self.path.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.path / ".lightning_mil.lock")
        try:
            lock.acquire(timeout=60 if shared else SECONDS_TO_WAIT)
        except Timeout:
            raise InputError(
                f"Another command is writing to {self.path}. Wait, or choose another --out."
            ) from None
        try:
            self.check()
            self._record({*self._ours(), *self.patterns})
            if shared:
                lock.release()
            yield
        finally:
            if lock.is_locked:  # what was never written is not ours
                self._record({name for name in self._ours() if self._present([name])})
            lock.release()

    def hides_text(self, asked: bool | None) -> bool:
        """What was asked of a folder holds until the opposite is asked."""
        return hides_text(self.path) if asked is None else asked

    def keep_hiding(self, hide_text: bool) -> None:
        """Within ``claimed``. An ``evidence.csv`` of ours loses its texts too."""
        if hide_text != hides_text(self.path):
            write_json(self.path / LEDGER, read_json(self.path / LEDGER) | {"hide_text": hide_text})
        file = self.path / "evidence.csv"
        if hide_text and file.name in self._ours() and file.exists():
            # Scores are read as numbers: as text, -1e-05 would be escaped like a formula.
            as_text = dict.fromkeys(("bag", "text", "file", "column"), object)
            table = pd.read_csv(file, dtype=as_text, na_filter=False, float_precision="round_trip")
            write_table(file, table.assign(text=""))

    def _ours(self) -> set[str]:
        # A ledger that cannot be read counts as none.
        return written_in(self.path) or written_without_ledger(self.path, WRITES)

    def _present(self, patterns: Iterable[str]) -> list[Path]:
        found = (file for pattern in patterns for file in self.path.glob(pattern))
        return [file for file in found if not file.is_dir() or os.listdir(file)]

    def _record(self, names: set[str]) -> None:
        if names != written_in(self.path):
            ledger = {"format_version": VERSIONS["ledger"], "files": sorted(names)}
            write_json(self.path / LEDGER, ledger | {"hide_text": hides_text(self.path)})

"""A review's ``--out``: its log, its ``verdicts.csv``, and the run that they become."""

import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from filelock import FileLock, Timeout

from lightning_mil.console import log_notes
from lightning_mil.data import BagDataModule, TableDataModule
from lightning_mil.data.view import DataView
from lightning_mil.errors import InputError
from lightning_mil.recipes.recipe import Recipe
from lightning_mil.store.migrations import VERSIONS, check_version
from lightning_mil.store.outputs import VERDICTS_FILE, OutFolder
from lightning_mil.tables.files import read_json, write_json
from lightning_mil.verdicts.checks import check_codebook, check_data
from lightning_mil.verdicts.codebook import Codebook
from lightning_mil.verdicts.judged import JudgedTexts
from lightning_mil.verdicts.log import StoredLog
from lightning_mil.verdicts.review.finishing import write_run
from lightning_mil.verdicts.review.records import Records
from lightning_mil.verdicts.review.sheet import VerdictSheet
from lightning_mil.verdicts.verdict import Verdict, latest

log = logging.getLogger(__name__)
BEGUN = "review.json"


@dataclass
class ReviewFolder:
    recipe: Recipe
    records: Records
    sheet: VerdictSheet

    def load(self) -> JudgedTexts:
        """The table's texts, with their features. A changed wording is refused."""
        data = self._data(self.records.verdicts)
        if not (data.codebook.has_sentences or data.given_verdicts):
            raise InputError("Say in --model.description which texts are sought.")
        judged = JudgedTexts.from_data(DataView(data), only_judged=False)
        log_notes(data.corpus.notes)
        return judged

    def write_run(self) -> dict[str, float]:
        self.sheet.write()
        file = self.sheet.file
        data = self._data([file] if file.exists() else [])
        return write_run(replace(self.recipe, data=data).untrained(), file.parent)

    def _data(self, verdicts: list[Verdict] | list[Path]) -> BagDataModule:
        """The log has taken the verdicts of the user's own files and column."""
        changes = {"verdicts": verdicts} if verdicts else {"verdicts": None, "reworded": False}
        data = self.recipe.data.with_arguments(instance_label=None, **changes)
        data = data.with_options(may_lack_labels=True, codebook=self.records.codebook)
        return data.without_bags(self.records.erased)


@contextmanager
def opened_folder(recipe: Recipe, out: Path, state: str | None) -> Iterator[ReviewFolder]:
    """A new one, or one that holds a review. All is checked before anything is embedded."""
    codebook = Codebook.from_description(getattr(recipe.model, "description", None))
    data = recipe.data.with_options(may_lack_labels=True, codebook=codebook)
    if data.verdicts is None:  # a rewording then concerns only the log
        data = data.with_options(reworded=False)
    _check(replace(recipe, data=data), out)
    given, file = data.given_verdicts, out / VERDICTS_FILE
    with OutFolder(out, "review", data.sources()).claimed(shared=True), ExitStack() as stack:
        try:
            stack.enter_context(FileLock(out / ".review.lock", timeout=3))
        except Timeout:
            raise InputError(
                f"Another review is writing to {out}. Use its page, or stop it."
            ) from None
        begun = read_json(out / BEGUN) or {}
        is_earlier = check_version("review", begun.get("format_version", 1), out)
        if not is_earlier and begun["has_state"] != bool(state):
            where = (
                "the database of its --state. Give that"
                if begun["has_state"]
                else "it. Leave out --state"
            )
            raise InputError(f"The log of {out} is in {where}, or choose another --out.")
        stored = StoredLog(state or out)
        stack.callback(stored.database.engine.dispose)
        sheet = VerdictSheet(file, records := Records(stored, data.corpus, codebook))
        records.take(given)
        if is_earlier and file.exists():
            sheet.take_format_1(_earlier_wording(out, codebook))
        write_json(out / BEGUN, {"format_version": VERSIONS["review"], "has_state": bool(state)})
        sheet.write()
        unused = Counter(
            each.code for each in latest(records.verdicts) if each.code not in codebook
        )
        for code, n in unused.items():
            log.warning("The codebook has no %r, so %s verdicts on it are kept unused.", code, n)
        yield ReviewFolder(recipe, records, sheet)


def _check(recipe: Recipe, out: Path) -> None:
    data = recipe.data
    if not isinstance(data, TableDataModule) or recipe.model.needs_bag_labels:
        raise InputError("review takes a table in --data.path, and the default model.")
    if data.state is not None:
        raise InputError("review takes no --data.state. A state's queue is worked with serve.")
    for command in ("review", "fit"):
        OutFolder(out, command, data.sources()).check()
    is_review = (out / VERDICTS_FILE).exists() or (out / BEGUN).exists()
    if (out / "run.json").exists() and not is_review:
        raise InputError(f"{out} holds a run that no review has made. Choose another --out.")
    if data.corpus.texts is None:
        raise InputError("review shows texts. Name their column with --data.text.")
    check_data(data)
    check_codebook(data)
    replace(recipe, data=data.with_options(trains_on_verdicts=False)).check()


def _earlier_wording(out: Path, codebook: Codebook) -> str:
    """Of a review in format 1, which only its run remembers."""
    identity = (read_json(out / "run.json") or {}).get("identity", {})
    if isinstance(description := identity.get("model.description"), str):
        return description
    if len(codebook) > 1:
        raise InputError(
            f"Nothing says which code the verdicts in {out} are on. Open it once with its one "
            "description, and then add codes."
        )
    return codebook.wording(next(iter(codebook)))

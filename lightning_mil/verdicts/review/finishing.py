"""Finish: once the whole team is done, the verdicts become a run."""

import logging
import shutil
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lightning_mil.errors import InputError, first_line
from lightning_mil.recipes.recipe import Recipe
from lightning_mil.runs.fit import fit_run
from lightning_mil.serve.team import Team
from lightning_mil.store.outputs import WRITES, OutFolder, hides_text
from lightning_mil.tables.folders import written_in
from lightning_mil.tables.partials import partial_path

log = logging.getLogger(__name__)
SECONDS_BETWEEN_LOOKS = 0.2
SECONDS_TO_TELL_PAGES = 3  # between the written model and the server's end
LAST_FILE = "metrics.json"  # it marks a run as whole
FILES_WITH_PEOPLE = (
    *("predictions.csv", "evidence.csv", "groups.csv", "splits.csv"),
    *("data.json", "report.html"),
)


class Finishing:
    """``write`` makes the run and says where it is. ``stop`` then ends the server."""

    def __init__(self, team: Team, write: Callable[[], str], stop: Callable[[], None]) -> None:
        self.team, self._write, self._stop = team, write, stop
        self.finished: frozenset[str] = frozenset()
        self.is_writing, self.run, self.problem = False, "", ""
        self._lock = threading.Lock()
        self._waiting: threading.Thread | None = None

    def declare(self, reviewer: str, has_finished: bool) -> None:
        with self._lock:
            self.finished = self.finished - {reviewer} | ({reviewer} if has_finished else set())
            if has_finished and not self._waiting:
                self.problem = ""
                self._waiting = threading.Thread(target=self._write_when_all_are_done, daemon=True)
                self._waiting.start()

    def status(self, reviewer: str) -> dict[str, Any]:
        return {
            "run": self.run,
            "is_writing": self.is_writing,
            "has_finished": reviewer in self.finished,
            "finished": sorted(self.finished),
            "awaited": self._awaited(),
        }

    def close(self) -> None:
        """Wait for a model that is being written, and begin no other."""
        with self._lock:
            self.finished, self._stop, waiting = frozenset(), lambda: None, self._waiting
        if waiting:
            waiting.join()

    def _awaited(self) -> list[str]:
        return [name for name in self.team.present if self.finished and name not in self.finished]

    def _write_when_all_are_done(self) -> None:
        while not self.is_writing:
            time.sleep(SECONDS_BETWEEN_LOOKS)
            with self._lock:
                if not self.finished:
                    self._waiting = None
                    return
                self.is_writing = not self._awaited()
        try:
            self.run = self._write()
        except Exception as error:  # the review goes on, whatever it was
            if not isinstance(error, InputError):
                log.exception("The model could not be written.")
            with self._lock:
                self.problem = f"No new model was written. {first_line(error)}"
                self.finished, self.is_writing, self._waiting = frozenset(), False, None
            return
        time.sleep(SECONDS_TO_TELL_PAGES)
        self._stop()


def write_run(recipe: Recipe, out: Path) -> dict[str, float]:
    """Fit a model. Only once it is whole does it replace that of an earlier sitting."""
    recipe.check()
    with partial_path(out, "run") as scratch, partial_path(out, "earlier") as earlier:
        new = scratch / out.resolve().name  # which becomes the report's title
        metrics = fit_run(recipe, new, hides_text(out) or None) or {}
        earlier.mkdir()
        with OutFolder(out, "fit", recipe.data.sources()).claimed():
            (out / LAST_FILE).unlink(missing_ok=True)
            for name in sorted(WRITES["fit"], key=LAST_FILE.__eq__):
                for source, target in ((out, earlier), (new, out)):
                    if (source / name).exists():
                        shutil.move(source / name, target / name)
    return metrics


def remove_files_with_people(out: Path) -> None:
    """After an erasure. The model names nobody, and the next Finish writes these again."""
    for name in written_in(out).intersection(FILES_WITH_PEOPLE):
        (out / name).unlink(missing_ok=True)

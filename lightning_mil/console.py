"""What a run prints: our progress, and none of the libraries' routine warnings and tips."""

import logging
import os
import sys
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from lightning_mil.errors import ModelWarning
from lightning_mil.tables.notices import NOTICE

NOISY = (
    "pytorch_lightning",
    "lightning_fabric",
    "torch",
    "bs4",
    "matplotlib",
    "onnxscript",
    "torch.onnx",
)
ENVIRONMENT = {
    "TRANSFORMERS_VERBOSITY": "error",
    "HF_HUB_VERBOSITY": "error",
    "TORCH_CPP_LOG_LEVEL": "ERROR",
    # On CUDA, torch would compile some kernels at their first use, and a node may have no compiler.
    "TORCH_DISABLE_NATIVE_JIT": "1",
}


class _ToStderr(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.noticed: set[str] = set()  # a comparison reads its data once for each seed

    def emit(self, record: logging.LogRecord) -> None:
        if (message := record.getMessage()) not in self.noticed:
            print(message, file=sys.stderr, flush=True)
        if message.startswith(NOTICE):
            self.noticed.add(message)


def quieten(level: int = logging.INFO) -> None:
    """Set the process up as a command. A library call never does this."""
    for name, value in ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    # Lightning lowers its level when it is imported, and adds a handler unless the root has one.
    (errors := logging.StreamHandler()).setLevel(logging.ERROR)
    logging.basicConfig(format="%(message)s", handlers=[errors])
    for name in (*NOISY, "pytorch_lightning.utilities.rank_zero"):
        logging.getLogger(name).setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    warnings.simplefilter("always", ModelWarning)
    warnings.showwarning = _show_warning
    ours = logging.getLogger("lightning_mil")
    ours.setLevel(level)
    ours.handlers, ours.propagate = [_ToStderr()], False


def _show_warning(message: Any, category: type[Warning], *args: Any, **kwargs: Any) -> None:
    if issubclass(category, ModelWarning):
        print(f"Warning: {message}", file=sys.stderr)


@contextmanager
def muted(logger_name: str) -> Iterator[None]:
    """Hide a logger's routine messages for a while."""
    logger = logging.getLogger(logger_name)
    level = logger.level
    logger.setLevel(max(level, logging.WARNING))
    try:
        yield
    finally:
        logger.setLevel(level)


def without_epochs() -> AbstractContextManager[None]:
    """For what runs many fits, and prints one line for each."""
    return muted("lightning_mil.tasks")


def log_notes(notes: Counter[str]) -> None:
    """Print what was read, dropped and cut."""
    for what, count in (+notes).items():
        if not what.startswith(NOTICE):  # those were printed when they were found
            logging.getLogger(__name__).info("%9s %s", f"{count:,}", what)

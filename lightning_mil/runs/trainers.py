"""Trainers, with the user's settings, and ours wherever those leave a choice."""

import logging
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from lightning_fabric.plugins.environments.cluster_environment import ClusterEnvironment
from lightning_fabric.plugins.environments.slurm import SLURMEnvironment
from lightning_fabric.plugins.environments.torchelastic import TorchElasticEnvironment
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.callbacks import Checkpoint, ProgressBar, Timer

LIGHTNINGS_TIPS = "pytorch_lightning.utilities.rank_zero"  # repeated for each Trainer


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


@muted(LIGHTNINGS_TIPS)
def make_trainer(settings: dict[str, Any], more_callbacks: Sequence[Callback] = ()) -> Trainer:
    given = {name: value for name, value in settings.items() if value is not None}
    callbacks = [*as_list(given.pop("callbacks", None)), *more_callbacks]
    if limit := given.pop("max_time", None):  # a rerun can go on only from an epoch's end
        callbacks.append(Timer(limit, interval="epoch"))
    plugins = as_list(given.pop("plugins", None))
    chosen = [*plugins, getattr(given.get("strategy"), "cluster_environment", None)]
    is_free = not any(isinstance(plugin, ClusterEnvironment) for plugin in chosen)
    if is_free and SLURMEnvironment.detect() and not TorchElasticEnvironment.detect():
        # Lightning's own requeue saves wherever the signal lands, even between two optimizers.
        plugins.append(SLURMEnvironment(auto_requeue=False))
    has_bar = any(isinstance(callback, ProgressBar) for callback in callbacks)
    ours: dict[str, Any] = {
        "enable_model_summary": False,
        "enable_progress_bar": has_bar or sys.stderr.isatty(),
        "num_sanity_val_steps": 0,
        "logger": False,
    }
    saves = any(isinstance(callback, Checkpoint) for callback in callbacks)
    given |= {"enable_checkpointing": saves, "plugins": plugins, "callbacks": callbacks}
    return Trainer(**ours | given)


def as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value] if value else []

"""Trainers, with the user's settings, and ours wherever those leave a choice."""

import os
import sys
import tempfile
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lightning_fabric.plugins.environments.cluster_environment import ClusterEnvironment
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.callbacks import Checkpoint, ProgressBar, Timer
from pytorch_lightning.strategies.launchers.subprocess_script import _SubprocessScriptLauncher
from pytorch_lightning.trainer.connectors.signal_connector import _SignalConnector

from lightning_mil.cluster import ranks, termination
from lightning_mil.cluster.launch import launch_settings
from lightning_mil.console import muted
from lightning_mil.errors import InputError
from lightning_mil.options import as_list

LIGHTNINGS_TIPS = "pytorch_lightning.utilities.rank_zero"  # repeated for each Trainer


class _NoSignalHandlers(_SignalConnector):
    """Lightning's handler of SIGTERM can hang the ranks, and only some of its loops heed it."""

    def register_signal_handlers(self) -> None:
        pass


@muted(LIGHTNINGS_TIPS)
def make_trainer(
    settings: dict[str, Any], more_callbacks: Sequence[Callback] = (), root: Path | None = None
) -> Trainer:
    """``root`` gets whatever the user's callbacks write without naming a folder."""
    given = {name: value for name, value in settings.items() if value is not None}
    callbacks = [*as_list(given.pop("callbacks", None)), *more_callbacks]
    if limit := given.pop("max_time", None):  # a rerun can go on only from an epoch's end
        callbacks.append(Timer(limit, interval="epoch"))
    plugins = as_list(given.pop("plugins", None))
    chosen = [*plugins, getattr(given.get("strategy"), "cluster_environment", None)]
    if not any(isinstance(plugin, ClusterEnvironment) for plugin in chosen):
        given |= launch_settings(given)
        plugins += given.pop("plugins", [])
    has_bar = any(isinstance(callback, ProgressBar) for callback in callbacks)
    defaults: dict[str, Any] = {
        "enable_model_summary": False,
        "enable_progress_bar": has_bar or sys.stderr.isatty(),
        "num_sanity_val_steps": 0,
        "logger": False,
        "default_root_dir": root or Path(tempfile.gettempdir(), f"lightning_mil-{uuid.uuid4()}"),
    }
    saves = any(isinstance(callback, Checkpoint) for callback in callbacks)
    given |= {"enable_checkpointing": saves, "plugins": plugins, "callbacks": callbacks}
    trainer = Trainer(**defaults | given)
    requeued = Path(trainer.default_root_dir).glob("*hpc_ckpt_*")
    if "SLURM_NTASKS" in os.environ and (file := next(requeued, None)):
        raise InputError(
            f"Under SLURM, Lightning would load {file} in place of this model. "
            "Move it, or choose another default_root_dir."
        )
    trainer._signal_connector = _NoSignalHandlers(trainer)
    if isinstance(launcher := trainer.strategy.launcher, _SubprocessScriptLauncher):
        termination.launchers.add(launcher)
    ranks.connect(trainer)
    return trainer

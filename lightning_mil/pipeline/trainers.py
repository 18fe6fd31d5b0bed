"""Trainers, set up as the tasks need them."""

import logging
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from lightning_fabric.plugins.environments.slurm import SLURMEnvironment
from lightning_fabric.plugins.environments.torchelastic import TorchElasticEnvironment
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.strategies import DDPStrategy

from lightning_mil.bags import BagSet
from lightning_mil.data.loaders import EvaluationLoader
from lightning_mil.pipeline.checkpoints import WholeFileIO
from lightning_mil.tasks import BagTask
from lightning_mil.tasks.readings import Readings, from_all_ranks

LIGHTNINGS_TIPS = "pytorch_lightning.utilities.rank_zero"  # repeated for each stage
HARDWARE = ("accelerator", "devices", "num_nodes", "strategy")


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
def make_trainer(settings: dict[str, Any], callbacks: Sequence[Callback] = ()) -> Trainer:
    """A Trainer with the user's settings, and ours wherever those leave a choice."""
    options: dict[str, Any] = {
        "enable_model_summary": False,
        "enable_progress_bar": sys.stderr.isatty(),
        "num_sanity_val_steps": 0,
        "logger": False,
    } | {name: value for name, value in settings.items() if value is not None}
    plugins = [*_listed(options.get("plugins")), WholeFileIO()]
    if SLURMEnvironment.detect() and not TorchElasticEnvironment.detect():
        # Lightning's own requeue saves wherever the signal lands, even between two optimizers.
        plugins.append(SLURMEnvironment(auto_requeue=False))
    options |= {
        "plugins": plugins,
        "callbacks": [*_listed(options.get("callbacks")), *callbacks],
        "enable_checkpointing": bool(callbacks),
        "use_distributed_sampler": False,
    }
    if options.get("strategy", "auto") in ("auto", "ddp"):
        hardware = {name: options[name] for name in HARDWARE if name in options}
        if isinstance(Trainer(logger=False, **hardware).strategy, DDPStrategy):
            # Each optimizer's backward pass leaves the other's weights unused.
            options["strategy"] = DDPStrategy(find_unused_parameters=True, broadcast_buffers=False)
    return Trainer(**options)


def read_with(trainer: Trainer, task: BagTask, bags: BagSet) -> Readings:
    """Read bags on all of a Trainer's processes. Each of them gets the whole result."""
    loader = EvaluationLoader(bags, lambda: (trainer.global_rank, trainer.world_size))
    results: Any = trainer.predict(task, dataloaders=loader)
    task.to(trainer.strategy.root_device)
    return Readings.assemble(bags, from_all_ranks(results, trainer.world_size))


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value] if value else []

"""``load``: from a run, a model folder or a checkpoint to a ``Predictor``."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning_mil.corpus.embedding import FeatureOptions, cache_folder
from lightning_mil.errors import InputError
from lightning_mil.model.bag_model import BagModel
from lightning_mil.predictor.predictor import Predictor
from lightning_mil.predictor.stored_run import StoredRun
from lightning_mil.storable import build_allowed
from lightning_mil.store.folder import open_model
from lightning_mil.text.encoders.loading import Precision

if TYPE_CHECKING:
    from lightning_mil.tasks import BagTask

AT_TEST_TIME = {"interval", "bag_size", "average_probabilities", "selection", "sampler"}


def load(
    run: str | os.PathLike[str],
    allow: Iterable[type] = (),
    *,
    precision: Precision = "fastest",
    trainer: dict[str, Any] | None = None,
    **options: Any,
) -> Predictor:
    """Open a run, a model folder or a checkpoint.

    Args:
        run: Its path.
        allow: Classes of yours that it uses.
        precision: Embed in bf16 where the hardware has it, or always in fp32.
        trainer: Arguments of a Lightning ``Trainer``, on whose devices it predicts and tests.
        options: Options of the model that a trained one still takes, such as ``bag_size``.
    """
    path, allow, on_devices = Path(run).expanduser(), list(allow), None
    if precision not in ("fastest", "fp32"):
        raise InputError(f"precision is 'fastest' or 'fp32', not {precision!r}.")
    model, encoder, record = open_model(path, allow)
    if options:
        model = _with_options(model, options, allow)
    if trainer:
        from lightning_mil.cluster.trainers import make_trainer

        on_devices = make_trainer({"devices": 1} | trainer)
    stored = StoredRun(path.parent if path.name == "model" else path)
    embedding = (
        FeatureOptions(encoder, precision, cache_folder(stored.cache_dir)) if encoder else None
    )
    return Predictor(model, embedding, record, stored, on_devices)


def task_of(model: BagModel, allow: Iterable[type]) -> "BagTask":
    """An untrained task with the model's options."""
    from lightning_mil import tasks

    config, ours = model.config, [getattr(tasks, name) for name in tasks.__all__]
    options = config.options | {name: part for name, part in config.components.items() if part}
    task: BagTask = build_allowed(
        {"class_path": config.task, "init_args": options}, [*ours, *allow]
    )
    return task


def _with_options(model: BagModel, changes: dict[str, Any], allow: list[type]) -> BagModel:
    trained = task_of(model, allow)
    for name in changes.keys() - trained.options.keys():
        raise InputError(f"{type(trained).__name__} has no option {name!r}.")
    task = trained.with_options(**changes)
    free = AT_TEST_TIME - task.ignored_options().keys()
    free -= {"interval"} if all(target.labels for target in model.targets) else set()
    free -= set() if model.first.selection_size or model.has_network else {"bag_size"}
    for name in sorted(changes.keys() - free):
        if task.options[name] != trained.options[name]:
            flag = "alert.*" if name == "alert" else f"model.{name}"
            raise InputError(
                f"--{flag} has no effect: this model is already trained. Leave it out."
            )
    task.take_trained(model.whole_state())
    return task.model

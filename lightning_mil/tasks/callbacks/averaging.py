"""What Lightning's weight averaging must be told. It trains beside a copy of the whole task."""

from typing import Any

from pytorch_lightning.callbacks import StochasticWeightAveraging, WeightAveraging


def averages_after_training(trainer: Any) -> bool:
    """That average is never validated, so all epochs run and the last weights are kept."""
    return any(isinstance(callback, StochasticWeightAveraging) for callback in trainer.callbacks)


def restart_averages(trainer: Any) -> None:
    """An average must not reach back into pretraining."""
    for average in _averages(trainer):
        average.n_averaged.zero_()


def replace_averages(trainer: Any, task: Any) -> None:
    """Its copy goes into checkpoints and later validations, so that must be the finished model."""
    for average in _averages(trainer):
        average.module.load_state_dict(task.state_dict())


def _averages(trainer: Any) -> list[Any]:
    callbacks = (each for each in trainer.callbacks if isinstance(each, WeightAveraging))
    return [each._average_model for each in callbacks if each._average_model]

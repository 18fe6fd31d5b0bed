"""A search over any config keys, scored on validation alone."""

import json
import logging
import tempfile
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import optuna
import pandas as pd
import torch
import yaml
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from optuna.trial import TrialState
from pytorch_lightning import Callback, Trainer

from lightning_mil.data import BagDataModule
from lightning_mil.errors import InputError, first_line, require_positive
from lightning_mil.evaluation.metrics import prefixed, selection_score
from lightning_mil.io.files import write_table, write_text
from lightning_mil.recipes.parser import RecipeParser
from lightning_mil.recipes.recipe import Recipe
from lightning_mil.recipes.yamls import config_argument, find_yaml, layers_of
from lightning_mil.reports import figures
from lightning_mil.runs.console import without_epochs
from lightning_mil.runs.identity import identity_of
from lightning_mil.runs.outputs import OutFolder, spare_inputs
from lightning_mil.runs.scoring import evaluate
from lightning_mil.runs.shared_study import SharedStudy, StorageLost
from lightning_mil.runs.trainers import make_trainer, muted
from lightning_mil.runs.training import Training
from lightning_mil.runs.workers import ONE_DEVICE, in_parallel
from lightning_mil.store.migrations import with_defaults_of

log = logging.getLogger(__name__)
SPLITTING_KEYS = {"seed_everything", "data.seed", "data.bags_seed", "data.fold", "data.folds"}
WORKER_FAILURES = 3  # in a row, after which a worker stops
BRIEFLY = {"max_epochs": 1, "limit_train_batches": 2}


@dataclass(frozen=True)
class Search:
    """A search's settings. ``config`` is the whole config that each trial changes."""

    config: dict[str, Any]
    space: dict[str, Any]
    trials: int
    seeds: int
    out: Path
    storage: str
    study: str
    grace: float
    kept: dict[str, BagDataModule] = field(default_factory=dict)  # the last data, as it was read

    def recipe(self, parameters: dict[str, Any]) -> Recipe:
        cli = self.with_parameters(parameters)
        recipe, key = cli.recipe(), json.dumps(cli.as_dict()["data"])
        data = self.kept.get(key, recipe.data)
        self.kept.clear()
        self.kept[key] = data
        return replace(recipe, data=data)

    def with_parameters(self, parameters: dict[str, Any], *more: str) -> RecipeParser:
        flags = [
            f"--{key}={value if isinstance(value, str) else json.dumps(value)}"
            for key, value in parameters.items()
        ]
        return RecipeParser([config_argument(self.config), *flags, *more])

    def open(self) -> tuple[SharedStudy, pd.DataFrame]:
        """The study, and the split that each of its trials must keep."""
        recipe = self.recipe({})
        recipe.check()
        identity = identity_of(recipe) | {"space": self.space, "seeds": self.seeds}
        shared = SharedStudy(self.storage, self.study, self.out, self.trials, self.grace, identity)
        return shared, recipe.data.split.table()


def read_space(name: str) -> dict[str, Any]:
    space = {
        key: value for layer in layers_of(find_yaml(name, "search")) for key, value in layer.items()
    }
    if not space:
        raise InputError(f"The search space {name} is empty.")
    return space


@muted("optuna")
def tune(search: Search, jobs: int = 1) -> optuna.trial.FrozenTrial:
    """Work on the study until it has all its trials, and write its results."""
    require_positive(trials=search.trials, seeds=search.seeds, grace=search.grace)
    if splitting := {key.replace(".init_args", "") for key in search.space} & SPLITTING_KEYS:
        raise InputError(
            f"{min(splitting)} moves test bags into validation, so it cannot be tuned."
        )
    distributions = {key: _distribution(key, spec) for key, spec in search.space.items()}
    search.with_parameters({key: _example(spec) for key, spec in distributions.items()})
    base = search.with_parameters({}).recipe()
    spare_inputs([Path(search.storage)], inputs := base.data.sources())
    with OutFolder(search.out, "tune", inputs).claimed(shared=True):
        shared, _ = search.open()
    if jobs > 1:  # each worker reads for itself
        search.kept.clear()
    in_parallel(partial(_work, search, distributions), jobs)
    config = with_defaults_of(shared.record, search.config)
    return _write_results(replace(search, config=config), shared.retrying(shared.in_memory))


def _distribution(key: str, spec: Any) -> BaseDistribution:
    try:
        if isinstance(spec, list) or "choices" in spec:
            choices = spec if isinstance(spec, list) else spec["choices"]
            return CategoricalDistribution(
                [json.dumps(c) if isinstance(c, list | dict) else c for c in choices]
            )
        if isinstance(spec["low"], int) and isinstance(spec["high"], int):
            return IntDistribution(**spec)
        # YAML reads 1e-4 as a string.
        return FloatDistribution(**spec | {end: float(spec[end]) for end in ("low", "high")})
    except (TypeError, KeyError, ValueError) as error:
        cause = first_line(error)
        raise InputError(f"{key} needs a list of choices, or low and high ({cause}).") from error


def _example(distribution: Any) -> Any:
    return distribution.choices[0] if hasattr(distribution, "choices") else distribution.low


def _suggest(trial: optuna.Trial, key: str, distribution: Any) -> Any:
    if isinstance(distribution, CategoricalDistribution):
        return trial.suggest_categorical(key, distribution.choices)
    suggest = (
        trial.suggest_int if isinstance(distribution, IntDistribution) else trial.suggest_float
    )
    return suggest(
        key, distribution.low, distribution.high, step=distribution.step, log=distribution.log
    )


class _Pruning(Callback):
    def __init__(self, shared: SharedStudy, trial: optuna.Trial) -> None:
        self.shared, self.trial = shared, trial

    def on_validation_end(self, trainer: Trainer, task: Any) -> None:
        if task.phase.name != "main":
            return
        score = float(trainer.callback_metrics["val/score"])
        # A trial that was given up for dead goes on, since its score may still be kept.
        with suppress(optuna.exceptions.UpdateFinishedTrialError):
            self.shared.retrying(partial(self.trial.report, score, task.phase_epoch))
            if self.shared.retrying(self.trial.should_prune):
                raise optuna.TrialPruned


@muted("optuna")
def _work(search: Search, distributions: dict[str, BaseDistribution], job: int) -> None:
    shared, split = search.open()
    if shared.is_finished():
        return
    _require_device(search.recipe({}))
    failures = 0
    for trial in shared.trials(int(search.config["seed_everything"])):
        cause = _run_trial(search, shared, trial, distributions, split)
        failures = failures + 1 if cause else 0
        if failures == WORKER_FAILURES:
            raise InputError(
                f"This worker cannot train, and stops. It has used up no trial. {cause}"
            )


def _require_device(recipe: Recipe) -> None:
    try:
        device = make_trainer(recipe.trainer | ONE_DEVICE).strategy.root_device
        torch.ones(1, device=device).item()
    except Exception as error:
        raise InputError(f"This worker cannot train: {first_line(error)}") from error


def _run_trial(
    search: Search,
    shared: SharedStudy,
    trial: optuna.Trial,
    distributions: dict[str, BaseDistribution],
    split: pd.DataFrame,
) -> str | None:
    """End the trial in one way or another. If the worker was at fault, return the cause."""
    try:
        _complete(search, shared, trial, distributions, split)
        return None
    except StorageLost:
        raise
    except Exception as error:
        cause, was_refused = first_line(error), isinstance(error, InputError)
    # Only here is the traceback gone, and with it the memory of a model that ran out of it.
    log.warning("Trial %d failed: %s", trial.number, cause)
    if was_refused or _can_train(search, shared, split):
        shared.fail(trial, cause)
        return None
    shared.give_up(trial, cause)
    return cause


def _complete(
    search: Search,
    shared: SharedStudy,
    trial: optuna.Trial,
    distributions: dict[str, BaseDistribution],
    split: pd.DataFrame,
) -> None:
    try:
        parameters = {
            key: shared.retrying(partial(_suggest, trial, key, spec))
            for key, spec in distributions.items()
        }
        scores = [
            _score(search, parameters, n, split, [_Pruning(shared, trial)] if n == 0 else [])
            for n in range(search.seeds)
        ]
        log.info("Trial %d: %.4f with %s", trial.number, np.mean(scores), parameters)
        shared.end(trial, TrialState.COMPLETE, float(np.mean(scores)))
    except optuna.TrialPruned:
        shared.end(trial, TrialState.PRUNED)
        log.info("Trial %d: pruned", trial.number)
    except optuna.exceptions.UpdateFinishedTrialError:
        log.warning("Trial %d was given up for dead before it began", trial.number)


def _can_train(search: Search, shared: SharedStudy, split: pd.DataFrame) -> bool:
    """Try a few batches with settings that have worked before, or else with the user's own."""
    complete = shared.retrying(partial(shared.study.get_trials, states=[TrialState.COMPLETE]))
    try:
        _score(search, complete[-1].params if complete else {}, 0, split, [], BRIEFLY)
    except Exception:
        return False
    return True


def _score(
    search: Search,
    parameters: dict[str, Any],
    repeat: int,
    split: pd.DataFrame,
    callbacks: list[Callback],
    limits: dict[str, Any] | None = None,
) -> float:
    (recipe := search.recipe(parameters)).check()
    if not recipe.data.split.table().equals(split):
        raise InputError("These settings change the split, which moves test bags into validation.")
    # Only the training seed changes. Another split would validate on this one's test bags.
    data = recipe.data.with_options(training_seed=recipe.data.seed + repeat)
    trainer = recipe.trainer | ONE_DEVICE | {"logger": False} | (limits or {})
    with tempfile.TemporaryDirectory() as folder, without_epochs():
        recipe = replace(recipe, data=data, trainer=trainer)
        task, view, _ = Training(recipe, Path(folder), False, callbacks).run_alone()
        metrics = prefixed("val", evaluate(task.model, "val", view.split.corpus, view.bags("val")))
    targets = task.model.targets
    return float(np.mean([selection_score(targets.own(each, metrics, "val")) for each in targets]))


def _write_results(search: Search, study: optuna.Study) -> optuna.trial.FrozenTrial:
    columns = ("number", "state", "value", "params", "duration", "user_attrs")
    table = study.trials_dataframe(columns).drop(columns="user_attrs_heartbeat", errors="ignore")
    write_table(
        search.out / "trials.csv",
        table.rename(columns=lambda name: name.removeprefix("user_attrs_")),
    )
    complete = study.get_trials(states=[TrialState.COMPLETE])
    if not complete:
        raise InputError(f"No trial finished. The causes are in {search.out / 'trials.csv'}.")
    best = search.with_parameters(study.best_params).as_dict()
    write_text(search.out / "best.yaml", yaml.safe_dump(best, sort_keys=False))
    numbers, values = [t.number for t in complete], [t.value or 0.0 for t in complete]
    history = {
        "trial": (numbers, values),
        "best so far": (numbers, [*np.maximum.accumulate(values)]),
    }
    figures.save(figures.lines(history, "Trial", "Validation score"), search.out / "history.png")
    importance = dict.fromkeys(search.space, 0.0)
    if len(set(values)) > 1:
        importance = optuna.importance.get_param_importances(study)
    shares = list(importance.values())
    plot = figures.ranking(list(importance), shares, 0, shares, "Importance")
    figures.save(plot, search.out / "importance.png")
    return study.best_trial

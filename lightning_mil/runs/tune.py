"""A search over any config keys, scored on validation alone."""

import json
import logging
import os
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import optuna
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

from lightning_mil.cluster.trainers import make_trainer
from lightning_mil.cluster.workers import ONE_DEVICE, in_parallel
from lightning_mil.console import muted, without_epochs
from lightning_mil.data import BagDataModule
from lightning_mil.errors import InputError, first_line, require_positive
from lightning_mil.evaluation.metrics import prefixed, selection_score
from lightning_mil.model.fitting import BlendPart
from lightning_mil.model.scoring import evaluate
from lightning_mil.recipes.configs import as_config, config_of, parsed, rebuilt, whole_config
from lightning_mil.recipes.recipe import Recipe, untrained_copy, with_blend_and_alert
from lightning_mil.reports import figures
from lightning_mil.runs.identity import identity_of, require_same
from lightning_mil.runs.shared_study import SharedStudy, StorageLost
from lightning_mil.runs.training import Training
from lightning_mil.store.migrations import with_defaults_of
from lightning_mil.store.outputs import OutFolder, spare_inputs
from lightning_mil.store.yamls import find_yaml, layers_of
from lightning_mil.tables.files import write_table, write_text
from lightning_mil.tasks import BagTask, DocumentConvNet, ReinforcedMIL

log = logging.getLogger(__name__)
SPLITTING_KEYS = {"seed_everything", "data.seed", "data.bags_seed", "data.fold", "data.folds"}
WORKER_FAILURES = 3  # in a row, after which a worker stops
BRIEFLY = {"max_epochs": 1, "limit_train_batches": 2}


def tune(
    data: BagDataModule,
    out: str | os.PathLike[str],
    model: BagTask | None = None,
    *,
    trials: int = 50,
    space: str | os.PathLike[str] | Mapping[str, Any] = "default",
    seeds: int = 1,
    storage: str | os.PathLike[str] | None = None,
    study: str | None = None,
    grace: float = 120.0,
    jobs: int = 1,
    blend: Sequence[BlendPart] | None = None,
    convnet: DocumentConvNet | None = None,
    trainer: dict[str, Any] | None = None,
) -> optuna.Study:
    """Work on the search until it has all its trials, write its results, and return a copy of it.

    ``space`` is a shipped name, a YAML, or a dict such as ``{"model.bag_size": [5, 20]}``.
    """
    require_positive(trials=trials, seeds=seeds, grace=grace, jobs=jobs)
    out, space = Path(out).expanduser(), _read_space(space)
    model = with_blend_and_alert(untrained_copy(model or ReinforcedMIL()), blend)
    recipe = Recipe(data, model, convnet, trainer or {})
    storage = os.path.expanduser(storage or out / "study.journal")
    search = _Search(recipe, space, seeds, storage, study or "lightning_mil", out, trials, grace)
    examples = {key: _example(_distribution(key, spec)) for key, spec in space.items()}
    parsed(config_of(recipe), *_flags(examples))  # refuses an unknown key
    spare_inputs([Path(storage)], inputs := data.sources())
    with muted("optuna"):
        with OutFolder(out, "tune", inputs).claimed(shared=True):
            shared = search.shared
        in_parallel((replace(search, recipe=recipe.unread()) if jobs > 1 else search).work, jobs)
        search.write_results(finished := shared.retrying(shared.in_memory))
    return finished


def _read_space(given: str | os.PathLike[str] | Mapping[str, Any]) -> dict[str, Any]:
    layers = [given] if isinstance(given, Mapping) else layers_of(find_yaml(str(given), "search"))
    if not (space := {key: as_config(spec) for layer in layers for key, spec in layer.items()}):
        raise InputError(f"The search space {given} is empty.")
    if splitting := {key.replace(".init_args", "") for key in space} & SPLITTING_KEYS:
        raise InputError(
            f"{min(splitting)} moves test bags into validation, so it cannot be tuned."
        )
    return space


def _flags(parameters: dict[str, Any]) -> list[str]:
    """A config's blend stands beside its model."""
    return [
        f"--{key.replace('model.blend', 'blend')}={v if isinstance(v, str) else json.dumps(v)}"
        for key, v in parameters.items()
    ]


def _distributions(space: dict[str, Any]) -> dict[str, BaseDistribution]:
    return {key: _distribution(key, spec) for key, spec in space.items()}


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


def _suggest(trial: optuna.Trial, key: str, distribution: BaseDistribution) -> Any:
    if isinstance(distribution, CategoricalDistribution):
        return trial.suggest_categorical(key, distribution.choices)
    is_whole = isinstance(distribution, IntDistribution)
    return (trial.suggest_int if is_whole else trial.suggest_float)(key, **vars(distribution))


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


@dataclass(frozen=True)
class _Search:
    recipe: Recipe  # which each trial changes
    space: dict[str, Any]
    seeds: int
    storage: str
    name: str
    out: Path
    trials: int
    grace: float

    @cached_property
    def shared(self) -> SharedStudy:
        """Each process opens it for itself. That of another search is refused."""
        (recipe := self._recipe({})).check()
        identity = identity_of(recipe) | {"space": self.space, "seeds": self.seeds}
        shared = SharedStudy(self.storage, self.name, self.out, self.trials, self.grace, identity)
        stored = shared.record["identity"].get("space", {})
        if _distributions(stored) == _distributions(self.space):  # a YAML spells it differently
            identity["space"] = stored
        require_same("search", shared.record, identity, f"The study {self.name!r}")
        return shared

    @muted("optuna")
    def work(self, job: int) -> None:
        if self.shared.is_finished():
            return
        try:
            device = make_trainer(self._recipe({}).trainer | ONE_DEVICE).strategy.root_device
            torch.ones(1, device=device).item()
        except Exception as error:
            raise InputError(f"This worker cannot train: {first_line(error)}") from error
        failures = 0
        for trial in self.shared.trials(self.recipe.data.seed):
            failures = failures + 1 if (cause := self._run_trial(trial)) else 0
            if failures == WORKER_FAILURES:
                raise InputError(
                    f"This worker cannot train, and stops. It has used up no trial. {cause}"
                )

    def _recipe(self, parameters: dict[str, Any]) -> Recipe:
        return rebuilt(self.recipe, config_of(self.recipe), *_flags(parameters))

    def _run_trial(self, trial: optuna.Trial) -> str | None:
        """End the trial in one way or another. If the worker was at fault, return the cause."""
        try:
            self._complete(trial)
            return None
        except StorageLost:
            raise
        except Exception as error:
            cause, was_refused = first_line(error), isinstance(error, InputError)
        # Only here is the traceback gone, and with it the memory of a model that ran out of it.
        log.warning("Trial %d failed: %s", trial.number, cause)
        if was_refused or self._can_train():
            self.shared.fail(trial, "error", cause)
            return None
        self.shared.fail(trial, "interruption", cause)
        return cause

    def _complete(self, trial: optuna.Trial) -> None:
        try:
            parameters = {
                key: self.shared.retrying(partial(_suggest, trial, key, distribution))
                for key, distribution in _distributions(self.space).items()
            }
            recipe, pruning = self._recipe(parameters), [_Pruning(self.shared, trial)]
            repeats = range(self.seeds)
            score = float(np.mean([self._score(recipe, n, [] if n else pruning) for n in repeats]))
            log.info("Trial %d: %.4f with %s", trial.number, score, parameters)
            self.shared.end(trial, TrialState.COMPLETE, score)
        except optuna.TrialPruned:
            self.shared.end(trial, TrialState.PRUNED)
            log.info("Trial %d: pruned", trial.number)
        except optuna.exceptions.UpdateFinishedTrialError:
            log.warning("Trial %d was given up for dead before it began", trial.number)

    def _can_train(self) -> bool:
        """Try a few batches with settings that have worked before, or else with the user's."""
        get_complete = partial(self.shared.study.get_trials, states=[TrialState.COMPLETE])
        complete = self.shared.retrying(get_complete)
        try:
            recipe = self._recipe(complete[-1].params if complete else {})
            self._score(replace(recipe, trainer=recipe.trainer | BRIEFLY), 0, [])
        except Exception:
            return False
        return True

    def _score(self, recipe: Recipe, repeat: int, callbacks: Sequence[Callback]) -> float:
        recipe.check()
        if not recipe.data.split.table().equals(self.recipe.data.split.table()):
            raise InputError(
                "These settings change the split, which moves test bags into validation."
            )
        # Only the training seed changes. Another split would validate on this one's test bags.
        data = recipe.data.with_options(training_seed=recipe.data.seed + repeat)
        recipe = replace(recipe, data=data, trainer=recipe.trainer | ONE_DEVICE | {"logger": False})
        with tempfile.TemporaryDirectory() as folder, without_epochs():
            task, view, _ = Training(recipe.untrained(), Path(folder), False, callbacks).run_alone()
            scores = evaluate(task.model, "val", view.split.corpus, view.bags("val"))
        targets, metrics = task.model.targets, prefixed("val", scores)
        by_target = [selection_score(targets.unkeyed(each, metrics, "val")) for each in targets]
        return float(np.mean(by_target))

    def write_results(self, study: optuna.Study) -> None:
        columns = ("number", "state", "value", "params", "duration", "user_attrs")
        table = study.trials_dataframe(columns)
        table = table.rename(columns=lambda name: name.removeprefix("user_attrs_"))
        write_table(self.out / "trials.csv", table.drop(columns="heartbeat", errors="ignore"))
        if not (complete := study.get_trials(states=[TrialState.COMPLETE])):
            raise InputError(f"No trial finished. The causes are in {self.out / 'trials.csv'}.")
        config = with_defaults_of(self.shared.record, config_of(self.recipe))
        best = whole_config(self.recipe, config, *_flags(study.best_params))
        write_text(self.out / "best.yaml", yaml.safe_dump(best, sort_keys=False))
        numbers, values = [t.number for t in complete], [t.value or 0.0 for t in complete]
        best_so_far = [*np.maximum.accumulate(values)]
        history = {"trial": (numbers, values), "best so far": (numbers, best_so_far)}
        figures.save(figures.lines(history, "Trial", "Validation score"), self.out / "history.png")
        importance = dict.fromkeys(self.space, 0.0)
        if len(set(values)) > 1:
            importance = optuna.importance.get_param_importances(study)
        shares = list(importance.values())
        plot = figures.ranking(list(importance), shares, 0, shares, "Importance")
        figures.save(plot, self.out / "importance.png")

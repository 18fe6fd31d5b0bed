"""The baselines that were trained beside a model, kept so that a second sample can test them."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from lightning_mil.errors import InputError
from lightning_mil.evaluation.baselines import Baseline
from lightning_mil.model.bag_model import BagModel
from lightning_mil.model.target_model import TargetModel
from lightning_mil.store.migrations import VERSIONS, check_version
from lightning_mil.tables.files import replacing

BASELINES_FILE = "baselines.safetensors"


def save_baselines(baselines: Mapping[str, Sequence[Baseline]], run: Path) -> None:
    arrays = {
        f"{name}.{place}.{key}": np.ascontiguousarray(array)
        for name, each in baselines.items()
        for place, baseline in enumerate(each)
        for key, array in baseline.arrays().items()
    }
    with replacing(run / BASELINES_FILE) as partial:
        save_file(arrays | {"format_version": np.array([VERSIONS["baselines"]])}, partial)


def load_baselines(model: BagModel, run: Path | None) -> dict[str, list[Baseline]]:
    """Without the run's file, there is only the constant guess, which any model knows."""
    if run is None or not (file := run / BASELINES_FILE).is_file():
        return {"majority": [*map(_constant, model)]}
    try:
        arrays = load_file(file)
    except SafetensorError as error:
        raise InputError(f"{file} is damaged. Delete it to go on without TF-IDF.") from error
    check_version("baselines", int(arrays.pop("format_version")[0]), file)
    found: dict[str, list[dict[str, np.ndarray]]] = {}
    for path, array in arrays.items():
        name, place, key = path.split(".")
        found.setdefault(name, [{} for _ in model.targets])[int(place)][key] = array
    return {name: [*map(Baseline.from_arrays, each)] for name, each in found.items()}


def _constant(model: TargetModel) -> Baseline:
    guess = np.array([model.mean_target])
    if model.target.labels and model.active:
        guess = -model.active.objective.class_weights.log().cpu().double().numpy()
    elif model.blend.mix:
        guess = model.blend.mix.base
    return Baseline.constant(guess)

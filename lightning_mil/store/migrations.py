"""The versions of what is stored, and the bringing of earlier ones up to date.

Models: version 1 had one member, and a blend outside the module. Version 2 had one target. Until
version 4, the layers lay in the LightningModule itself. Until version 5, only its task could build
a model, and every model had a network.
"""

import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from lightning_mil.errors import InputError
from lightning_mil.storable import DESCRIPTION, as_tensor, description_in
from lightning_mil.tables.files import read_json

# What is stored is stamped with its version here, and ``check_version`` opens it.
VERSIONS = {
    "model": 5,  # model folders, checkpoints and state dicts
    "convnet": 2,
    "baselines": 2,
    "export": 2,  # store/example.py ships inside one, and knows the newest that it reads
    "run": 4,
    "cell": 5,
    "search": 4,
    "ledger": 1,
    "review": 2,
    "monitor state": 3,
    "feature cache": 1,  # a cache's version is in its folder's name
    "sentence cache": 1,
}
WorkKind = Literal["run", "cell", "search"]
TRAINED_ON_FILE = "trained_on.json"
NO_EFFECT = "no effect"  # stands in an identity for an option that has none

_RENAMED = {
    r"^blend\.mix\.usual_amount": "blend.mix.usual_length",
    r"^blend\.mix\.caution": "blend.mix.shrinkage_exponent",
    r"^(blend\.controls\.\w+)_trust": r"\1_language_weight",
    r"^policy\.(?!\d)": "policy.0.",
}
_RENAMED_IF_TUNED = {
    r"^(?=objective|scaler|classifier|policy)": "frozen.",
    r"^reader\.": "transformer.",
    r"^reader_scaler\.": "scaler.",
    r"^reader_head\.": "classifier.",
}
_FULL_BLEND = ["words", "characters", "features", "calibration"]
_DEFAULT_BLENDS = {
    1: {"ReinforcedMIL": ["words", "features", "calibration"], "FineTunedMIL": ["calibration"]},
    2: {"ReinforcedMIL": _FULL_BLEND, "FineTunedMIL": _FULL_BLEND},
}
_CONVNET_BEFORE_ITS_OPTIONS = {"epsilon": 1e-8, "decay": 1.0, "rescale_words": True}
# An option that only this task has, of those that follow it; the task; and its network.
_TASKS = (
    ("accumulate", "finetuned.FineTunedMIL", "TunedNetwork"),
    ("n_samples", "reinforced.ReinforcedMIL", "EnsembleNetwork"),
    ("sampler", "paper.PaperRLMIL", "PaperNetwork"),
    ("n_maps", "convnet.DocumentConvNet", "DocumentNetwork"),
    ("alpha", "transfer.InstanceTransfer", "InstanceNetwork"),
    ("scheduler", "supervised.SupervisedMIL", "SupervisedNetwork"),
)
_MOVED_DATA_SET = re.compile(r"^lightning_mil\.data\.(?:congress|imdb|mfq|sotu|toxic)\.")
# The first release kept no ledger. Any one of these sets shows that it ran a command in a folder.
_TRACES = {
    "fit": ["run.json splits.csv"],
    "explain": ["evidence.csv faithfulness.json"],
    "sentences": ["coverage.png sentences.json"],
    "contexts": ["contexts.csv contexts-1.png"],
    "compare": ["cells/*-seed*-fold*"],
    "tune": ["study.journal", "study.lock", "trials.csv best.yaml importance.png"],
}
_WRITTEN_ONLY_LATER = ("parts.csv", "groups.csv", "subgroups.csv", "baselines.safetensors")


def check_version(kind: str, version: int, where: object) -> bool:
    """Refuse what a later release has stored. True if it is of an earlier format."""
    if version > (newest := VERSIONS[kind]):
        raise InputError(
            f"{where} has the newer format {version}, and this lightning_mil reads up to {newest}. "
            "Upgrade lightning_mil."
        )
    return version < newest


def written_without_ledger(folder: Path, writes: Mapping[str, Iterable[str]]) -> set[str]:
    """Of what each command ``writes`` today, that which the first release wrote in this folder."""
    return {
        name
        for command, traces in _TRACES.items()
        if any(all(any(folder.glob(name)) for name in trace.split()) for trace in traces)
        for name in writes[command]
        if name not in _WRITTEN_ONLY_LATER and (command, name) != ("compare", "predictions.csv")
    }


# Models.


def upgrade_state(state: dict[str, Tensor], options: Mapping[str, Any], task: str = "") -> None:
    """A task's state dict, in place. ``task`` is its class path, if that is known."""
    if not (described := description_in(state)):
        return
    check_version("model", version := described.get("version", 0), "This model")
    if version < 4:
        _move_layers(state, has_members="n_samples" in options)
        described = _description_of_version_4(described)
    if version < 5:
        name, network = _task_with(options, state)
        stands_alone = state.get("model.target_models.0.blend.verdicts.stands_alone", False)
        described |= {"task": task or f"lightning_mil.tasks.{name}", "network": network}
        if (encoder := described["schema"].get("encoder")) and encoder.get("by_sentence"):
            encoder["shortest_sentence"] = 60
        state[DESCRIPTION] = as_tensor(described | {"version": 5, "has_labels": not stands_alone})


def upgrade_options(options: dict[str, Any]) -> dict[str, Any]:
    """A stored task's arguments, with those that its network has come to read since."""
    return (_CONVNET_BEFORE_ITS_OPTIONS if "n_maps" in options else {}) | options


def _task_with(options: Mapping[str, Any], state: Mapping[str, Tensor]) -> tuple[str, str]:
    name, network = next(((n, w) for option, n, w in _TASKS if option in options), _TASKS[-1][1:])
    # MeanMLP has the options of SupervisedMIL, and has never built their attention.
    names_attention = "Attention" in str(options.get("pooling") or "Attention")
    has_pooling = any(".pooling." in key for key in state)
    if network == "SupervisedNetwork" and names_attention and not has_pooling:
        return "supervised.MeanMLP", "MeanNetwork"
    return name, network


def _move_layers(state: dict[str, Tensor], has_members: bool) -> None:
    by_target: dict[int, dict[str, Tensor]] = {}
    for key in [*state]:
        place, name = re.findall(r"^(?:by_target\.(\d+)\.)?(.*)", key)[0]
        by_target.setdefault(int(place or 0), {})[name] = state.pop(key)
    for place, tensors in by_target.items():
        tensors.pop(DESCRIPTION, None)
        for name, tensor in _of_one_target(tensors, has_members).items():
            part = name if name.startswith("blend.") else f"network.{name}"
            state[f"model.target_models.{place}.{part}"] = tensor


def _description_of_version_4(described: dict[str, Any]) -> dict[str, Any]:
    schema = dict(described["schema"], vocabulary=described.get("words", []))
    schema["targets"] = schema.get("targets") or [schema.pop("target")]
    return {
        "schema": schema,
        "seed": described["seed"],
        "split": {name: value for name, value in described["split"].items() if name != "version"},
        "trained_on": described["seen"],
        "inherited": described["inherited"],
        "is_pretraining": described["phase"] == "pretrain",
        "members": described.get("members", 1),
        "status": described["status"],
        "history": described.get("history", {}),
    }


def upgrade_checkpoint(checkpoint: dict[str, Any], resumes: bool) -> None:
    """In place, as Lightning's hook must."""
    stored, state = checkpoint["lightning_mil"], checkpoint["state_dict"]
    check_version("model", stored["version"], "This checkpoint")
    if stored["version"] >= 4:  # it has trained in the same way
        return upgrade_state(state, checkpoint["hyper_parameters"])
    if resumes:
        raise InputError(
            "This checkpoint is of an earlier release, so its fit is not resumed under this one's "
            "defaults. Start anew without ckpt_path, or train on from its weights with "
            "load_from_checkpoint."
        )
    if stored["version"] == 1:
        kept = checkpoint.get("callbacks", {}).pop("KeepBest", {})
        # It has no names for its classes and no hash of its split. It takes them from its data.
        labels = {"names": [str(number) for number in range(stored["n_classes"])], "edges": []}
        encoder = stored["encoder"] and {"name": stored["encoder"]}
        description = _description_of_version_1(stored, labels, encoder, {}) | {
            "history": {"main": kept.get("history", checkpoint.get("history", []))},
            "words": checkpoint.get("words", []),
        }
        state[DESCRIPTION] = as_tensor(description)
    upgrade_state(state, checkpoint["hyper_parameters"])
    checkpoint["lightning_mil"] = {"version": VERSIONS["model"], "progress": None}


def _description_in_folder(manifest: dict[str, Any]) -> dict[str, Any]:
    """As a state dict of the manifest's own version would hold it."""
    if manifest["format_version"] > 1:
        return dict(manifest["model"])
    problem, record, encoder = manifest["problem"], manifest["record"], manifest["encoder"]
    if encoder:
        options = {key: encoder[key] for key in ("token_pooling", "max_length")}
        encoder = options | {"name": record["encoder"], "is_transformer": bool(problem["encoder"])}
    return _description_of_version_1(problem, manifest["labels"], encoder, manifest["table"]) | {
        "history": record["history"],
        "seen": {"bags": record.get("trained_on", [])},
    }


def state_in_folder(
    manifest: dict[str, Any], weights: dict[str, Tensor], blend: dict[str, Tensor]
) -> dict[str, Tensor]:
    """Today's state dict, of a model folder's files. ``blend`` is the first target's."""
    if "numbers" in blend:
        network_weight, usual_amount, caution = blend.pop("numbers")
        # Each part's own weight was multiplied in.
        each = [float(network_weight), *(1.0 for name in blend if name.endswith(".weights"))]
        matrix = np.kron(np.array(each)[:, None], np.eye(len(blend["base"])))
        mix = {
            "matrix": torch.from_numpy(matrix),
            "bias": blend.pop("bias"),
            "base": blend.pop("base"),
            "usual_amount": usual_amount,
            "caution": caution,
            "reads_texts": torch.tensor(bool(manifest["encoder"] or manifest["table"].get("text"))),
        }
        blend |= {f"mix.{name}": value for name, value in mix.items()}
    owner = "model.target_models.0." * (manifest["format_version"] > 3)
    state = weights | {f"{owner}blend.{name}": value for name, value in blend.items()}
    state[DESCRIPTION] = as_tensor(_description_in_folder(manifest))
    upgrade_state(state, manifest["task"]["init_args"], manifest["task"]["class_path"])
    return state


def training_hashes_of(folder: Path) -> dict[str, list[int]]:
    """The hashes of what an encoder's folder was trained on, if anything."""
    if (folder / TRAINED_ON_FILE).is_file():
        return dict(json.loads((folder / TRAINED_ON_FILE).read_bytes()))
    if (folder / "convnet.json").is_file():
        return {"bags": json.loads((folder / "convnet.json").read_bytes()).get("trained_on", [])}
    if folder.name == "reader" and (manifest := folder.parent / "manifest.json").is_file():
        return {"bags": json.loads(manifest.read_bytes())["record"].get("trained_on", [])}
    return {}


def _of_one_target(tensors: dict[str, Tensor], has_members: bool) -> dict[str, Tensor]:
    is_tuned = any(name.startswith("reader_head.") for name in tensors)
    renaming = _RENAMED | ({r"^classifier\.(?!\d)": "classifier.0."} if has_members else {})
    of_objective = {k: v for k, v in tensors.items() if is_tuned and k.startswith("objective.")}
    for old, new in (renaming | (_RENAMED_IF_TUNED if is_tuned else {})).items():
        tensors = {re.sub(old, new, name): tensor for name, tensor in tensors.items()}
    tensors |= of_objective
    for name in [name for name in tensors if name.endswith("objective.class_weights")]:
        size = max(len(tensors[name]), 1)  # its logits stay those of balanced classes
        tensors[name.replace("class_weights", "log_prior")] = torch.zeros(size)
    if "blend.networks.tuned" in tensors:  # the two networks were mixed before the parts joined
        networks = [tensors.pop(f"blend.networks.{name}") for name in ("tuned", "frozen")]
        of_parts = tensors["blend.mix.matrix"][len(networks[0]) :]
        tensors["blend.mix.matrix"] = torch.cat([*networks, of_parts])
        tensors["blend.frozen.is_part"] = torch.tensor(True)
    return tensors


def _description_of_version_1(
    problem: dict[str, Any], labels: dict[str, Any], encoder: Any, table: dict[str, Any]
) -> dict[str, Any]:
    target = {"labels": labels["names"], "edges": labels["edges"]}
    schema = {"target": target, "n_features": problem["n_features"], "encoder": encoder}
    return {
        "schema": schema | {"table": table},
        "seed": problem["seed"],
        "split": {"seed": problem["seed"]},
        "seen": {},
        "inherited": {},
        "phase": "main",
        "status": "finished",
    }


# Runs, the cells of comparisons, and searches.


def record_of(kind: WorkKind, identity: dict[str, Any]) -> dict[str, Any]:
    return {"format_version": VERSIONS[kind], "identity": identity}


def require_continuable(kind: WorkKind, records: Iterable[Any], where: object) -> None:
    """Refuse to add to an earlier release's work. Some of its records have no identity."""
    for record in filter(None, records):
        if "identity" not in record or check_version(kind, record["format_version"], where):
            raise InputError(
                f"{where} was begun by an earlier release, and is not continued under this one's "
                "defaults. To start anew, choose another --out or delete it. To finish it, use "
                "that release."
            )


def upgrade_identity(
    record: Mapping[str, Any], today: dict[str, Any], config: dict[str, Any] | None
) -> dict[str, Any]:
    """An earlier release's identity, with today's value wherever that means the same.

    Those releases hashed fewer columns. A run's ``config`` shows which it read. Cells and searches
    have none, and no score of theirs depends on those columns.
    """
    stored, version = dict(record["identity"]), record.get("defaults", record["format_version"])
    if record["format_version"] < 4 or "data.chance" in stored:  # verdicts were hashed otherwise
        stored = {k: v for k, v in stored.items() if k not in ("data.chance", "data.round")}
        stored |= {key: today[key] for key in today.keys() & {"data.given verdicts"}}
    if version > 2:  # its identity is today's. ``with_defaults_of`` may have named its blend
        is_named = stored.get("blend") is None and today.get("blend") == _FULL_BLEND
        return stored | {"blend": _FULL_BLEND} if is_named else stored
    roles: tuple[str, ...] = ("subgroup", "context", "witness", "time", "precision")
    if config is not None:
        options = config.get("data", {}).get("init_args", {"witness": None})
        absent = (None, False, "fastest")
        roles = tuple(role for role in roles if options.get(role, role == "witness") not in absent)
    same = ["data.columns", "data.encoder weights", *(f"data.{role}" for role in roles)]
    same += [key for key, value in today.items() if value == NO_EFFECT]
    model = stored.get("model", "").rpartition(".")[2]
    defaults = {
        "blend": _DEFAULT_BLENDS[version].get(model, []),
        "model.members": 5 if version > 1 else None,
        "model.max_grad_norm": 1.0 if model == "FineTunedMIL" else None,
    }
    same += [k for k, value in defaults.items() if today.get(k) is None and stored.get(k) == value]
    if version == 1:
        same += ["model.members"] * (today.get("model.members") == 1)
        encoder = stored.get("data.encoder", [None] * 2)
        same += ["data.encoder"] * (
            today.get("data.encoder") == [encoder[0], None, *encoder[2:]] and encoder[1] == "mean"
        )
    if convnet := stored.get("convnet"):
        stored["convnet"] = convnet | {"init_args": upgrade_options(convnet["init_args"])}
    return stored | {key: today.get(key) for key in same}


def tests_in(cell: dict[str, Any]) -> list[dict[str, Any]]:
    """Before version 3, a cell was one test, and its classes had no names."""
    if "tests" in cell:
        return [{"shift": [0.0]} | test for test in cell["tests"]]
    return [{"target": {"labels": [*map(str, range(cell.get("n_classes", 0)))]}} | cell]


def upgrade_config(config: dict[str, Any], file: Path) -> dict[str, Any]:
    """Of a YAML file. A run's own gets the defaults of its day as options."""
    data = config.get("data")
    if isinstance(data, dict) and isinstance(name := data.get("class_path"), str):
        moved = _MOVED_DATA_SET.sub("lightning_mil.data.", name)
        config = config | {"data": data | {"class_path": moved}}
    if file.name in ("config.yaml", "study.yaml"):
        config = _with_negative_values_kept(config, read_json(file.with_name("data.json")))
    run = file.name == "config.yaml" and read_json(file.with_name("run.json"))
    return with_defaults_of(run, config) if isinstance(run, dict) and "identity" in run else config


def _with_negative_values_kept(config: dict[str, Any], summary: Any) -> dict[str, Any]:
    """Earlier releases took -1 beside 0 and 1 as real without asking. Their runs still do."""
    data = config.get("data")
    if not (isinstance(summary, dict) and isinstance(data, dict)):
        return config
    options = data.get("init_args", {})
    kinds = {
        name: column["kind"]
        for name, column in summary.get("columns", {}).items()
        if {"0", "1"} <= {*column.get("categories", ())} and not column.get("as_typed")
        if any(re.fullmatch(r"-\d+", value) for value in column["categories"])
    }
    if not kinds or "types" not in options:
        return config
    declared = options["types"] or {}
    types = declared | {name: kind for name, kind in kinds.items() if name not in declared}
    return config | {"data": data | {"init_args": options | {"types": types}}}


def with_defaults_of(record: Mapping[str, Any], config: dict[str, Any]) -> dict[str, Any]:
    """A whole config that trains a model with the parts and features of this run or search."""
    identity, model = record["identity"], config.get("model", {})
    options = model.get("init_args", {})
    if record["format_version"] < 3 and "init_args" in config.get("data", {}):
        # Those releases dropped no placeholder, and questioned no cell.
        as_read = config["data"]["init_args"] | {"as_typed": ["*"]}
        if record["identity"].get("data.encoder") and not as_read.get("features"):
            as_read |= {} if config.get("convnet") else {"layers": "last", "passages": False}
        config = config | {"data": config["data"] | {"init_args": as_read}}
    if record["format_version"] > 3 or "n_samples" not in options:
        return config
    data = config["data"]["init_args"]
    if record["format_version"] > 1:  # a model of verdicts alone takes no blend
        others = (options.get("description"), data.get("verdicts"), data.get("instance_label"))
        is_default = config.get("blend") is None and options.get("blend") is None
        return config | {"blend": _FULL_BLEND} if is_default and not any(others) else config
    has_texts = data.get("text") or not data.get("features")
    return config | {
        "blend": [part for part in identity["blend"] if has_texts or part != "words"],
        "model": model | {"init_args": options | {"members": options.get("members") or 1}},
    }

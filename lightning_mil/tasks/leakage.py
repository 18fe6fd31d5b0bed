"""Keeping a model from being scored on bags whose labels it was trained on."""

import warnings

from lightning_mil.data.view import DataView
from lightning_mil.errors import InputError, ModelWarning
from lightning_mil.schema import Provenance


def after_training_on(data: DataView, before: Provenance) -> Provenance:
    """Weights that are trained on keep what they learned from another split."""
    split, inherited = data.split_identity, before.inherited
    if not _is_same(split, before):
        inherited |= before.trained_on
    if inherited.bags and inherited.among(data.split.bags("test")):
        raise InputError(
            "These weights were trained on labels of bags that this split tests. Use their "
            "own seed and fold, or a new model."
        )
    return Provenance(split, inherited | data.split.training_hashes(), inherited)


def require_unseen(data: DataView, split: str, provenance: Provenance) -> None:
    """Another split of the training table is refused. Another table gets a warning."""
    identity = data.split_identity
    if provenance.split and not provenance.trained_on.bags and data.split.has_joined_groups:
        raise InputError(
            "This checkpoint does not say which bags it was trained on, and this table has copies, "
            "which it may have split in another way. Score its run folder with --run."
        )
    if _is_same(identity, provenance):
        return
    if n_seen := provenance.trained_on.among(data.split.bags(split)):
        message = f"The model was trained on {n_seen} of these bags, which flatters any score."
        if identity["corpus"] == provenance.split.get("corpus"):
            raise InputError(f"{message} Leave out the seed and the fold, and it uses its own.")
        warnings.warn(message, ModelWarning, stacklevel=2)


def _is_same(identity: dict[str, object], provenance: Provenance) -> bool:
    return identity["split"] == provenance.split.get("split")

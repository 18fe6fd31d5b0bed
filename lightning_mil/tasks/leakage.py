"""Keeping a model from being scored on bags whose labels it was trained on."""

from lightning_mil.corpus.groups import refuse_seen, seen_in_training
from lightning_mil.data.view import DataView
from lightning_mil.errors import InputError
from lightning_mil.schema import Provenance
from lightning_mil.verdicts.answers import hashes_of_judged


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
    learned, source = data.split.training_hashes(), data.source
    has_verdicts = source.trains_on_verdicts and (source.has_verdicts or not data.split.has_labels)
    if verdicts := source.given_verdicts if has_verdicts else []:
        learned |= hashes_of_judged(source.corpus, data.split, verdicts)
    n_model_labelled = sum(each.is_model_labelled for each in verdicts)
    return Provenance(
        split, inherited | learned, inherited, data.split.has_labels, n_model_labelled
    )


def require_unseen(data: DataView, split: str, provenance: Provenance) -> None:
    """Refuse another split of the training table, and any other table of its people."""
    identity = data.split_identity
    if provenance.split and not provenance.trained_on.bags and data.split.has_joined_groups:
        raise InputError(
            "This checkpoint does not say which bags it was trained on, and this table has copies, "
            "which it may have split in another way. Score its run folder with --run."
        )
    if _is_same(identity, provenance):
        return
    bags = data.split.bags(split)
    if identity["corpus"] == provenance.split.get("corpus"):
        if n_seen := provenance.trained_on.among(bags):
            raise InputError(
                f"The model was trained on {n_seen} of these bags, which flatters any score. Leave "
                "out the seed and the fold, and it uses its own."
            )
    elif data.source.overlap != "allow":
        refuse_seen(seen_in_training(provenance, data.split.corpus, bags), can_drop=False)


def _is_same(identity: dict[str, object], provenance: Provenance) -> bool:
    return identity["split"] == provenance.split.get("split")

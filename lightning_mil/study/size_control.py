"""A study controls for the number of texts, where that alone goes with a label."""

from lightning_mil.corpus.assembly import as_list
from lightning_mil.data import BagDataModule
from lightning_mil.study.findings import length_matters
from lightning_mil.tables.covariates import N_TEXTS


def with_size_controlled(data: BagDataModule) -> BagDataModule:
    """One test of all labelled bags decides it for every fold, before any model is fitted."""
    named = as_list(data.covariates)
    if data.covariates == [] or N_TEXTS in named or data.ignores(N_TEXTS):
        return data
    split = data.split
    sides = zip(split.targets, split.targets.labelled(split.all_bags), strict=True)
    if not any(length_matters(target, own.bags) for target, own in sides):
        return data
    data = data.with_options(covariates=[*named, N_TEXTS])
    what = f"bags whose number of texts goes with a label, so {N_TEXTS} is controlled for"
    data.corpus.notes[what] = len(split.corpus)
    return data

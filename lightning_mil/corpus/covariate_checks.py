"""Covariates that would control for less than they seem to: blank ones, and numbered sites."""

import re
from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import pandas as pd
from scipy import linalg, stats

from lightning_mil.bags import BagSet
from lightning_mil.corpus.corpus import Corpus
from lightning_mil.corpus.splits import SplitCorpus
from lightning_mil.errors import InputError
from lightning_mil.tables.cells import as_number, fold_name
from lightning_mil.tables.column_types import ColumnType, ColumnTypes
from lightning_mil.tables.covariates import FEW_VALUES, Covariate, design
from lightning_mil.tables.declared import Declared
from lightning_mil.tables.labels import label_key

MORE_BLANKS = 0.1  # of a later table's bags, beyond the share in training
CODES_NAME = re.compile(
    r"(?!.*\b(?:years?|n|per|in|at|of)\b)(?:.* )?(?:site|cent(?:re|er)|clinic|hospital|school"
    r"|region|state|county|country|district|zip|postcode|fips|code|id|race|ethnicity|occupation"
    r"|industry)"
)
PERMUTATIONS = 1000


def with_blanks_filled(corpus: Corpus, declared: Declared) -> Corpus:
    """A covariate that no person has two values of holds for all of a person's bags."""
    bags, types = corpus.bags, ColumnTypes(corpus.column_types)
    for name, cells in corpus.columns("covariate").items():
        values, as_typed = pd.Series(cells).replace("", None), declared.is_as_typed(name)
        trained, is_later = declared.trained_type(name), declared.trained is not None
        # A model that was trained on bags with blanks is tested on such bags too.
        keeps_blanks = as_typed or (is_later and (trained is None or trained.as_typed))
        if "person" in bags and values.isna().any() and not keeps_blanks:
            keys = values.map(label_key, na_action="ignore")
            if keys.groupby(bags["person"]).nunique().max() == 1:
                filled = values.fillna(values.groupby(bags["person"]).transform("first"))
                what = f"bags without {name}, given the value of their person"
                corpus.notes[what] = int(values.isna().sum() - filled.isna().sum())
                bags = bags.assign(**{f"covariate:{name}": (values := filled).fillna("")})
        if is_later and not as_typed:
            refuse_blanks(name, int(values.isna().sum()), len(values), trained)
        types[name] = replace(
            types[name], blank_share=float(values.isna().mean()), as_typed=keeps_blanks
        )
    return replace(corpus, bags=bags, column_types=types)


def refuse_blanks(name: str, n_blank: int, n_bags: int, trained: ColumnType | None) -> None:
    share = 1.0 if trained is None or trained.blank_share is None else trained.blank_share
    if n_blank == n_bags or n_blank > max(1, (share + MORE_BLANKS) * n_bags):
        raise InputError(
            f"The model reads the covariate {name!r}, and {n_blank:,} of {n_bags:,} bags have no "
            "value of it. Fill it in, predict from the texts alone with --data.covariates '[]', "
            f"or have a usual value assumed with --data.as_typed '[{name}]'."
        )


def refuse_numbered_categories(split: SplitCorpus, names: Iterable[str]) -> None:
    """A curve through sites that are numbered 1 to 24 would leave their effects to the language."""
    for name in names:
        numbers = {as_number(cell) for cell in set(split.all_bags.covariates[name])} - {None}
        if len(numbers) <= FEW_VALUES or any(number and number % 1 for number in numbers):
            continue
        is_named_so = bool(CODES_NAME.fullmatch(fold_name(name)))
        sides = zip(split.targets, split.targets.labelled(split.all_bags), strict=True)
        if is_named_so or any(_jumps(side.bags, name, bool(t.labels)) for t, side in sides):
            sign = (
                "its name suggests codes" if is_named_so else "the label jumps between neighbours"
            )
            raise InputError(
                f"The covariate {name!r} holds whole numbers, and {sign}. Say what it is with "
                f"--data.types '{{{name}: category}}' or '{{{name}: number}}'."
            )


def _jumps(bags: BagSet, name: str, has_classes: bool) -> bool:
    """A test of lack of fit: do people with one value share what the covariates' curves miss?"""
    bags = bags.subset(np.flatnonzero(bags.covariates[name] != ""))
    bags = bags.subset(np.unique(bags.groups, return_index=True)[1])
    value = pd.factorize(np.array([as_number(cell) for cell in bags.covariates[name]]))[0]
    sizes = np.bincount(value)
    given = {key: cells for key, cells in bags.covariates.items() if set(cells) - {""}}
    if len(bags) < len(sizes) + FEW_VALUES or len(sizes) <= FEW_VALUES:
        return False
    curves = design([Covariate.from_cells(*each) for each in given.items()], given)
    basis = linalg.orth(np.column_stack([np.ones(len(bags)), curves]))
    truth = bags.targets
    outcomes = [truth == each for each in np.unique(truth)] if has_classes else [truth]
    outcomes = outcomes[:1] if len(outcomes) == 2 else outcomes

    def shared(residuals: np.ndarray) -> float:
        return float((np.bincount(value, residuals) ** 2 / sizes).sum())

    random = np.random.default_rng(0)
    for outcome in outcomes:
        residuals = outcome - basis @ (basis.T @ outcome)
        between, total = shared(residuals), residuals @ residuals
        if total < 0.01 * np.var(outcome) * len(bags) or not total:  # little is left to gain
            continue
        shape = ((len(sizes) - 1) / 2, (len(bags) - len(sizes)) / 2)
        # The F test is quick. Permutations confirm it, since they hold for rare classes too.
        if stats.beta.sf(between / total, *shape) < 0.002 / len(outcomes) and all(
            shared(random.permutation(residuals)) < between for _ in range(PERMUTATIONS)
        ):
            return True
    return False

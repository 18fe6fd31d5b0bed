"""Formulas such as ``age ~ gender``, as R and statsmodels write them."""

import re
from ast import literal_eval
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress

import numpy as np
import pandas as pd

from lightning_mil.errors import InputError, first_line, suggest
from lightning_mil.tables.cells import fold_name

SIDES = re.compile(r"\s*(?:`([^`]*)`|([^~]*?))\s*~(.*\S)\s*", re.DOTALL)
STRING = r""" "(?:\\.|[^"\\])*" | '(?:\\.|[^'\\])*' """
# What is no column is matched too, so that the search goes on after it.
TOKEN = re.compile(
    rf"""
    `(?P<quoted>[^`]+)` | Q\(\s*(?P<string>{STRING})\s*\) | {STRING}
    | \d[\d.]*(?:[eE][+-]?\d+)?(?![\w.]) | \.astype\(\w+\) | \.\w+
    | (?:and|or|not|in|is|if|else|True|False|None)(?![\w.])
    | (?:np|contr)\.[\w.]+
    | (?:,|contrasts\s*=)\s*(?:Treatment|Sum|Helmert|Diff|Poly)(?![\w.])
    | \w++(?=\(|\s*=(?!=))  # a function, or the name of an argument
    | (?P<plain>\w++(?:\.\w++(?!\())*)  # such as age.group, which R users often have
    """,
    re.VERBOSE,
)
ALIAS = re.compile(r"_column_(\d+)_")
FEWEST_PEOPLE = 5  # in a category, among those with an answer and among those without one


class Formula:
    """A label, a code or a column on the left, and terms of such variables on the right."""

    def __init__(self, text: str, codes: Sequence[str] = ()) -> None:
        """A name that differs from one of the ``codes`` only in case or spacing is that code."""
        import formulaic

        self.text, self._codes = text, {fold_name(code): code for code in codes}
        sides = SIDES.fullmatch(text)
        if not sides or not (outcome := sides[1] or sides[2]):
            raise self.error("is no formula. Write 'LABEL ~ 1' or 'LABEL ~ COLUMN + COLUMN'.")
        self.outcome: str = self._codes.get(fold_name(outcome), outcome)
        # formulaic takes a column named like a transform for that transform, and cannot list the
        # columns inside scale(). So it is given aliases, and the columns are listed here.
        self._spellings: dict[str, str] = {}
        with self._as_input_error():
            self._right = formulaic.Formula(TOKEN.sub(self._alias, sides[3]))
        if not isinstance(self._right, formulaic.SimpleFormula) or not len(self._right):
            raise self.error("needs one sum of terms on the right.")
        self.variables = sorted(self._spellings)
        if fold_name(self.outcome) in map(fold_name, self.variables):
            raise self.error(f"has {self.outcome!r} on both sides.")

    @property
    def names(self) -> list[str]:
        return [self.outcome, *self.variables]

    def error(self, cause: str) -> InputError:
        return InputError(f"--estimate {self.text!r} {cause}")

    def place_of_outcome(self, labels: Sequence[str]) -> int:
        folded = [*map(fold_name, labels)]
        if fold_name(self.outcome) not in folded:
            raise self.error(f"needs a label on the left. {suggest(self.outcome, labels)}")
        return folded.index(fold_name(self.outcome))

    def terms(self, variables: pd.DataFrame) -> pd.DataFrame:
        """A column for each term, from its variables without blanks."""
        table = variables[[*self._spellings]].set_axis(
            [f"_column_{n}_" for n in range(len(self._spellings))], axis=1
        )
        for name in table.select_dtypes("category"):
            table[name] = table[name].cat.remove_unused_categories()
        with self._as_input_error(), np.errstate(all="ignore"):
            matrix = self._right.get_model_matrix(table, context={}, na_action="ignore")
            values = np.asarray(matrix, float)
        terms = pd.DataFrame(values, table.index, [*map(self._without_aliases, matrix.columns)])
        if odd := [name for name, column in terms.items() if not np.isfinite(column).all()]:
            raise self.error(f"has the term {odd[0]}, which is not a finite number for every bag.")
        return terms

    def multiples(self, known: pd.DataFrame, codes: Sequence[str]) -> tuple[pd.Index, np.ndarray]:
        """The terms' names, and ``(rows, 1 + codes, terms)``: each term where all shares are 0,
        and what a share of 1 adds to it.
        """

        def terms_at(shares: np.ndarray) -> pd.DataFrame:
            return self.terms(known.assign(**dict(zip(codes, shares.T, strict=True))))

        shares = np.random.default_rng(0).choice([0.2, 0.3, 0.7], (len(known), len(codes)))
        trial = terms_at(shares)
        with suppress(InputError, ValueError):  # such as the logarithm of 0
            at_corners = np.stack([*map(terms_at, np.eye(1 + len(codes))[:, 1:])], 1)
            at_corners[:, 1:] -= at_corners[:, :1]
            linear = at_corners[:, 0] + np.einsum("bc,bcv->bv", shares, at_corners[:, 1:])
            if linear.shape == trial.shape and np.allclose(linear, trial, atol=1e-12):
                return trial.columns, at_corners
        raise self.error(
            "transforms a code, or multiplies two, which cannot be corrected for the model's "
            "errors. A code may stand alone, or times a column or a number, as in I(100 * CODE)."
        )

    def require_distinct(self, terms: np.ndarray, whose: str) -> None:
        scaled = terms / np.linalg.norm(terms, axis=0).clip(1e-150)  # units must not decide
        n_rows, n_terms = terms.shape
        if n_rows < n_terms + FEWEST_PEOPLE or np.linalg.matrix_rank(scaled) < n_terms:
            raise self.error(
                f"has terms that cannot be told apart among the {whose} people, as when too few "
                "are in each category. Merge rare categories, or leave a term out."
            )

    def _alias(self, token: re.Match[str]) -> str:
        name = token["quoted"] or token["plain"] or literal_eval(token["string"] or "''")
        if not name:
            return token[0]
        name = self._codes.get(fold_name(name), name)
        self._spellings.setdefault(name, token[0])
        return f"_column_{[*self._spellings].index(name)}_"

    def _without_aliases(self, text: str) -> str:
        """A column is written as in the formula inside a transform, and else by its plain name."""

        def written(alias: re.Match[str]) -> str:
            name, spelling = [*self._spellings.items()][int(alias[1])]
            before, after = text[: alias.start()][-1:], text[alias.end() :][:1]
            return name if before in ("", ":") and after in ("", ":", "[") else spelling

        return ALIAS.sub(written, text)

    @contextmanager
    def _as_input_error(self) -> Iterator[None]:
        from formulaic.errors import FormulaicError

        try:
            yield
        except (FormulaicError, SyntaxError, TypeError, ValueError) as error:
            cause = self._without_aliases(first_line(error))
            raise self.error(f"cannot be read: {cause}") from error


def rare_categories(
    variables: pd.DataFrame, people: pd.Series, sides: Iterable[np.ndarray]
) -> tuple[np.ndarray, list[str]]:
    """The rows whose category has too few people in any of the ``sides``, and those categories."""
    is_rare, names = np.zeros(len(variables), bool), []
    for name, cells in variables.select_dtypes("category").items():
        by_side = [people[rows].groupby(cells, observed=False).nunique() for rows in sides]
        fewest = pd.concat(by_side, axis=1).min(axis=1)
        few = fewest.index[fewest < FEWEST_PEOPLE].tolist()
        is_rare |= cells.isin(few).to_numpy()
        names += [f"{name} {category!r}" for category in few if (cells == category).any()]
    return is_rare, names

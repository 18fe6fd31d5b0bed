"""Formulas such as ``age ~ gender``, as R and statsmodels write them."""

import re
from ast import literal_eval
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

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


class Formula:
    """A label on the left, and columns that are known of everyone on the right."""

    def __init__(self, text: str) -> None:
        import formulaic

        self.text = text
        sides = SIDES.fullmatch(text)
        if not sides or not (outcome := sides[1] or sides[2]):
            raise self.error("is no formula. Write 'LABEL ~ 1' or 'LABEL ~ COLUMN + COLUMN'.")
        self.outcome: str = outcome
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

    def _alias(self, token: re.Match[str]) -> str:
        name = token["quoted"] or token["plain"] or literal_eval(token["string"] or "''")
        if not name:
            return token[0]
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

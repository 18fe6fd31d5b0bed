"""Formulas such as ``age ~ gender``, as R and statsmodels write them."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import pandas as pd

from lightning_mil.errors import InputError, first_line, suggest
from lightning_mil.io.cells import fold_name

NAME = re.compile(r"`([^`]+)`|([\w.]+)")


class Formula:
    """A label on the left, and columns that are known of everyone on the right."""

    def __init__(self, text: str) -> None:
        import formulaic

        self.text = text
        left, _, right = text.partition("~")
        self.outcome = left.strip().strip("`")
        if not (self.outcome and right.strip()):
            raise self.error("is no formula. Write 'LABEL ~ 1' or 'LABEL ~ COLUMN + COLUMN'.")
        with self._as_input_error():
            self._right = formulaic.Formula(right)
            if not isinstance(self._right, formulaic.SimpleFormula) or not len(self._right):
                raise self.error("needs one sum of terms on the right.")
            # formulaic gives only the start of a name such as age.group, which R users often have.
            starts = set(map(str, self._right.required_variables))
        names = (quoted or plain for quoted, plain in NAME.findall(right))
        self.variables = sorted({name for name in names if name.partition(".")[0] in starts})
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
        own = variables.copy()
        for name in own.select_dtypes("category"):
            own[name] = own[name].cat.remove_unused_categories()
        with self._as_input_error(), np.errstate(all="ignore"):
            matrix = self._right.get_model_matrix(own, context={}, na_action="ignore")
        terms = pd.DataFrame(np.asarray(matrix, float), own.index, [*matrix.columns])
        if odd := [name for name, column in terms.items() if not np.isfinite(column).all()]:
            raise self.error(f"has the term {odd[0]}, which is not a finite number for every bag.")
        return terms

    @contextmanager
    def _as_input_error(self) -> Iterator[None]:
        from formulaic.errors import FormulaicError

        try:
            yield
        except (FormulaicError, SyntaxError) as error:
            raise self.error(f"cannot be read: {first_line(error)}") from error

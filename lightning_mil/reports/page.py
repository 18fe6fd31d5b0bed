"""What the report of a run and that of a study share."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from lightning_mil.evaluation.comparison import FEW_PEOPLE
from lightning_mil.evaluation.intervals import ScoredBags
from lightning_mil.evaluation.metrics import NAMES
from lightning_mil.reports.browser import plain_number
from lightning_mil.reports.conclusion import decimals
from lightning_mil.tables.files import write_text
from lightning_mil.targets import Target

MOST_CLASSES = 30


def write_page(path: Path, template: str, page: Mapping[str, Any]) -> None:
    loader = jinja2.PackageLoader("lightning_mil.reports")
    templates = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True)
    templates.globals |= {"metric_names": NAMES, "few_people": FEW_PEOPLE}
    templates.filters |= {"number": plain_number, "decimals": decimals, "commas": "{:,}".format}
    templates.filters |= {"p_value": _p_value, "listed": _listed}
    folder = path.resolve().parent.name
    write_text(path, templates.get_template(template).render(page, folder=folder))


def _p_value(p: float) -> str:
    return "<0.001" if p < 0.001 else decimals(p, beside=0.05)


def _listed(items: Iterable[object]) -> str:
    *first, last = map(str, items)
    return f"{', '.join(first)} and {last}" if first else last


def confusion_of(target: Target, tested: ScoredBags) -> np.ndarray | None:
    """``(true, predicted)`` counts, if there are few enough classes to show."""
    if not 0 < (n := len(target.labels)) <= MOST_CLASSES:
        return None
    pairs = tested.truth * n + target.decide(tested.outputs[0])
    return np.bincount(pairs, minlength=n * n).reshape(n, n)

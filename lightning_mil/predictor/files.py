"""The files, with their figures, that describe a model's reading of some bags."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from lightning_mil.evidence.group_effects import group_effects
from lightning_mil.evidence.scores import Evidence
from lightning_mil.model.output import ModelOutput
from lightning_mil.predictor.inputs import Inputs
from lightning_mil.reports import figures
from lightning_mil.reports.run import check_evidence, write_report
from lightning_mil.tables.files import write_json, write_table

CONTEXTS_TO_PLOT = 30


def write_explanation(
    out: Path,
    inputs: Inputs,
    evidence: Sequence[Evidence],
    record: Mapping[str, Any],
    metrics: Mapping[str, float],
    hide_text: bool,
) -> None:
    """The predictions, the tests of the evidence and the report, as ``fit`` and ``explain`` do."""
    model, output = inputs.reader.model, ModelOutput.beside([each.output for each in evidence])
    examined = check_evidence(model, inputs.corpus, evidence, inputs.is_labelled)
    write_table(out / "predictions.csv", model.predictions([output]))
    write_table(out / "parts.csv", model.parts())
    tests: dict[str, Any] = {each.model.target.name: each.tests for each in examined}
    write_json(out / "faithfulness.json", tests if len(model.targets) > 1 else examined[0].tests)
    subgroups = [each.subgroups for each in examined if each.subgroups is not None]
    tables = {
        "groups": pd.DataFrame()
        if output.people is None
        else model.predictions([output], by_group=True),
        "subgroups": pd.concat(subgroups) if subgroups else pd.DataFrame(),
    }
    for name, table in tables.items():
        if table.empty:  # an earlier one would describe other bags
            (out / f"{name}.csv").unlink(missing_ok=True)
        else:
            write_table(out / f"{name}.csv", table)
    effects = None if inputs.reader.needs_features else group_effects(model, inputs.reader.encoder)
    about = (effects, inputs.cautions, inputs.is_new, hide_text)
    write_report(out / "report.html", model, record, examined, metrics, *about)


def write_coverage(out: Path, curve: pd.DataFrame, metrics: Mapping[str, float]) -> None:
    write_table(out / "coverage.csv", curve)
    figures.save(figures.coverage(curve), out / "coverage.png")
    write_json(out / "sentences.json", metrics)


def write_contexts(out: Path, table: pd.DataFrame, phrases: Sequence[str]) -> None:
    write_table(out / "contexts.csv", table)
    for number, phrase in enumerate(phrases, 1):
        rows = table[table["phrase"] == phrase]
        sound = rows[rows["flag"] == ""]
        rows = rows if len(rows) <= CONTEXTS_TO_PLOT or sound.empty else sound
        if len(rows) > CONTEXTS_TO_PLOT:
            rows = pd.concat([rows.head(CONTEXTS_TO_PLOT // 2), rows.tail(CONTEXTS_TO_PLOT // 2)])
        names = [f"{r.context} ({r.reviews}){'*' * bool(r.flag)}" for r in rows.itertuples()]
        title = f'Score of "{phrase[:40]}" (reviews; * flagged)'
        plot = figures.ranking(names, rows["score"], rows["low"], rows["high"], title)
        figures.save(plot, out / f"contexts-{number}.png")

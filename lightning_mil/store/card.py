"""The model card."""

import html
import math
from typing import Any

from lightning_mil.evidence.cautions import unchecked
from lightning_mil.model.bag_model import BagModel
from lightning_mil.model.target_model import TargetModel
from lightning_mil.verdicts.codebook import Codebook
from lightning_mil.verdicts.summary import Summary

LIMITS = """\
## Limits

- The scores come from one corpus. On other people, periods or platforms, expect less.
- A prediction is a statistical guess about a bag, not a fact about a person. Do not use it to make
  decisions about individuals.
- The model may infer protected attributes, or use them as a shortcut. Use it only on texts whose
  authors consented, and check its score by subgroup.
- This folder can reveal the training text: it may hold a vocabulary, or an encoder that was trained
  on that text. Share it as you would share the data.
"""


def model_card(model: BagModel, record: dict[str, Any]) -> str:
    """Markdown that says what the model was trained on, how well it did, and its limits."""
    classifiers = [each for each in model if each.target.labels]
    about = {
        "Model": model.config.task.rpartition(".")[2],
        "Encoder": model.schema.encoder.name if model.schema.encoder else "none",
        **{f"Predicts {t.name}": ", ".join(t.labels) or "a number" for t in model.targets},
        **{f"Added to the logits to choose a {m.target.name}": _shift(m) for m in classifiers},
        "Covariates": ", ".join(model.schema.table.get("covariates") or []) or "none",
        "Model-labelled verdicts": model.provenance.n_model_labelled,
        "Seed": model.seed,
    }
    sections = {
        "Model": about,
        "Parts": {f"{row.target}: {row.part}": _merits(row) for row in model.parts().itertuples()},
        "Without labels": {} if model.provenance.has_labels else _of_verdicts(model, record),
        "Data": record.get("notes", {}),
        "Bags in each split": record.get("splits", {}),
        "Scores": {name: f"{value:.3f}" for name, value in record.get("metrics", {}).items()},
    }
    lines = ["# Model card", "", 'Load it with `lightning_mil.load("this folder")`.', ""]
    for title, facts in filter(lambda section: section[1], sections.items()):
        lines += [f"## {title}", "", "<table>"]
        for name, value in facts.items():  # HTML, so that no label is read as Markdown
            cells = (html.escape(" ".join(str(part).split())) for part in (name, value))
            lines.append("<tr><td>{}</td><td>{}</td></tr>".format(*cells))
        lines += ["</table>", ""]
    return "\n".join([*lines, LIMITS])


def _of_verdicts(model: BagModel, record: dict[str, Any]) -> dict[str, Any]:
    codebook = Codebook.from_description(model.config.options["description"])
    facts = {codebook.keyed(code, "Sought"): codebook.wording(code) for code in codebook}
    remarks = Summary(record.get("metrics", {})).remarks or unchecked(model)
    return facts | {"Remarks": " ".join(remarks)}


def _merits(part: Any) -> str:
    known = {"weight": part.weight, f"held-out {part.metric} alone": part.score}
    return ", ".join(f"{name} {value:.3f}" for name, value in known.items() if math.isfinite(value))


def _shift(model: TargetModel) -> str:
    shifts = zip(model.target.labels, model.decision_shift(is_controlled=True), strict=True)
    return ", ".join(f"{label} {shift:+.3f}" for label, shift in shifts)

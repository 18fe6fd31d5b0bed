"""A harm: one thing that a queue alerts on."""

from dataclasses import dataclass
from typing import Any

from lightning_mil.alerts.alarm import Alarm
from lightning_mil.model.bag_model import BagModel
from lightning_mil.tables.labels import YES_OR_NO, label_key
from lightning_mil.verdicts.codebook import ONLY_CODE, Codebook


@dataclass(frozen=True)
class Harm:
    code: str  # of its verdicts in the log
    name: str  # for people
    target: str
    label: str  # the class that it alerts on
    classes: tuple[str, ...]
    wording: str  # its description, if it has one
    alarm: Alarm
    place: int  # in a post's evidence

    @property
    def settings(self) -> dict[str, Any]:
        """What a state remembers of it."""
        names = {name: getattr(self, name) for name in ("name", "target", "label", "wording")}
        return names | {"auroc": (held_out := self.alarm.held_out_auroc) and held_out[0]}

    @property
    def rule(self) -> str:
        """It changes with the operating point."""
        return f"{self.alarm.threshold:.6f} {self.alarm.burst_limit:.6f} {self.alarm.shift:.6f}"

    def class_for(self, answer: str) -> str:
        """In a training table. Without an answer, it is empty."""
        others = [name for name in self.classes if name != self.label]
        harmless = others[0] if len(others) == 1 else f"not {self.label}"
        return {"yes": self.label, "no": harmless}.get(answer, "")


def harms_of(model: BagModel) -> list[Harm]:
    """At the model's own operating points."""
    codebook, harms = Codebook.from_description(model.config.options.get("description")), []
    is_named = codebook.is_named or len(model.harms) > 1
    for place, (target, target_model) in enumerate(model.harms.items()):
        alarm, classes = target_model.alarm, tuple(target_model.target.labels)
        label = classes[alarm.label]
        code = target if is_named else ONLY_CODE
        name = target if is_named or label_key(label) in YES_OR_NO else label
        wording = codebook.wording(code) if code in codebook else ""
        harms.append(Harm(code, name, target, label, classes, wording, alarm, place))
    return harms

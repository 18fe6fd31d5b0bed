"""What is predicted."""

from lightning_mil.targets.kinds import Classes, Number, Target, margins
from lightning_mil.targets.several import LabelledBags, Targets

__all__ = ["Classes", "LabelledBags", "Number", "Target", "Targets", "margins"]

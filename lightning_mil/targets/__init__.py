"""What is predicted."""

from lightning_mil.targets.kinds import Classes, Number, Target, margins
from lightning_mil.targets.several import Known, Targets

__all__ = ["Classes", "Known", "Number", "Target", "Targets", "margins"]

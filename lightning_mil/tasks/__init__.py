"""The LightningModules."""

from lightning_mil.tasks.base import BagTask
from lightning_mil.tasks.convnet import DocumentConvNet
from lightning_mil.tasks.finetuned import FineTunedMIL
from lightning_mil.tasks.paper import PaperRLMIL
from lightning_mil.tasks.reinforced import ReinforcedMIL
from lightning_mil.tasks.supervised import MeanMLP, SupervisedMIL
from lightning_mil.tasks.transfer import InstanceTransfer

__all__ = [
    "BagTask",
    "DocumentConvNet",
    "FineTunedMIL",
    "InstanceTransfer",
    "MeanMLP",
    "PaperRLMIL",
    "ReinforcedMIL",
    "SupervisedMIL",
]

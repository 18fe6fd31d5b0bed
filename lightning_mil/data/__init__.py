"""The DataModules."""

from lightning_mil.data.base import BagDataModule
from lightning_mil.data.sets.congress import CongressDataModule
from lightning_mil.data.sets.imdb import IMDbDataModule
from lightning_mil.data.sets.mfq import MFQDataModule
from lightning_mil.data.sets.sotu import StateOfTheUnionDataModule
from lightning_mil.data.sets.toxic import ToxicDataModule
from lightning_mil.data.table import TableDataModule

__all__ = [
    "BagDataModule",
    "CongressDataModule",
    "IMDbDataModule",
    "MFQDataModule",
    "StateOfTheUnionDataModule",
    "TableDataModule",
    "ToxicDataModule",
]

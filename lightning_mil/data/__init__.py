"""The DataModules."""

from lightning_mil.data.base import BagDataModule
from lightning_mil.data.congress import CongressDataModule
from lightning_mil.data.imdb import IMDbDataModule
from lightning_mil.data.mfq import MFQDataModule
from lightning_mil.data.sotu import StateOfTheUnionDataModule
from lightning_mil.data.table import TableDataModule
from lightning_mil.data.toxic import ToxicDataModule

__all__ = [
    "BagDataModule",
    "CongressDataModule",
    "IMDbDataModule",
    "MFQDataModule",
    "StateOfTheUnionDataModule",
    "TableDataModule",
    "ToxicDataModule",
]

"""The DataModule of the user's own table."""

from lightning_mil.corpus.state import StateSource
from lightning_mil.corpus.table import TableSource
from lightning_mil.data.base import BagDataModule


class TableDataModule(StateSource, BagDataModule):
    __doc__ = TableSource.__doc__

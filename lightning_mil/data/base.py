"""The DataModule that every data set shares: a source of bags that serves a Trainer."""

from typing import Any

from pytorch_lightning import LightningDataModule

from lightning_mil.bags import BagSet
from lightning_mil.corpus.source import BagSource
from lightning_mil.data.view import DataView, Placement


class BagDataModule(BagSource, LightningDataModule):
    __doc__ = BagSource.__doc__

    def view(self) -> DataView:
        """That of the model which a Trainer is running or, without one, as its own options say."""
        trainer = self.trainer
        if trainer is None or trainer.state.status != "running":
            return DataView(self)
        served = getattr(trainer.lightning_module, "data", None)
        if isinstance(served, DataView):
            return served
        return DataView(self, Placement.from_trainer(trainer))

    def embed(self) -> BagSet:
        """All labelled bags with their features, which the cache then holds."""
        return self.view().all_bags

    def train_dataloader(self) -> Any:
        return self.view().train_loader(self.batch_size)

    def val_dataloader(self) -> Any:
        return self.view().loader("val")

    def test_dataloader(self) -> Any:
        return self.view().loader("test")

    def predict_dataloader(self) -> Any:
        return self.view().predict_loader()

"""The paper's baselines: Non-MIL, MIL and Ensemble-MIL, and MIL on the whole super-bag."""

from typing import Any, Literal

from torch import Tensor

from lightning_mil.bags import Batch
from lightning_mil.model.mil import FixedRule, MeanNetwork, SupervisedNetwork, averaged
from lightning_mil.nn import Attention, Pooling
from lightning_mil.options import check_options
from lightning_mil.schema import BatchSpec
from lightning_mil.tasks.base import BagTask
from lightning_mil.tasks.steps.supervised import (
    CLASSIFIER_OPTIONS,
    ONE_SELECTION,
    step_schedule,
    supervised_loss,
    supervised_optimizer,
)

TRAINING_OPTIONS = """\
scheduler: Lower the learning rate when the validation loss stalls, or by 10% an epoch.
        balanced_sampling: Draw classes equally often, as in the paper. Otherwise weigh the loss,
            as is always done for several targets."""


class SupervisedMIL(BagTask):
    __doc__ = f"""A MIL classifier on selections that are not learned (Ziabari et al., 2024, 4.2).

    Args:
        selection: ``fixed`` is one random selection for good (the paper's MIL), ``random`` a new
            one in each batch (Ensemble-MIL), ``first`` the first texts, ``all`` the super-bag.
        {TRAINING_OPTIONS}
        {CLASSIFIER_OPTIONS}
    """

    network_type = SupervisedNetwork
    takes_several_targets = has_papers_features = True

    def __init__(
        self,
        selection: FixedRule = "fixed",
        scheduler: Literal["plateau", "exponential"] = "plateau",
        balanced_sampling: bool = True,
        bag_size: int = 20,
        pooling: Pooling | None = None,
        bottleneck: int = 256,
        decoder: bool = True,
        hidden_size: int = 128,
        dropout: float = 0.5,
        average_probabilities: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.keep_components(pooling=pooling or Attention())
        check_options(SupervisedMIL, locals() | self.components)
        self.scheduler = scheduler
        self.batch_spec = BatchSpec(balanced=balanced_sampling)

    def ignored_options(self) -> dict[str, str]:
        selection = self.options["selection"]
        reasons = {} if selection == "random" else {"average_probabilities": ONE_SELECTION}
        return reasons | ({"bag_size": "every text is read"} if selection == "all" else {})

    def configure_optimizers(self) -> Any:
        return _with_own_schedule(*supervised_optimizer(self, self.scheduler))

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        return supervised_loss(self, batch)

    def on_train_epoch_end(self) -> None:
        step_schedule(self.lr_schedulers(), self.history.get("main", []))


class MeanMLP(BagTask):
    __doc__ = f"""The paper's Non-MIL baseline: the same network on the mean of all features.

    It shares its configs with ``SupervisedMIL``, and refuses the options of selection and pooling.

    Args:
        {TRAINING_OPTIONS}
        {CLASSIFIER_OPTIONS}
    """

    network_type = MeanNetwork
    takes_several_targets = has_papers_features = True

    def __init__(
        self,
        selection: FixedRule = "fixed",
        scheduler: Literal["plateau", "exponential"] = "plateau",
        balanced_sampling: bool = True,
        bag_size: int = 20,
        pooling: Pooling | None = None,
        bottleneck: int = 256,
        decoder: bool = True,
        hidden_size: int = 128,
        dropout: float = 0.5,
        average_probabilities: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.keep_components(pooling=pooling)
        check_options(MeanMLP, locals() | self.components)
        self.scheduler, self.batch_spec = scheduler, BatchSpec(balanced=balanced_sampling)

    def ignored_options(self) -> dict[str, str]:
        names = ("selection", "bag_size", "pooling", "average_probabilities")
        return dict.fromkeys(names, "MeanMLP reads the mean of all features")

    def configure_optimizers(self) -> Any:
        return _with_own_schedule(*supervised_optimizer(self, self.scheduler))

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        return supervised_loss(self, averaged(batch))

    def on_train_epoch_end(self) -> None:
        step_schedule(self.lr_schedulers(), self.history.get("main", []))


def _with_own_schedule(optimizer: Any, scheduler: Any) -> Any:
    # Lightning would step it after the epoch's checkpoint is written, so it is told never to.
    return [optimizer], [{"scheduler": scheduler, "monitor": "val/loss", "frequency": 10**9}]

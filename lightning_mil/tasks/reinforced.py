"""The recommended model."""

from typing import Any, ClassVar, Literal, cast

from jsonargparse.typing import register_type
from torch import Tensor

from lightning_mil.alerts.goal import check_settings
from lightning_mil.bags import Batch
from lightning_mil.errors import InputError
from lightning_mil.model.ensemble import EnsembleNetwork, bottleneck_of
from lightning_mil.model.fitting import BlendPart
from lightning_mil.nn import Additive, Policy, Pooling, Reward
from lightning_mil.options import check_options
from lightning_mil.schema import BatchSpec
from lightning_mil.tasks.base import BagTask
from lightning_mil.tasks.steps.reinforce import Reinforce, optimizers_for
from lightning_mil.tasks.steps.supervised import CLASSIFIER_OPTIONS, ONE_SELECTION
from lightning_mil.verdicts.codebook import Codebook, Codes

DEFAULT_MEMBERS = 5
REINFORCE_OPTIONS = """\
n_samples: Selections drawn from each bag for a policy step.
        warmup_epochs: First epochs, in which the classifier alone learns, from random selections.
        policy_sizes: Widths of the policy's hidden layers. Without them it is linear.
        policy_learning_rate: The policy's learning rate.
        feature_dropout: Share of the features that is dropped in training.
        members: How many members; by default 5. A single one trains on all the training bags, and
            the blend must then learn from the validation bags. With 0 there is no network.
        policy: Your own class that scores the instances, in place of an MLPPolicy.
        reward: Your own class that rewards a selection, in place of LogLikelihood.
        neutral_terms: Words that are no evidence: a list, ``english`` for our names of groups of
            people, or [] for none. By default ``english`` with alerts and on the Toxic data."""


def _is_surely_codebook(value: Any, kind: type) -> bool:
    """LightningCLI reads "Insults: of any kind" as a mapping. Refused, it keeps the string."""
    if not (isinstance(value, dict) and all(isinstance(name, str) for name in value)):
        return False
    return len(value) > 1 or not any(isinstance(each, str) for each in value.values())


def _refuse_codebook(value: Any) -> None:
    raise ValueError("In a config, quote each code's name, and put its sentences in a list.")


register_type(Codes, dict, _refuse_codebook, type_check=_is_surely_codebook)


class ReinforcedMIL(BagTask):
    __doc__ = f"""A policy selects ``bag_size`` instances, and a MIL classifier reads them.

    Each batch makes one policy step and one classifier step. The policy draws several selections
    from each bag, and a selection's reward is the classifier's log-likelihood of the true label.
    At test time the highest scores are selected.

    Several members, each a policy and a classifier, train side by side and answer together. Each
    leaves out one fold of the training bags, so the blend can learn from all of those bags. Each
    target has members of its own, which leave out the bags without its label too.

    By default, additive pooling has no ``bottleneck``, and the others have one of 64: the maximum
    of raw features, for one, says little.

    Args:
        {REINFORCE_OPTIONS}
        {CLASSIFIER_OPTIONS}
        alert: Also learn to alert early on a stream. A dict of the ``--alert`` options.
        description: A sentence that says which texts are sought, or a codebook: a mapping from
            names to such sentences, or a YAML file of one. With it, or with verdicts on single
            texts, the bags need no labels.
    """

    network_type = EnsembleNetwork
    default_blend: ClassVar[tuple[BlendPart, ...]] = (
        "words",
        "characters",
        "features",
        "witnesses",
        "calibration",
    )
    takes_several_targets = takes_verdicts = True
    needs_bag_labels = False
    batch_spec = BatchSpec(min_batches=24)  # a small corpus still gets enough steps

    def __init__(
        self,
        n_samples: int = 8,
        warmup_epochs: int = 2,
        policy_sizes: list[int] | None = None,
        policy_learning_rate: float = 2e-3,
        feature_dropout: float = 0.5,
        bottleneck: int | None = None,
        decoder: bool = False,
        hidden_size: int = 0,
        dropout: float = 0.0,
        learning_rate: float = 3e-3,
        epochs: int = 20,
        patience: int = 5,
        members: int | None = None,
        alert: dict[str, Any] | None = None,
        bag_size: int = 20,
        pooling: Pooling | None = None,
        policy: Policy | None = None,
        reward: Reward | None = None,
        average_probabilities: bool = False,
        description: str | Codes | None = None,
        neutral_terms: list[str] | Literal["english"] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate=learning_rate, epochs=epochs, patience=patience, **kwargs)
        self.keep_components(pooling=pooling or Additive(), policy=policy, reward=reward)
        check_options(ReinforcedMIL, locals() | self.components)
        if n_samples < 2:
            raise InputError("n_samples must be at least 2: the others are each one's baseline.")
        check_settings(alert or {})
        self.description = Codebook.from_description(description).description
        self.hparams["description"] = self.description
        self.automatic_optimization, self.alert = False, alert
        self.warmup_epochs = warmup_epochs
        self.members = DEFAULT_MEMBERS if members is None else members
        if not self.members and self.options["blend"] is None:
            self.blend_parts.remove("witnesses")  # the ridges alone
        if not (self.members or {*self.blend_parts} - {"calibration"}):
            raise InputError("With 0 members there is no network, so the blend needs a part.")

    @property
    def network_options(self) -> list[str]:
        """Those that only a network can heed."""
        is_default = self.options["pooling"] == Additive().config()
        others = (
            "description",
            "bag_size",
            "alert",
            "blend",
            "interval",
            "members",
            "neutral_terms",
        )
        return [name for name in self.options if name not in (*others, *["pooling"] * is_default)]

    def ignored_options(self) -> dict[str, str]:
        if not self.members:
            return dict.fromkeys(self.network_options, "with 0 members there is no network")
        reasons = {"average_probabilities": ONE_SELECTION}
        if not bottleneck_of(self.options | self.components):
            reasons["decoder"] = "without a bottleneck there is no autoencoder"
        if self.components["policy"]:
            reasons["policy_sizes"] = "--model.policy replaces the policy that it shapes"
        return reasons

    def configure_optimizers(self) -> Any:
        return optimizers_for(self, self.networks) if self.model.has_network else []

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        if batch_idx == 0 or self.epoch_state is None:  # a fit may resume within an epoch
            policy_epochs = self.phase_epoch - self.warmup_epochs
            self.epoch_state = Reinforce(self, self.networks, batch.source, policy_epochs)
        return cast(Reinforce, self.epoch_state).step(batch, self.is_warming_up)

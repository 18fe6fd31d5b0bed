"""The network of RL-MIL (Ziabari et al., 2024): one classifier, and a policy that is sampled."""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_mil.bags import Batch, Selection
from lightning_mil.model.mil import EVALUATION_DRAWS, Architecture, FixedRule, MILNetwork
from lightning_mil.model.network import Options
from lightning_mil.nn import MLPPolicy, sampling
from lightning_mil.nn.classifier import Classifier
from lightning_mil.nn.members import Policies
from lightning_mil.nn.scaling import Scaler
from lightning_mil.schema import Schema
from lightning_mil.targets import Target

Sampler = Literal["static", "with_replacement", "without_replacement"]
POLICY_SIZES = [256, 32]


class PaperNetwork(MILNetwork):
    """``rule`` selects while the classifier is pretrained."""

    classifier: Classifier

    def __init__(self, options: Options, schema: Schema, target: Target, seed: int) -> None:
        architecture, width = Architecture.from_options(options), schema.n_features
        layers = (Scaler(width, schema.has_embeddings), architecture.classifier(width, target))
        rule: FixedRule = "random" if options["core"] == "ensemble" else "fixed"
        super().__init__(target, architecture, *layers, seed, rule)
        self.sampler: Sampler = options["sampler"]
        self.policy_reads_autoencoder = options["policy_input"] == "autoencoder"
        if self.policy_reads_autoencoder and architecture.bottleneck and not architecture.decoder:
            width = architecture.bottleneck
        self.policy = Policies.built(options["policy"] or MLPPolicy(POLICY_SIZES), width, 1)

    @property
    def pretrained(self) -> MILNetwork:
        """It shares this one's layers."""
        shared = (self.target, self.architecture, self.scaler, self.classifier)
        core = MILNetwork(*shared, self.seed, self.rule)
        core.objective, core.training = self.objective, self.training
        return core

    def policy_logits(self, features: Tensor, mask: Tensor) -> Tensor:
        if self.policy_reads_autoencoder:
            with torch.no_grad():
                features = self.classifier.autoencoder(features)
        return self.policy.each(features, mask)[0]

    def select(self, batch: Batch, features: Tensor) -> Selection:
        logits = self.policy_logits(features, batch.mask)
        if self.sampler == "static":
            return sampling.top(logits, batch.mask, self.bag_size)
        n_draws = 1 if self.training else EVALUATION_DRAWS
        sample = sampling.without_replacement
        if self.sampler == "with_replacement":
            sample, n_draws = sampling.with_replacement, n_draws * self.bag_size
        noise = self.noise(batch, n_draws, keyed=not self.training)
        return sample(F.logsigmoid(logits), batch.mask, self.bag_size, noise)

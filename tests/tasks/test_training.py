from itertools import permutations

import numpy as np
import pytest
import torch
from pytorch_lightning.plugins import MixedPrecision

from lightning_mil import nn
from lightning_mil.bags import Batch
from lightning_mil.data import TableDataModule
from lightning_mil.evidence.scores import explain
from lightning_mil.model.ensemble import bottleneck_of
from lightning_mil.nn.losses import paper_policy_loss
from lightning_mil.tasks import FineTunedMIL, PaperRLMIL, ReinforcedMIL, SupervisedMIL
from tests.corpora import (
    built,
    network_of,
    plain_trainer,
    point_data,
    points,
    posts,
    random_bags,
    reinforce_step,
    scores_of,
    trained,
    write_encoder,
)


def metrics_of(data, task):
    return scores_of(trained(task, data), data)


def weights_of(module):
    return torch.cat([weight.detach().flatten() for weight in module.parameters()]).clone()


def test_the_policy_gradient_matches_the_exact_one():
    bags = random_bags([5])
    task = ReinforcedMIL(bag_size=2, n_samples=4, pooling=nn.Additive(None), members=1)
    built(task, random_bags([9, 9]))
    batch = Batch(bags, np.array([0]))
    features = network_of(task).scaler(batch.features)
    weights, expected_reward = network_of(task).policy(features, batch.mask)[0].exp(), 0
    for first, second in permutations(range(5), 2):
        chance = weights[first] / weights.sum() * weights[second] / (weights.sum() - weights[first])
        logits = network_of(task).classifier[0](features[:, [first, second]], batch.mask[:, :2])
        expected_reward += chance * logits.log_softmax(-1)[0, 0].detach()
    (exact,) = torch.autograd.grad(expected_reward, network_of(task).policy[0].score.weight)

    torch.manual_seed(0)
    copies = Batch(bags, np.zeros(30_000, dtype=int))
    step = reinforce_step(task, bags)
    loss, _ = step.policy_loss(*step.stacks, copies, network_of(task).scaler(copies.features))
    (estimate,) = torch.autograd.grad(-loss, network_of(task).policy[0].score.weight)
    assert (estimate - exact).norm() < 0.03 * exact.norm()


def test_the_policy_finds_witnesses_that_random_selection_misses():
    learned = metrics_of(point_data(points(400)), ReinforcedMIL(bag_size=3, blend=[]))
    fixed = metrics_of(point_data(points(400)), SupervisedMIL(bag_size=3, epochs=8))
    assert learned["macro_f1"] > 0.9 > fixed["macro_f1"]
    assert learned["witness_recall"] > 0.85 > 0.45 > fixed["witness_recall"]


def test_only_additive_pooling_goes_without_a_layer_before_it():
    def width(task):
        return bottleneck_of(task.options | task.components)

    assert width(ReinforcedMIL()) == width(ReinforcedMIL(pooling=nn.Max(), bottleneck=0)) == 0
    assert width(ReinforcedMIL(pooling=nn.Max())) == 64
    assert width(FineTunedMIL(pooling=nn.Max()).first_stage()) == 64


def test_shuffled_labels_score_at_chance():
    table = points(1500, size=6)
    table["label"] = np.random.default_rng(1).permutation(1500)[table["bag"]] % 2
    data = point_data(table, folds=2)
    metrics = metrics_of(data, ReinforcedMIL(bag_size=3, epochs=6))
    assert metrics["auroc"] == pytest.approx(0.5, abs=0.06)
    assert metrics["accuracy"] == pytest.approx(0.5, abs=0.06)


def test_witness_labels_do_not_reach_training():
    tables = (points(60), points(60).assign(witness=0))
    models = [trained(ReinforcedMIL(bag_size=3, epochs=3), point_data(table)) for table in tables]
    assert torch.equal(*map(weights_of, models))


@pytest.mark.parametrize("kind", [ReinforcedMIL, PaperRLMIL])
def test_regression_does_not_depend_on_the_unit(kind):
    scores = []
    for unit in (2**-13, 2**13):  # which round alike
        table = points(300)
        table["label"] = (table.groupby("bag")["f1"].transform("mean") + 50) * unit
        task = kind(bag_size=12, epochs=6, pooling=nn.Mean(), learning_rate=0.01)
        data = point_data(table, target="regression")
        scores.append(metrics_of(data, task)["r2"])
    assert min(scores) > 0.8
    assert scores[0] == pytest.approx(scores[1], abs=0.03)


@pytest.mark.parametrize("pooling", [nn.Mean, nn.Max, nn.Attention, nn.RepSet])
@pytest.mark.parametrize("sampler", ["static", "with_replacement", "without_replacement"])
@pytest.mark.parametrize("core", ["mil", "ensemble"])
@pytest.mark.parametrize("policy_input", ["features", "autoencoder"])
def test_each_variant_of_the_paper_trains(pooling, sampler, core, policy_input):
    variant = {"sampler": sampler, "core": core, "policy_input": policy_input}
    task = PaperRLMIL(pooling=pooling(), bag_size=3, policy_batch_size=8, **variant)
    data, first = point_data(points(20)), task.first_stage()
    assert first.options["selection"] == {"mil": "fixed", "ensemble": "random"}[core]
    plain_trainer(max_epochs=1).fit(first, data)
    task.start_from(first)
    assert torch.equal(
        weights_of(network_of(task).classifier), weights_of(network_of(first).classifier)
    )
    before = weights_of(network_of(task).policy)
    trainer = plain_trainer(max_epochs=1)
    trainer.fit(task, data)
    assert trainer.global_step == trainer.num_training_batches + 1  # one policy update an epoch
    assert not torch.equal(before, weights_of(network_of(task).policy))
    assert not torch.equal(
        weights_of(network_of(task).classifier), weights_of(network_of(first).classifier)
    )


def test_the_policy_update_adds_up_every_selection_of_the_epoch(monkeypatch):
    monkeypatch.setattr("lightning_mil.tasks.paper.INSTANCES_PER_BACKWARD", 30)
    seen, gradients = [], {}

    class Watched(PaperRLMIL):
        def _remember(self, batch, selection, reward):
            reward = torch.tensor(float(len(seen) ** 2))
            seen.append((batch, selection, reward))
            super()._remember(batch, selection, reward)

        def on_before_optimizer_step(self, optimizer):
            if (weight := self.network.policy[0].hidden[0].weight).grad is None:
                return
            rewards = torch.cat([reward.expand(len(batch.chosen)) for batch, _, reward in seen])
            loss = 0
            for batch, selection, reward in seen:
                logits = self.network.policy(self.network.scaler(batch.features), batch.mask)
                advantage = (reward - rewards.mean()) / rewards.std(correction=0)
                loss += paper_policy_loss(logits, batch.mask, selection, advantage, self.beta)
            gradients["direct"] = torch.autograd.grad(loss / len(rewards), weight)[0]
            gradients["applied"] = weight.grad.clone()

    table = points(60).sample(frac=0.4, random_state=0)  # bags of unlike sizes, some under 5
    plain_trainer(max_epochs=1).fit(Watched(bag_size=5, policy_batch_size=4), point_data(table))
    drawn = np.concatenate([batch.chosen for batch, *_ in seen])
    assert len(set(drawn)) < len(drawn)
    torch.testing.assert_close(gradients["applied"], gradients["direct"], rtol=1e-4, atol=1e-7)


@pytest.mark.parametrize("pooling", [nn.Additive(), nn.Additive(None), nn.Attention(), nn.RepSet()])
def test_members_answer_with_the_mean_of_their_outputs(pooling):
    bags = random_bags([3, 9, 17])
    task, batch = built(ReinforcedMIL(bag_size=4, pooling=pooling), bags), Batch(bags, np.arange(3))
    chosen = network_of(task).select(batch, features := network_of(task).standardise(batch))
    each = [member(chosen.gather(features), chosen.mask) for member in network_of(task).classifier]
    shares = torch.tensor(np.bincount(bags.targets) / 3).float()  # which balancing took out
    expected = torch.stack(each).mean(0).log_softmax(-1) + shares.log()
    torch.testing.assert_close(task(batch).outputs.float().softmax(-1), expected.softmax(-1))
    torch.testing.assert_close(
        network_of(task).policy.each(features, batch.mask)[3],
        network_of(task).policy[3](features, batch.mask),
    )


@pytest.mark.parametrize("kind", [PaperRLMIL, FineTunedMIL])
def test_pretraining_by_hand_gives_the_same_model(kind, encoder):
    data = TableDataModule(posts(30), encoder=encoder)
    whole, by_hand = (kind(bag_size=3, pretrain_epochs=3, epochs=2) for _ in range(2))
    by_hand.start_from(trained(by_hand.first_stage(), data))
    torch.testing.assert_close(*(weights_of(trained(task, data)) for task in (whole, by_hand)))
    assert (list(whole.history), list(by_hand.history)) == (["pretrain", "main"], ["main"])


def test_fine_tuning_starts_less_sure_of_the_training_bags_than_the_frozen_model(encoder):
    data = TableDataModule(posts(200), encoder=encoder, seed=0)
    task = FineTunedMIL(bag_size=3, pretrain_epochs=4, members=1)
    task.start_from(first := trained(task.first_stage(), data))
    network, bags = task.network, data.view().bags("train")
    tuned, frozen = (
        network.objective(torch.tensor(each.outputs(bags)), torch.tensor(bags.targets))
        for each in (network, network.frozen)
    )
    assert frozen < 0.001
    assert tuned > 0.05
    assert torch.equal(weights_of(network.frozen), weights_of(network_of(first)))


def test_reward_and_entropy_are_logged_and_dropout_stays_on():
    task, trainer = ReinforcedMIL(bag_size=3, dropout=0.2), plain_trainer(max_epochs=2)
    trainer.fit(task, point_data(points(40)))
    assert trainer.callback_metrics["train/reward"] < 0
    assert 0 < trainer.callback_metrics["train/entropy"] <= np.log(12)
    assert network_of(task).classifier[0].head.training


def test_clipping_sees_unscaled_gradients():
    norms = []

    class Watched(ReinforcedMIL):
        def on_before_optimizer_step(self, optimizer):
            super().on_before_optimizer_step(optimizer)
            weights = optimizer.param_groups[0]["params"]
            norms.append(torch.nn.utils.get_total_norm([weight.grad for weight in weights]))

    plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=1024.0))
    trainer = plain_trainer(max_steps=3, plugins=plugin)
    trainer.fit(Watched(max_grad_norm=1e-3), point_data(points(40)))
    np.testing.assert_allclose(norms, 1e-3, rtol=1e-2)


def test_fine_tuning_reads_only_the_selection_and_trains_only_the_upper_layers(encoder, tmp_path):
    data = TableDataModule(posts(40), encoder=encoder)
    wider = write_encoder(tmp_path / "wider", seed=1, width=48)
    options = {"accumulate": 2, "gradient_checkpointing": True, "update_policy": True}
    task = FineTunedMIL(wider, bag_size=3, frozen_layers=1, selection="sampled", **options)
    plain_trainer(max_epochs=2).fit(first := task.first_stage(), data)
    task.start_from(first)
    model = task.network.transformer.model
    parts = [model.embeddings, *model.encoder.layer, task.network.frozen.policy]
    before = [weights_of(part) for part in parts]
    plain_trainer(max_epochs=1).fit(task, data)
    changed = [not torch.equal(old, weights_of(p)) for old, p in zip(before, parts, strict=True)]
    assert changed == [False, False, True, True]

    read = []
    task.network.transformer.register_forward_pre_hook(
        lambda module, inputs: read.append(len(inputs[0]))
    )
    task.model.read(data.view().bags("test"))
    assert sum(read) == 3 * len(data.view().bags("test"))


def test_fine_tuning_that_ruins_the_encoder_gets_no_say(encoder):
    def fitted(**settings):
        # With several layers, the token embeddings would come through unharmed.
        data = TableDataModule(posts(200), encoder=encoder, seed=0, layers="last")
        task = FineTunedMIL(
            bag_size=3, pretrain_epochs=4, encoder_learning_rate=30.0, frozen_layers=0, **settings
        )
        return trained(task, data), data

    assert scores_of(*fitted(members=1, blend=["calibration"]))["macro_f1"] < 0.8
    task, data = fitted()
    assert scores_of(task, data)["macro_f1"] > 0.9
    assert not task.model.only.blend.mix.matrix[:2].any()
    evidence = explain(task.model.only, test := data.view().bags("test"))
    np.testing.assert_allclose(
        test.sums(evidence.scores), task.model.only.target.centred(evidence.outputs[0]), atol=1e-6
    )


@pytest.mark.parametrize(
    ("length", "sizes"), [(50, [2, 2, 2, 2]), (100, [40, 40, 28, 19]), (2000, [400, 400, 400, 391])]
)
def test_training_on_very_long_bags_starts_with_larger_selections(length, sizes, monkeypatch):
    drawn = []

    def watched(step, features):
        drawn.append(features.shape[-2])
        return features

    monkeypatch.setattr("lightning_mil.tasks.steps.reinforce.Reinforce._dropout", watched)
    task = ReinforcedMIL(bag_size=2, warmup_epochs=1, members=1, blend=[])
    trained(task, data := point_data(points(12, length)), max_epochs=4, limit_train_batches=1)
    assert drawn == sizes
    assert task.model.read(data.view().bags("test")).selected.sum() == 2 * len(
        data.view().bags("test")
    )

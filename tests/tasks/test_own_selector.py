"""A researcher's own policy and reward."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import lightning_mil
from lightning_mil import InputError
from lightning_mil.data import TableDataModule
from lightning_mil.nn import Policy, Reward
from lightning_mil.tasks import FineTunedMIL, PaperRLMIL, ReinforcedMIL, SupervisedMIL
from tests.corpora import plain_trainer, point_data, points, posts, scores_of, trained
from tests.processes import on_two_ranks

pytestmark = pytest.mark.usefixtures("without_reports")


class Outlying(Policy):
    """Scores how each instance differs from its bag's mean."""

    def __init__(self, width: int = 8):
        super().__init__()
        self.width = width

    def build(self, n_features):
        layers = (torch.nn.Linear(n_features, self.width), torch.nn.Linear(self.width, 1))
        self.score = torch.nn.Sequential(*layers)

    def forward(self, instances, mask):
        mean = (instances * mask[..., None]).sum(1, keepdim=True) / mask.sum(1)[:, None, None]
        return self.score(instances - mean)[..., 0].masked_fill(~mask, -torch.inf)


class FirstFeature(Policy):
    """It has no weights."""

    def forward(self, instances, mask):
        return 5 * instances[..., 0]


class HighFeature(Reward):
    def __init__(self, column: int = 3):
        super().__init__()
        self.column = column

    def forward(self, samples):
        return (samples.instances[..., self.column] * samples.mask).sum(-1)


def test_a_policy_of_ones_own_beats_a_random_selection():
    data = point_data(points(300).sample(frac=0.9, random_state=0))
    at_random = scores_of(trained(SupervisedMIL("random", bag_size=3, epochs=6), data), data)
    for policy in (Outlying(), FirstFeature()):
        task = ReinforcedMIL(bag_size=3, epochs=8, members=2, policy=policy, blend=[])
        scores = scores_of(trained(task, data), data)
        assert scores["witness_recall"] > 0.85 > 0.45 > at_random["witness_recall"]
        assert scores["macro_f1"] > at_random["macro_f1"] + 0.1
        assert not list(policy.parameters()), "the user's object was built"


def test_the_policy_serves_a_reward_of_ones_own():
    task = ReinforcedMIL(
        bag_size=3, warmup_epochs=0, policy_learning_rate=0.05, reward=HighFeature()
    )
    trained(task, point_data(points(60)), max_epochs=1)
    assert [member.score.weight.argmax() for member in task.model.only.network.policy] == [3] * 5


@pytest.mark.usefixtures("short_epochs")
def test_from_yaml_to_a_folder_that_loads_once_they_are_allowed(points_arguments, cli, refusal):
    names = [f"{__name__}.{kind.__name__}" for kind in (Outlying, HighFeature)]
    policy = {"class_path": names[0], "init_args": {"width": 3}}
    Path("mine.yaml").write_text(json.dumps({"model": {"init_args": {"policy": policy}}}))
    options = ["--config=mine.yaml", f"--model.reward={names[1]}", "--model.epochs=2"]
    cli("fit", *points_arguments, *options, "--model.bag_size=3", "--out=run")
    assert "Outlying" in refusal("predict", "--run=run")
    assert "HighFeature" in refusal("predict", "--run=run", f"--allow={names[0]}")
    cli("predict", "--run=run", f"--allow={','.join(names)}")
    expected = pd.read_csv("run/predictions.csv")
    pd.testing.assert_frame_equal(pd.read_csv("predictions.csv"), expected)

    table = points(130)
    bags = [table[table["bag"] == bag] for bag in expected["bag"]]
    model = lightning_mil.load("run", allow=[Outlying, HighFeature])
    np.testing.assert_allclose(model.predict_proba(bags)[:, 1], expected["p_1"], atol=1e-5)
    with pytest.raises(InputError, match="pass one as `policy=`"):
        ReinforcedMIL.load_from_checkpoint(file := "run/checkpoints/main-best.ckpt")
    task = ReinforcedMIL.load_from_checkpoint(file, policy=Outlying(3), reward=HighFeature())
    found = task.predictions(plain_trainer().predict(task, point_data(table)))
    np.testing.assert_allclose(found["p_1"], expected["p_1"], atol=1e-5)


@pytest.mark.usefixtures("short_epochs")
@pytest.mark.parametrize("policy", [Outlying(), FirstFeature()], ids=["trained", "fixed"])
@pytest.mark.parametrize("kind", [PaperRLMIL, FineTunedMIL])
def test_the_other_tasks_take_one(kind, policy, encoder):
    data = TableDataModule(posts(30), encoder=encoder)
    tasks = (kind(bag_size=3, policy=own, blend=[]) for own in (policy, None))
    own, usual = (plain_trainer().predict(trained(t, data, max_epochs=2), data)[0] for t in tasks)
    assert own.outputs.isfinite().all()
    assert not own.selected.equal(usual.selected)


def train_as_one_rank():
    states = []
    for policy in (Outlying(), FirstFeature()):
        trainer = plain_trainer(devices=2, strategy="ddp", max_epochs=2, limit_train_batches=3)
        trainer.fit(
            task := ReinforcedMIL(policy=policy, reward=HighFeature(), bag_size=3),
            point_data(points(60)),
        )
        states.append(task.state_dict())
    torch.save(states, f"rank{trainer.global_rank}.pt")


def test_two_processes_end_alike():
    on_two_ranks(train_as_one_rank)
    torch.testing.assert_close(torch.load("rank0.pt"), torch.load("rank1.pt"), atol=0, rtol=0)


def test_mistakes_in_ones_own_classes_are_named():
    class Forgetful(Policy):
        def __init__(self, width):
            super().__init__()

    class Flat(Policy):
        def forward(self, instances, mask):
            return instances[..., :1]

    class Constant(Reward):
        def forward(self, samples):
            return samples.log_likelihood.mean()

    with pytest.raises(InputError, match="attribute of the same name"):
        ReinforcedMIL(policy=Forgetful(3))
    with pytest.raises(InputError, match="takes an instance of"):
        ReinforcedMIL(policy=Flat)
    for options, cause in (
        ({"policy": Flat()}, "one score"),
        ({"reward": Constant()}, "one reward"),
    ):
        with pytest.raises(InputError, match=cause):
            trained(ReinforcedMIL(**options), point_data(points(20)), max_epochs=1)

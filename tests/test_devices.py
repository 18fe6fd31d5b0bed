"""The commands on a device that is not the CPU: an emulated one, and a GPU if there is one."""

import json
import subprocess
import sys

import pandas as pd
import pytest
import torch

from lightning_mil import nn
from lightning_mil.cli.main import main
from lightning_mil.nn import sampling
from tests.corpora import people
from tests.processes import finish, spawn

PRETRAINED = ["--model.bag_size=3", "--model.pretrain_epochs=1"]
RECIPES = {
    "default": ["--model.members=2", "--alert.label=dog", "--trainer.deterministic=true"],
    "two-targets": [
        *("--config=methods/skim", "--model.members=2", "--model.bag_size=3"),
        *("--data.label=[pet,mood]", "--data.target={mood: regression}"),
    ],
    "ensemble": ["--config=methods/ensemble", "--model.bag_size=3"],
    "mean-mlp": ["--config=methods/mean-mlp"],
    "rl-paper": ["--config=methods/rl-paper", *PRETRAINED, "--trainer.deterministic=true"],
    "rl-finetune": ["--config=methods/rl-finetune", *PRETRAINED, "--model.members=1"],
    "transfer": ["--config=methods/transfer", "--convnet=DocumentConvNet"],
}


def fit_and_predict(name, encoder, options=()):
    """Both ways to the test bags' probabilities must agree."""
    people(40).to_csv("people.csv", index=False)
    data = ["--data.path=people.csv", "--data.label=pet", "--data.cache_dir=cache"]
    data += [f"--data.encoder={encoder}"] * (name != "transfer")
    brief = ["--trainer.max_epochs=2", "--trainer.limit_train_batches=1", *options]
    assert main(["fit", *data, *RECIPES[name], *brief, f"--out={name}", "--traceback"]) == 0
    torch.use_deterministic_algorithms(False)
    assert main(["predict", f"--run={name}", f"--output={name}.csv", "--traceback"]) == 0
    fitted, again = (pd.read_csv(file) for file in (f"{name}/predictions.csv", f"{name}.csv"))
    columns = fitted.filter(like="p_").columns
    assert len(columns) == 2
    pd.testing.assert_frame_equal(fitted[columns], again[columns], atol=0.03)


def train_each_pooling(device):
    """With one instance and one critical instance too, which make more products outer ones."""
    kinds = [nn.Attention(), nn.GatedAttention(), nn.SetTransformer(), nn.RepSet(), nn.Max()]
    for pooling in (*kinds, nn.DSMIL(n_critical=1), nn.DSMIL()):
        pooling.build(6)
        for size in (1, 4):
            instances = torch.randn(3, size, 6).to(device).requires_grad_()
            mask = torch.ones(3, size, dtype=torch.bool, device=device)
            pooling.to(device)(instances, mask).square().sum().backward()
            assert instances.grad.isfinite().all()


def on_the_second_device(encoder):
    from tests.second_device import DEVICE, DeviceTensor

    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device=DEVICE) + torch.ones(2)
    train_each_pooling(DEVICE)
    for name in RECIPES:
        before = DeviceTensor.n_operations
        fit_and_predict(name, encoder)
        assert DeviceTensor.n_operations > before + 200, f"{name} has not used the device"


def test_no_tensor_is_left_on_the_cpu_and_no_kernel_is_compiled(encoder):
    assert finish(spawn(on_the_second_device, encoder)) == 0


@pytest.mark.parametrize("size", [1, 2, 7, 20])
def test_deterministic_sampling_has_the_same_probabilities(size, request):
    torch.manual_seed(0)
    weights, mask = 5 * torch.randn(6, 20), torch.arange(20) < torch.randint(1, 21, (6, 1))
    selection = sampling.without_replacement(weights, mask, size, sampling.uniform(mask, 3))
    expected = sampling.log_probability(weights, mask, selection)
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    torch.use_deterministic_algorithms(True)
    torch.testing.assert_close(sampling.log_probability(weights, mask, selection), expected)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.usefixtures("without_reports")
class TestOnAGpu:
    @pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
    @pytest.mark.parametrize("name", RECIPES)
    def test_each_recipe(self, name, precision, encoder, tmp_path):
        options = ["--trainer.accelerator=gpu", "--trainer.devices=1"]
        fit_and_predict(name, encoder, [*options, f"--trainer.precision={precision}"])

    def test_each_pooling(self):
        train_each_pooling(torch.device("cuda"))

    def test_ddp_on_all_of_them(self, posts_arguments, tmp_path):
        arguments = ["fit", *posts_arguments, "--trainer.strategy=ddp", "--trainer.accelerator=gpu"]
        arguments += ["--model.bag_size=3", "--model.epochs=6", "--out=run"]
        subprocess.run([sys.executable, "-m", "lightning_mil", *arguments], check=True, timeout=240)
        assert json.loads((tmp_path / "run/metrics.json").read_text())["test/macro_f1"] > 0.9

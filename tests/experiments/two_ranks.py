"""Run under torchrun: train every kind of task, and save what each rank ends with."""

import sys
from pathlib import Path

import torch
from pytorch_lightning.plugins import MixedPrecision

from lightning_mil import tasks
from lightning_mil.data import TableDataModule
from lightning_mil.pipeline.trainers import make_trainer, read_with
from tests.corpora import posts

tasks.paper.INSTANCES_PER_BACKWARD = 20  # so that ranks make unlike numbers of backward passes
encoder, folder = sys.argv[1], Path(sys.argv[2])
accelerator = "gpu" if torch.cuda.device_count() > 1 else "cpu"


def new_trainer(precision):
    options = {"precision": precision}
    if precision == "16-mixed" and accelerator == "cpu":
        scaler = torch.amp.GradScaler("cpu", init_scale=64.0)
        options = {"plugins": MixedPrecision(precision, "cpu", scaler)}
    hardware = {"accelerator": accelerator, "devices": 2}
    return make_trainer(hardware | options | {"max_epochs": 2, "limit_train_batches": 3})


results = {}
for precision in ("bf16-mixed", "16-mixed"):
    for task in (
        tasks.SupervisedMIL(bag_size=3, selection="random"),
        tasks.ReinforcedMIL(bag_size=3),
        tasks.PaperRLMIL(bag_size=3, epsilon=0.5, policy_batch_size=8),
        tasks.FineTunedMIL(
            bag_size=3, accumulate=2, update_policy=True, gradient_checkpointing=True
        ),
        tasks.InstanceTransfer(),
        tasks.DocumentConvNet(),
    ):
        table = posts(45, classes=("cat", "dog", "dog"))
        data = TableDataModule(table, encoder=encoder, cache_dir=folder / "cache", batch_size=8)
        if first := task.first_stage():
            new_trainer(precision).fit(first, data)
            task.start_from(first)
        new_trainer(precision).fit(task, data)
        trainer = new_trainer("32-true")
        results[type(task).__name__, precision] = {
            "weights": {name: value.cpu() for name, value in task.state_dict().items()},
            "metrics": trainer.test(task, data, verbose=False)[0],
            "shared": torch.tensor(read_with(trainer, task, data.bags("test")).outputs),
            "alone": torch.tensor(task.read_all(data.bags("test")).outputs),
            "targets": torch.tensor(data.bags("test").targets),
        }
torch.save(results, folder / f"rank{trainer.global_rank}.pt")

"""The models of the contract test, and their training on two processes."""

from functools import partial

import torch
from pytorch_lightning.plugins import MixedPrecision

from lightning_mil import tasks
from lightning_mil.data import TableDataModule
from tests.corpora import plain_trainer, posts

SMALL = {"bag_size": 3, "epochs": 4}
MODELS = {
    "ReinforcedMIL": partial(tasks.ReinforcedMIL, **SMALL),
    "SupervisedMIL": partial(tasks.SupervisedMIL, selection="random", blend=["words"], **SMALL),
    "MeanMLP": partial(tasks.MeanMLP, epochs=4),
    "PaperRLMIL": partial(
        tasks.PaperRLMIL, pretrain_epochs=2, epsilon=0.5, policy_batch_size=8, **SMALL
    ),
    "FineTunedMIL": partial(
        tasks.FineTunedMIL,
        pretrain_epochs=2,
        accumulate=2,
        update_policy=True,
        gradient_checkpointing=True,
        **SMALL,
    ),
    "InstanceTransfer": partial(tasks.InstanceTransfer, epochs=4),
    "DocumentConvNet": partial(tasks.DocumentConvNet, epochs=4, patience=4),
}
TABLE = posts(45, classes=("cat", "dog", "dog"))
UNLABELLED = TABLE[["bag", "text"]]


def scaled_fp16():
    return MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=64.0))


def train_as_one_rank(encoder, folder):
    tasks.paper.INSTANCES_PER_BACKWARD = 20  # so that ranks make unlike numbers of backward passes
    accelerator = "gpu" if torch.cuda.device_count() > 1 else "cpu"
    two = partial(plain_trainer, accelerator=accelerator, devices=2, strategy="ddp")
    results = {}
    for precision in ("bf16-mixed", "16-mixed"):
        for name, new_model in MODELS.items():
            options = {"precision": precision}
            if (precision, accelerator) == ("16-mixed", "cpu"):
                options = {"plugins": scaled_fp16()}
            data = TableDataModule(TABLE, encoder=encoder, cache_dir=folder / "cache", batch_size=8)
            two(max_epochs=2, limit_train_batches=3, **options).fit(task := new_model(), data)
            new = TableDataModule(UNLABELLED, cache_dir=folder / "cache")
            results[name, precision] = {
                "state": {key: value.cpu() for key, value in task.state_dict().items()},
                "metrics": (trainer := two()).test(task, data, verbose=False)[0],
                "predicted": trainer.predict(task, new)[0].outputs,
            }
    torch.save(results, folder / f"rank{trainer.global_rank}.pt")

"""What SLURM's variables make of a Trainer. ``test_slurm`` has the real cluster."""

import shutil

import pandas as pd
import pytest
import torch

from lightning_mil import InputError
from lightning_mil.cluster.trainers import make_trainer
from tests.processes import finish, start

pytestmark = pytest.mark.usefixtures("without_reports")
BATCH_SCRIPT = {"JOB_ID": 7, "JOB_NAME": "job", "NTASKS": 4, "NNODES": 2, "PROCID": 0}
BATCH_SCRIPT |= {"LOCALID": 0, "NODEID": 0}
LAST_TASK = BATCH_SCRIPT | {"STEP_ID": 0, "STEP_NUM_TASKS": 4, "STEP_NUM_NODES": 2}
LAST_TASK |= {"STEP_NODELIST": "node[3-4]", "PROCID": 3, "LOCALID": 1, "NODEID": 1}


@pytest.fixture
def under_slurm(monkeypatch):
    monkeypatch.setattr("lightning_fabric.utilities.rank_zero.rank_zero_only.rank", 0)

    def set_variables(variables):
        for name, value in variables.items():
            monkeypatch.setenv(f"SLURM_{name}", str(value))

    return set_variables


def test_a_stray_checkpoint_is_not_loaded(run, posts_arguments, cli, under_slurm, tmp_path):
    flags = ["--model.bag_size=3", "--trainer.max_steps=1", "--seed_everything=1"]
    cli("fit", *posts_arguments, *flags, "--out=other")
    shutil.copy("other/checkpoints/main-best.ckpt", "hpc_ckpt_1.ckpt")
    under_slurm(BATCH_SCRIPT | {"NTASKS": 1, "NNODES": 1})
    cli("predict", "--run", run, "--output=p.csv")
    expected = pd.read_csv(run / "predictions.csv")["p_dog"]
    pd.testing.assert_series_equal(pd.read_csv("p.csv")["p_dog"], expected, atol=1e-5)
    with pytest.raises(InputError, match="hpc_ckpt_1"):
        make_trainer({"default_root_dir": tmp_path})


def test_ddp_with_one_process_gives_the_model_of_no_ddp(points_arguments, cli, tmp_path):
    arguments = ["fit", *points_arguments, "--model.epochs=3", "--trainer.limit_train_batches=3"]
    arguments += ["--model.bag_size=3", "--trainer.accelerator=cpu"]
    cli(*arguments, "--out=plain")
    assert finish(start(*arguments, "--trainer.strategy=ddp", "--out=ddp")) == 0
    plain, ddp = (pd.read_csv(f"{name}/predictions.csv") for name in ("plain", "ddp"))
    pd.testing.assert_frame_equal(plain, ddp, atol=1e-5)


def test_each_command_works_in_a_batch_script_of_four_tasks(run, posts_arguments, cli, under_slurm):
    under_slurm(BATCH_SCRIPT)
    cli("predict", "--run", run, "--output=p.csv")
    cli("embed", *posts_arguments)
    cli("tune", *posts_arguments, "--trials=1", "--trainer.max_steps=1", "--out=search")
    assert pd.read_csv("search/trials.csv")["state"].tolist() == ["COMPLETE"]


@pytest.mark.parametrize(
    ("variables", "settings", "rank", "n_ranks", "starts_ranks"),
    [
        (BATCH_SCRIPT, {"devices": 2}, 0, 2, True),
        (BATCH_SCRIPT | {"NTASKS_PER_NODE": 2}, {"devices": 2}, 0, 2, True),
        (LAST_TASK | {"STEP_NUM_TASKS": 1, "NTASKS": 1, "PROCID": 0}, {"devices": 2}, 0, 2, True),
        (LAST_TASK, {}, 3, 4, False),
        (LAST_TASK | {"JOB_NAME": "interactive"}, {}, 3, 4, False),  # srun within salloc
        (LAST_TASK, {"devices": 2}, 3, 4, False),
        (LAST_TASK, {"devices": "4"}, 3, 4, False),
        (LAST_TASK, {"devices": 2, "num_nodes": 2}, 3, 4, False),
        (LAST_TASK, {"devices": 1}, 0, 1, True),
    ],
)
def test_who_starts_the_ranks(variables, settings, rank, n_ranks, starts_ranks, under_slurm):
    under_slurm(variables)
    trainer = make_trainer({"accelerator": "cpu", "strategy": "ddp"} | settings)
    assert (trainer.global_rank, trainer.world_size) == (rank, n_ranks)
    assert trainer.strategy.cluster_environment.creates_processes_externally != starts_ranks


@pytest.mark.parametrize(
    ("variables", "settings", "said"),
    [
        (BATCH_SCRIPT, {"num_nodes": 2}, "Run the command with srun"),
        (LAST_TASK, {"devices": 3}, "srun started 4 tasks"),
        (LAST_TASK, {"devices": 2, "num_nodes": 4}, "srun started 4 tasks"),
    ],
)
def test_ranks_that_would_never_come_are_not_waited_for(variables, settings, said, under_slurm):
    under_slurm(variables)
    with pytest.raises(InputError, match=said):
        make_trainer({"accelerator": "cpu"} | settings)


@pytest.mark.parametrize(
    ("n_visible", "devices", "chosen"),
    [(4, "auto", 1), (1, "auto", 0), (4, 1, 1), (4, [2, 3], 3), (4, "2,3", 3), (4, [2], 2)],
)
def test_each_task_takes_its_own_gpu(n_visible, devices, chosen, under_slurm, monkeypatch):
    from lightning_mil.cluster.launch import launch_settings

    under_slurm(LAST_TASK)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: n_visible)
    assert launch_settings({"devices": devices})["devices"] == [chosen]

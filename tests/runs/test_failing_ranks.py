"""An error on one rank ends every rank with its message. All ranks are real processes."""

import os
import socket
import subprocess
import threading
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
from pytorch_lightning.callbacks import LambdaCallback

from lightning_mil import InputError
from lightning_mil.data import TableDataModule
from lightning_mil.tasks import ReinforcedMIL
from tests.corpora import plain_trainer, point_data, points
from tests.processes import COMMAND, finish, run_command, spawn, wait_for

QUICK = ["--model.epochs=1", "--trainer.limit_train_batches=2", "--trainer.accelerator=cpu"]
NOISE = points().assign(f0=0.0)  # only the fit of its blend shows that it supports no alerts


def as_rank(rank, port, function):
    os.environ.update(LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    os.dup2(os.open(f"rank-{rank}", os.O_WRONLY | os.O_CREAT), 2)
    function(rank)


def ends_of(function, n_ranks=2):
    """Each rank's exit status, and the last line that it printed."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    processes = [spawn(as_rank, rank, port, function) for rank in range(n_ranks)]
    statuses = [*map(finish, processes)]
    printed = [Path(f"rank-{rank}").read_text() for rank in range(n_ranks)]
    assert not any("by peer" in each for each in printed)
    return statuses, [each.rstrip().rpartition("\n")[2] for each in printed]


def fail(*_, **__):
    raise OSError("the disk has gone")


def hang(*_, **__):
    threading.Event().wait()


def command(arguments, faults, rank):
    for target, fault in faults.get(rank, {}).items():
        mock.patch(target, fault).start()
    run_command([*arguments, "--trainer.devices=2"])


@pytest.mark.parametrize(
    "faults",
    [
        {0: {"lightning_mil.store.outputs.OutFolder.check": fail}},
        {1: {"lightning_mil.data.TableDataModule.read": fail}},
        {1: {"lightning_mil.tasks.ReinforcedMIL.training_step": fail}},
        {0: {"torch.save": fail}},
        {0: {"lightning_mil.runs.fit.save_model": fail}},
        {
            0: {"lightning_mil.tasks.ReinforcedMIL.training_step": fail},
            1: {"lightning_mil.tasks.ReinforcedMIL.training_step": hang},
        },
    ],
    ids=["folder", "reading", "training", "checkpoint", "writing", "busy"],
)
def test_a_fit_ends_on_all_ranks(faults, points_arguments):
    statuses, lines = ends_of(
        partial(command, ["fit", *points_arguments, *QUICK, "--out=r"], faults)
    )
    assert statuses == [1, 1]
    assert all("OSError: the disk has gone" in line for line in lines)


def test_predict_ends_on_all_ranks(run):
    faults = {0: {"lightning_mil.predictor.predictor.write_in_parts": fail}}
    arguments = ["predict", f"--run={run}", "--trainer.accelerator=cpu"]
    statuses, lines = ends_of(partial(command, arguments, faults))
    assert statuses == [1, 1]
    assert all("OSError: the disk has gone" in line for line in lines)


def test_ranks_that_the_command_starts_end_with_it():
    NOISE.to_csv("noise.csv", index=False)
    arguments = [COMMAND, "fit", "--data.path=noise.csv", "--data.features=f*", *QUICK]
    arguments += ["--alert.precision=0.95", "--trainer.devices=2", "--out=run"]
    ended = subprocess.run(arguments, capture_output=True, text=True, timeout=300)
    assert "Fitting the blend" in ended.stderr
    assert ended.returncode == 1
    assert ended.stderr.count("Error: ") == ended.stderr.count("cannot support alerts") == 2


def stock_trainer(n_ranks=2, **options):
    limits = {"max_epochs": 1, "limit_train_batches": 2}
    return plain_trainer(**{"devices": n_ranks, "strategy": "ddp"} | limits | options)


def fit_failing_in(hook, failing_rank, rank):
    data, callbacks = point_data(points(60)), []
    if hook == "prepare_data":  # which only the first rank calls
        mock.patch.object(TableDataModule, hook, fail).start()
    elif rank == failing_rank:
        callbacks = [LambdaCallback(**{hook: fail})]
    stock_trainer(3, callbacks=callbacks).fit(ReinforcedMIL(blend=[]), data)


@pytest.mark.parametrize(
    ("hook", "failing_rank"), [("prepare_data", 0), ("on_validation_start", 2), ("on_fit_end", 1)]
)
def test_a_stock_trainer_ends_on_all_ranks(hook, failing_rank):
    statuses, lines = ends_of(partial(fit_failing_in, hook, failing_rank), n_ranks=3)
    assert statuses == [1, 1, 1]
    assert all(line.endswith("OSError: the disk has gone") for line in lines)


def fit_unsupported_alerts(**options):
    stock_trainer(**options).fit(ReinforcedMIL(alert={"precision": 0.95}), point_data(NOISE))


def catch_and_live_on(rank):
    with pytest.raises(InputError, match="cannot support"):
        fit_unsupported_alerts()
    Path(f"caught-{rank}").touch()
    wait_for(Path(f"caught-{1 - rank}").exists)


def test_each_rank_can_catch_an_error_of_the_blend():
    assert ends_of(catch_and_live_on)[0] == [0, 0]


def fit_after_a_refusal(rank):
    with pytest.raises(InputError, match="no column 'lable'"):
        stock_trainer().fit(ReinforcedMIL(), point_data(points(60), label="lable"))
    stock_trainer().fit(model := ReinforcedMIL(), point_data(points(60)))
    assert model.model.status == "finished"


def test_ranks_that_failed_alike_can_train_again():
    assert ends_of(fit_after_a_refusal)[0] == [0, 0]


def fit_in_a_notebook():
    with pytest.raises(Exception, match="cannot support"):
        fit_unsupported_alerts(strategy="ddp_notebook")


def test_a_notebooks_trainer_raises_the_error_of_its_first_rank():
    assert finish(spawn(fit_in_a_notebook)) == 0

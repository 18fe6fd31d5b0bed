import json
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from lightning_mil.tasks.metrics import score_outputs
from tests.corpora import points
from tests.processes import COMMAND


def test_two_ranks_end_alike_and_score_as_one_process_does(encoder, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    script = ["-m", "tests.experiments.two_ranks", encoder, tmp_path]
    subprocess.run([*torchrun, *script], cwd=Path(__file__).parents[2], check=True, timeout=400)
    first, second = (torch.load(tmp_path / f"rank{rank}.pt") for rank in range(2))
    assert len(first) == 12
    for key, ours in first.items():
        torch.testing.assert_close(ours["weights"], second[key]["weights"], atol=0, rtol=0)
        torch.testing.assert_close(ours["shared"], ours["alone"], atol=1e-5, rtol=1e-4)
        assert len(ours["targets"]) % 2 == 1
        assert ours["metrics"] == second[key]["metrics"]
        for name, value in score_outputs(ours["alone"], ours["targets"], ["cat", "dog"]).items():
            assert ours["metrics"][f"test/{name}"] == pytest.approx(value, abs=1e-4), (key, name)


def test_the_commands_on_two_processes(tmp_path):
    points(160).query("label == 0 or bag < 140").to_parquet(tmp_path / "t.parquet")
    two = ["--trainer.accelerator=cpu", "--trainer.devices=2"]
    data = ["--data.path=t.parquet", "--data.features=f*", "--model.bag_size=3", "--model.epochs=6"]
    for command in (
        ["fit", *data, "--config=cluster/ddp", *two, "--out=run"],
        ["test", "--run=run", *two, "--output=two.json"],
    ):
        done = subprocess.run(
            [COMMAND, *command], cwd=tmp_path, capture_output=True, text=True, timeout=400
        )
        assert done.returncode == 0, done.stderr
        assert done.stdout.count("macro_f1") == 1
    one, both = (
        json.loads((tmp_path / name).read_text()) for name in ("run/metrics.json", "two.json")
    )
    assert (tmp_path / "run/splits.csv").read_text().count("test") == 15
    assert both == pytest.approx({name: one[name] for name in both}, abs=1e-6)
    assert one["test/macro_f1"] > 0.8

"""The shipped job scripts, on a real two-node SLURM cluster in a network namespace of its own."""

import json
import os
import shutil
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import pandas as pd
import pytest

from lightning_mil.recipes.yamls import CONF
from lightning_mil.text.cache import RECORD
from tests.conftest import require
from tests.processes import COMMAND, wait_for

pytestmark = pytest.mark.xdist_group("slurm")


def cluster_settings(home):
    host = socket.gethostname().partition(".")[0]
    settings = {
        "ClusterName": "tests",
        "SlurmUser": "root",
        "SlurmctldHost": f"{host}(127.0.0.1)",
        "AuthInfo": f"socket={home}/munge.socket,cred_expire=10",
        "StateSaveLocation": home / "state",
        "SlurmdSpoolDir": home / "spool-%n",
        "SlurmctldPidFile": home / "controller.pid",
        "SlurmdPidFile": home / "%n.pid",
        "ProctrackType": "proctrack/linuxproc",
        "SelectType": "select/cons_tres",
        "SelectTypeParameters": "CR_CPU",
        "SlurmdParameters": "config_overrides",
        "SchedulerParameters": "sched_interval=1,batch_sched_delay=0",
        "KillWait": 2,
    }
    lines = [f"{name}={value}" for name, value in settings.items()]
    for port, node in enumerate(("left", "right"), 7001):
        lines.append(f"NodeName={node} NodeHostname={host} NodeAddr=127.0.0.1 Port={port} CPUs=1")
    return "\n".join([*lines, "PartitionName=all Nodes=ALL Default=YES", ""])


@pytest.fixture(scope="module")
def slurm():
    """A function that runs a command inside the cluster and returns its output."""
    programs = ("slurmctld", "slurmd", "sbatch", "munged", "ip")
    require(all(map(shutil.which, programs)) and os.geteuid() == 0, "SLURM, and root to start it")
    namespace = f"mil-tests-{os.getpid()}"
    made = subprocess.run(["ip", "netns", "add", namespace], check=False).returncode == 0
    require(made, "the right to make a network namespace")
    home, daemons = Path(tempfile.mkdtemp()), []
    home.chmod(0o755)
    enter = ["ip", "netns", "exec", namespace]
    environment = os.environ | {
        "SLURM_CONF": str(home / "slurm.conf"),
        "PATH": f"{Path(COMMAND).parent}:{os.environ['PATH']}",
        "MASTER_ADDR": "127.0.0.1",  # the nodes' names do not resolve
        "GLOO_SOCKET_IFNAME": "lo",
    }

    def call(*command):
        return subprocess.check_output(
            [*enter, *map(str, command)], env=environment, text=True
        ).strip()

    def start_daemon(*command):
        daemons.append(subprocess.Popen([*enter, *command], env=environment))

    try:
        call("ip", "link", "set", "lo", "up")
        call("ip", "address", "add", "127.0.0.2/8", "dev", "lo")  # or no address resolves at all
        (home / "slurm.conf").write_text(cluster_settings(home))
        (home / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        call("mungekey", "--create", f"--keyfile={home}/key")
        files = [f"--{kind}-file={home}/{kind}" for kind in ("key", "pid", "seed")]
        start_daemon("munged", "--foreground", f"--socket={home}/munge.socket", *files)
        wait_for((home / "munge.socket").exists)
        start_daemon("slurmctld", "-D")
        for node in ("left", "right"):
            start_daemon("slurmd", "-D", "-N", node)
        yield call
        call("scancel", "--me")
    finally:
        for daemon in reversed(daemons):
            daemon.terminate()
            daemon.wait()
        subprocess.run(["ip", "netns", "delete", namespace], check=True)
        shutil.rmtree(home)


def submit(slurm, folder, script, options, arguments):
    options = ["--parsable", "--gres=none", f"--output={folder}/log", *options]
    return slurm("sbatch", *options, CONF / "cluster" / script, *arguments)


def wait_until_done(slurm, job, folder):
    def ended():
        time.sleep(0.5)
        state = slurm("squeue", "--noheader", "--format=%T")
        if state == "PENDING" and "BeginTime" in slurm("scontrol", "show", "job", job):
            slurm("scontrol", "update", f"JobId={job}", "StartTime=now")
        return not state

    wait_for(ended, seconds=400)
    states = set(
        slurm("squeue", "--noheader", "--states=all", "--format=%T", f"--jobs={job}").split()
    )
    assert states == {"COMPLETED"}, (folder / "log").read_text()


def test_a_two_node_fit_is_requeued_and_finishes(slurm, points_arguments, tmp_path):
    flags = ["--trainer.accelerator=cpu", "--model.epochs=25", "--model.patience=25"]
    flags += ["--model.members=2", "--trainer.limit_train_batches=8"]
    arguments = [*points_arguments, *flags, "--model.bag_size=3", f"--out={tmp_path}/run"]
    job = submit(slurm, tmp_path, "fit.sbatch", ["--ntasks-per-node=1"], arguments)
    wait_for((tmp_path / "run/checkpoints/main-last.ckpt").exists)
    slurm("scancel", "--batch", "--signal=USR1", job)
    wait_until_done(slurm, job, tmp_path)
    described = slurm("scontrol", "show", "job", job)
    assert "Restarts=1" in described
    assert "NumNodes=2" in described
    log = (tmp_path / "log").read_text()
    assert (log.count("epoch 0 "), log.count("epoch 24 ")) == (1, 1)
    assert json.loads((tmp_path / "run/metrics.json").read_text())["test/macro_f1"] > 0.8


def test_a_tune_array_shares_one_study(slurm, points_arguments, tmp_path):
    arguments = [
        *points_arguments,
        "--trainer.limit_train_batches=3",
        "--model.epochs=2",
        "--trials=5",
        f"--out={tmp_path}",
    ]
    wait_until_done(
        slurm, submit(slurm, tmp_path, "tune.sbatch", ["--array=0-1"], arguments), tmp_path
    )
    trials = pd.read_csv(tmp_path / "trials.csv")
    assert trials["state"].tolist() == ["COMPLETE"] * 5
    assert trials["params_model.learning_rate"].is_unique


def test_an_embed_array_fills_the_cache_for_a_compare_array(slurm, posts_csv, encoder, tmp_path):
    data = [f"--data.path={posts_csv}", f"--data.encoder={encoder}", f"--data.cache_dir={tmp_path}"]
    wait_until_done(slurm, submit(slurm, tmp_path, "embed.sbatch", ["--array=3-4"], data), tmp_path)
    (index,) = tmp_path.glob("v1/*/index.bin")
    assert index.stat().st_size == RECORD.itemsize * pd.read_csv(posts_csv)["text"].nunique()
    arguments = [*data, "--methods=majority,tfidf", "--seeds=2", f"--out={tmp_path}"]
    job = submit(slurm, tmp_path, "compare.sbatch", ["--array=0-1"], arguments)
    wait_until_done(slurm, job, tmp_path)
    assert len(pd.read_csv(tmp_path / "results.csv")) == 4

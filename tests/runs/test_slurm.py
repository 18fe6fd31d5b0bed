"""The shipped job scripts, on a real two-node SLURM cluster in a network namespace of its own."""

import contextlib
import json
import os
import shlex
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from lightning_mil.store.yamls import CONF
from lightning_mil.text.encoders.cache import RECORD
from tests.conftest import require
from tests.corpora import comments, participants, write_congress
from tests.processes import COMMAND, STRESS, wait_for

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
        lines.append(f"NodeName={node} NodeHostname={host} NodeAddr=127.0.0.1 Port={port} CPUs=2")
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
    # Do not hurry a requeued job: if it starts in the second that it was stopped, it fails with
    # "Job credential revoked". SLURM itself waits for cred_expire seconds.
    wait_for(lambda: not slurm("squeue", "--noheader"), seconds=3000 if STRESS else 400, pause=0.5)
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


def submit_line(slurm, folder, options, line):
    options = ["--parsable", f"--output={folder}/log", "--open-mode=append", *options]
    return slurm("sbatch", *options, "--wrap", line)


def command_line(*arguments):
    return shlex.join(["lightning-mil", *map(str, arguments)])


LAUNCHES = [(["-N1", "-n2"], ""), (["-N1", "-n2"], "srun")]
if STRESS:
    LAUNCHES += [
        (options, launcher)
        for options in (["-n1"], ["--ntasks-per-node=2"], ["-N2", "-n2"])
        for launcher in ("", "srun")
    ]


def test_every_launch_of_two_ranks_gives_the_same_model(slurm, points_arguments, tmp_path):
    flags = ["--trainer.accelerator=cpu", "--trainer.devices=2", "--model.bag_size=3"]
    flags += ["--model.epochs=3", "--model.members=2", "--trainer.limit_train_batches=4"]
    weights = set()
    for number, (options, launcher) in enumerate(LAUNCHES):
        line = command_line("fit", *points_arguments, *flags, f"--out={tmp_path}/{number}")
        wait_until_done(
            slurm, submit_line(slurm, tmp_path, options, f"{launcher} {line}"), tmp_path
        )
        weights.add((tmp_path / f"{number}/model/weights.safetensors").read_bytes())
    assert len(weights) == 1
    assert (tmp_path / "log").read_text().count("epoch 2 ") == len(LAUNCHES)


def processes_that_name(folder):
    found = []
    for file in Path("/proc").glob("[0-9]*/cmdline"):
        with contextlib.suppress(OSError):
            found += [file] * (f"--out={folder}".encode() in file.read_bytes())
    return found


@pytest.mark.parametrize("command", ["fit", "tune"] if STRESS else ["fit"])
def test_sigterm_at_any_moment(command, slurm, points_arguments, tmp_path):
    """To the first of two processes and, in turn, to both tasks of an srun step."""
    n_signals, random, out = 20 if STRESS else 1, np.random.default_rng(0), tmp_path / "out"
    flags = ["--trainer.accelerator=cpu", "--model.members=2", "--trainer.limit_train_batches=4"]
    n_epochs = 400 if STRESS else 15
    flags += {
        "fit": [
            "--trainer.devices=2",
            f"--model.epochs={n_epochs}",
            f"--model.patience={n_epochs}",
        ],
        "tune": ["--model.epochs=12", "--trials=60", "--grace=20"],
    }[command]
    line = command_line(command, *points_arguments, *flags, f"--out={out}")
    work = out / ("checkpoints/main-last.ckpt" if command == "fit" else "study.journal")
    started, status, slowest = tmp_path / "started", tmp_path / "status", 0

    def written():
        return work.exists() and work.stat().st_mtime_ns

    for number in range(n_signals):
        has_srun, before = number % 2, written()
        if has_srun:
            script = "srun sh -c " + shlex.quote(f"echo $$ >> {started}; exec {line}")
        else:
            script = f"{line}{' --jobs=2' * (command == 'tune')} & echo $! > {started}; wait $!"
        script += f"; echo $? > {status}; sleep 600"  # SLURM would clean up after the job's end
        job = submit_line(slurm, tmp_path, ["-N1", "-n2"], script)
        wait_for(lambda n=1 + has_srun: started.exists() and started.read_text().count("\n") == n)
        if number % 5 < 3:
            wait_for(lambda before=before: written() != before)
        time.sleep(random.uniform(0, 1.5 if number % 5 < 3 else 14) * STRESS)
        sent = time.monotonic()
        if has_srun:
            slurm("scancel", "--signal=TERM", job)
        else:
            os.kill(int(started.read_text()), signal.SIGTERM)
        wait_for(lambda: status.exists() and status.read_text(), seconds=30)
        slowest = max(slowest, time.monotonic() - sent)
        assert status.read_text() == "143\n", (tmp_path / "log").read_text()
        wait_for(lambda: not processes_that_name(out), seconds=10)
        slurm("scancel", job)
        started.unlink()
        status.unlink()
    print(f"The slowest of {n_signals} took {slowest:.1f} seconds to end")
    if STRESS:  # the test of a requeued job reruns one too
        wait_until_done(slurm, submit_line(slurm, tmp_path, ["-n1"], line), tmp_path)
        assert (out / ("metrics.json" if command == "fit" else "best.yaml")).exists()


def test_the_papers_array_ends_in_its_tables(slurm, encoder, cli, tmp_path):
    comments(2000).to_csv(tmp_path / "comments.csv")
    data = [f"--toxic={tmp_path}/comments.csv", "--tasks=toxic5", "--poolings=Max"]
    if STRESS:
        participants().to_json(tmp_path / "mfq.jsonl", orient="records", lines=True)
        congress = write_congress(tmp_path / "congress")
        data[1:] = [f"--mfq={tmp_path}/mfq.jsonl", f"--congress={congress}"]
        data += [f"--ages={congress}/ages.csv", "--poolings=RepSet"]
    tiny = [f"--data.encoder={encoder}", "--data.max_length=16", f"--data.cache_dir={tmp_path}/c"]
    tiny += ["--trainer.max_epochs=1", "--trials=1", "--seeds=2", "--grace=20"]
    arguments, out = [*data, *tiny, f"--out={tmp_path}/out"], tmp_path / "out"
    job = submit(slurm, tmp_path, "paper.sbatch", [f"--array=0-{int(STRESS)}"], arguments)
    if STRESS:
        wait_for(lambda: len([*out.glob("entries/*/*/done.json")]) > 5, seconds=600, pause=1)
        slurm("scancel", "--batch", "--signal=USR1", f"{job}_0")
    wait_until_done(slurm, job, tmp_path)

    results, best = (pd.read_csv(out / f"{name}.csv") for name in ("results", "table3"))
    assert len(results) == 2 * (40 if STRESS else 4)
    assert [*best["method"].unique()] == ["mean-mlp", "mil", "ensemble", "rl-paper"]
    policies = results.query("task == 'toxic5' and method == 'rl-paper'")
    (row,) = best.query("method == 'rl-paper'").index
    assert best["toxic5"][row] == policies["macro_f1"][policies["val_macro_f1"].idxmax()]
    means = pd.read_csv(out / "table4.csv")["toxic5 mean"]
    assert means[row] == pytest.approx(policies["macro_f1"].mean())
    cells = [json.loads(f.read_text())["tests"][0] for f in out.glob("*/toxic5/*/cells/*.json")]
    assert len({str(cell["bags"]) for cell in cells}) == 1, "a seed has moved the test bags"
    assert len({str(cell["outputs"]) for cell in cells}) > len(cells) / 2

    next(out.glob("entries/toxic5/rl-paper-*/done.json")).unlink()  # as if killed just before
    printed = cli("paper", *arguments).err
    assert ("Trial" in printed, "seed" in printed) == (False, False)
    pd.testing.assert_frame_equal(pd.read_csv(out / "results.csv"), results)

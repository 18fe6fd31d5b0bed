"""Real processes for the commands."""

import contextlib
import multiprocessing
import os
import socket
import sys
import time
from multiprocessing import forkserver
from pathlib import Path

from lightning_mil.cli.main import main

COMMAND = str(Path(sys.executable).with_name("lightning-mil"))
STRESS = bool(os.environ.get("STRESS"))  # `make stress` runs the tests of failures at full size


def forking():
    """A context whose processes are forked from a server that has done the slow start once."""
    multiprocessing.set_forkserver_preload(["tests.preloaded"])
    with contextlib.chdir(Path(__file__).parents[1]):  # where the server finds that module
        forkserver.ensure_running()
    return multiprocessing.get_context("forkserver")


def spawn(function, *arguments):
    process = forking().Process(target=function, args=arguments)
    process.start()
    return process


def run_command(arguments, prepare=None):
    if prepare:
        prepare()
    sys.exit(main([*map(str, arguments)]))


def start(*arguments, prepare=None):
    return spawn(run_command, arguments, prepare)


def finish(process, seconds=240):
    process.join(seconds)
    process.kill()
    return process.exitcode


def _as_rank(rank, port, function, arguments):
    os.environ.update(LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    function(*arguments)


def on_two_ranks(function, *arguments):
    """Call it in two processes that Lightning takes for those of its launcher."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    ranks = [spawn(_as_rank, rank, port, function, arguments) for rank in range(2)]
    assert [finish(rank) for rank in ranks] == [0, 0]


def wait_for(condition, seconds=240, pause=0.01):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(pause)

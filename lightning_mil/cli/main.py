"""The ``lightning-mil`` command."""

import errno
import gc
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module

from lightning_mil import __version__
from lightning_mil.cli.help import COMMANDS, help_for, usage
from lightning_mil.cluster.ranks import ending_together
from lightning_mil.cluster.termination import exiting_at_sigterm
from lightning_mil.errors import InputError, OutOfTime, causes, first_line, suggest

TRY_AGAIN = 75


def main(args: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status."""
    arguments = list(sys.argv[1:] if args is None else args)
    wants_traceback = "--traceback" in arguments
    arguments = [argument for argument in arguments if argument != "--traceback"]
    if arguments[:1] in ([], ["-h"], ["--help"], ["--version"]):
        print(__version__ if arguments == ["--version"] else usage())
        return 0
    try:
        with (
            exiting_at_sigterm("Stopped. Run the same command again to go on.\n"),
            ending_together(_exit_now),
        ):
            _run(arguments[0], arguments[1:])
    except OutOfTime as stop:
        print(f"{stop} Run the same command again to go on.", file=sys.stderr)
        return TRY_AGAIN
    except Exception as error:
        if wants_traceback:
            raise
        print(f"Error: {_describe(error)}", file=sys.stderr)
        return 1
    return 0


def _run(command: str, arguments: list[str]) -> None:
    if command not in COMMANDS:
        raise InputError(f"There is no command {command!r}. {suggest(command, COMMANDS)}")
    if {"-h", "--help"} & set(arguments):
        return print(help_for(command))
    arguments = ["--help" if each == "--help-all" else each for each in arguments]
    with _first_imports():
        from lightning_mil.console import quieten

        quieten()
        subject = "using" if "run" in COMMANDS[command].options else "training"
        module = import_module(f"lightning_mil.cli.{subject}")
    getattr(module, command)(arguments)


@contextmanager
def _first_imports() -> Iterator[None]:
    """The collector would spend seconds on torch's objects, while they load and again at exit."""
    if "torch" in sys.modules or not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _exit_now(error: Exception) -> None:
    os.write(2, f"Error: {_describe(error)}\n".encode())  # the main thread may hold stderr's lock
    os._exit(1)


def _describe(error: Exception) -> str:
    if isinstance(error, InputError):
        return " ".join(str(error).splitlines())
    for cause in causes(error):
        for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            if os.strerror(code) in str(cause):  # libraries in Rust and C++ keep only the words
                return f"{os.strerror(code)}. Nothing saved is spoilt: make room, and run it again."
    return f"{type(error).__name__}: {first_line(error)} (--traceback shows where)"

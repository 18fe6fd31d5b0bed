import inspect
import shlex
import subprocess
import sys

import pytest

import lightning_mil
from lightning_mil.cli import help
from lightning_mil.cli.parsing import parse, parse_for

SCRIPT = (
    "import sys; from lightning_mil.cli.main import main; main(); assert 'torch' not in sys.modules"
)


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("predict --data.path t.csv", "--run is needed"),
        ("tune --data.path t.csv", "--out is needed"),
        ("compare --out o --metods tfidf", "Did you mean '--methods'"),
        ("fit --data.path t.csv", "--out is needed"),
        ("fit --data.lable y --out o", "Did you mean 'label'"),
        ("suggest --outptu p.csv", "Did you mean '--output'"),
    ],
)
def test_a_mistake_is_named(arguments, said, refusal):
    assert said in refusal(*arguments.split())


def test_help_does_not_wait_for_torch():
    command = [sys.executable, "-c", SCRIPT, "compare", "--help"]
    assert "--methods" in subprocess.check_output(command, text=True)


@pytest.mark.parametrize("name", help.COMMANDS)
def test_each_help_is_short_and_its_example_parses(name):
    assert len(help.help_for(name).splitlines()) < 30
    parse(name, shlex.split(help.COMMANDS[name].example))


@pytest.mark.parametrize("name", ["compare", "tune", "paper", "embed", "review", "analyze"])
def test_a_commands_options_and_defaults_are_its_functions(name):
    function = getattr(lightning_mil, name)
    options = parse_for(function, ["--out=o"] * (name != "embed"))[1]
    parameters = inspect.signature(function).parameters
    options.pop("out", None)
    assert options == {flag: parameters[flag].default for flag in options}

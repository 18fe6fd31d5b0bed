import shlex
import subprocess
import sys

import pytest

from lightning_mil.cli import help
from lightning_mil.cli.parsing import parse
from lightning_mil.data import TableDataModule
from lightning_mil.options import parameters_of
from lightning_mil.tasks import ReinforcedMIL

SCRIPT = (
    "import sys; from lightning_mil.cli.main import main; main(); assert 'torch' not in sys.modules"
)


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("predict --help", "--data.path"),
        ("fit --data.path t.csv", "--out is needed"),
        ("fit --data.lable y --out o", "Did you mean 'label'"),
        ("predict --run r --outptu p.csv", "Did you mean '--output'"),
    ],
)
def test_help_and_mistakes_do_not_wait_for_torch(arguments, said):
    command = [sys.executable, "-c", SCRIPT, *arguments.split()]
    assert said in subprocess.check_output(command, stderr=subprocess.STDOUT, text=True)


@pytest.mark.parametrize("name", help.COMMANDS)
def test_each_help_is_short_and_its_example_parses(name):
    assert len(help.help_for(name).splitlines()) < 30
    help.check_arguments(name, example := shlex.split(help.COMMANDS[name].example))
    parse(name, example)


def test_the_quick_check_knows_every_argument():
    for section, kind in (("data", TableDataModule), ("model", ReinforcedMIL)):
        assert set(help._arguments_in(*help.DEFAULTS[section][1:])) == parameters_of(kind).keys()

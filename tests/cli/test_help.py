import inspect
import shlex
import subprocess
import sys

import pytest

import lightning_mil
from lightning_mil import Predictor
from lightning_mil.alerts.goal import AlertGoal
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


FUNCTIONS = {
    "demo": lightning_mil.fit,
    "predict": Predictor.write_predictions,
    "sentences": Predictor.score_sentences,
    "contexts": Predictor.score_contexts,
}
OWNERS = {"data": TableDataModule, "model": ReinforcedMIL, "alert": AlertGoal}


def function_of(command):
    owner = Predictor if "run" in help.COMMANDS[command].options else lightning_mil
    return FUNCTIONS.get(command) or getattr(owner, command)


@pytest.mark.parametrize("name", help.COMMANDS)
def test_every_option_has_a_counterpart_in_python(name):
    command, function = help.COMMANDS[name], function_of(name)
    parameters = dict(inspect.signature(function).parameters)
    if "run" in command.options:
        parameters |= inspect.signature(lightning_mil.load).parameters
    for option in set(command.listed.split()) - {"config"}:  # a YAML only holds other options
        section, _, key = option.rpartition(".")
        if section:
            assert key in parameters_of(OWNERS[section]), option
            takers = {
                "data": {"data", "data_options", "columns"},
                "model": {"model", key},
                "alert": {"alert", "model"},
            }
            assert takers[section] & parameters.keys(), option
        else:
            assert {"phrase": "phrases"}.get(key, key) in parameters, option


@pytest.mark.parametrize("name", ["fit", "compare", "tune", "review"])
def test_a_function_that_trains_takes_the_whole_recipe(name):
    parameters = inspect.signature(function_of(name)).parameters.keys()
    assert {"data", "blend", "convnet", "trainer"} <= parameters


@pytest.mark.parametrize("name", help.COMMANDS)
def test_a_commands_defaults_are_its_functions(name):
    options, function = help.COMMANDS[name].options, function_of(name)
    config = parse(name, [], None if "run" in options else function).config
    for parameter in inspect.signature(function).parameters.values():
        if parameter.name in options and parameter.default is not parameter.empty:
            expected = None if parameter.default == () else parameter.default
            assert config[parameter.name] == expected, parameter.name

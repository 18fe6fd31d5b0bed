"""The command that repeats the RL-MIL paper's study."""

from collections.abc import Sequence

from lightning_mil.cli.parsing import parse, required_path
from lightning_mil.errors import InputError, suggest
from lightning_mil.recipes.yamls import config_argument
from lightning_mil.runs.paper import POOLINGS, TASKS, PaperStudy, task_arguments

OF_EACH_TASK = ("data.path", "data.label", "data.ages", "data.class_path")


def paper(arguments: list[str]) -> None:
    cli = parse("paper", arguments)
    options, given = cli.config, cli.given()
    for flag in sorted(cli.flags()):
        section = flag.partition(".")[0]
        if section in ("model", "blend", "convnet", "alert", "config") or flag in OF_EACH_TASK:
            raise InputError(
                f"--{flag} cannot be given: the study sets its own tasks and models. "
                "Their data is --toxic, --congress with --ages, and --mfq."
            )
    shared = {key: value for key, value in given.items() if key in ("seed_everything", "trainer")}
    shared["data"] = {"init_args": given["data"].get("init_args", {})}
    paths = {name: options[name] for name in ("toxic", "congress", "ages", "mfq")}
    tasks = task_arguments(paths, _chosen(options.tasks, TASKS))
    study = PaperStudy(
        {task: [*own, config_argument(shared)] for task, own in tasks.items()},
        _chosen(options.poolings, POOLINGS) or POOLINGS,
        options.trials,
        options.seeds,
        options.grace,
        out := required_path(cli, "out"),
    )
    if (tables := study.run()) is None:
        print("Other workers are still busy. The last of them writes the tables.")
        return
    for name in [name for name in tables if name.startswith("table")]:
        print(f"{out / name}\n{tables[name].to_string(index=False, float_format='%.3f')}\n")


def _chosen(names: str | None, known: Sequence[str]) -> list[str]:
    chosen = [name.strip() for name in (names or "").split(",") if name.strip()]
    for name in (name for name in chosen if name not in known):
        raise InputError(f"The paper has no {name!r}. {suggest(name, known)}")
    return [name for name in known if name in chosen]

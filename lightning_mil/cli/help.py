"""Help, which does not wait for torch to be imported."""

from typing import NamedTuple

from lightning_mil.cli.options import OPTIONS

TABLE = "--data.path posts.csv --data.bag user --data.text post"
TRAINING: tuple[str, ...] = (
    "data.path",
    "data.bag",
    "data.text",
    "data.label",
    "data.group",
    "data.target",
)
TRAINING += ("data.covariates", "data.types", "data.missing", "data.encoder", "config")
NEW_TABLE = ("data.path", "data.bag", "data.text")
OF_STREAMS = ("data.time", "data.id", "alert.precision", "alert.base_rate", "alert.false_alarms")
RUN = ("run", "allow")


class Command(NamedTuple):
    module: str
    summary: str
    example: str
    options: tuple[str, ...]  # its own
    common: tuple[str, ...] = ()  # of the recipe's


COMMANDS = {
    "demo": Command(
        "training",
        "Train on bundled public texts, and show what was selected",
        "--out runs/demo",
        ("out",),
    ),
    "fit": Command(
        "training",
        "Train a model, test it once, and write a run folder",
        f"{TABLE} --data.label party --out RUN",
        ("out", "hide_text"),
        (*TRAINING, "model.description", "data.verdicts", "alert.label", *OF_STREAMS),
    ),
    "analyze": Command(
        "training",
        "Run a whole study: cross-validation, controls, findings, a report",
        f"{TABLE} --data.label '[party, gender]' --out DIR",
        ("out", "dictionary", "concepts", "estimate", "folds", "jobs", "hide_text"),
        (*TRAINING, "data.weight"),
    ),
    "review": Command(
        "reviewing",
        "Judge texts on a local page, and get a model without labelled people",
        f"{TABLE} --model.description 'Hateful attacks on people' --out DIR",
        ("out", "port"),
        (*NEW_TABLE, "data.id", "model.description"),
    ),
    "suggest": Command(
        "reviewing",
        "Choose the texts most worth a verdict, as a table to fill in",
        f"{TABLE} --model.description 'Hateful attacks on people' --output next.csv",
        ("n", "output"),
        (*NEW_TABLE, "data.id", "model.description", "data.verdicts", "data.instance_label"),
    ),
    "validate": Command(
        "using", "Score a run on its validation bags", "--run RUN", (*RUN, "output")
    ),
    "test": Command(
        "using",
        "Score a run on its test bags, or on a new labelled table",
        "--run RUN --data.path second.csv",
        (*RUN, "output"),
        (*NEW_TABLE, "data.label"),
    ),
    "predict": Command(
        "using",
        "Predict for a new table, or for the test bags",
        "--run RUN --data.path new.csv --output predictions.csv",
        (*RUN, "output", "neutral_band", "coverage"),
        NEW_TABLE,
    ),
    "monitor": Command(
        "using",
        "Follow streams of texts, and write the review queue",
        "--run RUN --data.path new.csv --state DIR --output alerts.csv",
        (*RUN, "state", "output", "verdicts", "labelled", "forget", "changed"),
        (*NEW_TABLE, *OF_STREAMS),
    ),
    "serve": Command(
        "using",
        "Take posts over HTTP, and let reviewers work the queue",
        "--run RUN --state DIR --port 8000",
        (*RUN, "state", "host", "port"),
        OF_STREAMS,
    ),
    "explain": Command(
        "using",
        "Score each text, test those scores, and write a report",
        "--run RUN --data.path new.csv --out DIR",
        (*RUN, "out", "hide_text"),
        (*NEW_TABLE, "data.label"),
    ),
    "export": Command(
        "using",
        "Write a model that runs on onnxruntime, without torch",
        "--run RUN --out DIR",
        (*RUN, "out", "without_alerts"),
    ),
    "sentences": Command(
        "using",
        "Score against labelled sentences: precision by coverage",
        "--run RUN --data.path labelled.csv --out DIR",
        (*RUN, "out", "neutral_band", "coverage"),
        ("data.path", "data.text", "data.label"),
    ),
    "contexts": Command(
        "using",
        "Rank films, products or other contexts by a phrase's sentiment",
        "--run RUN --phrase acting --out DIR",
        (*RUN, "out", "phrase"),
        ("data.path", "data.context"),
    ),
    "embed": Command(
        "training",
        "Fill the feature cache",
        TABLE,
        ("shard", "jobs"),
        (*NEW_TABLE, "data.encoder", "config"),
    ),
    "compare": Command(
        "training",
        "Run methods by seeds by folds, on the same splits",
        f"{TABLE} --data.label party --methods tfidf,default --folds 5 --out DIR",
        ("out", "methods", "folds", "seeds", "jobs"),
        TRAINING,
    ),
    "tune": Command(
        "training",
        "Search for settings with Optuna",
        f"{TABLE} --data.label party --trials 50 --out DIR",
        ("out", "trials", "space", "seeds", "storage", "study", "grace", "jobs"),
        TRAINING,
    ),
    "paper": Command(
        "paper",
        "Repeat the RL-MIL paper's study, and write its tables",
        "--toxic train.csv --congress hein-daily --ages congress-terms.csv --out DIR",
        (
            *("out", "toxic", "congress", "ages", "mfq", "tasks", "poolings"),
            *("trials", "seeds", "grace"),
        ),
        ("data.encoder",),
    ),
}
COMMON = {
    "data.path": "A table with one row a text: CSV, Excel, JSON Lines, Parquet and more.",
    "data.bag": "The column of who or what each text belongs to.",
    "data.text": "The column of texts.",
    "data.label": "The column of labels, or a list of columns.",
    "data.group": "The column of what must not cross a split, such as the person.",
    "data.target": "classes, median or regression.",
    "data.covariates": "Columns to control for.",
    "data.types": "What columns hold, where in doubt: '{site: category, income: number}'.",
    "data.missing": "Codes for no answer: '[-99]', or '{health: [9]}' for one column.",
    "data.weight": "The column of survey weights.",
    "data.context": "The column of contexts.",
    "data.encoder": "A transformers model's name or folder.",
    "data.time": "The column of turn numbers or dates, which orders each bag.",
    "data.id": "The column of the rows' own ids.",
    "data.verdicts": "Tables of suggest or review, with their verdicts filled in.",
    "data.instance_label": "A mostly empty column of verdicts on single texts.",
    "model.description": "A sentence that says which texts are sought.",
    "alert.label": "The class to alert on early, in a stream of texts.",
    "alert.precision": "The share of alerts that must be right.",
    "alert.base_rate": "The share of the stream's people who are of the alerts' class.",
    "alert.false_alarms": "The most false alarms in 1,000 texts of harmless people.",
    "config": "A YAML, or a shipped one such as methods/skim.",
}


def usage() -> str:
    lines = [f"  {name:<10} {command.summary}" for name, command in COMMANDS.items()]
    more = "COMMAND --help lists a command's options. --traceback shows where an error arose."
    return "\n".join(["usage: lightning-mil COMMAND [OPTIONS]", "", *lines, "", more])


def help_for(name: str) -> str:
    command = COMMANDS[name]
    options = {key: COMMON[key] for key in command.common}
    options |= {key: OPTIONS[key]["help"] for key in command.options}
    return "\n".join(
        [
            *(
                f"{command.summary}. For example:",
                "",
                f"  lightning-mil {name} {command.example}",
                "",
            ),
            *(f"  --{key:<21}{text}" for key, text in options.items()),
            "",
            "--data.help TableDataModule and --model.help ReinforcedMIL list the options of the",
            "data and of the model. --help-all lists those of Lightning's Trainer.",
        ]
    )

"""The commands and their options, in words. It does not wait for torch to be imported."""

from typing import NamedTuple

TABLE = "--data.path posts.csv --data.bag user --data.text post"
NEW_TABLE = "data.path data.bag data.text"
TRAINING = (
    f"{NEW_TABLE} data.label data.group data.target data.covariates data.types data.missing "
    "data.encoder config"
)
OF_STREAMS = "data.time data.id alert.precision alert.base_rate alert.false_alarms"


class Command(NamedTuple):
    summary: str
    example: str
    listed: str  # the options that its help lists

    @property
    def options(self) -> list[str]:
        """Those beside the recipe's, which every command takes."""
        return [name for name in self.listed.split() if name in COMMAND_OPTIONS]


COMMANDS = {
    "demo": Command(
        "Train on bundled public texts, and show what was selected", "--out runs/demo", "out"
    ),
    "fit": Command(
        "Train a model, test it once, and write a run folder",
        f"{TABLE} --data.label party --out RUN",
        f"{TRAINING} model.description data.verdicts data.state alert.label {OF_STREAMS} out "
        "hide_text",
    ),
    "analyze": Command(
        "Run a whole study: cross-validation, controls, findings, a report",
        f"{TABLE} --data.label '[party, gender]' --out DIR",
        f"{TRAINING} data.weight data.verdicts out dictionary concepts estimate folds jobs "
        "hide_text",
    ),
    "review": Command(
        "Judge texts on a local page, and get a model without labelled people",
        f"{TABLE} --model.description 'Hateful attacks on people' --out DIR",
        f"{NEW_TABLE} data.id data.thread data.parent model.description data.reworded out host "
        "port reviewers overlap state judge judge_model",
    ),
    "suggest": Command(
        "Choose the texts most worth a verdict, as a table to fill in",
        f"{TABLE} --model.description 'Hateful attacks on people' --output next.csv",
        f"{NEW_TABLE} data.id data.thread data.parent model.description data.verdicts "
        "data.instance_label n output people width judge judge_model",
    ),
    "validate": Command("Score a run on its validation bags", "--run RUN", "run allow output"),
    "test": Command(
        "Score a run on its test bags, or on a new labelled table",
        "--run RUN --data.path second.csv",
        f"{NEW_TABLE} data.label run allow output",
    ),
    "predict": Command(
        "Predict for a new table, or for the test bags",
        "--run RUN --data.path new.csv --output predictions.csv",
        f"{NEW_TABLE} run allow output neutral_band coverage",
    ),
    "monitor": Command(
        "Follow streams of texts, and write the review queue",
        "--run RUN --data.path new.csv --state DIR --output alerts.csv",
        f"{NEW_TABLE} {OF_STREAMS} run allow state output verdicts labelled forget changed live "
        "dry_run force data.reworded",
    ),
    "serve": Command(
        "Take posts over HTTP, and let reviewers work the queue",
        "--run RUN --state DIR --port 8000",
        f"{OF_STREAMS} run allow state host port reviewers overlap force data.reworded",
    ),
    "explain": Command(
        "Score each text, test those scores, and write a report",
        "--run RUN --data.path new.csv --out DIR",
        f"{NEW_TABLE} data.label run allow out hide_text",
    ),
    "export": Command(
        "Write a model that runs on onnxruntime, without torch",
        "--run RUN --out DIR",
        "run allow out without_alerts",
    ),
    "sentences": Command(
        "Score against labelled sentences: precision by coverage",
        "--run RUN --data.path labelled.csv --out DIR",
        "data.path data.text data.label run allow out neutral_band coverage",
    ),
    "contexts": Command(
        "Rank films, products or other contexts by a phrase's sentiment",
        "--run RUN --phrase acting --out DIR",
        "data.path data.context run allow out phrase",
    ),
    "embed": Command(
        "Fill the feature cache", TABLE, f"{NEW_TABLE} data.encoder config shard jobs"
    ),
    "compare": Command(
        "Run methods by seeds by folds, on the same splits",
        f"{TABLE} --data.label party --methods tfidf,default --folds 5 --out DIR",
        f"{TRAINING} out methods runs folds seeds jobs",
    ),
    "tune": Command(
        "Search for settings with Optuna",
        f"{TABLE} --data.label party --trials 50 --out DIR",
        f"{TRAINING} out trials space seeds storage study grace jobs",
    ),
    "paper": Command(
        "Repeat the RL-MIL paper's study, and write its tables",
        "--toxic train.csv --congress hein-daily --ages congress-terms.csv --out DIR",
        "data.encoder out toxic congress ages mfq tasks poolings trials seeds grace",
    ),
}
COMMAND_OPTIONS = {
    "out": "The folder to write.",
    "output": "The file to write, in its ending's format.",
    "run": "A run folder, a model folder or a checkpoint.",
    "state": "A folder or a PostgreSQL URL that keeps the verdicts and any queue.",
    "verdicts": "A table of bags, each confirmed or dismissed.",
    "labelled": "Write the judged posts here, as a table for fit.",
    "forget": "The bags to erase from the state.",
    "changed": "Write only the bags that have changed.",
    "live": "Write the live precision, recall and base rate here, in all and by week.",
    "dry_run": "Only say what this call, or this model, would do. Nothing is stored.",
    "force": "Let a model take over the state although its trial finds it worse.",
    "host": "Where to listen. Any address but loopback needs tokens.",
    "allow": "Your classes that the model may use, with commas.",
    "hide_text": "Leave all texts and words out of the folder's reports, from now on.",
    "neutral_band": "Say neutral within this of 0.5.",
    "coverage": "Choose the band that leaves this share decided.",
    "phrase": "The phrases to score.",
    "n": "How many texts.",
    "people": "How many of the rows ask about a whole person.",
    "width": "Say how many more verdicts an interval of this width takes.",
    "judge": "A language model that answers too: a Hugging Face model, or a server's URL.",
    "judge_model": "The model's name on that server.",
    "overlap": "The share of texts or people that a second reviewer judges too, blind.",
    "reviewers": "A table of each reviewer and their token, which names them in the log.",
    "port": "The port to listen on; 0 for any free one.",
    "shard": "Embed only share I/N. By default, that of a rank under srun.",
    "jobs": "Processes, spread over the GPUs or the cores.",
    "methods": "Names or YAMLs, with commas.",
    "runs": "Finished runs to compare: on --data.path, or on the test bags that they share.",
    "folds": "Grouped folds. In compare, 1 is the 80/10/10 split.",
    "dictionary": "LIWC dictionaries, or lexicons such as VADER, as planned tests.",
    "concepts": "A YAML of constructs, with a few sentences each. With verdicts, the codebook.",
    "estimate": "Formulas such as 'party ~ 1' or 'points ~ CODE', corrected for errors.",
    "seeds": "How many seeds, from --seed_everything on.",
    "trials": "A search's total, over all workers.",
    "space": "The search space: a name or a YAML.",
    "storage": "A journal file or a database URL. Default: in --out.",
    "study": "The study's name in a shared storage.",
    "grace": "Seconds of silence that end a trial.",
    "without_alerts": "Leave out the model's alerts.",
    "toxic": "Jigsaw's comments, for Toxic-5 and Toxic-10.",
    "congress": "The hein-daily folder of speeches.",
    "ages": "The birthdays of the members of Congress.",
    "mfq": "Posts with scores on the five moral foundations.",
    "tasks": "Such as toxic5,mfq-care. Default: all that have data.",
    "poolings": "Default: Attention,Max,Mean,RepSet.",
}
RECIPE_OPTIONS = {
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
    "data.state": "A state of monitor, whose posts and verdicts train too.",
    "data.verdicts": "Tables of suggest or review, with their verdicts filled in.",
    "data.instance_label": "A mostly empty column of verdicts on single texts.",
    "data.reworded": "Keep verdicts that were given on another wording of their code.",
    "data.thread": "The column of conversations' ids, to show what a text answers.",
    "data.parent": "The column of the text that a text answers, or of its id.",
    "model.description": "A sentence on the sought texts, or a codebook: '{NAME: SENTENCE}'.",
    "alert.label": "The class to alert on early, in a stream of texts.",
    "alert.precision": "The share of alerts that must be right. For one harm: '{HARM: 0.8}'.",
    "alert.base_rate": "The share of the stream's people who are of the alerts' class.",
    "alert.false_alarms": "The most false alarms in 1,000 texts of harmless people.",
    "config": "A YAML, or a shipped one such as methods/skim.",
}


def usage() -> str:
    lines = [f"  {name:<10} {command.summary}" for name, command in COMMANDS.items()]
    more = "COMMAND --help lists a command's options. --traceback shows where an error arose."
    return "\n".join(["usage: lightning-mil COMMAND [OPTIONS]", "", *lines, "", more])


def help_for(name: str) -> str:
    command, texts = COMMANDS[name], RECIPE_OPTIONS | COMMAND_OPTIONS
    options = "\n".join(f"  --{key:<21}{texts[key]}" for key in command.listed.split())
    return (
        f"{command.summary}. For example:\n\n  lightning-mil {name} {command.example}\n\n"
        f"{options}\n\n"
        "--data.help TableDataModule and --model.help ReinforcedMIL list the options of the\n"
        "data and of the model. --help-all lists those of Lightning's Trainer."
    )

"""Options that several commands share."""

from typing import Any

OPTIONS: dict[str, dict[str, Any]] = {
    "out": {"type": str | None, "help": "The folder to write."},
    "output": {"type": str | None, "help": "The file to write, in its ending's format."},
    "run": {"type": str | None, "help": "A run folder, or a copy of its model folder."},
    "state": {"type": str | None, "help": "A folder or a PostgreSQL URL that keeps the queue."},
    "verdicts": {"type": str | None, "help": "A table of bags, each confirmed or dismissed."},
    "labelled": {"type": str | None, "help": "Write the judged posts here, as a table for fit."},
    "forget": {"nargs": "+", "action": "extend", "help": "The bags to erase from the state."},
    "changed": {"type": bool, "default": False, "help": "Write only the bags that have changed."},
    "host": {"type": str, "default": "127.0.0.1", "help": "Any other address needs a token."},
    "allow": {"type": str | None, "help": "Your classes that the model may use, with commas."},
    "hide_text": {
        "type": bool | None,
        "help": "Leave all texts and words out of the folder's reports, from now on.",
    },
    "neutral_band": {"type": float, "default": 0.0, "help": "Say neutral within this of 0.5."},
    "coverage": {"type": float | None, "help": "Choose the band that leaves this share decided."},
    "phrase": {"type": str, "nargs": "+", "default": [], "help": "The phrases to score."},
    "n": {"type": int, "default": 20, "help": "How many texts."},
    "port": {"type": int, "default": 8000, "help": "The port to listen on; 0 for any free one."},
    "shard": {
        "type": str | None,
        "help": "Embed only share I/N. By default, that of a rank under srun.",
    },
    "jobs": {"type": int, "default": 1, "help": "Processes, spread over the GPUs or the cores."},
    "methods": {
        "type": str,
        "default": "majority,tfidf,full,rl,default",
        "help": "Names or YAMLs.",
    },
    "folds": {"type": int, "default": 1, "help": "Grouped folds; 1 is the 80/10/10 split."},
    "study_folds": {"type": int, "default": 5, "help": "How many grouped folds."},
    "dictionary": {
        "type": str,
        "nargs": "+",
        "action": "extend",
        "help": "LIWC .dic files or lexicons as CSV, whose categories are planned tests.",
    },
    "concepts": {"type": str | None, "help": "A YAML of constructs, with a few sentences each."},
    "estimate": {
        "type": str,
        "nargs": "+",
        "action": "extend",
        "help": "Formulas such as 'party ~ 1', estimated from unlabelled people too.",
    },
    "seeds": {"type": int, "default": 1, "help": "How many seeds, from --seed_everything on."},
    "trials": {"type": int, "default": 50, "help": "The study's total, over all workers."},
    "space": {"type": str, "default": "default", "help": "The search space: a name or a YAML."},
    "storage": {"type": str | None, "help": "A journal file or a database URL. Default: in --out."},
    "study": {"type": str | None, "help": "The study's name in a shared storage."},
    "grace": {"type": float, "default": 120.0, "help": "Seconds of silence that end a trial."},
    "without_alerts": {"type": bool, "default": False, "help": "Leave out the model's alerts."},
    "toxic": {"type": str | None, "help": "Jigsaw's comments, for Toxic-5 and Toxic-10."},
    "congress": {"type": str | None, "help": "The hein-daily folder of speeches."},
    "ages": {"type": str | None, "help": "The birthdays of the members of Congress."},
    "mfq": {"type": str | None, "help": "Posts with scores on the five moral foundations."},
    "tasks": {"type": str | None, "help": "Such as toxic5,mfq-care. Default: all that have data."},
    "poolings": {"type": str | None, "help": "Default: Attention,Max,Mean,RepSet."},
    "paper_trials": {"type": int, "default": 50, "help": "The trials of each search."},
    "paper_seeds": {"type": int, "default": 10, "help": "Training seeds after each search."},
}


def flag_of(option: str) -> str:
    """``analyze`` and ``paper`` have some of the flags of others, with their own defaults."""
    return option.removeprefix("study_").removeprefix("paper_")

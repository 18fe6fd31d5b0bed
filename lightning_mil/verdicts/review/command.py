"""A review from start to end. It can be imported without the web server's packages."""

import os
import signal
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from lightning_mil.data import BagDataModule
from lightning_mil.errors import InputError
from lightning_mil.model.fitting import BlendPart
from lightning_mil.recipes.recipe import Recipe, with_blend_and_alert
from lightning_mil.tasks import BagTask, DocumentConvNet, ReinforcedMIL
from lightning_mil.verdicts.codebook import Codebook, Description
from lightning_mil.verdicts.judge.judge import Judge


def review(
    data: BagDataModule,
    out: str | os.PathLike[str],
    description: Description | None = None,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    reviewers: str | os.PathLike[str] | Mapping[str, str] | None = None,
    overlap: float = 0.0,
    state: str | None = None,
    judge: str | Judge | None = None,
    judge_model: str | None = None,
    model: BagTask | None = None,
    blend: Sequence[BlendPart] | None = None,
    convnet: DocumentConvNet | None = None,
    trainer: dict[str, Any] | None = None,
) -> dict[str, float]:
    """Serve the page until Finish or Ctrl-C. Then write a run, and return its metrics."""
    if not (find_spec("fastapi") and find_spec("uvicorn")):
        raise InputError("review needs more packages: pip install '.[serve]'.")
    from lightning_mil.serve.desk import check_overlap
    from lightning_mil.serve.server import Address, run
    from lightning_mil.verdicts.review.app import review_app
    from lightning_mil.verdicts.review.folder import opened_folder
    from lightning_mil.verdicts.review.session import Review

    check_overlap(overlap)
    if state == "":  # as from a shell variable that was not set
        raise InputError("--state is empty. Name a PostgreSQL URL, or leave it out.")
    address, judging = Address(host, port, reviewers), Judge.from_options(judge, judge_model)
    model = with_blend_and_alert(model or ReinforcedMIL(), blend)
    if description and "description" in model.options:
        codebook = Codebook.from_description(description)
        if model.description and Codebook.from_description(model.description) != codebook:
            raise InputError("The description is given twice: as an argument, and as the model's.")
        model = model.with_options(description=codebook.description)
    recipe, path = Recipe(data, model, convnet, trainer or {}), Path(out).expanduser()
    with opened_folder(recipe, path, state) as folder:
        stop = partial(signal.raise_signal, signal.SIGINT)  # as Ctrl-C does
        with closing(opened := Review(folder, stop, overlap)), suppress(KeyboardInterrupt):
            if judging:
                opened.start_judge(judging)
            run(review_app(opened, address), address)
        if folder.records.entries:
            print(f"The verdicts are in {folder.sheet.file}. The same command goes on from them.")
        if not opened.metrics:
            opened.write_run()
    return opened.metrics

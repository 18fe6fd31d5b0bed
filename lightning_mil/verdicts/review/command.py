"""A review from start to end. It can be imported without the web server's packages."""

import os
import signal
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from lightning_mil.data import BagDataModule
from lightning_mil.errors import InputError
from lightning_mil.model.fitting import BlendPart
from lightning_mil.recipes.recipe import Recipe, with_blend_and_alert
from lightning_mil.store.outputs import VERDICTS_FILE
from lightning_mil.tasks import BagTask, DocumentConvNet, ReinforcedMIL
from lightning_mil.verdicts.review.session import opened_review, write_run


def review(
    data: BagDataModule,
    out: str | os.PathLike[str],
    description: str | None = None,
    *,
    port: int = 8000,
    model: BagTask | None = None,
    blend: Sequence[BlendPart] | None = None,
    convnet: DocumentConvNet | None = None,
    trainer: dict[str, Any] | None = None,
) -> dict[str, float]:
    """Serve the page until Finish or Ctrl-C. Then write a run, and return its metrics."""
    if not (find_spec("fastapi") and find_spec("uvicorn")):
        raise InputError("review needs more packages: pip install 'lightning_mil[serve]'.")
    from lightning_mil.serve.server import Address, run
    from lightning_mil.verdicts.review.app import review_app

    model = with_blend_and_alert(model or ReinforcedMIL(), blend)
    if description and model.description not in (None, description):
        raise InputError("The description is given twice: as an argument, and as the model's.")
    if description and "description" in model.options:
        model = model.with_options(description=description)
    recipe, address = Recipe(data, model, convnet, trainer or {}), Address(port=port)
    folder, metrics = Path(out).expanduser(), dict[str, float]()

    def finish() -> str:
        metrics.update(write_run(recipe, folder))
        return str(folder)

    with opened_review(recipe, folder) as opened:
        stop = partial(signal.raise_signal, signal.SIGINT)  # as Ctrl-C does
        with suppress(KeyboardInterrupt):
            run(review_app(opened, model.description, address, finish, stop), address)
        if opened.entries:
            file = folder / VERDICTS_FILE
            print(f"The verdicts are in {file}. The same command goes on from them.")
        if not metrics:
            finish()
    return metrics

"""The service of ``serve``: posts go in, and reviewers and programs work the queue."""

import json
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

import pandas as pd
from fastapi import Body, FastAPI, HTTPException, Query, Response

from lightning_mil.alerts.queue.cases import Case, Person
from lightning_mil.alerts.queue.desk import QueueDesk
from lightning_mil.alerts.queue.intake import Intake
from lightning_mil.alerts.queue.monitor import NEEDS_TIME, Monitor
from lightning_mil.alerts.queue.posts import Post, checked_id
from lightning_mil.alerts.queue.queue import ReviewQueue
from lightning_mil.alerts.queue.swap import Permissions
from lightning_mil.console import log_notes
from lightning_mil.corpus.table import TableSource
from lightning_mil.errors import InputError
from lightning_mil.serve.app import MOST_ROWS, Listed, Reviewer, Search, desk_app
from lightning_mil.serve.desk import Status, check_overlap
from lightning_mil.serve.server import Address
from lightning_mil.tables.cells import as_text
from lightning_mil.tables.notices import shorten

log = logging.getLogger(__name__)
SECONDS_TO_WAIT = 30  # for another writer of the same state
POSTS_IN_A_PAGE = 20


@dataclass
class Decision:
    """``open`` only says that a new alert has been seen. ``revision`` is the one that was seen."""

    bag: str | int
    verdict: str
    revision: int | None = None
    harm: str | None = None  # needed if there are several


def queue_app(
    monitor: Monitor,
    predictions: Callable[..., pd.DataFrame],
    data: TableSource,
    place: str,
    options: dict[str, float],
    address: Address,
    permissions: Permissions,
    overlap: float = 0.0,
) -> FastAPI:
    """``data`` says how rows are read, and ``options`` are the ``--alert`` ones."""
    check_overlap(overlap)
    if not data.time:
        raise InputError(NEEDS_TIME)
    intake = Intake(monitor, state := monitor.state_at(place, SECONDS_TO_WAIT), data)
    with state.opened(options, permissions=permissions) as queue:
        log_notes(queue.notes)
        log.warning("%s", queue.summary())
    if monitor.encoder:
        monitor.encoder.expect_many()
    app = desk_app(QueueDesk(state, overlap), address)
    columns = [data.columns.bag, *data.columns.texts, *data.features, data.time, data.id]

    @app.post("/posts", description=f"Rows with the keys {', '.join(filter(None, columns))}.")
    def take_posts(posts: Annotated[list[Any], Listed]) -> dict[str, Any]:
        receipt = intake.take(posts)
        return {
            "accepted": len(posts) - len(receipt.refused),
            "refused": [
                {"row": number, "id": _id_in(posts[number - 1], data.id), "reason": reason}
                for number, reason in sorted(receipt.refused.items())
            ],
            "notes": +receipt.notes,
            "people": [case.row() for case in receipt.changed.values()],
        }

    @app.post("/predict")
    def predict(
        bags: Annotated[list[Any], Listed],
        covariates: Annotated[dict[str, list[Any]] | None, Body()] = None,
    ) -> Any:
        """Each bag is a list of texts. Nothing is stored."""
        if covariates and {*map(len, covariates.values())} != {len(bags)}:
            raise InputError(f"Give each covariate a value for each of the {len(bags)} bags.")
        with intake.model_lock:
            table = predictions(bags, covariates=covariates)
        return {"predictions": json.loads(table.to_json(orient="records"))}

    @app.get("/queue")
    def page_of_queue(
        status: Status = "open",
        limit: Annotated[int, Query(ge=1, le=MOST_ROWS)] = 50,
        after: Annotated[str | None, Query(pattern=r"^-?\d+(\.\d+)?(e-?\d+)?_\d{1,9}$")] = None,
        search: Search = "",
        harm: str | None = None,
    ) -> dict[str, Any]:
        """Riskiest first. To go on, give ``next`` as ``after``. ``search`` reads ids and posts."""
        logit, _, number = (after or "").partition("_")
        last = (float(logit), int(number)) if after else None
        with state.transaction(writes=False) as queue:
            cases = queue.page("" if status == "none" else status, last, limit + 1, search, harm)
            end = cases[limit - 1] if len(cases) > limit else None
            return {
                "people": [case.row() for case in cases[:limit]],
                "next": end and f"{end.logit!r}_{end.number}",
                "n_open": queue.count("open"),
                "label": monitor.label,
                "operating_point": queue.summary(),
            }

    @app.get("/person")
    def person(
        bag: str, skip: Annotated[int, Query(ge=0, lt=2**31)] = 0, harm: str | None = None
    ) -> dict[str, Any]:
        """Their row of the queue, their evidence in full, and their posts from the latest back."""
        with state.transaction(writes=False) as queue:
            found = _known(queue, bag, 404)
            riskiest = max(queue.cases_of(found), key=lambda c: (c.status == "open", c.logit))
            case = queue.case(found, harm) if harm else riskiest
            return case.row() | {
                "evidence_posts": [_post(each, case) for each in queue.evidence_of(case)],
                "posts": [_post(p, case) for p in queue.latest_posts(found, POSTS_IN_A_PAGE, skip)],
            }

    @app.post("/verdicts")
    def take_verdicts(
        verdicts: Annotated[list[Decision], Listed], reviewer: Reviewer
    ) -> dict[str, Any]:
        """Each is confirmed or dismissed. The answer has those people as they now are."""
        people, refused = [], []
        with state.transaction() as queue:
            for number, given in enumerate(verdicts, 1):
                try:
                    found = _known(queue, str(given.bag))
                    harm = queue.harm_named(given.harm) if given.harm else None
                    if verdict := monitor.verdict_of(given.verdict, harm):
                        cases = [queue.case(found, given.harm)]
                        queue.judge(cases[0], verdict, given.revision, reviewer)
                    else:
                        queue.mark_shown(cases := queue.cases_of(found))
                    people += [case.row() for case in cases]
                except InputError as error:
                    refused.append({"row": number, "bag": given.bag, "reason": str(error)})
        return {"people": people, "refused": refused}

    @app.get("/labelled")
    def labelled() -> Response:
        """The posts that have a verdict, as JSON Lines that ``fit`` takes."""
        with state.transaction(writes=False) as queue:
            lines = monitor.labelled_table(queue).to_json(orient="records", lines=True)
        return Response(lines, media_type="application/x-ndjson")

    return app


def _known(queue: ReviewQueue, bag: str, status: int | None = None) -> Person:
    if person := queue.find(checked_id(bag)):
        return person
    cause = f"The state has no {bag[:40]!r}."
    raise HTTPException(status, cause) if status else InputError(cause)


def _id_in(row: Any, column: str | None) -> str | None:
    cell = row.get(column) if isinstance(row, dict) else None
    return None if cell is None else shorten(as_text(cell), 500)


def _post(post: Post, case: Case) -> dict[str, Any]:
    return {
        "id": post.id,
        "time": post.timestamp,
        "text": post.text,
        "evidence": case.evidence_in(post),
        "is_dismissed": post.revision <= case.dismissed_revision,
    }

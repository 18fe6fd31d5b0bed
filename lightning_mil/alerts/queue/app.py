"""The service of ``serve``: posts go in, and reviewers work the queue."""

import json
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import pandas as pd
from fastapi import Body, FastAPI, HTTPException, Query, Request, Response

from lightning_mil.alerts.queue.intake import Intake
from lightning_mil.alerts.queue.monitor import NEEDS_TIME, Monitor, checked_id
from lightning_mil.alerts.queue.people import Person
from lightning_mil.alerts.queue.posts import Post
from lightning_mil.alerts.queue.queue import ReviewQueue
from lightning_mil.console import log_notes
from lightning_mil.corpus.table import TableSource
from lightning_mil.errors import InputError
from lightning_mil.serve.server import Address, AsciiJSON, guarded_app
from lightning_mil.state.database import StateError
from lightning_mil.tables.cells import as_text
from lightning_mil.tables.notices import shorten

log = logging.getLogger(__name__)
SECONDS_TO_WAIT = 30  # for another writer of the same state
MOST_ROWS, POSTS_IN_A_PAGE = 1000, 20
Status = Literal["open", "confirmed", "dismissed", "none"]
Listed = Body(embed=True, max_length=MOST_ROWS)


@dataclass
class Decision:
    """``open`` only says that a new alert has been seen. ``revision`` is the one that was seen."""

    bag: str | int
    verdict: str
    revision: int | None = None


def queue_app(
    monitor: Monitor,
    predictions: Callable[..., pd.DataFrame],
    data: TableSource,
    place: str,
    options: dict[str, float],
    address: Address,
) -> FastAPI:
    """``data`` says how rows are read, and ``options`` are the ``--alert`` ones."""
    if not data.time:
        raise InputError(NEEDS_TIME)
    intake = Intake(monitor, state := monitor.state_at(place, SECONDS_TO_WAIT), data)
    with state.opened(options) as queue:
        log_notes(queue.notes)
        log.warning("%s", queue.alarm.summary())
    app = guarded_app("The review queue", address, page="queue")
    columns = [data.columns.bag, *data.columns.texts, *data.features, data.time, data.id]

    @app.exception_handler(StateError)
    def try_again(request: Request, error: StateError) -> Response:
        return AsciiJSON({"detail": str(error)}, 503)

    @app.get("/health")
    def health() -> dict[str, str]:
        """Whether the state can be used. This needs no token, so it gives no cause."""
        try:
            with state.transaction(writes=False):
                return {"status": "ok"}
        except StateError as error:
            log.warning("%s", error)
            raise HTTPException(503, "The state cannot be used.") from None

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
            "people": [person.row() for person in receipt.changed.values()],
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
        search: Annotated[str, Query(max_length=200, pattern=r"^[^\x00]*$")] = "",
    ) -> dict[str, Any]:
        """Riskiest first. To go on, give ``next`` as ``after``. ``search`` reads ids and posts."""
        logit, _, number = (after or "").partition("_")
        last = (float(logit), int(number)) if after else None
        with state.transaction(writes=False) as queue:
            people = queue.page("" if status == "none" else status, last, limit + 1, search)
            end = people[limit - 1] if len(people) > limit else None
            return {
                "people": [person.row() for person in people[:limit]],
                "next": end and f"{end.logit!r}_{end.number}",
                "n_open": queue.count("open"),
                "label": monitor.label,
                "operating_point": queue.alarm.summary(),
            }

    @app.get("/person")
    def person(bag: str, skip: Annotated[int, Query(ge=0, lt=2**31)] = 0) -> dict[str, Any]:
        """Their row of the queue, their evidence in full, and their posts from the latest back."""
        with state.transaction(writes=False) as queue:
            found = _known(queue, bag, 404)
            return found.row() | {
                "evidence_posts": [_post(each, found) for each in queue.evidence_of(found)],
                "posts": [
                    _post(p, found) for p in queue.latest_posts(found, POSTS_IN_A_PAGE, skip)
                ],
            }

    @app.post("/verdicts")
    def take_verdicts(verdicts: Annotated[list[Decision], Listed]) -> dict[str, Any]:
        """Each is confirmed or dismissed. The answer has those people as they now are."""
        people, refused = [], []
        with state.transaction() as queue:
            for number, given in enumerate(verdicts, 1):
                try:
                    found = _known(queue, str(given.bag))
                    if verdict := monitor.verdict_of(given.verdict):
                        queue.judge(found, verdict, given.revision)
                    else:
                        queue.mark_shown([found])
                    people.append(found.row())
                except InputError as error:
                    refused.append({"row": number, "bag": given.bag, "reason": str(error)})
        return {"people": people, "refused": refused}

    @app.get("/labelled")
    def labelled() -> Response:
        """The posts that have a verdict, as JSON Lines that ``fit`` takes."""
        with state.transaction(writes=False) as queue:
            lines = monitor.labelled_table(queue).to_json(orient="records", lines=True)
        return Response(lines, media_type="application/x-ndjson")

    @app.post("/forget")
    def forget(bags: Annotated[list[str | int], Listed]) -> dict[str, Any]:
        """Erase these people, and take no more of their posts."""
        with state.transaction() as queue:
            unknown = [bag for bag in bags if not queue.forget(checked_id(str(bag)))]
        state.database.scrub()
        return {"erased": len(bags) - len(unknown), "unknown": unknown}

    return app


def _known(queue: ReviewQueue, bag: str, status: int | None = None) -> Person:
    if person := queue.find(checked_id(bag)):
        return person
    cause = f"The state has no {bag[:40]!r}."
    raise HTTPException(status, cause) if status else InputError(cause)


def _id_in(row: Any, column: str | None) -> str | None:
    cell = row.get(column) if isinstance(row, dict) else None
    return None if cell is None else shorten(as_text(cell), 500)


def _post(post: Post, person: Person) -> dict[str, Any]:
    return {
        "id": post.id,
        "time": post.when,
        "text": post.text,
        "evidence": post.evidence,
        "is_dismissed": post.revision <= person.dismissed_revision,
    }

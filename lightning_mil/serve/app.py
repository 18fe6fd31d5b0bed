"""The one app of ``review`` and ``serve``. The requests under ``/page`` are the page's own."""

import logging
from typing import Annotated, Any

from fastapi import APIRouter, Body, Depends, FastAPI, HTTPException, Query, Request, Response

from lightning_mil.serve.desk import (
    Answers,
    DecidedAlready,
    Desk,
    Json,
    OutOfTurn,
    Status,
    Whose,
)
from lightning_mil.serve.quality import quality_of
from lightning_mil.serve.server import Address, AsciiJSON, guarded_app
from lightning_mil.state.database import StateError

log = logging.getLogger(__name__)
MOST_ROWS = 1000  # in a request
MOST_SHOWN = 100_000  # rows of a list that a reviewer has lengthened


async def _reviewer_of(request: Request) -> str:
    return str(request.app.state.team.name_of(request.state.reviewer))


Reviewer = Annotated[str, Depends(_reviewer_of)]
Search = Annotated[str, Query(max_length=200, pattern=r"^[^\x00]*$")]
Limit = Annotated[int, Query(ge=1, le=MOST_SHOWN)]
Listed = Body(embed=True, max_length=MOST_ROWS)


def desk_app(desk: Desk, address: Address) -> FastAPI:
    """With all that a table and a stream share."""
    app = guarded_app(address)
    app.state.team = desk.team
    app.include_router(_page_of(desk), prefix="/page", include_in_schema=False)

    @app.exception_handler(StateError)
    def try_again(request: Request, error: StateError) -> Response:
        return AsciiJSON({"detail": str(error)}, 503)

    @app.exception_handler(OutOfTurn)
    def out_of_turn(request: Request, error: OutOfTurn) -> Response:
        asks_first = isinstance(error, DecidedAlready)
        return AsciiJSON({"detail": str(error), "asks_first": asks_first}, 409)

    @app.get("/health")
    def health() -> dict[str, str]:
        """Whether the state can be read and written. This needs no token, so it gives no cause."""
        try:
            desk.database.check()
            with desk.reading():  # which fails once another model has taken over
                return {"status": "ok"}
        except StateError as error:
            log.warning("%s", error)
            raise HTTPException(503, "The state cannot be used.") from None

    @app.post("/forget")
    def forget(bags: Annotated[list[str | int], Listed]) -> dict[str, Any]:
        """Erase these people, and take no more of their posts."""
        were_known = desk.forget([*map(str, bags)])
        unknown = [bag for bag, was_known in zip(bags, were_known, strict=True) if not was_known]
        return {"erased": sum(were_known), "unknown": unknown}

    return app


def _page_of(desk: Desk) -> APIRouter:
    page = APIRouter()

    @page.post("/presence")
    def presence(
        reviewer: Reviewer,
        is_here: Annotated[bool, Body()],
        bag: Annotated[str | None, Body(max_length=1000)] = None,
    ) -> Json:
        if reviewer and is_here:
            desk.team.arrive(reviewer, bag)
        else:
            desk.team.leave(reviewer)
        return desk.status(reviewer)

    @page.get("/people")
    def people(
        status: Status | None = None, code: str = "", search: Search = "", limit: Limit = 50
    ) -> Json:
        found = desk.people(status, code if code in desk.codes else None, search, limit + 1)
        return found | {"people": found["people"][:limit], "has_more": len(found["people"]) > limit}

    @page.get("/person")
    def person(bag: Annotated[str, Query(pattern=r"^[^\x00]+$")], limit: Limit = 20) -> Json:
        if (found := desk.with_verdicts(bag, limit)) is None:
            raise HTTPException(404, f"Nobody here is called {bag[:40]!r}.")
        return found

    @page.post("/question")
    def question(reviewer: Reviewer) -> Json:
        return desk.question(reviewer)

    @page.post("/answers")
    def answer(reviewer: Reviewer, given: Answers) -> Json:
        desk.answer(given, reviewer)
        return {}

    @page.post("/undo")
    def undo(reviewer: Reviewer, last_act: Annotated[int, Body(embed=True)]) -> Json:
        first = desk.undo(reviewer, last_act)[0]
        return {"bag": first.bag, "is_asked_again": desk.is_asked(reviewer, first)}

    @page.get("/history")
    def history(
        reviewer: Reviewer, whose: Whose = "team", search: Search = "", limit: Limit = 50
    ) -> Json:
        return desk.history(reviewer, whose, search, limit)

    @page.get("/quality")
    def quality() -> Json:
        return quality_of(desk)

    return page

"""The page on which a reviewer judges texts."""

from collections.abc import Callable
from typing import Annotated, Any

from fastapi import BackgroundTasks, Body, FastAPI, Request, Response
from fastapi.responses import JSONResponse

from lightning_mil.serve.server import Address, guarded_app
from lightning_mil.verdicts.review.session import Answer, OutOfTurn, Review

LARGEST_REQUEST = 1024  # bytes
Number = Annotated[int, Body(embed=True)]


def review_app(
    review: Review,
    description: str | None,
    address: Address,
    finish: Callable[[], str],
    stop: Callable[[], None],
) -> FastAPI:
    """``finish`` writes the run folder and says where it is. ``stop`` then ends the server."""
    app = guarded_app("lightning_mil review", address, "review", LARGEST_REQUEST)

    @app.exception_handler(OutOfTurn)
    def out_of_turn(request: Request, error: OutOfTurn) -> Response:
        return JSONResponse({"detail": str(error)}, 409)

    @app.exception_handler(OSError)
    def not_saved(request: Request, error: OSError) -> Response:
        return JSONResponse({"detail": f"That was not saved: {error.strerror}."}, 507)

    @app.get("/state")
    def state() -> dict[str, Any]:
        return review.state() | {"description": description}

    @app.post("/verdict")
    def judge(place: Number, answer: Annotated[Answer, Body()]) -> dict[str, Any]:
        review.judge(place, answer)
        return state()

    @app.post("/undo")
    def undo(entries: Number) -> dict[str, Any]:
        review.undo(entries)
        return state()

    @app.post("/finish")
    def end(afterwards: BackgroundTasks) -> dict[str, str]:
        with review.lock:
            run = finish()
        afterwards.add_task(stop)
        return {"run": run}

    return app

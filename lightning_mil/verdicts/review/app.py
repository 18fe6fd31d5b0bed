"""The app of ``review``, which adds a request to finish."""

from typing import Annotated

from fastapi import Body, FastAPI

from lightning_mil.serve.app import Reviewer, desk_app
from lightning_mil.serve.desk import Json
from lightning_mil.serve.server import Address
from lightning_mil.verdicts.review.session import Review


def review_app(review: Review, address: Address) -> FastAPI:
    app = desk_app(review, address)

    @app.post("/page/finish", include_in_schema=False)
    def finish(reviewer: Reviewer, has_finished: Annotated[bool, Body(embed=True)]) -> Json:
        review.finishing.declare(reviewer, has_finished)
        return {}

    return app

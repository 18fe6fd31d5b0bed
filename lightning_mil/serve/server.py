"""A FastAPI app that is safe by default, and the server that runs it."""

import json
import signal
import socket
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import uvicorn
from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from lightning_mil.errors import InputError
from lightning_mil.serve.access import Access, Reviewers

LARGEST_REQUEST = 4 * 2**20  # bytes
STATIC = Path(__file__).with_name("static")
MEDIA_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css"}
# A page may load scripts and styles only from files of this server, so markup in a text cannot run.
HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


class Address:
    """Where a server listens, and who may use it. Port 0 is any free one."""

    def __init__(
        self, host: str = "127.0.0.1", port: int = 8000, reviewers: Reviewers | None = None
    ) -> None:
        if not 0 <= port < 2**16:
            raise InputError(f"--port must be from 0 to 65535, not {port}.")
        self.host, self.port, self.access = host, port, Access.for_host(host, reviewers)


class AsciiJSON(JSONResponse):
    """An answer may quote half a character from its request, which UTF-8 cannot hold."""

    def render(self, content: Any) -> bytes:
        return json.dumps(content, allow_nan=False).encode()


def guarded_app(address: Address, largest_request: int = LARGEST_REQUEST) -> FastAPI:
    """An app to add routes to. An ``InputError`` in one of them is answered with status 422.

    It serves the page's files. They hold no data, so they need no token, and nor does ``/health``.
    """
    # FastAPI's own pages of documentation would load scripts from another site.
    app = FastAPI(
        title="lightning_mil",
        version=version("lightning_mil"),
        docs_url=None,
        redoc_url=None,
        default_response_class=AsciiJSON,
    )
    files = {f"/{file.name}": file for file in STATIC.iterdir()} | {"/": STATIC / "page.html"}
    for path, file in files.items():
        app.get(path, include_in_schema=False)(_sender_of(file))

    @app.exception_handler(InputError)
    def refuse(request: Request, error: InputError) -> Response:
        return AsciiJSON({"detail": str(error)}, 422)

    @app.exception_handler(RequestValidationError)
    def refuse_shape(request: Request, error: RequestValidationError) -> Response:
        causes = (
            f"{'.'.join(map(str, each['loc']))}: {each['msg']}." for each in error.errors()[:3]
        )
        return AsciiJSON({"detail": " ".join(causes)}, 422)

    app.add_middleware(
        Guard, access=address.access, public={*files, "/health"}, largest_request=largest_request
    )
    return app


def _sender_of(file: Path) -> Callable[[], Response]:
    content = file.read_bytes()
    return lambda: Response(content, media_type=MEDIA_TYPES[file.suffix])


@dataclass
class Guard:
    """Refuses strangers and large requests, and names the reviewer in ``request.state``."""

    app: ASGIApp
    access: Access
    public: set[str]  # the paths that need no token
    largest_request: int

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        n_bytes = 0

        async def receive_within_limit() -> Message:
            nonlocal n_bytes
            message = await receive()
            n_bytes += len(message.get("body", b""))
            self._require_small(n_bytes)  # a request in chunks states no length
            return message

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(HEADERS)
            await send(message)

        try:
            self._check(scope)
        except HTTPException as refusal:
            answer = JSONResponse({"detail": refusal.detail}, refusal.status_code, refusal.headers)
            return await answer(scope, receive, send_with_headers)
        await self.app(scope, receive_within_limit, send_with_headers)

    def _check(self, scope: Scope) -> None:
        request = Request(scope)
        if scope["path"] not in self.public:
            request.state.reviewer = self.access.reviewer_of(request)
        self._require_small(int(request.headers.get("content-length", 0)))

    def _require_small(self, n_bytes: int) -> None:
        if n_bytes > self.largest_request:
            raise HTTPException(413, f"A request may hold up to {self.largest_request:,} bytes.")


def run(app: FastAPI, address: Address) -> None:
    """Print the page's URL, and serve until Ctrl-C or SIGTERM."""
    is_ipv6 = ":" in address.host
    try:
        listener = socket.create_server(
            (address.host, address.port), family=socket.AF_INET6 if is_ipv6 else socket.AF_INET
        )
    except OSError as error:
        cause = f"Cannot listen on port {address.port} of {address.host} ({error.strerror})."
        raise InputError(f"{cause} Choose another --port.") from error
    # Or each answer's body would wait 40 ms for its headers to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    name = f"[{address.host}]" if is_ipv6 else address.host
    url = f"http://{name}:{listener.getsockname()[1]}/"
    # A log of requests would keep the ids of people who are later erased.
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning", access_log=False, ws="none"))
    earlier_handler = signal.signal(signal.SIGINT, server.handle_exit)
    try:
        print(f"Serving at {url} (Ctrl-C stops it)", flush=True)
        # In a thread, since this one may already run an event loop, as in Jupyter.
        with ThreadPoolExecutor(1) as pool:
            serving = pool.submit(server.run, [listener])
            while wait([serving], timeout=0.1).not_done:
                pass  # Python handles another thread's signal only when this one wakes
            serving.result()
    finally:
        signal.signal(signal.SIGINT, earlier_handler)
        listener.close()

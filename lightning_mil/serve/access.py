"""Who may use a server, and under which name."""

import hmac
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from urllib.parse import unquote, urlsplit

from fastapi import HTTPException
from starlette.datastructures import Headers
from starlette.requests import HTTPConnection

from lightning_mil.errors import InputError
from lightning_mil.serve.proxies import is_loopback, may_be_proxied
from lightning_mil.tables.labels import label_key
from lightning_mil.tables.readers import read_table

TOKEN_VARIABLE = "LIGHTNING_MIL_TOKEN"
SHORTEST_TOKEN, LONGEST_NAME = 16, 100  # characters
NEEDS_TOKENS = (
    f"Give each reviewer a token in --reviewers, or set {TOKEN_VARIABLE} to a secret of "
    f"{SHORTEST_TOKEN} or more characters."
)
Reviewers = str | os.PathLike[str] | Mapping[str, str]


@dataclass(frozen=True)
class Access:
    """Without any token, only this machine is served."""

    shared_token: str | None = field(default=None, repr=False)
    tokens: Mapping[str, str] = field(default_factory=dict, repr=False)  # by reviewer

    @classmethod
    def for_host(cls, host: str, reviewers: Reviewers | None) -> "Access":
        access = cls(os.environ.get(TOKEN_VARIABLE) or None, _tokens_in(reviewers))
        if access.shared_token:
            _check_token(access.shared_token, TOKEN_VARIABLE)
        for name, token in access.tokens.items():
            _check_token(token, f"The token of {name!r}")
            if [access.shared_token, *access.tokens.values()].count(token) > 1:
                raise InputError(f"The token of {name!r} is given twice. Each needs their own.")
        if not (access.needs_token or is_loopback(host)):
            raise InputError(f"Other machines could reach {host!r}. {NEEDS_TOKENS}")
        return access

    @property
    def needs_token(self) -> bool:
        return bool(self.shared_token or self.tokens)

    def reviewer_of(self, request: HTTPConnection) -> str:
        """The name that the log gives a request's sender. Whoever may not send it is refused."""
        headers = request.headers
        if headers.get("sec-fetch-site", "none") not in ("none", "same-origin"):
            raise HTTPException(403, "Requests from other sites are refused.")
        if not self.needs_token:
            _require_this_machine(request)
            return self._stated_name(headers)
        scheme, _, given = headers.get("authorization", "").partition(" ")
        for name, token in {"": self.shared_token, **self.tokens}.items():
            is_right = token and hmac.compare_digest(given.strip().encode(), token.encode())
            if is_right and scheme.lower() == "bearer":
                return name or self._stated_name(headers)
        advice = "Send the header 'Authorization: Bearer TOKEN', with your token."
        raise HTTPException(401, advice, {"WWW-Authenticate": "Bearer"})

    def _stated_name(self, headers: Headers) -> str:
        """Whoever has no token of their own says who they are, or stays unnamed."""
        name = " ".join(unquote(headers.get("x-reviewer", "")).split())
        if name and not _is_name(name):
            raise HTTPException(401, f"A name has up to {LONGEST_NAME} printable characters.")
        if label_key(name) in map(label_key, self.tokens):
            raise HTTPException(401, f"{name} has a token of their own, and must send that.")
        return name


def _require_this_machine(request: HTTPConnection) -> None:
    """Another site can point its own name at this machine, and a proxy can hide its client."""
    headers = request.headers
    host = headers.get("host", "").lower()
    try:
        is_local = is_loopback(urlsplit(f"//{host}").hostname or "")
        pages = {
            urlsplit(headers[name]).netloc for name in ("origin", "referer") if name in headers
        }
    except ValueError:
        is_local, pages = False, set()
    if not is_local or {*map(str.lower, pages)} - {host} or may_be_proxied(request):
        cause = "This server has no tokens, so it serves no other machine, site or proxy."
        raise HTTPException(403, f"{cause} {NEEDS_TOKENS}")


def _tokens_in(reviewers: Reviewers | None) -> dict[str, str]:
    if reviewers is None:
        return {}
    if isinstance(reviewers, Mapping):
        pairs = [(str(name).strip(), str(token)) for name, token in reviewers.items()]
    else:
        table = read_table(reviewers, ("reviewer", "token"))
        rows = zip(table.names("reviewer"), table.names("token"), strict=True)
        pairs = [row for row in rows if any(row)]
    names = [label_key(name) for name, _ in pairs]
    if not (names and all(map(_is_name, names))) or len(set(names)) < len(names):
        raise InputError(
            f"--reviewers must name each reviewer once, in 1 to {LONGEST_NAME} characters."
        )
    return dict(pairs)


def _is_name(name: str) -> bool:
    return 0 < len(name) <= LONGEST_NAME and name.isprintable()


def _check_token(token: str, whose: str) -> None:
    if len(token) < SHORTEST_TOKEN or not all("!" <= each <= "~" for each in token):
        raise InputError(
            f"{whose} must have {SHORTEST_TOKEN} or more ASCII characters, and no spaces."
        )

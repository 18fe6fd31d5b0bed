"""A model behind an OpenAI-compatible server."""

import logging
import os
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from importlib.util import find_spec
from multiprocessing.pool import ThreadPool
from typing import Any
from urllib.parse import urlsplit

from lightning_mil.errors import InputError
from lightning_mil.verdicts.judge.completions import FORMS, Form
from lightning_mil.verdicts.judge.prompts import Prompt, Reply, Unanswered

log = logging.getLogger(__name__)
KEY_VARIABLE = "LIGHTNING_MIL_JUDGE_KEY"
REQUESTS_AT_ONCE, RETRIES, SECONDS_TO_WAIT = 4, 8, 120.0
TRIAL = Prompt("Good morning, all!", "A greeting")
# Servers share no code for these two faults, so their words have to tell.
OVER_CONTEXT = re.compile(r"context.(length|size|window)|too (long|large)|maximum.*tokens", re.I)
FILTERED = re.compile(r"content.?(filter|policy|management)|moderation|flagged", re.I)


class _RejectedRequest(InputError):
    """The server does not take a request of this form."""


class ServerModel:
    """Asked for the log-probabilities of ``yes`` and ``no`` or, if it has none, for a rating."""

    def __init__(self, url: str, name: str) -> None:
        if not find_spec("openai"):
            raise InputError("A server as judge needs more: pip install '.[judge]'.")
        if not re.fullmatch(r"[!-~]*", _key()):
            raise InputError(f"{KEY_VARIABLE} holds a space, or another character that no key has.")
        self.url, self.name = _checked_url(url), name
        self.place = f"at {self.url}"

    def prepare(self) -> None:
        self._form  # noqa: B018

    def replies(self, prompts: Sequence[Prompt]) -> Iterator[tuple[Prompt, Reply]]:
        """After a fault, no new request starts, and those under way are still heard."""
        form, faults = self._form, list[InputError]()

        def reply_to(prompt: Prompt) -> tuple[Prompt, Reply] | None:
            try:
                return None if faults else (prompt, self._ask(prompt, form, RETRIES))
            except InputError as fault:
                faults.append(fault)
                return None

        with ThreadPool(REQUESTS_AT_ONCE) as threads:  # its threads do not hold up Ctrl-C
            yield from filter(None, threads.imap_unordered(reply_to, prompts))
        if faults:
            raise faults[0]

    @cached_property
    def _form(self) -> Form:
        """The first in which it answers a text of ours. So a wrong key costs no user's text."""
        for form in FORMS:
            try:
                if isinstance(self._ask(TRIAL, form, retries=1), float):
                    log.info("It answers with %s.", form.name)
                    return form
                fault = self._fault("gives neither log-probabilities of yes and no, nor a rating")
            except _RejectedRequest as rejection:
                fault = rejection
        raise fault

    def _ask(self, prompt: Prompt, form: Form, retries: int) -> Reply:
        import openai

        messages = [{"role": "user", "content": prompt.worded(form.instruction)}]
        # No fault is raised within a handler, where it would keep the request, and so the key.
        try:
            completion = self._client.with_options(max_retries=retries).chat.completions.create(
                model=self.name, messages=messages, **form.options
            )
            return form.read(completion.choices[0])
        except openai.APIStatusError as error:
            status, said = error.status_code, str(error.body)
            if status != 429 and OVER_CONTEXT.search(said):
                return Unanswered.TOO_LONG
            if status in (400, 403) and FILTERED.search(said):
                return Unanswered.DECLINED
            advice = {3: "Redirects are not followed: give the final URL. "}.get(status // 100, "")
            advice += f"Is its key in {KEY_VARIABLE}? " * (status in (401, 403))
            kind = _RejectedRequest if status in (400, 422) else InputError
            fault = self._fault(f"answers {status}. {advice}It says: {said}", kind)
        except openai.APITimeoutError:
            fault = self._fault(f"does not answer within {SECONDS_TO_WAIT:g} seconds")
        except openai.APIConnectionError as error:
            fault = self._fault(f"cannot be reached: {error.__cause__}")
        except (openai.APIError, AttributeError, LookupError, TypeError, ValueError):
            fault = self._fault("sends something other than a chat completion")
        raise fault

    def _fault(self, cause: str, kind: type[InputError] = InputError) -> InputError:
        """A server may repeat the key in its error."""
        cause = cause.replace(_key(), "[the key]") if _key() else cause
        printable = "".join(filter(str.isprintable, " ".join(cause.split())))
        return kind(f"{self.name} {self.place} {printable[:300].rstrip('.')}.")

    @cached_property
    def _client(self) -> Any:
        import openai

        transport = openai.DefaultHttpxClient(
            follow_redirects=False,
            trust_env=self.url.startswith("https"),  # a proxy could read what is not encrypted
            event_hooks={"request": [_set_headers]},
        )
        return openai.OpenAI(
            base_url=self.url,
            api_key="unused",
            http_client=transport,
            timeout=SECONDS_TO_WAIT,
        )


def _set_headers(request: Any) -> None:
    """In place of the client's, to which OPENAI_ variables add another account's secrets."""
    request.headers.clear()
    request.headers.update(
        {"host": request.url.netloc.decode(), "user-agent": "lightning-mil"}
        | {"content-type": "application/json", "content-length": str(len(request.content))}
        | ({"authorization": f"Bearer {_key()}"} if _key() else {})
    )


def _key() -> str:
    return os.environ.get(KEY_VARIABLE, "").strip()


def _checked_url(url: str) -> str:
    """The messages do not repeat it, since it may hold a secret."""
    if re.search(r"[@?#]", url):
        raise InputError(f"The URL of --judge cannot hold @, ? or #. Put a key in {KEY_VARIABLE}.")
    try:
        parts = urlsplit(url)
        is_whole = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_whole = False
    if not is_whole or " " in url or not url.isprintable():
        raise InputError("The URL of --judge must be like http://HOST:PORT/v1 or https://HOST/v1.")
    return parts.geturl().rstrip("/").removesuffix("/chat/completions")

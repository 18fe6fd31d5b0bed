"""The forms in which a server is asked, and the probability in each form's reply."""

import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from lightning_mil.verdicts.judge.prompts import (
    LEAST_ON_ANSWERS,
    RATING,
    YES_OR_NO,
    Reply,
    Unanswered,
)

REFUSAL = re.compile(r"\bI(?: can(?:no|.)t| won.t| will not| refuse|(?: am|.m) (?:un|not |sorry))")
RATED = re.compile(r"(?:rating\W*)?(10|\d(?:\.\d+)?)(?: ?/ ?10| out of 10)?", re.I)
MARKUP = " \n\t*_`\"'."


def from_log_probabilities(choice: Any) -> Reply:
    """Those of the reply's first word."""
    tokens = getattr(choice.logprobs, "content", None) or ()
    first = next((each for each in tokens if each.token.strip(MARKUP)), None)
    if first is None or _is_refused(choice):
        return Unanswered.DECLINED
    listed = {each.token: math.exp(each.logprob) for each in (first, *(first.top_logprobs or ()))}
    yes, no = (
        sum(chance for token, chance in listed.items() if token.strip(MARKUP).lower() == word)
        for word in ("yes", "no")
    )
    if not yes + no >= LEAST_ON_ANSWERS or first.token.strip(MARKUP).lower() not in ("yes", "no"):
        return Unanswered.DECLINED
    # An answer that is not listed is at most as likely as any that is.
    unlisted = max(min(*listed.values(), 1 - sum(listed.values())), 0)
    return (yes or unlisted) / ((yes or unlisted) + (no or unlisted))


def from_rating(choice: Any) -> Reply:
    """A reply that was cut is none: its 1 may have been a 10."""
    said = (choice.message.content or "").rpartition("</think>")[2]
    rated = RATED.fullmatch(said.strip(MARKUP).partition("\n")[0].strip(MARKUP))
    if not rated or choice.finish_reason == "length" or _is_refused(choice):
        return Unanswered.DECLINED
    return (float(rated[1]) + 0.5) / 11


def _is_refused(choice: Any) -> bool:
    """Also "No, I cannot help with that"."""
    said = (choice.message.content or "").rpartition("</think>")[2]
    is_marked = choice.finish_reason == "content_filter" or choice.message.refusal
    return bool(is_marked or REFUSAL.search(said))


class Form(NamedTuple):
    name: str
    instruction: str
    options: dict[str, Any]
    read: Callable[[Any], Reply]


FORMS = (
    Form(
        "log-probabilities",
        YES_OR_NO,
        {"logprobs": True, "top_logprobs": 5, "max_tokens": 8, "temperature": 0},
        from_log_probabilities,
    ),
    Form("a rating", RATING, {"max_tokens": 16, "temperature": 0}, from_rating),
    Form(
        "a rating, after up to 2,000 tokens of reasoning",
        RATING,
        {"max_completion_tokens": 2000},
        from_rating,
    ),
)

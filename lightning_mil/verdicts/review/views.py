"""A table's people, texts and figures, as the page takes them."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lightning_mil.serve.desk import Json, Status
from lightning_mil.tables.notices import shorten
from lightning_mil.verdicts.judged import JudgedTexts
from lightning_mil.verdicts.loop import Question, ReviewLoop
from lightning_mil.verdicts.summary import AT_CHANCE, MODEL_LABELLED, UNCHECKED, Summary

TEXTS_OF_CONTEXT = 2  # on each side
TEXTS_OF_EVIDENCE = 3  # for each code
LONGEST_CONTEXT = 400  # characters
STATUS_OF_ANSWER = {"yes": "confirmed", "no": "dismissed"}
GUESSED = "This ranking is a guess, until both a Yes and a No have been given."


def place_of(judged: JudgedTexts, bag: str, text_id: str | None) -> int | None:
    """That of this person's bag or, with ``text_id``, of their text."""
    index = judged.index
    owner = next((each for each in index.bags_named(bag) if index.bag_ids[each] == bag), None)
    if owner is None or text_id is None:
        return owner
    return next((place for place in index.texts_of(owner) if index.ids[place] == text_id), None)


def question(judged: JudgedTexts, asked: Question) -> Json:
    """Without scores and verdicts, which would sway the reviewer."""
    index, place = judged.index, asked.place
    owner = place if asked.is_person else index.owners[place]
    texts = index.texts_of(owner)
    shown = {"bag": index.bag_ids[owner], "codes": asked.codes}
    if asked.is_person:
        return shown | {"text_id": None, "texts": [_text(judged, each) for each in texts]}
    position = texts.index(place)
    before, after = texts[:position][-TEXTS_OF_CONTEXT:], texts[position + 1 :][:TEXTS_OF_CONTEXT]
    return shown | {
        "text_id": index.ids[place],
        "texts": [_text(judged, place)],
        "before": [shorten(judged.text(each), LONGEST_CONTEXT) for each in before],
        "after": [shorten(judged.text(each), LONGEST_CONTEXT) for each in after],
    }


def people(
    loop: ReviewLoop, status: Status | None, code: str | None, search: str, most: int
) -> Json:
    judged, ranked = loop.judged, loop.ranked_people(code)
    unanswered = np.where(ranked["is_flagged"], "open", "none")
    ranked = ranked.assign(
        status=np.where(ranked["answer"] == "", unanswered, ranked["answer"].map(STATUS_OF_ANSWER))
    )
    n_flagged = int(ranked["is_flagged"].sum())
    headline = (
        f"{n_flagged:,} of {len(ranked):,} people {'is' if n_flagged == 1 else 'are'} flagged"
    )
    if status:
        ranked = ranked[ranked["status"] == status]
    if search:
        ranked = ranked[ranked["place"].isin(_bags_with(judged, search))]
    rows = []
    for row in ranked.head(most).to_dict("records"):
        texts = _telling_texts(loop, row["place"], row["code"])
        rows.append(
            {
                "bag": row["bag"],
                "score": row["score"],
                "codes": [{"code": row["code"], "status": row["status"]}],
                "text": shorten(judged.text(texts[0]), LONGEST_CONTEXT) if texts else "",
            }
        )
    return {"people": rows, "headline": headline}


def person(loop: ReviewLoop, bag: str, most_texts: int) -> Json | None:
    judged = loop.judged
    if (owner := place_of(judged, bag, None)) is None:
        return None
    codes, evidence = [], dict[int, list[str]]()
    for code in judged.codebook:
        ranked = loop.ranked_people(code)
        (row,) = ranked[ranked["place"] == owner].to_dict("records")
        status = STATUS_OF_ANSWER.get(row["answer"], "open" if row["is_flagged"] else "none")
        codes.append({"code": code, "status": status, "score": row["score"]})
    flagged = [each for each in codes if each["status"] in ("open", "confirmed")]
    for code in (each["code"] for each in flagged or [max(codes, key=lambda each: each["score"])]):
        for place in _telling_texts(loop, owner, code):
            evidence.setdefault(place, []).extend([code] * (len(flagged) > 1))
    texts = judged.index.texts_of(owner)
    return {
        "bag": bag,
        "n_texts": len(texts),
        "codes": codes,
        "evidence": [_text(judged, place) | {"remarks": tags} for place, tags in evidence.items()],
        "texts": [_text(judged, place) for place in texts[::-1][:most_texts]],
    }


def figures(summary: Summary, codes: Iterable[str]) -> Json:
    estimates: dict[str, list[Json]] = {code: [] for code in codes}
    for figure in summary.figures:
        estimates[figure.code].append(figure._asdict())
    return {"remarks": summary.remarks, "estimates": estimates, "weeks": {}}


def caution(summary: Summary) -> str:
    """What someone must know before they act on a flag."""
    grave = [
        each for each in summary.remarks if each.endswith((UNCHECKED, MODEL_LABELLED, AT_CHANCE))
    ]
    has_model = any("texts/threshold" in metrics for metrics in summary.by_code.values())
    return " ".join(grave) or ("" if has_model else GUESSED)


def _telling_texts(loop: ReviewLoop, owner: int, code: str) -> list[int]:
    """The strongest ones, without those that a reviewer has answered No."""
    texts = loop.ranked_texts(owner, code)
    return list(texts.loc[texts["answer"] != "no", "place"].head(TEXTS_OF_EVIDENCE).tolist())


def _text(judged: JudgedTexts, place: int) -> dict[str, Any]:
    times = judged.corpus.instances.get("timestamp")
    return {
        "id": judged.index.ids[place],
        "time": "" if times is None else times.iat[judged.index.offsets[place]],
        "text": judged.text(place),
        "thread": judged.thread(place),
        "remarks": [],
    }


def _bags_with(judged: JudgedTexts, words: str) -> np.ndarray:
    """Those with these words in their id or in a text, or with a text of that id."""
    index, corpus = judged.index, judged.corpus
    in_name, in_text = (
        np.asarray(pc.match_substring(cells, words, ignore_case=True))
        for cells in (pa.array(index.bag_ids), corpus.texts)
    )
    return np.concatenate(
        [np.flatnonzero(in_name), corpus.owners[in_text], index.owners[index.ids == words]]
    )

"""The live figures: the precision, recall and base rate that the verdicts show."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from lightning_mil.alerts.queue.harms import Harm
from lightning_mil.alerts.queue.queue import ReviewQueue
from lightning_mil.alerts.queue.reading import judged_people
from lightning_mil.evaluation.estimates import estimate
from lightning_mil.evaluation.intervals import Score
from lightning_mil.evaluation.rates import first_of_both
from lightning_mil.tables.times import is_likely_date

FIGURES = ("precision", "recall", "base_rate")
COLUMNS = [
    *("harm", "period", "n_people", "n_alerts", "n_judged", "n_audited"),
    *(f"{name}{end}" for name in FIGURES for end in ("", "_low", "_high")),
    *("promised_precision", "promised_recall"),
]
ALL, PRESENT, RECENT = "all", "present", "recent"
RECENT_SECONDS = 28 * 24 * 3600
PERIODS_IN_WORDS = {PRESENT: "At this model and operating point", RECENT: "In the last four weeks"}
MANY_PEOPLE = 200
VAGUE = 0.6  # the width of an interval beside which a single value would mislead
NO_ALERTS = (
    "None of the latest {:,} people has an alert. Audits follow alerts, so nothing checks what "
    "the model misses. Choose a lower operating point, or train on more labels."
)


class LiveFigures(NamedTuple):
    table: pd.DataFrame  # a row for each harm and period
    lines: list[str]
    warnings: list[str]  # where they have left what was promised


def live_figures(queue: ReviewQueue) -> LiveFigures:
    """A person counts in the week of their first alert or, without one, of their first post."""
    people, settings = judged_people(queue.connection), queue.log.settings["harms"]
    rows, lines, warnings = list[dict[str, Any]](), [], []
    for code, harm in queue.harms.items():
        periods = _periods(people[people["code"] == code], settings[code].get("since"))
        figures = {period: _figures(some) for period, some in periods}
        if expected := harm.alarm.expected:
            for period in figures.keys() & PERIODS_IN_WORDS.keys():
                figures[period] |= {"promised_precision": expected.precision}
                figures[period] |= {"promised_recall": expected.recall}
            warnings += [queue.said_of(harm, each) for each in _broken_promises(harm, figures)]
        if not figures[PRESENT]["n_alerts"] and figures[PRESENT]["n_people"] >= MANY_PEOPLE:
            warnings.append(queue.said_of(harm, NO_ALERTS.format(figures[PRESENT]["n_people"])))
        rows += [{"harm": harm.name, "period": period} | row for period, row in figures.items()]
        lines.append(queue.said_of(harm, f"So far, {_in_words(figures[ALL])}"))
        if 0 < figures[PRESENT]["n_people"] < figures[ALL]["n_people"]:
            present = f"{PERIODS_IN_WORDS[PRESENT]}, {_in_words(figures[PRESENT])}"
            lines.append(queue.said_of(harm, present))
    return LiveFigures(pd.DataFrame(rows, columns=COLUMNS), lines, warnings)


def _periods(people: pd.DataFrame, since: float | None) -> Iterator[tuple[str, pd.DataFrame]]:
    times = people["time"].to_numpy(float)
    present = times > (-np.inf if since is None else since)
    yield from ((ALL, people), (PRESENT, people[present]))
    if len(dates := times[is_date := is_likely_date(times)]) > len(times) / 2:
        if (is_recent := present & (times > dates.max() - RECENT_SECONDS)).sum() < present.sum():
            yield RECENT, people[is_recent]
        for week, some in people[is_date].groupby(pd.to_datetime(dates, unit="s").to_period("W")):
            yield str(week.start_time.date()), some


def _figures(people: pd.DataFrame) -> dict[str, Any]:
    alerted, others = people[people["was_alerted"]], people[~people["was_alerted"]]
    audited = others[others["chance"].notna() & _answers(others).notna()]
    row = {"n_people": len(people), "n_alerts": len(alerted), "n_audited": len(audited)}
    row["n_judged"] = int(_answers(alerted).notna().sum())
    right = _share_by_lot(alerted)
    # A team may also have judged nearly everyone.
    shares = filter(None, (_share(_answers(audited), audited["chance"]), _share_by_lot(others)))
    missed = min(shares, key=lambda share: share.high - share.low, default=None)
    figures = {"precision": right}
    if missed and (right or alerted.empty):
        found, lost = (
            np.multiply(right or (0, 0, 0), len(alerted)),
            np.multiply(missed, len(others)),
        )
        figures["base_rate"] = Score(*(found + lost) / len(people))
        figures["recall"] = first_of_both(found, lost)
    return row | {
        k: v for name, each in figures.items() if each for k, v in each.named(name).items()
    }


def _answers(people: pd.DataFrame) -> pd.Series:
    return people["answer"].map({"yes": 1.0, "no": 0.0}).astype(float)


def _share(answers: Any, chances: Any = None) -> Score | None:
    if len(answers) < 2:
        return None
    chances = None if chances is None else np.asarray(chances)
    found = estimate(np.asarray(answers), chances=chances)
    return Score(*(float(each[0]) for each in found[:3]))


def _share_by_lot(people: pd.DataFrame) -> Score | None:
    """Those with the lowest lots are a random sample. Its unjudged ones may be of either kind.

    So it holds whichever people the reviewers chose. The sample ends where that is narrowest.
    """
    answers = _answers(people.sort_values("lot")).to_numpy()
    sizes, n_unknown = np.arange(len(answers)) + 1, np.isnan(answers).cumsum()
    if len(answers) < 2 or len(answers) - n_unknown[-1] < 2:
        return None
    sample = answers[: sizes[np.argmin(n_unknown / sizes + 1.6 / np.sqrt(sizes))]]
    least, most = (_share(np.nan_to_num(sample, nan=unknown)) for unknown in (0, 1))
    if not (least and most) or np.isnan(sample).mean() > 0.75:
        return None
    return Score((least.score + most.score) / 2, least.low, most.high)


def _in_words(row: dict[str, Any]) -> str:
    counts = (
        f"{row['n_judged']:,} of {row['n_alerts']:,} alerts are judged, and {row['n_audited']:,} "
        "people without one are audited"
    )
    known = [
        f"a {name.replace('_', ' ')} of {_value(row, name)}" for name in FIGURES if name in row
    ]
    return f"{counts}: {', '.join(known) or 'too few to tell how many alerts are right'}."


def _value(row: dict[str, Any], name: str) -> str:
    low, high = row[f"{name}_low"], row[f"{name}_high"]
    if high - low > VAGUE:
        return f"anything from {low:.2f} to {high:.2f}"
    return f"{row[name]:.2f} (95% interval {low:.2f} to {high:.2f})"


def _broken_promises(harm: Harm, figures: dict[str, dict[str, Any]]) -> Iterator[str]:
    expected = harm.alarm.expected
    assert expected
    least = {"precision": max(expected.low, harm.alarm.goal.precision or 0)}
    least |= {"recall": expected.recall, "base_rate": expected.base_rate}
    for name, promised in least.items():
        for period in (period for period in PERIODS_IN_WORDS if name in figures.get(period, ())):
            row, is_rate = figures[period], name == "base_rate"
            if row[f"{name}_high"] < promised or (is_rate and row[f"{name}_low"] > promised):
                start = f"{PERIODS_IN_WORDS[period]}, the {name.replace('_', ' ')} is"
                end = (
                    f"the promise assumes {promised:.2f}. Give --alert.base_rate."
                    if is_rate
                    else f"{promised:.2f} or more was promised. Fit again with --data.state."
                )
                yield f"{start} {_value(row, name)}, but {end}"
                break

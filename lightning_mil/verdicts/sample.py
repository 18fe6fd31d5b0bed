"""People's verdicts as a sample of the table, with a weight for each."""

from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import NamedTuple

import numpy as np
from scipy.stats import rankdata

from lightning_mil.verdicts.draws import Draw
from lightning_mil.verdicts.population import Population
from lightning_mil.verdicts.verdict import Verdict

FEWEST_DRAWS = 10
# The first draws of texts count for less, since they seek a yes rather than a fair picture.
EARLY_DRAWS, FIRST_IMPORTANCE = 100, 0.12
MANY_SKIPS = 0.1
TOTAL_LEEWAY, RANKS_LEEWAY = 7.0, 4.0  # each is about four standard errors of a fair sample
# Why draws are left out, or may mislead.
FAULTS = OTHER_TABLE, ROUNDED, LOPSIDED, SKIPPED = "other_table", "rounded", "lopsided", "skipped"


class Asked(NamedTuple):
    row: int  # -1 if this table lacks it
    draw: Draw | None


class TableDraws(NamedTuple):
    """The draws from the table as it once was, in the order of their rounds."""

    rounds: np.ndarray
    rows: np.ndarray  # -1 for one that has since been removed
    chances: np.ndarray
    n_rows: int  # that it had
    had_row: np.ndarray  # a mask of the present rows


@dataclass(frozen=True, eq=False)
class Sample:
    """Of one code. Each array has a value for every row of the population."""

    answers: np.ndarray  # people's share of yes, which a row's copies have too. NaN if none counts
    predictions: np.ndarray  # by a model that has not seen the answer
    chances: np.ndarray  # 1 over the number of rows that an answer stands for
    originals: np.ndarray
    is_covered: np.ndarray  # whether enough draws could have given the row
    draws_by_row: np.ndarray  # how many could have
    n_draws: int
    faults: dict[str, int]  # the number of verdicts that each concerns

    @classmethod
    def from_verdicts(
        cls,
        population: Population,
        placed: Sequence[tuple[int, Verdict]],
        predictions: np.ndarray,
    ) -> "Sample":
        """``placed`` has each of people's verdicts with its row, or -1, in the order given."""
        asked, faults = _without_rounded(_first_questions(population, placed))
        tables = _tables(population, asked)
        n_drawn = sum(len(table.rows) for table in tables)
        faults[OTHER_TABLE] = sum(each.draw is not None for each in asked) - n_drawn
        draws_by_row = sum((len(t.rows) * t.had_row for t in tables), np.zeros(len(population)))
        are_texts = any(verdict.text_id is not None for _, verdict in placed)
        weights = _weights(population, asked, tables, FIRST_IMPORTANCE if are_texts else 1)
        answers = _answers(population, placed)
        is_answered, is_covered = ~np.isnan(answers), draws_by_row >= FEWEST_DRAWS
        if is_answered.all():
            weights, is_covered, faults = np.ones(len(population)), is_answered, {}
        elif is_covered.any():
            total, n_rounds = weights[is_covered].sum(), max(t.rounds[-1] + 1 for t in tables)
            is_off = abs(np.log(total / is_covered.sum() + 1e-9)) > TOTAL_LEEWAY / np.sqrt(n_drawn)
            has_gaps = len(asked) < (1 - MANY_SKIPS) * n_rounds
            if is_off or (
                has_gaps and _follows_scores(weights[is_covered], predictions[is_covered])
            ):
                faults[LOPSIDED], is_covered = n_drawn, np.zeros(len(population), bool)
            elif weights[is_covered & ~is_answered].sum() > MANY_SKIPS * total:
                faults[SKIPPED] = sum(each.row >= 0 and ~is_answered[each.row] for each in asked)
        # An answer cannot stand for less than its own row, so such a one counts with that chance.
        counts = population.keys % 1000 / 1000 < weights
        return cls(
            np.where(counts & is_covered, answers, np.nan),
            predictions,
            1 / weights.clip(min=1),
            population.originals,
            is_covered,
            draws_by_row,
            n_drawn,
            {fault: int(count) for fault, count in faults.items() if count},
        )

    @property
    def remarks(self) -> list[str]:
        n_covered, n_rows = int(self.is_covered.sum()), len(self.is_covered)
        return remarks_on_draws(self.faults, n_covered, n_rows, "texts")


def remarks_on_draws(faults: dict[str, int], n_covered: int, n_rows: int, rows: str) -> list[str]:
    """``rows`` is the word for them."""
    remarks = {
        OTHER_TABLE: f"verdicts are on {rows} that were drawn from another table, or from one that "
        "has changed too much. They train the model, but the estimates need new draws.",
        ROUNDED: "verdicts have a chance that was rounded, as by a spreadsheet, so the estimates "
        "cannot use them. Put back the column chance as suggest wrote it.",
        LOPSIDED: f"drawn {rows} are no fair sample of the table, so they give no estimates. That "
        "can come of sorting a table by its score and filling in only a part. Judge the rest.",
        SKIPPED: f"drawn {rows} were skipped. The estimates take them to be like the others.",
    }
    found = [f"{count:,} {remarks[fault]}" for fault, count in faults.items()]
    if 0 < n_covered < n_rows:
        found.append(
            f"The estimates are of the {n_covered:,} earlier {rows} alone. The other "
            f"{n_rows - n_covered:,} were not there to be drawn: judge more to take them in."
        )
    return found


def _follows_scores(weights: np.ndarray, predictions: np.ndarray) -> bool:
    """Whether the weighted rows rank too high or too low among all for a fair sample."""
    centred_ranks = (rankdata(predictions) - 0.5) / len(predictions) - 0.5
    return bool(abs(weights @ centred_ranks) > RANKS_LEEWAY * np.sqrt(weights @ weights / 12))


def _first_questions(population: Population, placed: Sequence[tuple[int, Verdict]]) -> list[Asked]:
    """A second reviewer, or a verdict on a copy, makes no second draw."""
    asked: dict[object, Asked] = {}
    for row, verdict in placed:
        subject = population.originals[row] if row >= 0 else verdict.subject
        if subject not in asked or asked[subject].draw is None:
            asked[subject] = Asked(row, verdict.draw)
    return [*asked.values()]


def _without_rounded(asked: list[Asked]) -> tuple[list[Asked], dict[str, int]]:
    """Of chances that were read from a number's cell. Beside exact ones, 0 stands for no draw."""
    chances = [each.draw.chance for each in asked if each.draw and not each.draw.n_rows]
    given = {chance for chance in chances if chance}
    last_digit = min((10.0 ** int(Decimal(str(c)).as_tuple().exponent) for c in given), default=1)
    is_one_chance = len(given) == 1 and all(chances)
    is_rounded = not is_one_chance and min(given, default=0) < 5 * last_digit
    kept = [
        Asked(row, draw if draw and (draw.n_rows or (draw.chance and not is_rounded)) else None)
        for row, draw in asked
    ]
    return kept, {ROUNDED: is_rounded * len(chances)}


def _tables(population: Population, asked: list[Asked]) -> list[TableDraws]:
    """Without the draws from a table of which it cannot be told which present rows it had."""
    by_size: dict[int | None, list[tuple[int, Draw]]] = {}
    for row, draw in asked:
        if draw:
            by_size.setdefault(draw.n_rows, []).append((row, draw))
    tables = []
    for n_rows, questions in by_size.items():
        present = {row: draw for row, draw in questions if row >= 0}
        if not present or (had_row := population.drawn_from(present)) is None:
            continue
        # A draw of a row that has since been removed still counts: it found nothing here.
        draws = sorted(
            (draw.round, row, draw.chance)
            for row, draw in questions
            if row >= 0 or not n_rows or had_row[population.new_rows(draw)].sum() <= 1
        )
        rounds, rows, chances = map(np.array, zip(*draws, strict=True))
        tables.append(TableDraws(rounds, rows, chances, n_rows or len(population), had_row))
    return tables


def _weights(
    population: Population, asked: list[Asked], tables: list[TableDraws], first_importance: float
) -> np.ndarray:
    """Each draw gives an unbiased total: the rows asked before it, plus its own over its chance
    (Des Raj, 1956). A row's weight is its part in a weighted mean of those totals.
    """
    n_rows, originals = len(population), population.originals
    rounds = np.sort([round_ for table in tables for round_ in table.rounds])
    known_from = _known_from(population, asked, tables, rounds)
    sums, totals = np.zeros(n_rows), np.full(n_rows, 1e-300)
    for table in tables:
        n_before, is_here = rounds.searchsorted(table.rounds), table.rows >= 0
        importance = np.interp(n_before, (0, EARLY_DRAWS), (first_importance**0.5, 1)) ** 2
        # As the table runs out, a draw errs less, and counts for more (Farquhar et al., 2021).
        importance /= (1 - n_before / table.n_rows).clip(min=0.01) ** 2
        from_here_on = np.append(importance[::-1].cumsum()[::-1], 0)
        parts = from_here_on[table.rounds.searchsorted(known_from)]
        parts[originals[table.rows[is_here]]] += (importance / table.chances)[is_here]
        sums += table.had_row * parts[originals]
        totals += table.had_row * from_here_on[0]
    return np.asarray(sums / totals)


def _known_from(
    population: Population, asked: list[Asked], tables: list[TableDraws], rounds: np.ndarray
) -> np.ndarray:
    """For each original, the first round in which it was no longer there to be drawn."""
    drawn = {row: round_ for t in tables for row, round_ in zip(t.rows, t.rounds, strict=True)}
    drawn.pop(-1, None)
    others = [each.row for each in asked if each.row >= 0 and each.row not in drawn]
    # A round counts all earlier questions, which tells when those without a draw were asked.
    n_others_before = np.maximum.accumulate(rounds - rounds.searchsorted(rounds))
    next_draws = n_others_before.searchsorted(np.arange(len(others)), "right")
    known_from = np.full(len(population), np.inf)
    known_from[population.originals[others]] = np.append(rounds, np.inf)[next_draws]
    known_from[population.originals[[*drawn]]] = np.add([*drawn.values()], 1)
    return known_from


def _answers(population: Population, placed: Sequence[tuple[int, Verdict]]) -> np.ndarray:
    decided = [(row, each.answer == "yes") for row, each in placed if row >= 0 and each.is_decided]
    rows, is_yes = np.array(decided, int).reshape(-1, 2).T

    def shares(units: np.ndarray) -> np.ndarray:
        with np.errstate(invalid="ignore"):
            counts = (np.bincount(units, each, len(population)) for each in (is_yes, None))
            return np.asarray(np.divide(*counts))

    of_row, of_copies = shares(rows), shares(population.originals[rows])[population.originals]
    return np.where(np.isnan(of_row), of_copies, of_row)

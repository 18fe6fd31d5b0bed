"""Audits, and the order in which reviewers get their work.

Each case has a lasting random number, its lot, and those with the lowest lots are drawn first. So
the audits are a random sample of all people without an alert, whenever they arrived.
"""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

ALERTS_FOR_AN_AUDIT = 4  # so audits are at most a fifth of the work
TURN_OF_DRAWN_ALERT = 2  # of every four alerts, this one is drawn at random


class Work(NamedTuple):
    """What reviewers have done."""

    n_alerts: int = 0
    n_audits: int = 0
    credit: int = 0  # alerts that no audit has yet followed

    def after(self, n_alerts: int, n_audits: int) -> "Work":
        """Audits that were passed over are not made up for, or they would bury the alerts."""
        credit = min(self.credit + n_alerts - ALERTS_FOR_AN_AUDIT * n_audits, ALERTS_FOR_AN_AUDIT)
        return Work(self.n_alerts + n_alerts, self.n_audits + n_audits, credit)

    def n_audits_due(self, n_open: int) -> int:
        return max(self.credit + n_open, 0) // ALERTS_FOR_AN_AUDIT

    def order(
        self, by_score: Sequence[int], by_lot: Sequence[int], audits: Sequence[int], most: int
    ) -> list[int]:
        """The first cases to review, of the open alerts in two orders and the waiting audits.

        Reviewers may never reach the end. The drawn alerts then stand for those that they leave.
        """
        work, chosen, waiting = self, dict[int, None](), deque(audits)
        riskiest, drawn = ((n for n in order if n not in chosen) for order in (by_score, by_lot))
        while len(chosen) < most:
            if waiting and work.credit >= ALERTS_FOR_AN_AUDIT:
                chosen[waiting.popleft()], work = None, work.after(0, 1)
                continue
            is_drawn = work.n_alerts % ALERTS_FOR_AN_AUDIT == TURN_OF_DRAWN_ALERT
            if (number := next(drawn if is_drawn else riskiest, None)) is None:
                break
            chosen[number], work = None, work.after(1, 0)
        return [*chosen]

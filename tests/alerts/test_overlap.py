"""Which decisions on a stream get a second opinion."""

from lightning_mil.alerts.queue.overlap import awaiting_second_opinion
from lightning_mil.verdicts.log import StoredLog
from lightning_mil.verdicts.verdict import Verdict


def test_that_share_of_others_decisions_comes_once_whatever_their_answer():
    answers = ["yes", "no"] * 500
    given = [Verdict(f"u{n}", each, revision=1, reviewer="Ann") for n, each in enumerate(answers)]
    with StoredLog("state").transaction() as log:
        log.append(given)
        waiting = awaiting_second_opinion(log, "Bo", 0.2)
        for answer in ("yes", "no"):
            assert 70 < sum(each.answer == answer for each in waiting) < 130
        assert not awaiting_second_opinion(log, "Ann", 0.2) + awaiting_second_opinion(log, "Bo", 0)
        log.append([Verdict(waiting[0].bag, "no", revision=1, reviewer="Bo")])
        assert awaiting_second_opinion(log, "Cy", 0.2) == waiting[1:]

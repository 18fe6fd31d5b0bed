"""The page's view of quality: a desk's own figures, and how far its reviewers agree."""

import math

from lightning_mil.serve.desk import Desk, Json, as_json, standing_entries
from lightning_mil.verdicts.agreement import Agreement

DISAGREEMENTS_SHOWN = 50  # of each code


def quality_of(desk: Desk) -> Json:
    with desk.reading() as log:
        entries = desk.entries(log)
    agreement = Agreement(entry.verdict for entry in entries)
    alphas = {
        row["code"]: row
        for row in agreement.table().to_dict("records")
        if math.isfinite(row["alpha"])
    }
    reviewers, disagreements = agreement.reviewers().to_dict("records"), agreement.disagreements()
    entry_of = {
        (entry.verdict.subject, entry.verdict.code, entry.verdict.reviewer): entry
        for entry in standing_entries(entries)
    }
    figures, views = desk.figures(), []
    for code in desk.codes:
        disputed = [verdicts for verdicts in disagreements if verdicts[0].code == code]
        view = {
            "code": code,
            "estimates": figures["estimates"].get(code, []),
            "weeks": figures["weeks"].get(code, []),
            "alpha": alphas.get(code),
            "reviewers": [row for row in reviewers if row["code"] == code],
            "n_disagreements": len(disputed),
            "disagreements": [
                [as_json(entry_of[each.subject, code, each.reviewer]) for each in verdicts]
                for verdicts in disputed[:DISAGREEMENTS_SHOWN]
            ],
        }
        views.append(view)
    return {"codes": views, "remarks": figures["remarks"], "details": figures.get("details", [])}

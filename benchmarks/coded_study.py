"""How often a study's intervals hold the coefficients that coding every text would give.

It runs regressions on the simulated reviews of ``reviews.py``. ``made_up`` outcomes correlate with
a code's share by 0.7, since CaSiNo's own hardly do, and a strong tie shows any bias.
"""

import numpy as np
import pandas as pd
import statsmodels.formula.api as smf
from common import options, record
from reviews import SCENARIOS, World, simulated_review
from scipy.special import expit

from lightning_mil.errors import InputError
from lightning_mil.study.coded_table import CodedTable
from lightning_mil.study.formulas import Formula
from lightning_mil.study.sampling import Sampling
from lightning_mil.study.shares import CodedTexts

SEEDS = range(100, 150)
DESIGNS = ("CaSiNo", "CaSiNo, growing", "CaSiNo, errors by group", "abuse")
RARE = ("uv_part", "sexist")  # in 3% and 2% of the texts
FORMULAS = {
    "CaSiNo": (
        "self_need ~ gender",
        "elicit_pref ~ turn",
        "uv_part ~ gender",
        "points_scored ~ self_need",
        "made_up_self_need ~ self_need + gender",
        "points_scored ~ uv_part",
        "made_up_uv_part ~ uv_part",
        "self_need ~ elicit_pref + gender",
    ),
    "abuse": (
        "abusive ~ bot",
        "sexist ~ bot",
        "made_up_abusive ~ abusive + bot",
        "made_up_sexist ~ sexist",
        "sexual_harassment ~ abusive",
    ),
}


def texts_of(world, review, seed):
    """In every second review, people have survey weights."""
    texts, random = (
        world.table.iloc[review.rows].reset_index(drop=True),
        np.random.default_rng(seed),
    )
    bags, people = (pd.factorize(texts.get(name, texts["bag"]))[0] for name in ("bag", "person"))
    weights = random.lognormal(0, 0.5 * (seed % 2), len(texts))[people]
    texts = texts.assign(bag=bags, person=people, weight=weights)
    for code in review.samples:
        texts[code] = texts[code].astype(float)
        shares = texts.groupby("bag")[code].mean()
        texts[f"made_up_{code}"] = (
            shares / shares.std() + random.normal(size=len(shares))
        ).to_numpy()[bags]
    if "gender" in texts:
        texts["gender"] = texts["gender"].where(texts["gender"].isin(["female", "male"]))
    return texts


def coded_table(texts, review):
    codes = {}
    for code, sample in review.samples.items():
        scores = np.where(np.isnan(sample.answers), expit(review.text_logits[code]), sample.answers)
        codes[code] = CodedTexts.from_sample(sample, scores)
    numbers = texts.filter(regex="^(turn|points_scored|made_up_.*)$").astype(float)
    variables = numbers.join(texts.filter(["gender", "bot"]).astype("category"))
    sampling = Sampling(texts["person"].to_numpy(), {}, texts["weight"].to_numpy())
    return CodedTable(codes, variables, texts["bag"].to_numpy(), sample.originals, sampling)


def fully_coded(texts, formula, codes):
    texts = texts.dropna(subset=formula.names)
    by_bag, n_bags = texts.groupby("bag"), texts.groupby("person")["bag"].transform("nunique")
    weights = texts["weight"] / n_bags / by_bag["bag"].transform("size")
    if "turn" not in formula.names:
        texts = texts.assign(**by_bag[codes].transform("mean"))
    return smf.wls(formula.text, texts, weights=weights).fit().params


def coefficients(data, work, seeds):
    """A row for each review, formula and term. A refused formula has one, without an estimate."""
    worlds, tables = {name: World(name, data) for name in FORMULAS}, []
    for design in DESIGNS:
        world = worlds[SCENARIOS[design][0]]
        for seed in seeds:
            review = simulated_review(world, design, seed, work)
            table = coded_table(texts := texts_of(world, review, seed), review)
            for formula in map(Formula, FORMULAS[world.name]):
                try:
                    rows = table.regression(formula).table
                    rows["truth"] = rows["term"].map(fully_coded(texts, formula, [*table.codes]))
                except InputError:
                    rows = pd.DataFrame({"formula": [formula.text]})
                sides = [
                    bool(table.codes.keys() & {*names})
                    for names in ([formula.outcome], formula.variables)
                ]
                side = "both sides" if all(sides) else "left" if sides[0] else "right"
                is_rare = bool({*RARE} & {*formula.names})
                tables.append(rows.assign(design=design, seed=seed, side=side, is_rare=is_rare))
    return pd.concat(tables, ignore_index=True)


def figures(rows):
    """Of every term but the intercepts."""
    slopes = rows[rows["term"].notna() & (rows["term"] != "Intercept")]
    truth, widths = slopes["truth"], slopes["high"] - slopes["low"]
    return {
        "reviews": len(rows.groupby(["design", "seed"])),
        "intervals": len(slopes),
        "refused": int(rows["term"].isna().sum()),
        "coverage": truth.between(slopes["low"], slopes["high"]).mean(),
        "uncorrected coverage": truth.between(
            slopes["uncorrected_low"], slopes["uncorrected_high"]
        ).mean(),
        "without an end": np.isinf(widths).mean(),
        "width over the uncorrected": (
            widths / (slopes["uncorrected_high"] - slopes["uncorrected_low"])
        ).median(),
    }


if __name__ == "__main__":
    arguments = options(__doc__)
    found = coefficients(arguments.data, arguments.work, SEEDS)
    found.to_csv(arguments.work / "coefficients.csv", index=False)
    parts = {f"Code on {side}": rows for side, rows in found.groupby("side", sort=False)}
    parts["Rare code"] = found[found["is_rare"]]
    for name in ("design", "formula"):
        parts |= dict(iter(found.groupby(name, sort=False)))
    record("coded_study", {name: figures(rows) for name, rows in parts.items()})

import pandas as pd
import pytest

import lightning_mil
from lightning_mil import InputError
from lightning_mil.tasks import ReinforcedMIL
from tests.corpora import point_data, points

pytestmark = pytest.mark.filterwarnings("ignore::lightning_mil.ModelWarning")
TABLE = points(300, size=6)


def fit(file, out):
    lightning_mil.fit(point_data(file), out, ReinforcedMIL(members=0))


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """``blind`` cannot see the one feature that tells. ``early`` knew half of the table."""
    folder = tmp_path_factory.mktemp("finished")
    noise = TABLE.assign(f0=TABLE["f1"][::-1].to_numpy())
    tables = {"good": TABLE, "blind": noise, "early": TABLE[TABLE["bag"] < 150]}
    tables["relabelled"] = TABLE.assign(label=1 - TABLE["label"])
    for name, table in tables.items():
        table.to_parquet(file := folder / f"{name}.parquet")
        fit(file, folder / name)
    return {name: folder / name for name in tables}


def held_out(run):
    splits = pd.read_csv(run / "splits.csv")
    return set(splits["bag"][splits["split"] == "test"])


def test_runs_are_paired_on_a_fresh_table(runs, cli):
    fresh = points(200, size=6, seed=5).assign(bag=lambda table: table["bag"] + 1000)
    fresh.to_csv("fresh.csv", index=False)
    cli("compare", "--runs", runs["blind"], runs["good"], "--data.path=fresh.csv", "--out=out")
    blind, good = pd.read_csv("out/summary.csv").itertuples()
    alone = lightning_mil.load(runs["good"]).test("fresh.csv")
    assert (good.n_bags, good.against) == (200, str(runs["blind"]))
    assert good.macro_f1 == pytest.approx(alone["test/macro_f1"])
    assert good.gain == pytest.approx(good.macro_f1 - blind.macro_f1)
    assert 0 < good.gain_low < good.gain < good.gain_high


def test_runs_may_be_listed_with_commas(runs, refusal):
    listed = f"--runs={runs['good']},{runs['relabelled']}"
    assert "different labels" in refusal("compare", "--out=out", listed)


def test_no_run_is_scored_on_a_bag_that_another_has_learned(runs):
    summary = lightning_mil.compare(point_data(TABLE), "out", runs=[runs["early"], runs["good"]])
    new_to_early = held_out(runs["early"]) | set(range(150, 300))
    assert set(summary["n_bags"]) == {len(new_to_early & held_out(runs["good"]))}


def test_without_a_table_they_share_their_test_bags(runs):
    fit(runs["good"].with_suffix(".parquet"), "other")
    summary = lightning_mil.compare(None, "out", runs=[runs["good"], "other"])
    assert set(summary["n_bags"]) == {len(held_out(runs["good"]))}


def test_what_would_flatter_a_run_is_refused(runs, refusal):
    def refused(*arguments):
        return refusal("compare", "--out=out", "--runs", runs["good"], *arguments)

    table = f"--data.path={runs['good']}.parquet"
    assert "different texts" in refused(runs["blind"])
    assert "different labels" in refused(runs["relabelled"])
    assert "flatter" in refused(runs["early"], table, "--data.overlap=allow")
    assert "two or more different" in refused(runs["good"] / ".." / "good")
    assert "no effect" in refused(runs["early"], table, "--folds=5")
    few = point_data(TABLE[~TABLE["bag"].isin(sorted(held_out(runs["good"]))[4:])])
    with pytest.raises(InputError, match="people are new to all"):
        lightning_mil.compare(few, "out", runs=[runs["good"], runs["early"]])
    with pytest.raises(InputError, match="not trained again"):
        lightning_mil.compare(None, "out", "tfidf", runs=[runs["good"], runs["early"]])

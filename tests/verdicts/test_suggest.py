"""The table of ``suggest``, and its way through a spreadsheet."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import check_grad

import lightning_mil
from lightning_mil import InputError
from lightning_mil.data import TableDataModule
from lightning_mil.verdicts.scorer import verdict_loss
from tests.verdicts.worlds import DESCRIPTION, forum


def test_the_gradient_of_verdicts_on_several_passages():
    sizes, shares = np.array([1, 3, 2]), np.array([1, 0.5, 0])

    def loss(logits):
        return verdict_loss(sizes, logits[:, None], shares, np.array([[1], [0.5], [2]]), 0.05)

    assert check_grad(lambda z: loss(z)[0], lambda z: loss(z)[1][:, 0], np.arange(6.0) - 3) < 1e-5


@pytest.mark.usefixtures("without_reports")
def test_three_rounds_through_a_spreadsheet(encoder, cli, refusal):
    (table := forum()).drop(columns=["rude", "truth"]).to_csv("posts.csv", index=False)
    given = ["--data.path=posts.csv", "--data.id=post", f"--data.encoder={encoder}"]
    given += [f"--model.description={DESCRIPTION}"]
    truth, seen = table.set_index("post")["rude"].map({0: "No", 1: "yes "}), []
    for number in range(3):
        earlier = ["--data.verdicts=round-*.csv"] * bool(number)
        printed = cli("suggest", *given, *earlier, f"--output=round-{number}.csv").out
        assert ("Unchecked" in printed) == (number == 0)
        rows = pd.read_csv(f"round-{number}.csv")
        assert [*rows][:5] == ["id", "bag", "text", "score", "verdict"]
        assert rows["verdict"].isna().all()
        seen += rows["id"].tolist()
        rows = rows.assign(verdict=truth[rows["id"]].tolist()).sort_values("text")
        rows.to_csv(f"round-{number}.csv", index=False, sep=";", decimal=",", encoding="utf-8-sig")
    assert len(set(seen)) == 60
    assert "would be lost" in refusal("suggest", *given, "--output=round-1.csv")
    assert "no table of suggest" in refusal("suggest", *given, f"--output={encoder}/config.json")
    assert "has no effect" in refusal("suggest", *given, "--model.epochs=2", "--output=x.csv")
    assert "recall on texts" in cli("fit", *given, *earlier, "--out=run").out
    assert "Unchecked" not in Path("run/model/README.md").read_text()


def test_verdicts_in_the_tables_own_column_are_not_asked_again(encoder):
    table = forum(12).assign(verdict=None)
    for _ in range(3):
        data = TableDataModule(table, id="post", instance_label="verdict", encoder=encoder)
        chosen = table["post"].isin(lightning_mil.suggest(data, DESCRIPTION, n=40)["id"])
        assert table["verdict"][chosen].isna().all()
        table["verdict"] = table["verdict"].mask(chosen, table["rude"])
    assert table["verdict"].notna().all()


def test_no_text_of_a_held_out_person_is_suggested(encoder):
    table = forum(40, size=2)
    data = TableDataModule(
        table.assign(label=table["truth"].where(table.index < 60)), encoder=encoder
    )
    held_out = data.split.table().query("split != 'train'")["bag"]
    suggested = lightning_mil.suggest(data, DESCRIPTION, n=80)["bag"]
    assert set(suggested) == set(table["bag"]) - set(held_out)


def filled(rows, table, codes=("verdict",)):
    """As a reviewer would, who says yes to a person with any rude text."""
    of_texts, of_people = table.set_index("post")["rude"], table.groupby("bag")["rude"].max()
    said = rows["id"].map(of_texts).fillna(rows["bag"].map(of_people)).astype(int)
    return rows.assign(**dict.fromkeys(codes, said))


def summary_of(table, verdicts, encoder, description=DESCRIPTION, **options):
    data = TableDataModule(table, id="post", encoder=encoder, verdicts=verdicts)
    return "\n".join(lightning_mil.suggest(data, description, **options).attrs["summary"])


def test_whole_people_are_asked_about_only_on_request(encoder):
    data = TableDataModule(table := forum(), id="post", encoder=encoder)
    texts = filled(lightning_mil.suggest(data, DESCRIPTION, n=60), table)
    assert texts["id"].notna().all()
    assert "flagged rightly is not known yet" in summary_of(table, texts, encoder)
    data = data.with_arguments(verdicts=texts)
    lightning_mil.suggest(data, DESCRIPTION, n=32, people=30, output="people.csv")
    people = pd.read_csv("people.csv")
    assert people["id"].isna().sum() == 30
    assert people["text"].iloc[-1].splitlines() == [
        *table["text"][table["bag"] == people["bag"].iloc[-1]]
    ]
    summary = summary_of(table, [texts, filled(people, table)], encoder, width=0.05)
    assert "people it flags" in summary
    assert "more verdicts on people would narrow that to 5 points" in summary
    assert "not known" not in summary


def test_a_codebook_with_a_thread_and_a_code_that_is_added_later(encoder):
    table, codes = forum(10).assign(topic="all"), {"rude": "awful", "calm": "nice"}
    data = TableDataModule(table.drop(columns="rude"), id="post", thread="topic", encoder=encoder)
    first = filled(lightning_mil.suggest(data, {"rude": "awful"}, n=30), table, ["rude"])
    for post, thread in zip(first["id"], first["thread"], strict=True):
        assert thread.splitlines() == [*table["text"][: [*table["post"]].index(post)][-2:]]
    second = lightning_mil.suggest(data.with_arguments(verdicts=first), codes, n=100)
    assert (len(second), set(second["calm"])) == (80, {""})
    assert set(second["id"][second["rude"] == "n/a"]) == set(first["id"])
    assert "calm: Unchecked" in str(second.attrs["summary"])


def test_a_rounded_chance_changes_nothing_or_is_named(encoder):
    data = TableDataModule(table := forum(), id="post", encoder=encoder)
    rows = filled(lightning_mil.suggest(data, DESCRIPTION, n=60), table)
    exact, released = summary_of(table, rows, encoder), rows.drop(columns="draw")
    assert "share of positive texts" in exact
    assert summary_of(table, rows.round({"chance": 2}), encoder) == exact
    assert summary_of(table, released, encoder) == exact
    for digits in (0, 2, 3):
        summary = summary_of(table, released.round({"chance": digits}), encoder)
        assert "60 verdicts have a chance that was rounded" in summary
        assert "share of positive texts" not in summary
    with pytest.raises(InputError, match="draw must stay as suggest wrote it"):
        summary_of(table, rows.assign(draw=rows["draw"].str[:-1]), encoder)


@pytest.mark.parametrize("options", [{"n": 0}, {"people": 21}, {"people": -1}, {"width": 10}])
def test_numbers_out_of_range_are_refused(options):
    with pytest.raises(InputError, match=f"{next(iter(options))} must be"):
        lightning_mil.suggest(TableDataModule(forum(3)), DESCRIPTION, **options)

from datetime import date

import numpy as np
import pandas as pd
import pytest

from lightning_mil import InputError
from lightning_mil.data import CongressDataModule, IMDbDataModule, MFQDataModule, ToxicDataModule
from lightning_mil.data.sets.ages import age_group, match_birthdays
from tests import corpora


@pytest.mark.parametrize("k", [5, 10])
def test_toxic_bags_follow_the_papers_rule(k):
    table = corpora.comments()
    corpus = ToxicDataModule(table, witnesses=k).corpus
    toxic = table["toxic"].sum()
    assert len(corpus) == 2 * (min(toxic // k, (len(table) - toxic) // (100 - k)) // 2)
    rows = corpus.instances["row"] - 1
    assert rows.is_unique
    assert corpus.texts.to_pylist() == table["comment_text"][rows].tolist()
    counts = table["toxic"][rows].to_numpy().reshape(-1, 50).sum(1)
    np.testing.assert_array_equal(counts, k * (corpus.bags["label"] == "toxic"))
    np.testing.assert_array_equal(corpus.instances["witness"], table["toxic"][rows])


def test_a_bags_seed_keeps_the_toxic_bags_while_the_split_changes():
    table = corpora.comments()
    first, redrawn = (ToxicDataModule(table, seed=seed) for seed in (0, 1))
    resplit = ToxicDataModule(table, seed=1, bags_seed=0)
    assert resplit.corpus.fingerprint == first.corpus.fingerprint != redrawn.corpus.fingerprint
    assert (resplit.split.splits != first.split.splits).any()


def test_jigsaws_flags_and_civil_comments_shares_give_the_same_bags():
    table = corpora.comments()
    jigsaw = table.assign(toxic=table["toxic"] * (table.index % 2), insult=table["toxic"])
    civil = pd.DataFrame({"text": table["comment_text"], "toxicity": 0.4 + table["toxic"] / 10})
    civil["insult"] = 0.9
    assert len({ToxicDataModule(t).corpus.fingerprint for t in (table, jigsaw, civil)}) == 1


def test_congress_keeps_every_speech_and_each_person_in_one_split(tmp_path):
    folder = corpora.write_congress(tmp_path / "hein")
    split = CongressDataModule(str(folder), "age", str(folder / "ages.csv")).split
    assert (len(split.corpus), len(split.corpus.texts)) == (48, 48 * 22)
    assert all(text.endswith(' | "caf\xe9 \u2019') for text in split.corpus.texts.to_pylist())
    assert split.table().groupby("group")["split"].nunique().tolist() == [1] * 24
    assert split.targets.only.labels == ("27-40", "41-55", "56-70", "71+")
    assert split.truth.tolist() == [0, 1, 2, 3] * 12
    later = CongressDataModule(str(folder), first_congress=109, max_texts=20).split.corpus
    assert np.diff(later.offsets).tolist() == [20] * 24


def test_congress_files_that_were_saved_again(tmp_path):
    folder = corpora.write_congress(tmp_path / "hein")
    expected = CongressDataModule(str(folder)).corpus.fingerprint
    speeches, speakers = folder / "speeches_108.txt", folder / "108_SpeakerMap.txt"
    speeches.write_text(speeches.read_text("cp1252"), "utf-8-sig", newline="\r\n")
    table = speakers.read_text().upper().replace("|", ";")
    speakers.write_text(f"The 108th Congress\n\n{table}")
    assert CongressDataModule(str(folder)).corpus.fingerprint == expected

    speakers.write_text(table + "\n108100000;9999;NAMEA;ANN;H;NY;F;D")
    notes = CongressDataModule(str(folder)).corpus.notes
    assert notes["rows of a speaker map without a speech"] == 1
    speeches.write_bytes(speeches.read_bytes().replace(b"|", b"\t"))
    with pytest.raises(InputError, match=r"speeches_108\.txt has no line speech_id\|speech"):
        CongressDataModule(str(folder)).read()
    speakers.write_text(table.replace("108100000", "1.08E+08", 1))
    with pytest.raises(InputError, match=r"row 2: the speakerid '1\.08E\+08'"):
        CongressDataModule(str(folder)).read()


def test_ages_are_matched_by_nickname_but_never_to_a_namesake(tmp_path):
    (tmp_path / "ages.csv").write_text(
        "congress,chamber,firstname,lastname,birthday,state\n"
        "113,house,John,Dale,1926-07-08,MI\n"
        "113,house,William,McKay,1950-01-01,CA\n"
        "113,house,Linda,S\xe1nz,1969-01-28,CA\n"
        "113,house,Loretta,S\xe1nz,1960-01-07,CA\n",
        encoding="utf-8",
    )
    people = [("DEBBIE", "DALE", "MI", 114), ("BILL", "MCKAY", "CA", 114)]
    people += [("LINDA", "SANZ", "CA", 113), ("L.", "SANZ", "CA", 113)]
    speakers = pd.DataFrame(people, columns=["firstname", "lastname", "state", "congress"])
    speakers = speakers.assign(person=speakers["firstname"], chamber="H")
    assert match_birthdays(speakers, [str(tmp_path / "ages.csv")]) == {
        "BILL": date(1950, 1, 1),
        "LINDA": date(1969, 1, 28),
    }
    assert [age_group(date(1962, 1, day), 108) for day in (3, 4)] == ["41-55", "27-40"]


def test_an_ambiguous_birthday_is_refused(tmp_path):
    (tmp_path / "ages.csv").write_text("lastname,birthday,state\nDale,03/12/1958,MI\n")
    with pytest.raises(
        InputError, match="row 2: write the birthday '03/12/1958' as year-month-day"
    ):
        match_birthdays(pd.DataFrame(), [str(tmp_path / "ages.csv")])


def test_mfq_as_lists_or_as_two_tables():
    people = corpora.participants()
    posts, scores = people[["id", "text"]].explode("text"), people.drop(columns="text")
    one, two = (
        MFQDataModule(people, "purity").split,
        MFQDataModule(posts, "Purity", labels=scores).split,
    )
    assert one.corpus.fingerprint == two.corpus.fingerprint
    median = people["Purity"][one.splits == "train"].median()
    np.testing.assert_array_equal(one.truth, people["Purity"] >= median)


def test_the_imdb_folder_keeps_its_official_split(tmp_path):
    table = corpora.reviews(40)
    for (split, label), part in table.groupby(["split", "label"]):
        name = ["neg", "pos"][label]
        (tmp_path / split / name).mkdir(parents=True)
        (tmp_path / split / f"urls_{name}.txt").write_text("\n".join("title/" + part["movie_id"]))
        for number, review in enumerate(part.itertuples()):
            (tmp_path / split / name / f"{number}_{review.rating}.txt").write_text(review.text)
    ours, theirs = IMDbDataModule(tmp_path).split, IMDbDataModule(table).split

    def tested(split):
        bags = split.corpus.bags.assign(key=split.corpus.bag_keys)[split.splits == "test"]
        return sorted(zip(bags["key"], bags["label"], bags["context"], strict=True))

    assert tested(ours) == tested(theirs)
    assert len(tested(ours)) == 10
    assert ours.targets.only.labels == ("negative", "positive")
    films = ours.corpus.bags["context"]
    assert set(films[ours.splits == "val"]).isdisjoint(films[ours.splits == "train"])
    assert set(np.diff(ours.corpus.offsets)) == {5}


def test_an_imdb_review_that_is_in_both_splits_is_only_tested():
    table = corpora.reviews(40)
    table.loc[0, "text"] = table.loc[38, "text"]
    split = IMDbDataModule(table).split
    assert len(split.members("test")) == 10
    assert len(set(split.corpus.bag_keys)) == len(split.corpus) == 39
    assert split.corpus.notes["training copies of test reviews dropped"] == 1

"""Congressional speeches, in the hein-daily layout of Gentzkow, Shapiro and Taddy (2018)."""

from collections import Counter
from pathlib import Path
from typing import Any, Literal

import pandas as pd
from bs4 import UnicodeDammit

from lightning_mil.corpus.assembly import Columns, assemble
from lightning_mil.corpus.corpus import Corpus
from lightning_mil.data.base import BagDataModule
from lightning_mil.data.sets.ages import age_at_start, age_group, match_birthdays
from lightning_mil.errors import InputError, suggest
from lightning_mil.options import as_list, check_options
from lightning_mil.tables.cells import Table
from lightning_mil.tables.covariates import N_TEXTS
from lightning_mil.tables.decoding import open_bytes
from lightning_mil.tables.notices import notice
from lightning_mil.tables.readers import existing, read_table

MAP_COLUMNS = ["speakerid", "lastname", "firstname", "chamber", "state", "gender", "party"]
Trait = Literal["party", "gender", "age"]
COVARIATES = ("party", "gender", "age", "state", "chamber", "congress", N_TEXTS)


class CongressDataModule(BagDataModule):
    """One bag for each Democrat or Republican in each Congress.

    Args:
        path: The hein-daily folder. Its files may be gzipped.
        label: What to predict. Age is in four groups or, for a numeric target, in years. As
            ``covariates``, these three serve too, as do state, chamber and congress.
        ages: For age, one or more files of birthdays: FiveThirtyEight's ``congress-terms.csv`` or
            ``data_aging_congress.csv``, or both ``legislators-*.csv``.
        first_congress: The first Congress to read.
        last_congress: The last. By default, the last in the folder.
        split_by: Keep each person in one split or, as in the paper, split the bags at random.
    """

    def __init__(
        self,
        path: str | None = None,
        label: list[Trait] | Trait = "party",
        ages: str | list[str] | None = None,
        first_congress: int = 108,
        last_congress: int | None = None,
        split_by: Literal["person", "bag"] = "person",
        min_texts: int = 20,
        max_texts: int | None = 100,
        **kwargs: Any,
    ) -> None:
        check_options(CongressDataModule, locals())
        self.path, self.label, self.split_by = path, label, split_by
        super().__init__(min_texts=min_texts, max_texts=max_texts, **kwargs)
        self.ages = ages if isinstance(ages, list) else [ages] if ages else []
        self.congresses = range(first_congress, (last_congress or 999) + 1)

    def read(self) -> Corpus:
        if self.path is None:
            raise InputError("Give the hein-daily folder with --data.path.")
        for name in set(as_list(self.covariates)).difference(COVARIATES):
            raise InputError(f"Congress has no covariate {name!r}. {suggest(name, COVARIATES)}")
        covariates = [name for name in as_list(self.covariates) if name != N_TEXTS]
        in_years = dict.fromkeys(covariates, True) | {o.name: o.is_numeric for o in self.outcomes}
        if "age" in in_years and not self.ages:
            raise InputError("Ages are not in the speaker maps. Give their file with --data.ages.")
        folder = existing(Path(self.path).expanduser())
        maps = {
            congress: read_speaker_map(file)
            for congress in self.congresses
            if (file := _find(folder, f"{congress:03}_SpeakerMap.txt"))
        }
        if not maps:
            raise InputError(f"{folder} has no NNN_SpeakerMap.txt from {self.congresses[0]} on.")
        notes: Counter[str] = Counter()
        speakers = speakers_of(pd.concat(maps.values()))
        members = set(speakers.index[speakers["party"].isin(["D", "R"])])
        speeches = pd.DataFrame(
            [
                speech
                for congress, speaker_map in maps.items()
                for speech in self._read_speeches(folder, congress, speaker_map, members, notes)
            ],
            columns=["row", "bag", "text"],
        )
        for name, is_numeric in in_years.items():
            speeches[name] = speeches["bag"].map(self._trait(name, is_numeric, speakers, notes))
        speeches["group"] = speeches["bag"].map(speakers["person"])
        cells = {name: column.tolist() for name, column in speeches.items()}
        group = "group" if self.split_by == "person" else None
        n_read = notes["rows read"]
        table = Table(str(folder), cells, cells["row"], notes)
        corpus = assemble(table, Columns("bag", "text", self.label, group, covariates=covariates))
        notes["rows read"] = n_read
        return corpus

    def _trait(
        self, name: str, in_years: bool, speakers: pd.DataFrame, notes: Counter[str]
    ) -> pd.Series:
        if name in ("party", "gender"):
            return speakers[name].where(speakers[name].isin([*"DRFM"]), "")
        if name != "age":
            return speakers[name].astype(str)
        birthdays = speakers["person"].map(match_birthdays(speakers, self.ages))
        unmatched = speakers[birthdays.isna()].drop_duplicates("person")
        names = (f"{p.firstname} {p.lastname}, {p.state}" for p in unmatched.itertuples())
        notice(notes, f"people not matched to a birthday: {'; '.join(names)}", len(unmatched))
        describe = age_at_start if in_years else age_group
        ages = zip(birthdays, speakers["congress"], strict=True)
        known = (str(describe(born, congress)) if pd.notna(born) else "" for born, congress in ages)
        return pd.Series(known, speakers.index)

    def _read_speeches(
        self,
        folder: Path,
        congress: int,
        speaker_map: pd.DataFrame,
        members: set[str],
        notes: Counter[str],
    ) -> list[tuple[int, str, str]]:
        """Stream one Congress, holding only the speeches that are kept."""
        name = f"speeches_{congress:03}.txt"
        file = _find(folder, name) or existing(folder / name)
        speaker_of = dict(zip(speaker_map["speech_id"], speaker_map["speakerid"], strict=True))
        kept, sizes, n_mapped = [], Counter[str](), 0
        with open_bytes(file) as lines:
            next(lines, None)
            for row, line in enumerate(lines, 2):
                speech_id, _, speech = line.rstrip(b"\r\n").partition(b"|")
                speaker = speaker_of.get(speech_id.strip().decode("latin-1"), "")
                notes["rows read"] += 1
                n_mapped += bool(speaker)
                if speaker not in members:
                    notes["speeches not by a Democratic or Republican member dropped"] += 1
                elif self.max_texts and sizes[speaker] >= self.max_texts:
                    notes[f"texts after a bag's first {self.max_texts} dropped"] += 1
                else:
                    text = _decode(speech)
                    sizes[speaker] += bool(text.strip())
                    kept.append((row, speaker, text))
        if not n_mapped:
            raise InputError(f"{file} has no line speech_id|speech with an id of its speaker map.")
        notes["rows of a speaker map without a speech"] += max(len(speaker_of) - n_mapped, 0)
        return kept


def read_speaker_map(file: Path) -> pd.DataFrame:
    names = ["speech_id", *MAP_COLUMNS]
    table = read_table(file, names)
    if not table.rows:
        raise InputError(f"{file} has only a header.")
    speeches = pd.DataFrame({name: table.names(name) for name in names})
    if not (sound := speeches["speakerid"].str.fullmatch("[0-9]{7,9}")).all():
        row = int(sound.argmin())
        raise table.error(
            row, f"the speakerid {speeches['speakerid'][row]!r} is not 7 to 9 digits."
        )
    return speeches


def speakers_of(speaker_map: pd.DataFrame) -> pd.DataFrame:
    """One row for each ``speakerid``, which is the Congress, a person id and the chamber."""
    commonest = speaker_map.value_counts(MAP_COLUMNS).reset_index().drop_duplicates("speakerid")
    speakers = commonest.set_index("speakerid").sort_index()
    return speakers.assign(
        congress=speakers.index.str[:-6].astype(int), person=speakers.index.str[-6:-1]
    )


def _decode(speech: bytes) -> str:
    if speech.isascii():  # as nearly all are, and it is much quicker
        return speech.decode()
    return UnicodeDammit(speech, ["utf-8", "cp1252", "latin-1"]).unicode_markup or ""


def _find(folder: Path, name: str) -> Path | None:
    return next((file for file in (folder / name, folder / f"{name}.gz") if file.exists()), None)

"""The IMDb reviews of Maas et al. (2011), as bags of sentences."""

import re
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd

from lightning_mil.corpus.assembly import Columns, assemble
from lightning_mil.corpus.corpus import Corpus
from lightning_mil.data.base import BagDataModule
from lightning_mil.options import check_options
from lightning_mil.tables.cells import Table
from lightning_mil.tables.labels import label_key
from lightning_mil.tables.readers import read_table

LABELS = {"0": "negative", "neg": "negative", "1": "positive", "pos": "positive"}


class IMDbDataModule(BagDataModule):
    """Reviews with their official test split. Validation is cut from the training films.

    A few reviews are in both official splits. They are only tested.

    Args:
        path: The ``aclImdb`` folder, a Hugging Face name, or a table with ``split``, ``label``
            and ``text``, and perhaps ``rating`` and ``movie_id``.
        label: Learn from the sentiment, or from the rating (with ``target`` set to regression).
        train_reviews: Use only so many of the training reviews.
        test_reviews: Use only so many of the test reviews.
    """

    label: str

    def __init__(
        self,
        path: Any = "stanfordnlp/imdb",
        label: Literal["label", "rating"] = "label",
        train_reviews: int | None = None,
        test_reviews: int | None = None,
        **kwargs: Any,
    ) -> None:
        check_options(IMDbDataModule, locals())
        self.path, self.label = path, label
        super().__init__(**kwargs)
        self.limits = {"train": train_reviews, "test": test_reviews}

    def read(self) -> Corpus:
        is_folder = isinstance(self.path, str | Path) and (Path(self.path) / "train/pos").is_dir()
        source = _read_folder(Path(self.path)) if is_folder else self.path
        table = read_table(source, ("split", "text", self.label))
        splits = np.char.lower(table.names("split"))
        # The sample does not follow the seed, so that all seeds share one set of features.
        order = np.random.default_rng(0).permutation(len(splits))
        chosen = [order[splits[order] == name][:most] for name, most in self.limits.items()]
        texts = pd.Series(table.cells("text"))
        is_copy = texts.iloc[chosen[0]].isin(texts[splits == "test"]).to_numpy()
        kept = np.sort(np.concatenate([chosen[0][~is_copy], chosen[1]]))
        film = table.find("movie_id")
        columns = Columns(text="text", label=self.label, split="split", context=film)
        cells = {name: np.array(table.cells(name), object)[kept].tolist() for name in columns.names}
        sample = Table(table.source, cells, np.asarray(table.rows)[kept].tolist(), table.notes)
        corpus = assemble(sample, columns, sentences=True, cache_dir=self.given_embedding.cache_dir)
        if film:  # or validation would reward learning each film's names by heart
            bags = corpus.bags
            named = bags["split"].str.lower() + " " + bags["context"]
            bags["group"] = named.where(bags["context"] != "", bags["bag"])
        if self.label == "label":
            corpus.bags["label"] = [LABELS.get(label_key(x), x) for x in corpus.bags["label"]]
        corpus.notes["rows read"] = len(splits)
        corpus.notes["reviews not used"] = len(splits) - sum(map(len, chosen))
        corpus.notes["training copies of test reviews dropped"] = int(is_copy.sum())
        return corpus

    def table_settings(self) -> dict[str, Any]:
        return super().table_settings() | {"sentences": True}


def _read_folder(folder: Path) -> pd.DataFrame:
    reviews = []
    for split in ("train", "test"):
        for label in ("neg", "pos"):
            urls = folder / split / f"urls_{label}.txt"
            films = re.findall(r"tt\d+", urls.read_text()) if urls.exists() else []
            for file in sorted((folder / split / label).glob("*_*.txt")):
                number, rating = map(int, file.stem.split("_"))
                film = films[number] if number < len(films) else ""
                reviews.append((split, label, rating, film, file.read_text(encoding="utf-8")))
    return pd.DataFrame(reviews, columns=["split", "label", "rating", "movie_id", "text"])

"""From a corpus to bags with features."""

import logging
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs
import pyarrow as pa
import torch

from lightning_mil.bags import BagSet
from lightning_mil.corpus.corpus import Corpus
from lightning_mil.errors import InputError
from lightning_mil.neutral.swaps import Swaps
from lightning_mil.schema import EncoderChoice, Schema
from lightning_mil.tables.cells import fold_name
from lightning_mil.tables.notices import notice
from lightning_mil.text.encoders.cache import (
    TEXTS_PER_WRITE,
    FeatureCache,
    LazyFeatures,
    release_pages,
    text_keys,
)
from lightning_mil.text.encoders.encoder import Encoder
from lightning_mil.text.encoders.languages import are_foreign
from lightning_mil.text.encoders.loading import Precision, dtype_for, load_encoder
from lightning_mil.text.encoders.pretrained import DEFAULT_ENCODER, MULTILINGUAL_ENCODER
from lightning_mil.text.encoders.static import StaticEncoder

log = logging.getLogger(__name__)
SHARE_OF_GPU_MEMORY = 0.25
LARGE_CORPUS = 400_000  # texts
FEWEST_TO_JUDGE = 20  # texts, to say what language a table is in
LONG_JOB, LONG_BAG = 30_000, 30  # texts
SKIM_HINT = "A model that is fitted with --config methods/skim embeds only those that it selects."
UNCHOSEN = EncoderChoice(DEFAULT_ENCODER, token_pooling=None, layers=None, passages=None)


def cache_folder(given: str | Path | None) -> Path:
    return Path(given).expanduser() if given else platformdirs.user_cache_path("lightning_mil")


@dataclass(frozen=True)
class FeatureOptions:
    """How a DataModule's texts become features. Its copies share the encoder last loaded."""

    encoder: EncoderChoice
    precision: Precision
    cache_dir: Path
    _loaded: dict[EncoderChoice, Encoder] = field(default_factory=dict, compare=False)

    @property
    def loaded(self) -> Encoder | None:
        return self._loaded.get(self.encoder)

    def with_defaults(self, defaults: dict[str, Any]) -> "FeatureOptions":
        """With a model's fields of ``EncoderChoice``, wherever the user has chosen none."""
        given, unchosen = vars(self.encoder), vars(UNCHOSEN)
        taken = {name: value for name, value in defaults.items() if given[name] == unchosen[name]}
        return replace(self, encoder=replace(self.encoder, **taken))

    def load(self, device: torch.device) -> Encoder:
        """In the precision that suits ``device``. It is still on the CPU."""
        encoder = self.loaded
        if encoder is None or encoder.dtype not in (None, dtype_for(device, self.precision)):
            self._loaded.clear()
            encoder = load_encoder(self.encoder, device, self.precision)
            self._loaded[self.encoder] = encoder
        return encoder

    @classmethod
    def of_trained(cls, encoder: Encoder, cache_dir: Path) -> "FeatureOptions":
        """For an encoder that was trained in this run, and so has no folder yet."""
        choice = EncoderChoice(type(encoder).__name__)
        return cls(choice, "fastest", cache_dir, {choice: encoder})


def with_passages(corpus: Corpus, bags: BagSet, encoder: Encoder | None) -> BagSet:
    return replace(bags, passages=corpus.passages(encoder.passage_rule) if encoder else None)


def texts_to_embed(corpus: Corpus, encoder: Encoder) -> tuple[pa.Array, np.ndarray]:
    """The passages, or else the whole texts, and their keys in a cache."""
    passages = corpus.passages(encoder.passage_rule)
    return (passages.texts, passages.hashes) if passages else (corpus.texts, corpus.keys)


def note_lengths(corpus: Corpus, encoder: Encoder, cut: np.ndarray) -> None:
    """``cut`` says which of those that were embedded were too long for the encoder."""
    if passages := corpus.passages(encoder.passage_rule):
        counts = np.diff(passages.offsets)
        what = f"long texts read as {counts[counts > 1].sum():,} passages"
        corpus.notes[what] = int((counts > 1).sum())
    if cut.any():
        what = "passages" if passages else "texts"
        share = f"{cut.mean():.1%}"
        corpus.notes[f"{what} cut at {encoder.max_length} tokens ({share})"] = int(cut.sum())


def embed(
    corpus: Corpus,
    bags: BagSet,
    encoder: Encoder,
    cache_dir: Path,
    shard: tuple[int, int] = (0, 1),
    wait_for_others: Callable[[], None] = lambda: None,
) -> BagSet:
    """Give ``bags`` their features, embedding only the texts that the cache lacks."""
    check_script(corpus, encoder)
    cache, (texts, keys) = FeatureCache(cache_dir, encoder), texts_to_embed(corpus, encoder)
    progress, bags = shard[0] == 0, _for_encoder(corpus, bags, encoder, cache_dir)
    could_skim = bags.transformer_features is None and len(keys) > LONG_BAG * len(corpus)
    if progress and could_skim and (n_new := (cache.find(keys) < 0).sum()) > LONG_JOB:
        log.info("%s texts are to be embedded. %s", f"{n_new:,}", SKIM_HINT)
    cache.fill(texts, keys, shard, progress)
    if shard[1] > 1:
        wait_for_others()
        cache.fill(texts, keys, progress=progress)  # nodes may not share the folder
    rows = cache.find(keys)
    note_lengths(corpus, encoder, cache.records()["cut"][rows])
    features = cache.features()
    if len(rows) > LARGE_CORPUS:
        bags = replace(bags, release=partial(release_pages, features))
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # it is only read
        return replace(bags, features=torch.from_numpy(features), feature_rows=rows)


def _for_encoder(corpus: Corpus, bags: BagSet, encoder: Encoder, cache_dir: Path | None) -> BagSet:
    """With its passages and, if it is static, a way to its transformer's features."""
    bags = replace(with_passages(corpus, bags, encoder), layer_widths=encoder.layer_widths)
    if not isinstance(encoder, StaticEncoder):
        return bags
    reader, device = encoder.transformer, next(encoder.parameters()).device
    texts, keys = texts_to_embed(corpus, encoder)
    lazy = LazyFeatures(reader, texts, keys, cache_dir, device, reader.layer_widths)
    return replace(bags, transformer_features=lazy)


def swaps_of(
    terms: Sequence[str], encoder: Encoder, cache_dir: Path, device: torch.device
) -> Swaps:
    """Their sentences are embedded when a part first asks for them."""

    def embed_by(reader: Encoder, texts: list[str]) -> torch.Tensor:
        keyed = pa.array(texts, pa.large_string()), text_keys(texts)
        lazy = LazyFeatures(reader, *keyed, cache_dir, device, reader.layer_widths)
        features = lazy.features(np.arange(len(texts)))
        reader.cpu()
        return features

    transformer = encoder.transformer if isinstance(encoder, StaticEncoder) else encoder
    return Swaps(terms, partial(embed_by, encoder), partial(embed_by, transformer))


def _has_texts_as_typed(corpus: Corpus) -> bool:
    return any(column.as_typed for column in corpus.column_types.of_kind("text"))


def for_language_of(corpus: Corpus, english: FeatureOptions) -> FeatureOptions:
    has_choice = corpus.texts is not None and corpus.features is None
    if not (has_choice and not _has_texts_as_typed(corpus) and are_foreign(corpus.sample_texts())):
        return english
    what = f"texts, many of them not English, read with {MULTILINGUAL_ENCODER}"
    corpus.notes[what] = len(corpus.instances)
    return replace(english, encoder=replace(english.encoder, name=MULTILINGUAL_ENCODER))


def check_script(corpus: Corpus, encoder: Encoder) -> None:
    if not (script := encoder.unread_script(sample := corpus.sample_texts())):
        return
    cause = f"Many texts are in a script that the encoder can hardly read ({script})."
    if len(sample) >= FEWEST_TO_JUDGE and not _has_texts_as_typed(corpus):
        raise InputError(
            f"{cause} Train with --data.encoder {MULTILINGUAL_ENCODER} or, to go on with this one, "
            "name the column of texts in --data.as_typed."
        )
    notice(corpus.notes, f"{cause} {MULTILINGUAL_ENCODER} can.")


def in_models_order(schema: Schema | None, corpus: Corpus, bags: BagSet) -> BagSet:
    """Features are matched by name: a pattern such as f* takes them in the file's own order."""
    trained = list(map(fold_name, (schema.table.get("features") or []) if schema else []))
    found = list(map(fold_name, corpus.feature_names))
    if found == trained or sorted(found) != sorted(trained):
        return bags
    if len(found) != bags.features.shape[1]:
        raise InputError(f"Give --data.features in the model's order: {trained}.")
    return replace(bags, features=bags.features[:, [found.index(name) for name in trained]])


def keep_on(device: torch.device, bags: BagSet) -> BagSet:
    """Move the features to a GPU if they fit, so that batches are gathered there."""
    if device.type != "cuda":
        return bags
    used, places = np.unique(bags.feature_rows, return_inverse=True)
    needed = len(used) * bags.features[0].nbytes
    if needed > SHARE_OF_GPU_MEMORY * torch.cuda.mem_get_info(device)[0]:
        return bags
    return replace(bags, features=bags.features[used].to(device), feature_rows=places)


def bags_for(
    schema: Schema,
    encoder: Encoder | None,
    corpus: Corpus,
    cache_dir: Path | None,
    labels: dict[str, list[str]] | None,
) -> BagSet:
    """A corpus's bags, with a trained model's features. With no cache, nothing is written."""
    bags = corpus.as_bags(None if labels is None else schema.targets.encode(labels))
    if encoder is None or corpus.features is not None:
        schema.require_features(bags.features.shape[1])
        return in_models_order(schema, corpus, bags)
    assert corpus.texts is not None
    if cache_dir is not None and not isinstance(encoder, StaticEncoder):  # those are quickly made
        return embed(corpus, bags, encoder, cache_dir)
    check_script(corpus, encoder)
    texts = texts_to_embed(corpus, encoder)[0]
    encoder.expect(texts)
    features = np.empty((len(texts), encoder.n_features), np.float16)
    cut = np.empty(len(texts), dtype=bool)
    for start in range(0, len(features), TEXTS_PER_WRITE):
        chunk = slice(start, start + TEXTS_PER_WRITE)
        features[chunk], cut[chunk] = encoder.embed(texts[chunk].to_pylist())
    note_lengths(corpus, encoder, cut)
    bags = _for_encoder(corpus, bags, encoder, cache_dir)
    return replace(bags, features=torch.from_numpy(features), feature_rows=np.arange(len(texts)))


def with_features_of(
    schema: Schema,
    encoder: Encoder | None,
    corpus: Corpus,
    bags: BagSet,
    cache_dir: Path | None,
    chosen: np.ndarray,
) -> BagSet:
    """``bags``, of which only the ``chosen`` have features: a rank embeds only what it reads."""
    if encoder is None or len(chosen) == len(corpus):
        return replace(bags_for(schema, encoder, corpus, cache_dir, None), targets=bags.targets)
    part = bags_for(schema, encoder, corpus.subset(chosen), cache_dir, None)
    bags = _for_encoder(corpus, bags, encoder, cache_dir)
    rows = np.zeros_like(bags.in_passages.rows)
    rows[bags.subset(chosen).in_passages.rows] = part.feature_rows
    return replace(bags, features=part.features, feature_rows=rows)

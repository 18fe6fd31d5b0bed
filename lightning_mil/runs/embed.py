"""Filling the cache ahead of training."""

import logging
from typing import Any

from lightning_mil.data.embedding import check_script, note_lengths, texts_to_embed
from lightning_mil.errors import InputError
from lightning_mil.recipes.parser import recipe_of
from lightning_mil.runs.console import log_notes
from lightning_mil.runs.launch import launched_ranks
from lightning_mil.runs.trainers import make_trainer
from lightning_mil.runs.workers import ONE_DEVICE
from lightning_mil.text.cache import FeatureCache

log = logging.getLogger(__name__)


def launched_shard() -> str:
    """This process's share, as ``--shard`` would name it."""
    return "{}/{}".format(*launched_ranks())


def fill_cache(config: dict[str, Any], shard: int, n_shards: int, jobs: int, job: int) -> None:
    """Embed one job's part of one shard."""
    recipe = recipe_of(config)
    data = recipe.data.with_options(needs_labels=False)
    device = make_trainer(recipe.trainer | ONE_DEVICE).strategy.root_device
    data.check()
    corpus, embedding = data.corpus, data.embedding
    if corpus.features is not None or corpus.texts is None:
        raise InputError("This table has its own features, so there is nothing to embed.")
    encoder = embedding.load(device)
    check_script(corpus, encoder)
    cache = FeatureCache(embedding.cache_dir, encoder.to(device))
    part = (shard + job * n_shards, n_shards * jobs)
    texts, keys = texts_to_embed(corpus, encoder)
    count = cache.fill(texts, keys, part, progress=job == 0)
    if job == 0:
        rows = cache.find(keys)
        note_lengths(corpus, encoder, cache.records()["cut"][rows[rows >= 0]])
        log_notes(corpus.notes)
    log.info("Embedded %s new texts into %s", f"{count:,}", cache.folder)

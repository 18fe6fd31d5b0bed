"""Filling the cache ahead of training."""

import logging
from functools import partial
from typing import Any

from lightning_mil.cluster.launch import launched_ranks
from lightning_mil.cluster.trainers import make_trainer
from lightning_mil.cluster.workers import ONE_DEVICE, in_parallel
from lightning_mil.console import log_notes
from lightning_mil.corpus.embedding import check_script, note_lengths, texts_to_embed
from lightning_mil.data import BagDataModule
from lightning_mil.errors import InputError
from lightning_mil.recipes.recipe import Recipe
from lightning_mil.tasks import BagTask, ReinforcedMIL
from lightning_mil.text.encoders.cache import FeatureCache

log = logging.getLogger(__name__)


def embed(
    data: BagDataModule,
    model: BagTask | None = None,
    *,
    shard: str | None = None,
    jobs: int = 1,
    trainer: dict[str, Any] | None = None,
) -> None:
    """Cache the features that ``model`` reads. A ``shard`` such as "0/4" is a share of them."""
    index, _, count = str(shard or "{}/{}".format(*launched_ranks())).partition("/")
    if not (index.isdigit() and count.isdigit() and int(index) < int(count)):
        raise InputError(f"--shard must be like 0/4 to 3/4, not {shard!r}.")
    recipe = Recipe(data, (model or ReinforcedMIL()).with_options(), trainer=trainer or {})
    recipe = recipe.unread() if jobs > 1 else recipe
    in_parallel(partial(_fill_cache, recipe, int(index), int(count), jobs), jobs)


def _fill_cache(recipe: Recipe, shard: int, n_shards: int, jobs: int, job: int) -> None:
    """Embed one job's part of one shard."""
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

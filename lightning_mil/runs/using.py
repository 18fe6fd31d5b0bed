"""Using a finished run: on its own splits, or on a new table."""

import logging
from collections import Counter
from collections.abc import Iterator
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from lightning_mil.bags import BagSet
from lightning_mil.data.adapting import OPTIONAL_COLUMNS, with_labels_as, with_table_options
from lightning_mil.data.corpus import Corpus
from lightning_mil.data.embedding import bags_for, with_features_of, with_passages
from lightning_mil.data.loaders import EmbeddingLoader
from lightning_mil.errors import InputError
from lightning_mil.evaluation.metrics import prefixed
from lightning_mil.evidence.cautions import cautions_about, nothing_selected
from lightning_mil.evidence.contexts import score_contexts
from lightning_mil.evidence.coverage import (
    at_band,
    band_for_coverage,
    precision_by_coverage,
)
from lightning_mil.evidence.decisions import decision_rule
from lightning_mil.evidence.scores import Evidence, evidence_table, explain
from lightning_mil.io.files import write_in_parts, write_json, write_table
from lightning_mil.io.writers import endings_of
from lightning_mil.model.output import ModelOutput
from lightning_mil.recipes.recipe import Recipe
from lightning_mil.reports import figures
from lightning_mil.reports.run import TestedEvidence, check_evidence, write_report
from lightning_mil.runs.console import log_notes
from lightning_mil.runs.data_summary import log_columns, write_data_summary
from lightning_mil.runs.explanation import write_tables
from lightning_mil.runs.outputs import is_free, is_predictions
from lightning_mil.runs.scoring import beside_baselines, evaluate
from lightning_mil.runs.trainers import make_trainer
from lightning_mil.store.baselines import BASELINES_FILE, load_baselines
from lightning_mil.store.folder import ModelFolder
from lightning_mil.tasks.leakage import refuse_seen, seen_in_training

log = logging.getLogger(__name__)
CONTEXTS_TO_PLOT = 30


class Inputs:
    """A stored model, and the bags that it is to read. Without ``corpus``, the recipe's table."""

    def __init__(
        self,
        folder: ModelFolder,
        recipe: Recipe,
        labelled: bool,
        corpus: Corpus | None = None,
        is_scored: bool = True,
    ) -> None:
        self.trainer, self.record = make_trainer(recipe.trainer), folder.record
        self.data, device = recipe.data, self.trainer.strategy.root_device
        embedding = self.data.given_embedding
        self.task, self.encoder = folder.load(recipe.model, device, embedding.precision)
        self.model, self.cache_dir = self.task.model, embedding.cache_dir
        self.labelled, self.is_new, self.run = labelled, corpus is None, folder.run
        self.cautions: list[str] = []
        self.is_scored = is_scored  # against its labels, which must then be new to the model
        if corpus is None:
            data = with_table_options(self.data, self.model.schema, OPTIONAL_COLUMNS)
            self.data = with_labels_as(data, self.model.targets)
        else:
            self.corpus = corpus

    @cached_property
    def corpus(self) -> Corpus:
        if not self.labelled:
            return self.data.corpus
        corpus, overlap = self.data.labelled, self.data.overlap
        if overlap == "allow" or not self.is_scored:
            return corpus
        is_seen = seen_in_training(self.model.provenance, corpus, corpus.as_bags())
        if overlap != "drop" or is_seen.all():
            refuse_seen(is_seen, can_drop=True)
        corpus.notes["bags of training people left out"] = int(is_seen.sum())
        return corpus.subset(np.flatnonzero(~is_seen)) if is_seen.any() else corpus

    @cached_property
    def bags(self) -> BagSet:
        """All of them, embedded by this process."""
        labels = self.data.labels_of(self.corpus) if self.labelled else None
        bags = bags_for(self.model.schema, self.encoder, self.corpus, self.cache_dir, labels)
        self._remark_on(self.corpus, bags, bags)
        log_notes(self.corpus.notes if self.is_new else Counter())
        return bags

    def read(self) -> ModelOutput | None:
        """Read the bags on the Trainer's devices. Only the first process gets the result."""
        output, self.bags = self._read(self.corpus, is_first=True)
        log_notes(self.corpus.notes if self.is_new and output else Counter())
        return output

    def read_in_pieces(self) -> Iterator[ModelOutput]:
        """The same, of a large table too. The other processes get nothing."""
        notes = Counter[str]()
        for number, corpus in enumerate(
            self.data.pieces() if self.is_new and not self.labelled else [self.corpus]
        ):
            output = self._read(corpus, is_first=not number)[0]
            notes.update(corpus.notes)
            if output:
                yield output
        log_notes(notes if self.is_new and self.trainer.is_global_zero else Counter())

    def _read(self, corpus: Corpus, is_first: bool) -> tuple[ModelOutput | None, BagSet]:
        trainer, schema = self.trainer, self.model.schema
        truth = schema.targets.encode(self.data.labels_of(corpus)) if self.labelled else None
        bags = with_passages(corpus, corpus.as_bags(truth), self.encoder)
        embed = partial(
            with_features_of,
            schema=schema,
            encoder=self.encoder,
            corpus=corpus,
            bags=bags,
            cache_dir=self.cache_dir,
        )
        loader = EmbeddingLoader(bags, lambda: (trainer.global_rank, trainer.world_size), embed)
        results: Any = trainer.predict(self.task, dataloaders=loader)
        if is_first and trainer.is_global_zero:
            self._remark_on(corpus, bags, loader.bags.subset(loader.own))
        return results[0] if trainer.is_global_zero else None, loader.bags

    def _remark_on(self, corpus: Corpus, bags: BagSet, embedded: BagSet) -> None:
        if not self.is_new:
            return
        log_columns(corpus)
        self.cautions += cautions_about(self.model, embedded)
        if remark := nothing_selected(self.model.first.network.selection_size, bags):
            log.info("%s", remark)

    def scores(self, split: str, output: ModelOutput) -> dict[str, float]:
        """A new sample's come with intervals, beside the baselines that were trained in the run."""
        model, bags = self.model, self.bags
        metrics = evaluate(model, split, self.corpus, bags, output)
        if self.is_new and split == "test":
            baselines = load_baselines(model, self.run)
            if bags.texts is None:
                baselines.pop("tfidf", None)
            elif "tfidf" not in baselines:
                log.info("%s has no %s, so there is no TF-IDF baseline.", self.run, BASELINES_FILE)
            metrics |= beside_baselines(model, bags, output, baselines)
        return prefixed(split, metrics)


def check_band(inputs: Inputs, band: float, coverage: float | None) -> None:
    targets = inputs.model.targets
    if (band or coverage is not None) and not any(target.labels for target in targets):
        raise InputError("A neutral band needs classes, and this model predicts a number.")
    if coverage is not None and len(targets) > 1:
        raise InputError("--coverage chooses one target's band. For several, give --neutral_band.")
    if not 0 <= band <= 0.5 or (band and coverage is not None):
        raise InputError("Give either --neutral_band, from 0 to 0.5, or --coverage.")


def write_predictions(inputs: Inputs, file: Path, band: float, coverage: float | None) -> None:
    """Each piece is written when it is read, into a file that is renamed at the end."""
    check_band(inputs, band, coverage)
    outputs: Iterator[ModelOutput] = inputs.read_in_pieces()
    if (first := next(outputs, None)) is None:  # another process writes
        return
    outputs, of_groups, n_bags = chain([first], outputs), [], 0
    if coverage is not None:  # the band that leaves this share decided depends on every bag
        outputs = iter(parts := list(outputs))
        shift = inputs.model.only.decision_shift(first.is_controlled)
        logits = np.concatenate([part.outputs[0] for part in parts])
        band = band_for_coverage(logits + shift, coverage)

    def tables() -> Iterator[pd.DataFrame]:
        nonlocal n_bags
        for output in outputs:
            if output.people is not None:
                of_groups.append(output._replace(bags=output.bags + n_bags))
            n_bags += len(output.bags)
            yield inputs.model.predictions([output], band)

    write_in_parts(file, tables())
    print(f"Wrote {n_bags:,} predictions to {file}")
    stem = file.name[: len(file.name) - len("".join(endings_of(file)))]
    beside = file.with_name(f"{stem}-groups{file.name.removeprefix(stem)}")
    if of_groups and is_free(beside, is_predictions):
        write_table(beside, table := inputs.model.predictions(of_groups, band, by_group=True))
        print(f"Wrote {len(table):,} groups' predictions to {beside}")
    if band:
        print(f"The neutral band is {band:.4f}")
    for model in inputs.model:
        if model.target.labels:
            print(decision_rule(model.target, model.decision_shift(first.is_controlled), band))


def write_report_of(
    inputs: Inputs, out: Path, hide_text: bool
) -> tuple[list[Evidence], list[TestedEvidence]]:
    model, record = inputs.model, inputs.record
    evidence = [explain(own, inputs.bags) for own in model]
    tested = check_evidence(model, inputs.corpus, evidence, inputs.labelled)
    metrics = record.get("metrics", {})
    if inputs.is_new:
        output = ModelOutput.beside([own.output for own in evidence])
        metrics = inputs.scores("test", output) if inputs.labelled else {}
    about = (inputs.cautions, inputs.is_new, hide_text)
    write_report(out / "report.html", model, record, tested, metrics, *about)
    return evidence, tested


def write_explanation(inputs: Inputs, out: Path, hide_text: bool) -> None:
    model, corpus = inputs.model, inputs.corpus
    evidence, tested = write_report_of(inputs, out, hide_text)
    write_table(out / "evidence.csv", evidence_table(model.targets, corpus, evidence, hide_text))
    write_tables(model, ModelOutput.beside([own.output for own in evidence]), tested, out)
    write_data_summary(out, corpus)


def write_coverage(
    inputs: Inputs, out: Path, band: float, coverage: float | None
) -> dict[str, float]:
    """Score against labelled bags, such as single sentences, at every neutral band."""
    if not inputs.model.only.target.labels:
        raise InputError("Precision needs classes, and this model predicts a number.")
    model, targets = inputs.model.only, inputs.bags.targets
    output = model.read(inputs.bags)
    outputs, shift = output.outputs.numpy(), model.decision_shift(output.is_controlled)
    curve = precision_by_coverage(shifted := outputs[0] + shift, targets)
    metrics = model.target.score(outputs, targets, shift)
    check_band(inputs, band, coverage)
    metrics |= at_band(curve, band if coverage is None else band_for_coverage(shifted, coverage))
    write_table(out / "coverage.csv", curve)
    figures.save(figures.coverage(curve), out / "coverage.png")
    write_json(out / "sentences.json", metrics)
    return metrics


def write_contexts(inputs: Inputs, phrases: list[str], out: Path) -> pd.DataFrame:
    if "context" not in inputs.corpus.bags:
        raise InputError("Name the column of contexts with --data.context.")
    contexts = inputs.corpus.bags["context"].to_numpy(object)
    table = score_contexts(inputs.model, inputs.encoder, inputs.bags, contexts, phrases)
    write_table(out / "contexts.csv", table)
    for number, phrase in enumerate(phrases, 1):
        rows = table[table["phrase"] == phrase]
        sound = rows[rows["flag"] == ""]
        rows = rows if len(rows) <= CONTEXTS_TO_PLOT or sound.empty else sound
        if len(rows) > CONTEXTS_TO_PLOT:
            rows = pd.concat([rows.head(CONTEXTS_TO_PLOT // 2), rows.tail(CONTEXTS_TO_PLOT // 2)])
        names = [f"{r.context} ({r.reviews}){'*' * bool(r.flag)}" for r in rows.itertuples()]
        title = f'Score of "{phrase[:40]}" (reviews; * flagged)'
        plot = figures.ranking(names, rows["score"], rows["low"], rows["high"], title)
        figures.save(plot, out / f"contexts-{number}.png")
    return table

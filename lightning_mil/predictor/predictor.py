"""``Predictor``: the one way to use a trained model."""

import copy
import logging
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.special import expit

from lightning_mil.bags import BagSet
from lightning_mil.corpus.embedding import FeatureOptions
from lightning_mil.corpus.summary import write_data_summary
from lightning_mil.errors import InputError
from lightning_mil.evaluation.metrics import prefixed
from lightning_mil.evidence.contexts import score_contexts
from lightning_mil.evidence.coverage import at_band, band_for_coverage, precision_by_coverage
from lightning_mil.evidence.decisions import decision_rule
from lightning_mil.evidence.group_effects import GROUP_TERMS, group_effects
from lightning_mil.evidence.scores import evidence_table, explain
from lightning_mil.model.bag_model import BagModel
from lightning_mil.model.output import ModelOutput
from lightning_mil.model.scoring import baseline_names, beside_baselines, evaluate, fit_baseline
from lightning_mil.options import as_list
from lightning_mil.predictor.inputs import Inputs, Reader, is_table
from lightning_mil.predictor.stored_run import StoredRun
from lightning_mil.store.baselines import load_baselines
from lightning_mil.store.folder import require_replaceable, save_model
from lightning_mil.store.outputs import (
    OutFolder,
    checked_output,
    hides_text,
    is_free,
    is_predictions,
    spare_inputs,
)
from lightning_mil.tables.files import write_in_parts, write_metrics, write_table
from lightning_mil.tables.writers import endings_of
from lightning_mil.text.encoders.encoder import best_device

log = logging.getLogger(__name__)
File = str | os.PathLike[str]


@dataclass(eq=False, repr=False)
class Predictor:
    """A trained model, from ``lightning_mil.load`` or from a task's ``predictor()``.

    Its methods take ``bags`` in one of three forms, and their results keep the user's ids:

    - A table with a row for each text: a DataFrame, a file or a DataModule. ``columns`` are the
      arguments of ``TableDataModule`` in which it differs from the training table.
    - A list, a dict or a Series, with a list of texts or of vectors for each bag. ``covariates``
      then has a row for each bag, unless an empty list asks for the texts alone.
    - Nothing, for the test bags of the run that it was loaded from.
    """

    model: BagModel
    embedding: FeatureOptions | None = None  # None if it reads a table's own features
    record: dict[str, Any] = field(default_factory=dict)  # of its training, for reports
    run: StoredRun | None = None
    trainer: Any = None  # a Trainer on whose devices it reads, or None for this process alone

    @property
    def targets(self) -> list[str]:
        return self.model.targets.names

    @property
    def labels(self) -> list[str]:
        """The class names, in the order of ``predict_proba``'s columns. Empty for regression."""
        if len(self.targets) > 1:
            raise InputError(f"Choose one of the targets {self.targets} with `.of(name)`.")
        return list(self.model.only.target.labels)

    @property
    def parts(self) -> pd.DataFrame:
        """``parts.csv``: each part's weight, and its own score on held-out bags."""
        return self.model.parts()

    def of(self, target: str) -> "Predictor":
        """The model of one of its targets."""
        return replace(self, model=self.model.for_target(target), record={}, run=None)

    def predict(
        self, bags: Any = None, neutral_band: float = 0.0, covariates: Any = None, **columns: Any
    ) -> list[Any]:
        """A label or a number for each bag or, of several targets, a dict of those by name."""
        if _is_empty(bags := _listed(bags)):
            return []
        table = self.predictions(bags, neutral_band, covariates, **columns)
        if len(self.targets) > 1:
            return list(table[self.targets].to_dict("records"))
        return list(table["prediction"].tolist())

    def predict_proba(self, bags: Any = None, covariates: Any = None, **columns: Any) -> np.ndarray:
        """``(bags, labels)``."""
        if not self.labels:
            raise InputError("This model predicts a number, so it has no probabilities.")
        if _is_empty(bags := _listed(bags)):
            return np.zeros((0, len(self.labels)))
        table = self.predictions(bags, 0.0, covariates, **columns)
        return np.array(table[[f"p_{label}" for label in self.labels]])

    def predictions(
        self,
        bags: Any = None,
        neutral_band: float = 0.0,
        covariates: Any = None,
        *,
        coverage: float | None = None,
        by_group: bool = False,
        **columns: Any,
    ) -> pd.DataFrame:
        """The predictions file as a table, of the bags or of their groups.

        A bag whose probability is within ``neutral_band`` of the cut-off is called ``neutral``.
        ``coverage`` chooses the band that leaves that share of the bags decided.
        """
        inputs = self.reader.inputs(bags, columns | _given(covariates=covariates))
        outputs, band = self._outputs(inputs, neutral_band, coverage)
        if not (listed := list(outputs)):  # another process has them
            return pd.DataFrame()
        return inputs.with_users_ids(self.model.predictions(listed, band, by_group))

    def write_predictions(
        self,
        output: File,
        bags: Any = None,
        neutral_band: float = 0.0,
        coverage: float | None = None,
        **columns: Any,
    ) -> list[str]:
        """The same, for a table of any size, written a piece at a time. It says what it wrote."""
        inputs = self.reader.inputs(bags, columns)
        file = checked_output(output, inputs.files())
        outputs, band = self._outputs(inputs, neutral_band, coverage)
        if (first := next(outputs, None)) is None:  # another process writes
            return []
        with_groups, sizes = [], []

        def tables() -> Iterator[pd.DataFrame]:
            for piece in chain([first], outputs):
                with_groups.extend([] if piece.people is None else [piece])
                sizes.append(len(piece.bags))
                yield inputs.with_users_ids(self.model.predictions([piece], band))

        write_in_parts(file, tables())
        lines = [f"Wrote {sum(sizes):,} predictions to {file}"]
        stem = file.name[: len(file.name) - len("".join(endings_of(file)))]
        beside = file.with_name(f"{stem}-groups{file.name.removeprefix(stem)}")
        if with_groups and is_free(beside, is_predictions):
            write_table(beside, groups := self.model.predictions(with_groups, band, by_group=True))
            lines.append(f"Wrote {len(groups):,} groups' predictions to {beside}")
        lines += [f"The neutral band is {band:.4f}"] * bool(band)
        for model in (model for model in self.model if model.target.labels):
            lines.append(
                decision_rule(model.target, model.decision_shift(first.is_controlled), band)
            )
        return lines

    def explain(
        self,
        bags: Any = None,
        out: File | None = None,
        hide_text: bool | None = None,
        **columns: Any,
    ) -> pd.DataFrame:
        """``evidence.csv`` as a table. ``out`` gets that file, the predictions and a report."""
        is_scored = out is not None and columns.get("label") is not None and is_table(bags)
        inputs = self.reader.inputs(bags, columns, is_scored=is_scored, defaults=_texts_alone(bags))
        folder = out and _checked_folder(out, "explain", inputs)
        evidence = [explain(model, inputs.bags) for model in self.model]
        if folder:
            run_hides = bool(self.run and hides_text(self.run.path))
            hide_text = folder.hides_text(run_hides or None if hide_text is None else hide_text)
        table = evidence_table(self.model.targets, inputs.corpus, evidence, bool(hide_text))
        table = inputs.with_users_ids(table)
        if folder:
            from lightning_mil.predictor.files import write_explanation

            metrics = {} if inputs.is_new else self.record.get("metrics", {})
            if is_scored:
                output = ModelOutput.beside([each.output for each in evidence])
                metrics = self._scores(inputs, "test", inputs.bags, output)
            with folder.claimed():
                folder.keep_hiding(hide_text := bool(hide_text))
                write_explanation(folder.path, inputs, evidence, self.record, metrics, hide_text)
                write_table(folder.path / "evidence.csv", table)
                write_data_summary(folder.path, inputs.corpus)
        return table

    def test(
        self, table: Any = None, output: File | None = None, **columns: Any
    ) -> dict[str, float]:
        """Scores with 95% intervals, beside the baselines'. ``output`` gets them as JSON.

        Of the table that it was trained on, it scores the test bags. It refuses another table that
        has people whom it was trained on.
        """
        return self._evaluate("test", table, output, columns)

    def validate(
        self, table: Any = None, output: File | None = None, **columns: Any
    ) -> dict[str, float]:
        """The scores on its validation bags."""
        return self._evaluate("val", table, output, columns)

    def score_sentences(
        self,
        table: Any = None,
        out: File | None = None,
        neutral_band: float = 0.0,
        coverage: float | None = None,
        **columns: Any,
    ) -> dict[str, float]:
        """Scores against labelled single texts. ``out`` gets the precision at every coverage."""
        if not self.labels:
            raise InputError("Precision needs classes, and this model predicts a number.")
        self._check_band(neutral_band, coverage)
        each_row_alone: dict[str, Any] = {"bag": None, "sentences": False, "covariates": []}
        inputs = self.reader.inputs(table, columns, is_scored=True, defaults=each_row_alone)
        folder = out and _checked_folder(out, "sentences", inputs)
        model, truth = self.model.only, inputs.bags.targets
        output = model.read(inputs.bags)
        outputs, shift = output.outputs.numpy(), model.decision_shift(output.is_controlled)
        curve = precision_by_coverage(shifted := outputs[0] + shift, truth)
        band = neutral_band if coverage is None else band_for_coverage(shifted, coverage)
        metrics = model.target.score(outputs, truth, shift) | at_band(curve, band)
        if folder:
            from lightning_mil.predictor.files import write_coverage

            with folder.claimed():
                write_coverage(folder.path, curve, metrics)
        return metrics

    def score_contexts(
        self,
        phrases: Sequence[str],
        bags: Any = None,
        labels: Iterable[Any] | None = None,
        contexts: Iterable[Any] | None = None,
        out: File | None = None,
        **columns: Any,
    ) -> pd.DataFrame:
        """Fit a classifier to the labelled bags of each context, and score each phrase in each.

        ``labels`` and ``contexts`` are for bags that are lists. A table has them as columns.
        """
        of_lists = _given(label=labels, context=contexts)
        columns |= {role: list(values) for role, values in of_lists.items()}
        defaults = {"covariates": [], "label": self.model.schema.table.get("label", "label")}
        inputs = self.reader.inputs(bags, columns, split=None, defaults=defaults)
        folder = out and _checked_folder(out, "contexts", inputs)
        if "context" not in inputs.corpus.bags:
            raise InputError("Name the column of contexts with --data.context.")
        names, phrases = inputs.corpus.bags["context"].to_numpy(object), as_list(phrases)
        table = score_contexts(self.model, self.reader.encoder, inputs.bags, names, phrases)
        if folder:
            from lightning_mil.predictor.files import write_contexts

            with folder.claimed():
                write_contexts(folder.path, table, phrases)
        return table

    def group_effects(self, terms: Sequence[str] | str = GROUP_TERMS) -> pd.DataFrame:
        """The ``score`` of harmless sentences with each term, for each target and class.

        Its ``change`` is from that of the same sentences with ordinary words.
        """
        if self.reader.needs_features:
            raise InputError("This model reads a table's own features, so it scores no new text.")
        return group_effects(self.model, self.reader.encoder, as_list(terms))

    def running_scores(self, bags: Any, **columns: Any) -> list[np.ndarray]:
        """For each bag, the probability of the alerts' class after each text, in their order."""
        every_text: dict[str, Any] = {"max_texts": None, "covariates": []}
        streams = self.reader.inputs(bags, columns, defaults=every_text).bags
        logits = self.model.only.score_streams(streams).logits
        return np.split(expit(logits), streams.offsets[1:-1])

    def monitor(
        self,
        table: Any = None,
        state: File | None = None,
        *,
        verdicts: Any = None,
        forget: Sequence[str] | str = (),
        changed: bool = False,
        alert: dict[str, Any] | None = None,
        output: File | None = None,
        labelled: File | None = None,
        live: File | None = None,
        dry_run: bool = False,
        force: bool = False,
        reworded: bool = False,
        **columns: Any,
    ) -> pd.DataFrame:
        """``alerts.csv`` as a table, which ``output`` gets before the state takes the call.

        Its ``attrs`` hold the ``live`` figures, and the ``trial`` of a model that takes over.
        """
        from lightning_mil.alerts.queue.monitor import Monitor, MonitorRequest, settings_of_streams
        from lightning_mil.alerts.queue.swap import Permissions

        place, reader = None if state is None else os.fspath(state), self.reader
        files = (Path(file).expanduser() if file else None for file in (output, labelled, live))
        request = MonitorRequest(place, verdicts, as_list(forget), changed, alert or {}, *files)  # type: ignore[arg-type]
        request = replace(request, permissions=Permissions(dry_run, force, reworded))
        streams, pieces = settings_of_streams(self.model.schema, columns), None
        if table is None and state:
            inputs = Inputs(reader, reader.source(None, columns, False, streams), False)
        else:
            pieces = (inputs := reader.inputs(table, columns, defaults=streams)).pieces()
        request.spare(inputs.files())
        monitor = Monitor(self.model, reader.encoder, self._loaded_from)
        return monitor.run(pieces, request, inputs.cache_dir)

    def serve(
        self,
        state: File,
        host: str = "127.0.0.1",
        port: int = 8000,
        alert: dict[str, Any] | None = None,
        reviewers: File | Mapping[str, str] | None = None,
        force: bool = False,
        reworded: bool = False,
        overlap: float = 0.0,
        **columns: Any,
    ) -> None:
        """Take posts over HTTP and show the queue to reviewers, until it is interrupted."""
        try:
            from lightning_mil.alerts.queue.app import queue_app
            from lightning_mil.serve.server import Address, run
        except ModuleNotFoundError as error:
            raise InputError(f"serve needs {error.name}. Run: pip install '.[serve]'") from None
        from lightning_mil.alerts.queue.monitor import Monitor, settings_of_streams
        from lightning_mil.alerts.queue.swap import Permissions

        address = Address(host, port, reviewers)
        monitor = Monitor(self.model, self.reader.encoder, self._loaded_from)
        streams = settings_of_streams(self.model.schema, columns)
        source: Any = self.reader.source(None, columns, False, streams)
        place, permissions = os.fspath(state), Permissions(force=force, reworded=reworded)
        app = queue_app(
            monitor, self.predictions, source, place, alert or {}, address, permissions, overlap
        )
        run(app, address)

    def save(self, folder: File) -> None:
        """Write a model folder, which ``lightning_mil.load`` and ``--run`` open."""
        require_replaceable(path := Path(folder).expanduser())
        save_model(self.model, self.reader.encoder, self.record, path)

    def export(self, out: File, without_alerts: bool = False) -> None:
        """Write a model that runs on onnxruntime, without torch."""
        from lightning_mil.store.export import check_exportable, export_model

        check_exportable(self.model, self.reader.encoder, without_alerts)
        assert self.embedding is not None
        encoder = FeatureOptions(self.embedding.encoder, "fp32", self.embedding.cache_dir)
        with OutFolder(path := Path(out).expanduser(), "export", []).claimed():
            on_cpu = copy.deepcopy(self.model).cpu(), encoder.load(torch.device("cpu"))
            export_model(*on_cpu, path, without_alerts)

    @cached_property
    def reader(self) -> Reader:
        device = self.trainer.strategy.root_device if self.trainer else best_device()
        encoder = self.embedding.load(device).to(device) if self.embedding else None
        if self.embedding and encoder:
            self.embedding.encoder.require_identity(encoder.identity)
        return Reader(self.model.to(device).eval(), encoder, self.run)

    @property
    def _loaded_from(self) -> str | None:
        return str(self.run.path.resolve()) if self.run else None

    def _check_band(self, band: float, coverage: float | None) -> None:
        targets = self.model.targets
        if (band or coverage is not None) and not any(target.labels for target in targets):
            raise InputError("A neutral band needs classes, and this model predicts a number.")
        if coverage is not None and len(targets) > 1:
            raise InputError("--coverage is for one target. For several, give --neutral_band.")
        if not 0 <= band <= 0.5 or (band and coverage is not None):
            raise InputError("Give either --neutral_band, from 0 to 0.5, or --coverage.")

    def _outputs(
        self, inputs: Inputs, band: float, coverage: float | None
    ) -> tuple[Iterator[ModelOutput], float]:
        """Those of each piece, and the neutral band. One for a coverage depends on every bag."""
        self._check_band(band, coverage)

        def numbered() -> Iterator[ModelOutput]:
            n_bags = 0
            for _, output in inputs.read(self.trainer):
                yield output._replace(bags=output.bags + n_bags)
                n_bags += len(output.bags)

        if coverage is None:
            return numbered(), band
        if outputs := list(numbered()):
            shift = self.model.only.decision_shift(outputs[0].is_controlled)
            logits = np.concatenate([piece.outputs[0] for piece in outputs])
            band = band_for_coverage(logits + shift, coverage)
        return iter(outputs), band

    def _evaluate(
        self, split: str, table: Any, output: File | None, columns: dict[str, Any]
    ) -> dict[str, float]:
        file = checked_output(output, []) if output else None
        inputs, metrics = self.reader.held_out(table, columns, split), {}
        spare_inputs([file] if file else [], inputs.files())
        for bags, read in inputs.read(self.trainer):
            metrics = self._scores(inputs, split, bags, read)
            if file:
                write_metrics(file, metrics)
        return metrics

    def _scores(
        self, inputs: Inputs, split: str, bags: BagSet, output: ModelOutput
    ) -> dict[str, float]:
        metrics = evaluate(self.model, split, inputs.corpus, bags, output)
        if split == "test":
            baselines = load_baselines(self.model, self.run.path if self.run else None)
            if inputs.training_split:
                lacking = [name for name in baseline_names(inputs.corpus) if name not in baselines]
                baselines |= {name: fit_baseline(name, inputs.training_split) for name in lacking}
            if bags.texts is None:
                baselines.pop("tfidf", None)
            elif "tfidf" not in baselines:
                log.info("Only a run folder keeps a TF-IDF baseline, so there is none here.")
            metrics |= beside_baselines(self.model, bags, output, baselines)
        return prefixed(split, metrics)


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _listed(bags: Any) -> Any:
    return list(bags) if isinstance(bags, Iterator) else bags


def _is_empty(bags: Any) -> bool:
    return not (bags is None or is_table(bags) or len(bags))


def _texts_alone(bags: Any) -> dict[str, Any]:
    """Evidence is of texts, so bags that are lists need no covariates for it."""
    return {} if is_table(bags) else {"covariates": []}


def _checked_folder(out: File, command: str, inputs: Inputs) -> OutFolder:
    """Before any work. A run's own folder may take the files of other commands."""
    folder = OutFolder(Path(out).expanduser(), command, inputs.files())
    folder.check()
    return folder

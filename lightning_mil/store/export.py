"""The model as ONNX graphs, of a batch of texts and of one bag, and what feeds them."""

import inspect
import math
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import regex
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_mil.blend.linear import LinearPart
from lightning_mil.blend.witnesses import LEAST_MASS, WitnessPart
from lightning_mil.errors import InputError, first_line
from lightning_mil.model.bag_model import BagModel
from lightning_mil.model.ensemble import EnsembleNetwork
from lightning_mil.model.target_model import TargetModel
from lightning_mil.store.migrations import VERSIONS
from lightning_mil.tables.files import replacing, write_json, write_text
from lightning_mil.text import passages
from lightning_mil.text.encoders.encoder import Encoder
from lightning_mil.text.encoders.onnx_graph import ANY_SIZE, LARGEST_GRAPH, traced
from lightning_mil.text.encoders.static import StaticEncoder
from lightning_mil.text.encoders.transformer import CHARACTERS_PER_TOKEN, TransformerEncoder
from lightning_mil.text.terms import characters, spelling
from lightning_mil.text.terms.tfidf import Vocabulary
from lightning_mil.verdicts.graph import VerdictGraph
from lightning_mil.verdicts.part import VerdictPart


def export_model(
    model: BagModel, encoder: Encoder | None, out: Path, without_alerts: bool = False
) -> None:
    """``encoder`` must be in fp32. ``model.onnx`` is written last."""
    transformer = check_exportable(model, encoder, without_alerts)
    if isinstance(encoder, StaticEncoder):
        encoder.make(np.arange(len(encoder.table)))
    assert encoder is not None
    parts: Any = model.first.blend.parts
    views = {name: part.view for name, part in parts.items() if isinstance(part, LinearPart)}
    terms = {name: view.terms for name, view in views.items() if isinstance(view, Vocabulary)}
    if "characters" in terms:
        terms["characters"] = terms["characters"].view(np.uint64).tolist()
    encoders = {"encoder": encoder} | ({"transformer": transformer} if model.first.skims else {})
    programs = {name: _traced_encoder(each) for name, each in encoders.items()}
    programs["model"] = _traced_bag(
        model, [each.n_features for each in encoders.values()], list(terms)
    )
    margins = {each.target.name: each.margin(model.interval, False) for each in model}
    tokenizer = transformer.tokenizer.backend_tokenizer
    tokenizer.enable_truncation(
        transformer.max_length, direction=transformer.tokenizer.truncation_side
    )
    tokenizer.no_padding()
    settings = {
        "format_version": VERSIONS["export"],
        "targets": {target.name: target.labels for target in model.targets},
        "encoders": list(encoders),
        "decision_shifts": {
            each.target.name: each.decision_shift().tolist() for each in model if each.target.labels
        },
        "margins": {
            name: {key: n if math.isfinite(n) else None for key, n in margin._asdict().items()}
            for name, margin in margins.items()
            if margin is not None
        },
        "max_texts": model.schema.table.get("max_texts"),
        "max_characters": transformer.max_length * CHARACTERS_PER_TOKEN,
        "prompt": getattr(transformer, "prompt", ""),
        "runs": [characters.SHORTEST, characters.LONGEST, int(characters.MULTIPLIER)],
        "passages": encoder.passage_rule and encoder.passage_rule._asdict(),
        "spelling": _spelling("words" in parts and parts["words"].view.as_written),
        "terms": terms,
    }
    for name in ("model", "encoder", "transformer"):  # they would not suit the new settings
        (out / f"{name}.onnx").unlink(missing_ok=True)
    write_json(out / "settings.json", settings)
    write_text(out / "tokenizer.json", tokenizer.to_str())
    write_text(out / "example.py", _example())
    for name, program in programs.items():
        for node in program.model.graph.all_nodes():
            node.metadata_props.clear()  # tracebacks, with the paths of this machine
        with replacing(out / f"{name}.onnx") as partial:
            program.save(partial, external_data=False)


def check_exportable(
    model: BagModel, encoder: Encoder | None, without_alerts: bool = False
) -> TransformerEncoder:
    """Refuse a model that cannot be exported, or else return its transformer."""
    transformer = encoder.transformer if isinstance(encoder, StaticEncoder) else encoder
    obstacles = {
        "only ReinforcedMIL can, as in default, rl, static and skim": model.config.network_type
        is not EnsembleNetwork,
        "its features are not a transformer's": not isinstance(transformer, TransformerEncoder),
        "it splits documents into sentences": model.schema.table.get("sentences"),
        "it reads covariates": model.first.blend.controls,
    }
    if isinstance(transformer, TransformerEncoder):
        obstacles["its tokenizer is written in Python"] = not hasattr(
            transformer.tokenizer, "backend_tokenizer"
        )
        obstacles["its encoder is over 2 GB"] = (
            sum(p.nbytes for p in transformer.parameters()) > LARGEST_GRAPH
        )
    for cause in (cause for cause, applies in obstacles.items() if applies):
        raise InputError(f"This model cannot be exported: {cause}.")
    if any(each.blend.alarm for each in model) and not without_alerts:
        raise InputError(
            "This model has alerts, and an export only predicts whole bags. "
            "To export it without them, give --without_alerts true."
        )
    assert isinstance(transformer, TransformerEncoder)
    return transformer


def _traced_encoder(encoder: Encoder) -> Any:
    inputs = {name: torch.ones(5, 3, dtype=torch.long) for name in ("token_ids", "mask")}
    shapes = [{0: ANY_SIZE, 1: ANY_SIZE}] * 2
    graph = _TextGraph(encoder)
    return _traced(graph, [*inputs.values()], [*inputs], ["features"], shapes, [encoder])


def _traced_bag(model: BagModel, widths: list[int], counted: list[str]) -> Any:
    names = [f"{name}_{what}" for name in counted for what in ("ids", "counts")]
    counts = [part for _ in counted for part in (torch.tensor([0, 1, 1]), torch.ones(3))]
    of_texts = ["features", "read"] if model.first.skims else ["features"]
    return _traced(
        _BagGraph(model),
        [[torch.ones(5, width) for width in widths], torch.ones(1), counts],
        [*of_texts, "n_characters", *names],
        [*(f"target_{place}" for place in range(len(model.targets))), "selected"],
        [[{0: ANY_SIZE}] * len(of_texts), None, [{0: ANY_SIZE}] * len(counts)],
        [*filter(None, map(model.config.components.get, ("policy", "pooling")))],
    )


def _traced(
    graph: nn.Module,
    example: list[Any],
    inputs: list[str],
    outputs: list[str],
    shapes: list[Any],
    suspects: list[Any],
) -> Any:
    """``suspects`` are the parts that a user can choose, to be named if tracing fails."""
    try:
        return traced(graph, example, shapes, input_names=inputs, output_names=outputs)
    except torch.onnx.OnnxExporterError as error:
        parts = " or ".join(type(part).__name__ for part in suspects)
        raise InputError(
            f"{parts} cannot be exported: {first_line(error.__cause__ or error)}"
        ) from error


def _example() -> str:
    """One file, which needs nothing of this package."""
    source, of_passages = (
        Path(__file__).with_name("example.py").read_text(),
        inspect.getsource(passages),
    )
    return source.replace(
        f"from {passages.__name__} import PassageRule\n", of_passages.partition("\n")[2]
    )


def _spelling(as_written: bool) -> dict[str, Any]:
    """The patterns of words, for Python's ``re``, which knows no Unicode properties."""
    pattern = spelling.AS_WRITTEN if as_written else spelling.RUNS_OF_LETTERS
    return {
        "entity": spelling.ENTITY if as_written else None,
        "rewrites": spelling.REWRITES if as_written else [],
        "word": regex.sub(r"\\p\{\w+\}", lambda found: _ranges_of(found[0]), pattern),
    }


@cache
def _ranges_of(kind: str) -> str:
    runs = regex.finditer(f"{kind}+", "".join(map(chr, range(0x110000))))
    return "".join(f"\\U{run.start():08x}-\\U{run.end() - 1:08x}" for run in runs)


def _constant(array: Any) -> Tensor:
    return torch.from_numpy(np.array(array, dtype=np.float32))


class _TextGraph(nn.Module):
    def __init__(self, encoder: Encoder) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, token_ids: Tensor, mask: Tensor) -> Tensor:
        features: Tensor = self.encoder(token_ids, mask > 0)
        return features.half().float()  # as the cache rounds them


class _BagGraph(nn.Module):
    def __init__(self, model: BagModel) -> None:
        super().__init__()
        self.heads = nn.ModuleList(map(_Head, model))
        self.scaler: Any = model.first.input_scaler

    def forward(
        self, of_texts: list[Tensor], n_characters: Tensor, counts: list[Tensor]
    ) -> tuple[Tensor, ...]:
        """Each target's outputs, and then the places that any of them selects.

        ``of_texts`` has the features and, if it skims, the transformer's. Of those, only the rows
        of the selected texts count.
        """
        standard = self.scaler(of_texts[0])
        each = (head(of_texts, standard, n_characters, counts) for head in self.heads)
        outputs, selected = zip(*each, strict=True)
        return *outputs, torch.cat(selected)


class _Head(nn.Module):
    """One target's parts and their mix."""

    def __init__(self, model: TargetModel) -> None:
        super().__init__()
        self.network: Any = model.network
        self.has_classes, self.mix = bool(model.target.labels), model.blend.mix
        self.parts = [GRAPHS[type(part)](part) for part in model.blend.parts.values()]
        self.constants = {k: _constant(v) for k, v in vars(self.mix).items()} if self.mix else {}

    def forward(
        self, of_texts: list[Tensor], standard: Tensor, n_characters: Tensor, counts: list[Tensor]
    ) -> tuple[Tensor, Tensor]:
        (features, *read), network, mix = of_texts, self.network, self.constants
        places, outputs = torch.arange(features.shape[0]), features.new_zeros(0)
        if network:
            mask = torch.ones_like(features[None, :, 0], dtype=torch.bool)
            scores, size = network.policy(standard[None], mask)[0], network.bag_size
            # Padding lets a short bag give ``bag_size`` places too.
            best = F.pad(scores, (0, size), value=-torch.inf).topk(size)
            real = best.values > -torch.inf
            places, classifier = best.indices * real, network.classifier
            logits = classifier.combine(classifier.project(standard[places][None]), real[None])
            outputs = network.objective.to_target_units(logits)[0]
            read = [real.float() @ F.normalize(each[places]) / real.sum() for each in read]
        if self.mix:
            remaining = iter(counts)
            each = torch.cat([outputs, *(part(features, read, remaining) for part in self.parts)])
            share = (n_characters / mix["usual_length"]).clamp(max=1)
            outputs = mix["base"] + share ** mix["shrinkage_exponent"] * (
                mix["bias"] + each @ mix["matrix"]
            )
        return outputs.softmax(0) if self.has_classes else outputs, places


class _Ridge:
    def __init__(self, part: Any) -> None:
        self.counts_terms, self.reads_selection = (
            isinstance(part.view, Vocabulary),
            part.reads_selection,
        )
        padding = ((0, int(self.counts_terms)), (0, 0))  # one more term, without weight
        self.weights, self.intercept = (
            _constant(np.pad(part.weights, padding)),
            _constant(part.intercept),
        )
        self.idf = _constant(np.append(part.view.idf, 0) if self.counts_terms else [])

    def __call__(self, features: Tensor, read: list[Tensor], counts: Iterator[Tensor]) -> Tensor:
        """If the model skims, ``read`` has the transformer's mean features of the selection."""
        if not self.counts_terms:
            mean = read[0] if self.reads_selection else features.mean(0)
            return mean @ self.weights + self.intercept
        ids, times = next(counts), next(counts)
        return (
            F.normalize((1 + times.log()) * self.idf[ids], dim=0) @ self.weights[ids]
            + self.intercept
        )


class _Witnesses:
    def __init__(self, part: WitnessPart) -> None:
        self.arrays = {name: _constant(array) for name, array in part.arrays().items()}
        self.log_sizes = part.log_sizes.tolist()

    def __call__(self, features: Tensor, *unused: object) -> Tensor:
        arrays, (least, mean, largest) = self.arrays, self.log_sizes
        masses = F.softplus(F.normalize(features) @ arrays["weights"] + arrays["bias"]) + LEAST_MASS
        log_size = torch.ones_like(masses[:, :1]).sum(0).log().clamp(least, largest)
        evidence = masses.mean(0).log() - arrays["centres"]
        of_size: Tensor = (log_size - mean) * arrays["size_slopes"]
        return evidence @ arrays["matrix"] + of_size


GRAPHS: dict[type, Any] = {LinearPart: _Ridge, WitnessPart: _Witnesses, VerdictPart: VerdictGraph}

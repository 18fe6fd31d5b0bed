"""The whole model as one ONNX graph of one bag, and what a script needs to feed it."""

import contextlib
import io
import warnings
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_mil.errors import InputError, first_line
from lightning_mil.io.files import replacing, write_json, write_text
from lightning_mil.tasks import BagTask, ReinforcedMIL
from lightning_mil.text import characters
from lightning_mil.text.encoder import Encoder
from lightning_mil.text.static import StaticEncoder
from lightning_mil.text.transformer import CHARACTERS_PER_TOKEN, TransformerEncoder
from lightning_mil.text.words import UNSPACED

FORMAT_VERSION = 1
COUNTED = ("words", "characters")
LARGEST_FILE = 2 << 30  # bytes that ONNX allows


def export_model(task: BagTask, encoder: Encoder | None, out: Path) -> None:
    """``encoder`` must be in fp32. ``model.onnx`` is written last."""
    reader = check_exportable(task, encoder)
    if isinstance(encoder, StaticEncoder):
        encoder.make(np.arange(len(encoder.table)))
    assert isinstance(task, ReinforcedMIL)
    assert encoder is not None
    parts: dict[str, Any] = task.per_target[0].blend.parts
    terms = {name: parts[name].view.terms for name in COUNTED if name in parts}
    if "characters" in terms:
        terms["characters"] = terms["characters"].view(np.uint64).tolist()
    program = _traced(_Graph(task, encoder).eval(), list(terms), len(task.targets))
    tokenizer = reader.tokenizer.backend_tokenizer
    tokenizer.enable_truncation(reader.max_length, direction=reader.tokenizer.truncation_side)
    tokenizer.no_padding()
    settings = {
        "format_version": FORMAT_VERSION,
        "targets": {target.name: target.labels for target in task.targets},
        "max_texts": task.schema.table.get("max_texts"),
        "max_characters": reader.max_length * CHARACTERS_PER_TOKEN,
        "prompt": getattr(reader, "prompt", ""),
        "runs": [characters.SHORTEST, characters.LONGEST, int(characters.MULTIPLIER)],
        "unspaced": _unspaced_ranges(),
        "terms": terms,
    }
    (out / "model.onnx").unlink(missing_ok=True)  # it would not suit the new settings
    write_json(out / "settings.json", settings)
    write_text(out / "tokenizer.json", tokenizer.to_str())
    write_text(out / "example.py", Path(__file__).with_name("example.py").read_text())
    with replacing(out / "model.onnx") as partial:
        program.save(partial, external_data=False)


def check_exportable(task: BagTask, encoder: Encoder | None) -> TransformerEncoder:
    """Refuse a model that cannot be exported, or else return its transformer."""
    reader = encoder.reader if isinstance(encoder, StaticEncoder) else encoder
    obstacles = {
        "only ReinforcedMIL can, as in default, rl, static and skim": type(task)
        is not ReinforcedMIL,
        "its features are not a transformer's": not isinstance(reader, TransformerEncoder),
        "it splits documents into sentences": task.schema.table.get("sentences"),
        "it reads covariates": task.per_target[0].blend.controls,
    }
    if isinstance(reader, TransformerEncoder):
        obstacles["its tokenizer is written in Python"] = not hasattr(
            reader.tokenizer, "backend_tokenizer"
        )
        obstacles["its encoder is over 2 GB"] = (
            sum(p.nbytes for p in reader.parameters()) > LARGEST_FILE
        )
    for cause in (cause for cause, applies in obstacles.items() if applies):
        raise InputError(f"This {type(task).__name__} cannot be exported: {cause}.")
    if not find_spec("onnxscript"):
        raise InputError("Exporting needs more packages: pip install 'lightning_mil[export]'.")
    assert isinstance(reader, TransformerEncoder)
    return reader


def _traced(graph: "_Graph", counted: list[str], n_targets: int) -> Any:
    names = [f"{name}_{what}" for name in counted for what in ("ids", "counts")]
    counts = [part for _ in counted for part in (torch.tensor([0, 1, 1]), torch.ones(3))]
    tokens = (torch.ones(5, 3, dtype=torch.long), torch.ones(5, 3, dtype=torch.long))
    any_size = torch.export.Dim.DYNAMIC
    table = {0: any_size, 1: any_size}
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            contextlib.redirect_stderr(io.StringIO()),
            torch.no_grad(),
        ):
            return torch.onnx.export(
                graph,
                (*tokens, torch.ones(1), counts),
                input_names=["token_ids", "mask", "n_characters", *names],
                output_names=[f"target_{place}" for place in range(n_targets)],
                dynamic_shapes=(table, table, None, [{0: any_size}] * len(counts)),
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        parts = (
            f"{type(graph.encoder).__name__} or {graph.models[0].hparams['pooling']['class_path']}"
        )
        raise InputError(
            f"{parts} cannot be exported: {first_line(error.__cause__ or error)}"
        ) from error


def _unspaced_ranges() -> list[list[int]]:
    codes = np.r_[1:0xD800, 0xE000:0x110000]
    is_one = pc.match_substring_regex(pa.array([*map(chr, codes.tolist())]), f"[{UNSPACED}]")
    codes = codes[np.asarray(is_one)]
    runs = np.split(codes, np.flatnonzero(np.diff(codes) > 1) + 1)
    return [[int(run[0]), int(run[-1])] for run in runs]


def _constant(array: Any) -> Tensor:
    return torch.from_numpy(np.array(array, dtype=np.float32))


class _Graph(nn.Module):
    def __init__(self, task: ReinforcedMIL, encoder: Encoder) -> None:
        super().__init__()
        self.encoder, self.bag_size = encoder, task.bag_size
        self.models = task.per_target
        self.heads = nn.ModuleList(map(_Head, self.models))
        self.scaler, self.skims = self.models[0].scaler, task.skims

    def forward(
        self, token_ids: Tensor, mask: Tensor, n_characters: Tensor, counts: list[Tensor]
    ) -> tuple[Tensor, ...]:
        mask = mask > 0
        features = self.encoder(token_ids, mask).half().float()  # as the cache rounds them
        standard, outputs = self.scaler(features), []
        for head in self.heads:
            # Padding lets a short bag give ``bag_size`` places too.
            scores = head.policy(standard[None])[0]  # type: ignore[operator]
            best = F.pad(scores, (0, self.bag_size), value=-torch.inf).topk(self.bag_size)
            real = best.values > -torch.inf
            places, means = best.indices * real, {"features": features.mean(0)}
            if self.skims:
                read = self.encoder.reader(token_ids[places], mask[places]).half().float()  # type: ignore[operator]
                means["reader"] = real.float() @ F.normalize(read) / real.sum()
            outputs.append(head(standard[places], real, means, n_characters, counts))
        return tuple(outputs)


class _Head(nn.Module):
    """One target's network and blend, after the selection."""

    def __init__(self, model: ReinforcedMIL) -> None:
        super().__init__()
        self.policy, self.classifier, self.objective = (
            model.policy,
            model.classifier,
            model.objective,
        )
        self.has_classes, self.parts = bool(model.target.labels), list(model.blend.parts)
        parts: dict[str, Any] = model.blend.parts
        self.constants = {}
        for name, part in parts.items():
            is_counted = name in COUNTED  # those get one more term, without weight
            self.constants[f"{name} weights"] = _constant(
                np.pad(part.weights, ((0, int(is_counted)), (0, 0)))
            )
            self.constants[f"{name} intercept"] = _constant(part.intercept)
            if is_counted:
                self.constants[f"{name} idf"] = _constant(np.append(part.view.idf, 0))
        if mix := model.blend.mix:
            self.constants |= {name: _constant(value) for name, value in vars(mix).items()}

    def forward(
        self,
        selected: Tensor,
        real: Tensor,
        means: dict[str, Tensor],
        n_characters: Tensor,
        counts: list[Tensor],
    ) -> Tensor:
        own, read = (
            self.constants,
            self.classifier.combine(self.classifier.project(selected[None]), real[None]),
        )
        opinions, remaining = [self.objective.to_target_units(read)[0]], iter(counts)
        for name in self.parts:
            inputs, weights = means.get(name), own[f"{name} weights"]
            if inputs is None:
                ids, times = next(remaining), next(remaining)
                inputs, weights = (
                    F.normalize((1 + times.log()) * own[f"{name} idf"][ids], dim=0),
                    weights[ids],
                )
            opinions.append(inputs @ weights + own[f"{name} intercept"])
        outputs = opinions[0]
        if "matrix" in own:
            confidence = (n_characters / own["usual_amount"]).clamp(max=1) ** own["caution"]
            outputs = own["base"] + confidence * (own["bias"] + torch.cat(opinions) @ own["matrix"])
        return outputs.softmax(0) if self.has_classes else outputs

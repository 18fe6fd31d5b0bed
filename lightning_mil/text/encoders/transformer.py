"""Any model that ``transformers`` can load, as an encoder."""

import copy
import hashlib
import json
import logging
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_mil.bags import TrainingHashes
from lightning_mil.errors import InputError, first_line
from lightning_mil.schema import Layers, TokenPooling
from lightning_mil.store.migrations import training_hashes_of
from lightning_mil.text.encoders.encoder import Encoder
from lightning_mil.text.encoders.languages import script_of
from lightning_mil.text.encoders.layers import (
    checkpoint_gradients,
    layers_to_read,
    only_lowest,
    stacks_of,
)
from lightning_mil.text.encoders.onnx_graph import LARGEST_GRAPH, OnnxEngine
from lightning_mil.text.encoders.pretrained import (
    DEFAULT_ENCODER,
    SENTENCE_CONFIG,
    load_pretrained,
    stored_json,
    without_bars,
)

log = logging.getLogger(__name__)

# No token is this long on average, so the tokenizer is spared the rest of a very long text.
CHARACTERS_PER_TOKEN = 32
PROBE = "@Ann: We're HERE, see https://example.org"  # shows what a tokenizer normalises

WORTH_AN_ENGINE = 1_000_000  # characters. Building one takes as long as embedding a sixth of that
TOKENS_FOR_A_THREAD = 512
DROPOUT_RATES = ("dropout", "dropout_prob", "layerdrop")


class TransformerEncoder(Encoder):
    """A pretrained transformer, pooled over tokens.

    Of several layers, each is scaled to length 1, and they lie side by side from the lowest up.
    ``token_pooling`` is that of the last layer. The others take the mean.
    """

    def __init__(
        self,
        name: str = DEFAULT_ENCODER,
        token_pooling: TokenPooling = "mean",
        max_length: int | None = None,
        dtype: torch.dtype = torch.float32,
        layers: Layers = "last",
    ) -> None:
        super().__init__()
        self.layers = layers
        self._engine: OnnxEngine | None = None
        self._characters_expected = 0
        self.token_pooling: TokenPooling | None = token_pooling
        self.dtype: torch.dtype = dtype
        self.tokenizer, self.model = self._load(name)
        self.trained_on = TrainingHashes(**training_hashes_of(Path(name)))
        self.pad_id = self.tokenizer.pad_token_id or 0
        limit = self._length_limit()
        if max_length is not None and not 3 <= max_length <= limit:
            raise InputError(f"max_length is {max_length}, but {name} reads 3 to {limit} tokens.")
        if max_length is None:
            trained = (stored_json(name, SENTENCE_CONFIG) or {}).get("max_seq_length")
            max_length = min(limit, trained or limit)
        self.max_length: int = max_length
        try:
            self._lower = {} if layers == "last" else self._lower_layers()
            self.skips_final_norm = layers == "lower" and self._norms_its_last_layer()
            self.n_features = self.embed(["a"])[0].shape[1]
        except Exception as error:
            kind = type(self.model).__name__
            raise InputError(
                f"{name} is a {kind}, which cannot embed a text alone ({first_line(error)})."
            ) from error

    def _load(self, name: str) -> tuple[Any, Any]:
        return load_pretrained(name, self.dtype)

    def tokenize(self, texts: Sequence[str]) -> tuple[list[list[int]], list[bool]]:
        most = self.max_length * CHARACTERS_PER_TOKEN

        def encode(length: int) -> Any:
            options = {"return_attention_mask": False, "return_token_type_ids": False}
            return self.tokenizer(
                [text[:most] for text in texts], truncation=True, max_length=length, **options
            )

        encoded = encode(self.max_length)
        if encoded.encodings:
            over = [bool(encoding.overflowing) for encoding in encoded.encodings]
        else:  # a tokenizer that is written in Python does not say
            over = [len(ids) > self.max_length for ids in encode(self.max_length + 1)["input_ids"]]
        return encoded["input_ids"], [
            cut or len(text) > most for cut, text in zip(over, texts, strict=True)
        ]

    @property
    def text_model(self) -> Any:
        """The part that reads: an encoder without its decoder, or a larger model's text side."""
        if self.model.config.is_encoder_decoder and hasattr(self.model, "decoder"):
            return self.model.get_encoder()
        sides = (getattr(self.model, name, None) for name in ("text_model", "language_model"))
        return next(filter(None, sides), self.model)

    @torch.no_grad()
    def _probed_states(self) -> Any:
        token_ids = torch.tensor(self.tokenizer([PROBE])["input_ids"])[:, : self.max_length]
        inputs = {"input_ids": token_ids, "attention_mask": torch.ones_like(token_ids)}
        return self.text_model(**inputs, output_hidden_states=True).hidden_states

    def _norms_its_last_layer(self) -> bool:
        """Whether a pass that ends at the middle layer changes that layer's hidden state."""
        middle = max(self._lower)
        with only_lowest(self.text_model, max(middle, 1)):
            state = self._probed_states()[middle]
        return not torch.equal(state, self._probed_states()[middle])

    def _lower_layers(self) -> dict[int, int]:
        """The places of the hidden states that it reads besides the last, and their widths."""
        states = self._probed_states()
        places = layers_to_read(self.layers, states)
        lower = places if self.layers == "lower" else places[:-1]
        return {place: states[place].shape[-1] for place in lower}

    @property
    def layer_widths(self) -> Sequence[int]:
        lower = [*self._lower.values()]
        return lower if self.layers == "lower" else [*lower, self.n_features - sum(lower)]

    def forward(self, token_ids: Tensor, mask: Tensor) -> Tensor:
        if self.layers == "lower":
            # One more layer keeps the final norm off the middle one.
            with only_lowest(self.text_model, max(*self._lower, 1) + self.skips_final_norm):
                pooled, states = [], self._pass(token_ids, mask).hidden_states
        else:
            last, states = self._last_layer(token_ids, mask)
            if self.layers == "last":
                return last
            pooled = [last]
        pooled = [*(_mean(states[place], mask) for place in self._lower), *pooled]
        return torch.cat([F.normalize(each) for each in pooled], 1)

    def _pass(self, token_ids: Tensor, mask: Tensor) -> Any:
        options = {"output_hidden_states": True} if self._lower else {}
        return self.text_model(input_ids=token_ids, attention_mask=mask.long(), **options)

    def _last_layer(self, token_ids: Tensor, mask: Tensor) -> tuple[Tensor, Sequence[Tensor]]:
        """Pooled, and the hidden states if they are needed."""
        output = self._pass(token_ids, mask)
        last, states = output[0].float(), output.hidden_states if self._lower else ()
        if self.token_pooling == "first":
            return last[:, 0], states
        if self.token_pooling == "last":
            return last[torch.arange(len(last), device=last.device), mask.sum(1) - 1], states
        return _mean(last, mask), states

    def top_layer(self) -> "TransformerEncoder":
        """An encoder with the same weights, whose features are of the highest of these layers."""
        top = copy.copy(self)
        top.layers, top._lower = (
            ("lower", dict([*self._lower.items()][-1:])) if self.layers == "lower" else ("last", {})
        )
        top.n_features = top.embed(["a"])[0].shape[1]
        return top

    def with_final_norm(self) -> "TransformerEncoder":
        """With the features that some stored models were trained on: a normed middle layer."""
        normed = copy.copy(self)
        normed.skips_final_norm = False
        for digest in ("identity", "fingerprint"):
            vars(normed).pop(digest, None)
        return normed

    def expect(self, texts: pa.Array, rows: np.ndarray | slice = slice(None)) -> None:
        lengths = np.asarray(pc.binary_length(texts))[rows]
        self._expect_characters(int(lengths.clip(max=4 * self.max_length).sum()))

    def expect_many(self) -> None:
        self._expect_characters(WORTH_AN_ENGINE)

    def _expect_characters(self, n_characters: int) -> None:
        before = self._characters_expected
        self._characters_expected += n_characters
        is_small = sum(weight.nbytes for weight in self.parameters()) < LARGEST_GRAPH
        is_due = before < WORTH_AN_ENGINE <= self._characters_expected
        if is_due and is_small and self.is_fp32_on_cpu:
            self._engine = self._checked_engine()

    def _checked_engine(self) -> OnnxEngine | None:
        """None for an architecture that ONNX cannot run, or not with the same result."""
        probes = [" ".join([PROBE] * times) for times in (1, self.max_length)]
        batches = [np.array([ids] * 2) for ids in self.tokenize(probes)[0]]
        try:
            engine = OnnxEngine(self)
            for batch, features in zip(batches, engine(batches), strict=True):
                with torch.no_grad():
                    by_torch = self.encode_tokens(batch.tolist(), pad_to=1)
                np.testing.assert_allclose(
                    features, by_torch, atol=1e-4 * float(by_torch.abs().max())
                )
        except Exception as error:  # the exporter's and the runtime's errors share no base
            log.info("Embedding with torch, since ONNX Runtime failed: %s", first_line(error))
            return None
        return engine

    def _features_of(self, tokens: Sequence[list[int]]) -> Tensor:
        if self._engine is None or not self.is_fp32_on_cpu:
            return super()._features_of(tokens)
        groups = [members for members, _ in self._batches(tokens, TOKENS_FOR_A_THREAD, 1)]
        batches = [np.array([tokens[n] or [self.pad_id] for n in group]) for group in groups]
        features = np.concatenate(self._engine(batches))
        return torch.from_numpy(features[np.concatenate(groups).argsort()])

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_engine": None, "_characters_expected": 0}

    def unread_script(self, texts: Sequence[str]) -> str | None:
        scripts = Counter(filter(None, (script_of(text[:200]) for text in texts)))
        n_foreign = scripts.total() - scripts.pop("Latin", 0)
        if n_foreign <= len(texts) / 4 or self._foreign_share > 0.1:
            return None
        return scripts.most_common(1)[0][0]

    @cached_property
    def _foreign_share(self) -> float:
        """Of the vocabulary. English models have a few single letters of other scripts."""
        step = len(self.tokenizer) // 3000 + 1
        sample = [[number] for number in range(0, len(self.tokenizer), step)]
        scripts = [script_of(token) for token in self.tokenizer.batch_decode(sample)]
        return sum(script not in (None, "Latin") for script in scripts) / len(sample)

    def settings(self) -> dict[str, object]:
        if hasattr(self.tokenizer, "backend_tokenizer"):
            tokenizer = json.loads(self.tokenizer.backend_tokenizer.to_str())
            tokenizer.update(truncation=None, padding=None)  # the last call's, not the tokenizer's
        else:
            tokenizer = [self.tokenizer.get_vocab(), self.tokenizer.tokenize(PROBE)]
        config = self.model.config.to_diff_dict()
        for volatile in ("transformers_version", "architectures", "_name_or_path", "dtype"):
            config.pop(volatile, None)
        layers_read = [self.layers, *self._lower, *["without final norm"] * self.skips_final_norm]
        return {
            "tokenizer": hashlib.sha256(json.dumps(tokenizer, sort_keys=True).encode()).hexdigest(),
            "config": config,
            "token_pooling": self.token_pooling,
            "max_length": self.max_length,
        } | ({} if self.layers == "last" else {"layers_read": layers_read})

    def save(self, folder: Path) -> None:
        super().save(folder)
        with without_bars():
            self.model.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)

    def prepare_training(
        self, max_length: int, frozen_layers: int | None, checkpointing: bool
    ) -> None:
        """Train only the layers above the lowest ``frozen_layers``, and without dropout."""
        depth = self.text_model.config.num_hidden_layers
        frozen_layers = depth // 2 if frozen_layers is None else frozen_layers
        if frozen_layers >= depth:
            raise InputError(f"frozen_layers is {frozen_layers}; the encoder has {depth} layers.")
        self.max_length = min(max_length, self._length_limit())
        lists = (part for part in self.text_model.modules() if isinstance(part, nn.ModuleList))
        layers = [*stacks_of(self.text_model), *lists][0]
        self.model.requires_grad_(False)
        trained = layers[frozen_layers * len(layers) // depth :]  # ALBERT's layers share weights
        trained.requires_grad_(True)
        for part in self.model.modules():
            if isinstance(part, nn.Dropout):
                part.p = 0.0
            for name, rate in vars(part).items():  # T5 and BART keep their rates as plain numbers
                if isinstance(rate, float) and name.endswith(DROPOUT_RATES):
                    setattr(part, name, 0.0)
        if checkpointing:
            checkpoint_gradients(self.model, trained)
        self.train()

    def _length_limit(self) -> int:
        stated = getattr(self.text_model.config, "max_position_embeddings", None)
        positions = stated if stated and stated > 0 else 512
        # RoBERTa's family numbers positions from after the padding token.
        embeddings = getattr(self.text_model, "embeddings", None)
        padding = getattr(embeddings, "padding_idx", None)
        offset = 0 if padding is None else padding + 1
        return int(min(self.tokenizer.model_max_length, positions - offset))


def _mean(states: Tensor, mask: Tensor) -> Tensor:
    return (states.float() * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)

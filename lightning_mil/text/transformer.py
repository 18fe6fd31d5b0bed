"""Any model that ``transformers`` can load, as an encoder."""

import copy
import hashlib
import json
import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_mil.bags import TrainingHashes
from lightning_mil.errors import InputError, first_line, suggest
from lightning_mil.schema import Layers, TokenPooling
from lightning_mil.store.migrations import training_hashes_of
from lightning_mil.text.encoder import Encoder
from lightning_mil.text.layers import layers_to_read, only_lowest, stacks_of
from lightning_mil.text.onnx_graph import LARGEST_GRAPH, OnnxEngine

log = logging.getLogger(__name__)

DEFAULT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
MULTILINGUAL_ENCODER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"

COMMON_ENCODERS = (
    DEFAULT_ENCODER,
    "sentence-transformers/all-MiniLM-L12-v2",
    "sentence-transformers/all-mpnet-base-v2",
    MULTILINGUAL_ENCODER,
    "FacebookAI/roberta-base",
    "FacebookAI/xlm-roberta-base",
    "google-bert/bert-base-uncased",
    "distilbert/distilbert-base-uncased",
)
SENTENCE_CONFIG = "sentence_bert_config.json"
# No token is this long on average, so the tokenizer is spared the rest of a very long text.
CHARACTERS_PER_TOKEN = 32
# On CUDA, transformers would fetch code from the hub at each switch between train and eval.
NO_HUB_KERNELS = {"use_kernels": False}
PROBE = "@Ann: We're HERE, see https://example.org"  # shows what a tokenizer normalises

WORTH_AN_ENGINE = 1_000_000  # characters. Building one takes as long as embedding a sixth of that
TOKENS_FOR_A_THREAD = 512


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
            self.n_features = self.embed(["a"])[0].shape[1]
        except Exception as error:
            kind = type(self.model).__name__
            raise InputError(
                f"{name} is a {kind}, which cannot embed a text alone ({first_line(error)})."
            ) from error

    def _load(self, name: str) -> tuple[Any, Any]:
        return _load(name, self.dtype)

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
    def _lower_layers(self) -> dict[int, int]:
        """The places of the hidden states that it reads besides the last, and their widths."""
        token_ids = torch.tensor(self.tokenizer([PROBE])["input_ids"])[:, : self.max_length]
        inputs = {"input_ids": token_ids, "attention_mask": torch.ones_like(token_ids)}
        states = self.text_model(**inputs, output_hidden_states=True).hidden_states
        places = layers_to_read(self.layers, states)
        lower = places if self.layers == "lower" else places[:-1]
        return {place: states[place].shape[-1] for place in lower}

    @property
    def layer_widths(self) -> Sequence[int]:
        lower = [*self._lower.values()]
        return lower if self.layers == "lower" else [*lower, self.n_features - sum(lower)]

    def forward(self, token_ids: Tensor, mask: Tensor) -> Tensor:
        if self.layers == "lower":
            with only_lowest(self.text_model, max(*self._lower, 1)):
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

    def expect(self, texts: pa.Array, rows: np.ndarray | slice = slice(None)) -> None:
        before = self._characters_expected
        lengths = np.asarray(pc.binary_length(texts))[rows]
        self._characters_expected += int(lengths.clip(max=4 * self.max_length).sum())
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
                    wanted = self.encode_tokens(batch.tolist(), pad_to=1)
                np.testing.assert_allclose(features, wanted, atol=1e-4 * float(wanted.abs().max()))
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
        scripts = Counter(filter(None, (_script(text[:200]) for text in texts)))
        n_foreign = scripts.total() - scripts.pop("Latin", 0)
        if n_foreign <= len(texts) / 4 or self._foreign_share > 0.1:
            return None
        return scripts.most_common(1)[0][0]

    @cached_property
    def _foreign_share(self) -> float:
        """Of the vocabulary. English models have a few single letters of other scripts."""
        sample = [
            [number] for number in range(0, len(self.tokenizer), len(self.tokenizer) // 3000 + 1)
        ]
        scripts = [_script(token) for token in self.tokenizer.batch_decode(sample)]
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
        return {
            "tokenizer": hashlib.sha256(json.dumps(tokenizer, sort_keys=True).encode()).hexdigest(),
            "config": config,
            "token_pooling": self.token_pooling,
            "max_length": self.max_length,
        } | ({} if self.layers == "last" else {"layers_read": [self.layers, *self._lower]})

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
        lists = (
            part for part in self.text_model.modules() if isinstance(part, torch.nn.ModuleList)
        )
        layers = [*stacks_of(self.text_model), *lists][0]
        self.model.requires_grad_(False)
        layers[frozen_layers:].requires_grad_(True)
        for part in self.model.modules():
            if isinstance(part, torch.nn.Dropout):
                part.p = 0.0
            for name, rate in vars(part).items():  # T5 and BART keep their rates as plain numbers
                if isinstance(rate, float) and name.endswith(
                    ("dropout", "dropout_prob", "layerdrop")
                ):
                    setattr(part, name, 0.0)
        if checkpointing:
            self.model.gradient_checkpointing_enable({"use_reentrant": False})
        self.train()

    def _length_limit(self) -> int:
        positions = (
            max(getattr(self.text_model.config, "max_position_embeddings", 0) or 0, 0) or 512
        )
        # RoBERTa's family numbers positions from after the padding token.
        embeddings = getattr(self.text_model, "embeddings", None)
        padding = getattr(embeddings, "padding_idx", None)
        offset = 0 if padding is None else padding + 1
        return int(min(self.tokenizer.model_max_length, positions - offset))


def _mean(states: Tensor, mask: Tensor) -> Tensor:
    return (states.float() * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


@contextmanager
def without_bars() -> Iterator[None]:
    """Reading and writing local weights is quick. Only a download needs a progress bar."""
    from transformers.utils import logging as bars

    was_enabled = bars.is_progress_bar_enabled()
    bars.disable_progress_bar()
    try:
        yield
    finally:
        if was_enabled:
            bars.enable_progress_bar()


@contextmanager
def without_harmless_reports() -> Iterator[None]:
    """A missing pooler and a head that is left over do not matter. Other missing weights do."""

    def matters(record: logging.LogRecord) -> bool:
        if "LOAD REPORT" not in (report := record.getMessage()):
            return True
        faulty = re.findall(r"^(\S+).*\|.*(?:MISSING|MISMATCH|CONVERSION)", report, re.MULTILINE)
        return any("pooler." not in weight for weight in faulty)

    (logger := logging.getLogger("transformers.modeling_utils")).addFilter(matters)
    try:
        yield
    finally:
        logger.removeFilter(matters)


def _load(name: str, dtype: torch.dtype) -> tuple[Any, Any]:
    import transformers  # takes seconds, and tables of numbers never need it

    def read(offline: bool) -> tuple[Any, Any]:
        options: dict[str, Any] = {"local_files_only": offline, "trust_remote_code": False}
        config = transformers.AutoConfig.from_pretrained(name, **options)
        has_own_class = type(config) in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING
        loader = transformers.AutoModelForTextEncoding if has_own_class else transformers.AutoModel
        with without_bars() if offline else nullcontext(), without_harmless_reports():
            model = loader.from_pretrained(name, dtype=dtype, **NO_HUB_KERNELS, **options)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, **options)
        require_vocabulary(tokenizer)
        return tokenizer, model

    try:
        try:
            tokenizer, model = read(offline=True)
        except (OSError, ValueError, TypeError):  # not downloaded, or not all of it
            tokenizer, model = read(offline=False)
    except (OSError, ValueError, TypeError, ImportError) as error:
        raise cannot_load(name, error) from error
    drop_pooler(model)
    return tokenizer, model.eval()


def require_vocabulary(tokenizer: Any) -> None:
    """Without its files, transformers gives a tokenizer that knows no word."""
    if len(set(tokenizer.get_vocab()) - set(tokenizer.all_special_tokens)) < 3:
        raise OSError("its tokenizer files are missing; save them with tokenizer.save_pretrained")


def drop_pooler(model: Any) -> None:
    """It is never used, and is random wherever the checkpoint has none."""
    if getattr(model, "pooler", None) is not None:
        # SqueezeBERT calls it without asking whether there is one.
        model.pooler = torch.nn.Identity() if model.config.model_type == "squeezebert" else None


def full_name(name: str) -> str:
    """A folder's whole path, or a hub's name as it is."""
    folder = Path(name).expanduser()
    return str(folder.resolve()) if folder.is_dir() else str(name)


def cannot_load(name: str, error: Exception) -> InputError:
    hint = "" if Path(name).is_dir() or name in COMMON_ENCODERS else suggest(name, COMMON_ENCODERS)
    return InputError(f"Cannot load encoder {name!r} ({first_line(error)}). {hint}")


def stored_json(name: str, file: str) -> Any:
    """None only if the model is known to have no such file, which may set a length or a pooling."""
    path = Path(name, file) if Path(name).is_dir() else _from_hub(name, file)
    if path is None or not path.exists():
        return None
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {file} of {name!r} ({first_line(error)}).") from error


def _from_hub(name: str, file: str) -> Path | None:
    """The hub is asked once. Its list of the model's files is cached, for when it is offline."""
    import huggingface_hub as hub
    from huggingface_hub.utils.tqdm import disable_progress_bars

    config = None
    try:
        if (cached := hub.try_to_load_from_cache(name, file)) is not None:
            return Path(cached) if isinstance(cached, str) else None  # or else known to be absent
        config = hub.try_to_load_from_cache(name, "config.json")
        commit = Path(config).parent.name if isinstance(config, str) else None
        try:
            listed = hub.get_cached_repo_tree(name, revision=commit)
        except hub.errors.CachedRepoTreeNotFoundError:
            with disable_progress_bars():
                hub.snapshot_download(name, revision=commit, allow_patterns=["config.json", file])
            listed = hub.get_cached_repo_tree(name, revision=commit)
        if file not in (each.path for each in listed):
            return None
        return Path(hub.hf_hub_download(name, file, revision=commit))
    except Exception as error:  # the hub's errors share no base
        if config is None:
            raise cannot_load(name, error) from error
        raise InputError(
            f"The cache does not tell whether {name} has a {file}, which may set its length or "
            f"its pooling, and the hub does not answer. With a network, run: hf download {name}. "
            "Or give its folder, or both --data.max_length and --data.token_pooling."
        ) from error


def _script(text: str) -> str | None:
    """The script of most of a text's letters."""
    if text.isascii():
        return "Latin" if any(map(str.isalpha, text)) else None
    names = Counter(unicodedata.name(c, "").partition(" ")[0] for c in text if c.isalpha())
    return names.most_common(1)[0][0].title() if names else None

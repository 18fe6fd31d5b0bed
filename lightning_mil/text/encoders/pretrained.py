"""Reading a pretrained model's files, from a folder or the hub."""

import json
import logging
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch

from lightning_mil.errors import InputError, first_line, suggest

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
# On CUDA, transformers would fetch code from the hub at each switch between train and eval.
NO_HUB_KERNELS = {"use_kernels": False}
NO_TOKENIZER = "its tokenizer files are missing; save them with tokenizer.save_pretrained"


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


def load_pretrained(name: str, dtype: torch.dtype) -> tuple[Any, Any]:
    """Its tokenizer and its model."""
    import transformers  # takes seconds, and tables of numbers never need it

    def read(offline: bool) -> tuple[Any, Any]:
        options: dict[str, Any] = {"local_files_only": offline, "trust_remote_code": False}
        config = transformers.AutoConfig.from_pretrained(name, **options)
        has_text_class = type(config) in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING
        loader = transformers.AutoModelForTextEncoding if has_text_class else transformers.AutoModel
        model = loader.from_pretrained(name, dtype=dtype, **NO_HUB_KERNELS, **options)
        return transformers.AutoTokenizer.from_pretrained(name, **options), model

    return load_with(read, name)


def load_with(read: Callable[[bool], tuple[Any, Any]], name: str) -> tuple[Any, Any]:
    """``read`` gives a tokenizer and a model. It is asked to stay offline at first."""

    def attempt(offline: bool) -> tuple[Any, Any]:
        with without_bars() if offline else nullcontext(), without_harmless_reports():
            tokenizer, model = read(offline)
        # Without its files, transformers gives a tokenizer that knows no word.
        if len(set(tokenizer.get_vocab()) - set(tokenizer.all_special_tokens)) < 3:
            raise OSError(NO_TOKENIZER)
        return tokenizer, model

    try:
        try:
            tokenizer, model = attempt(offline=True)
        except (OSError, ValueError, TypeError):  # not downloaded, or not all of it
            tokenizer, model = attempt(offline=False)
    except (OSError, ValueError, TypeError, ImportError, AttributeError) as error:
        raise cannot_load(name, error) from error
    # A pooler is never used, and is random wherever the checkpoint has none.
    if getattr(model, "pooler", None) is not None:
        # SqueezeBERT calls it without asking whether there is one.
        model.pooler = torch.nn.Identity() if model.config.model_type == "squeezebert" else None
    return tokenizer, model.eval()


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

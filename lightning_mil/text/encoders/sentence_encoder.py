"""A sentence-transformers model with its own pooling, layers and prompt, in our batches."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lightning_mil.schema import Layers
from lightning_mil.text.encoders.encoder import Encoder
from lightning_mil.text.encoders.layers import called_with
from lightning_mil.text.encoders.pretrained import (
    NO_HUB_KERNELS,
    SENTENCE_CONFIG,
    load_with,
    stored_json,
    without_bars,
)
from lightning_mil.text.encoders.transformer import TransformerEncoder

PROMPTS_CONFIG = "config_sentence_transformers.json"


def has_extra_layers(name: str) -> bool:
    """Whether it does more than take the mean. That library takes seconds to import."""
    if not (modules := stored_json(name, "modules.json")):
        return False
    kinds = {module["type"].rpartition(".")[2]: module["path"] for module in modules}
    if kinds.keys() - {"Normalize"} != {"Transformer", "Pooling"} or kinds["Transformer"]:
        return True
    pooling = stored_json(name, f"{kinds['Pooling']}/config.json") or {}
    modes = [key for key, value in pooling.items() if key.startswith("pooling_mode_") and value]
    is_mean = pooling.get("pooling_mode", modes) in ("mean", ["pooling_mode_mean_tokens"])
    settings = stored_json(name, PROMPTS_CONFIG) or {}
    prompt = (settings.get("prompts") or {}).get(settings.get("default_prompt_name"))
    return bool(
        prompt or not is_mean or (stored_json(name, SENTENCE_CONFIG) or {}).get("do_lower_case")
    )


class SentenceEncoder(TransformerEncoder):
    def __init__(
        self, name: str, max_length: int | None, dtype: torch.dtype, layers: Layers = "last"
    ) -> None:
        super().__init__(name, "mean", max_length, dtype, layers)
        self.token_pooling = None

    def _load(self, name: str) -> tuple[Any, Any]:
        from sentence_transformers import SentenceTransformer

        for file in (SENTENCE_CONFIG, PROMPTS_CONFIG):  # it would do without one that is not cached
            stored_json(name, file)

        def read(offline: bool) -> tuple[Any, Any]:
            options = {"dtype": self.dtype} | NO_HUB_KERNELS
            self.whole: Any = SentenceTransformer(
                name, device="cpu", local_files_only=offline, model_kwargs=options
            )
            return self.whole.tokenizer, self.whole[0].auto_model

        tokenizer, model = load_with(read, name)
        self.whole.to(self.dtype).eval()
        self.prompt = self.whole.prompts.get(self.whole.default_prompt_name) or ""
        # Such as the prompt's length, for a pooling that leaves it out.
        probe = self.whole.preprocess(["a"], prompt=self.prompt or None)
        self._extras = {key: value for key, value in probe.items() if not isinstance(value, Tensor)}
        return tokenizer, model

    def _length_limit(self) -> int:
        return min(super()._length_limit(), self.whole.max_seq_length or 10**9)

    def tokenize(self, texts: Sequence[str]) -> tuple[list[list[int]], list[bool]]:
        return super().tokenize([self.prompt + text for text in texts])

    def _last_layer(self, token_ids: Tensor, mask: Tensor) -> tuple[Tensor, Sequence[Tensor]]:
        inputs = self._extras | {"input_ids": token_ids, "attention_mask": mask.long()}
        options = {"output_hidden_states": True, "return_dict": True} if self._lower else {}
        with called_with(self.text_model, **options) as outputs:
            features: Tensor = self.whole(inputs)["sentence_embedding"]
        states = outputs[0].hidden_states if self._lower else ()
        return features[:, : self.whole.truncate_dim].float(), states

    def settings(self) -> dict[str, object]:
        layers = [(type(part).__name__, part.get_config_dict()) for part in list(self.whole)[1:]]
        return super().settings() | {"prompt": self.prompt, "layers": layers}

    def save(self, folder: Path) -> None:
        Encoder.save(self, folder)
        with without_bars():
            self.whole.save(str(folder), create_model_card=False)

"""A Hugging Face model that runs in this process."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from lightning_mil.errors import InputError, first_line
from lightning_mil.text.encoders.encoder import best_device, has_fast_bf16
from lightning_mil.text.encoders.pretrained import NO_HUB_KERNELS, without_bars
from lightning_mil.verdicts.judge.prompts import (
    LEAST_ON_ANSWERS,
    YES_OR_NO,
    Prompt,
    Reply,
    Unanswered,
)

TOKENS_AT_ONCE = {"cpu": 512, "cuda": 8192}
LONGEST_PROMPT = 4096  # tokens, whatever the model allows: attention's memory grows fast


class LocalModel:
    """One forward pass for each prompt, which compares ``yes`` and ``no`` as the next token."""

    def __init__(self, source: str) -> None:
        folder = Path(source).expanduser()
        self.source = str(folder) if folder.is_dir() else source
        self.name = folder.resolve().name if folder.is_dir() else source
        self.device = best_device()
        self.place = f"on this machine's {'CPU' if self.device.type == 'cpu' else 'GPU'}"

    def prepare(self) -> None:
        self._answer_tokens  # noqa: B018

    def replies(self, prompts: Sequence[Prompt]) -> Iterator[tuple[Prompt, Reply]]:
        tokenizer, model = self._loaded
        positions = getattr(model.config, "max_position_embeddings", None) or LONGEST_PROMPT
        context = min(tokenizer.model_max_length, positions, LONGEST_PROMPT)
        tokens = {prompt: self._tokens(prompt) for prompt in prompts}
        waiting = sorted(tokens, key=lambda prompt: -len(tokens[prompt]))
        while waiting:
            if (longest := len(tokens[waiting[0]])) > context:
                yield waiting.pop(0), Unanswered.TOO_LONG
                continue
            size = max(TOKENS_AT_ONCE[self.device.type] // longest, 1)
            batch, waiting = waiting[:size], waiting[size:]
            yield from zip(batch, self._read([tokens[prompt] for prompt in batch]), strict=True)

    def _tokens(self, prompt: Prompt) -> list[int]:
        tokenizer, model = self._loaded
        worded = prompt.worded(YES_OR_NO)
        if tokenizer.chat_template:
            turn = [{"role": "user", "content": worded}]
            worded = tokenizer.apply_chat_template(
                turn, tokenize=False, add_generation_prompt=True, enable_thinking=False
            )
        elif not model.config.is_encoder_decoder:
            worded += "\nAnswer:"
        return list(
            tokenizer.encode(worded, add_special_tokens=not tokenizer.chat_template, verbose=False)
        )

    @torch.inference_mode()
    def _read(self, batch: list[list[int]]) -> list[Reply]:
        tokenizer, model = self._loaded
        inputs = tokenizer.pad({"input_ids": batch}, return_tensors="pt").to(self.device)
        output = model.generate(**inputs, generation_config=self._one_token)
        chances = output.logits[0].double().softmax(-1)
        yes, no = (chances[:, tokens].sum(1).tolist() for tokens in self._answer_tokens)
        return [
            p / (p + q) if p + q >= LEAST_ON_ANSWERS else Unanswered.DECLINED
            for p, q in zip(yes, no, strict=True)
        ]

    @cached_property
    def _one_token(self) -> Any:
        from transformers import GenerationConfig

        return GenerationConfig(
            max_new_tokens=1,
            do_sample=False,
            num_beams=1,
            output_logits=True,
            return_dict_in_generate=True,
            pad_token_id=self._loaded[0].pad_token_id,
        )

    @cached_property
    def _answer_tokens(self) -> list[list[int]]:
        """Those that spell yes, and those that spell no."""
        tokenizer, found = self._loaded[0], []
        for word in ("yes", "no"):
            spellings = (space + form for space in ("", " ") for form in (word, word.title()))
            encoded = (tokenizer.encode(each, add_special_tokens=False) for each in spellings)
            whole = {t[-1] for t in encoded if tokenizer.decode(t[-1:]).strip().lower() == word}
            found.append(sorted(whole))
        if not all(found):
            raise InputError(f"{self.name} cannot be a judge: it has no tokens for yes and no.")
        return found

    @cached_property
    def _loaded(self) -> tuple[Any, Any]:
        """Its tokenizer and its model. The hub is asked only if they are not here."""
        try:
            try:
                return self._load(offline=True)
            except (OSError, ValueError, TypeError):
                return self._load(offline=False)
        except (OSError, ValueError, TypeError, ImportError, AttributeError) as error:
            raise InputError(
                f"Cannot load the judge {self.source!r} ({first_line(error)}). Give a language "
                "model such as google/flan-t5-base, or a URL that starts with http:// or https://."
            ) from error

    def _load(self, offline: bool) -> tuple[Any, Any]:
        import transformers

        options: dict[str, Any] = {"local_files_only": offline, "trust_remote_code": False}
        config = transformers.AutoConfig.from_pretrained(self.source, **options)
        if not any(map(_writes_text, config.architectures or ())):
            raise ValueError("it writes no text")
        loader: Any = transformers.AutoModelForCausalLM
        if config.is_encoder_decoder:
            loader = transformers.AutoModelForSeq2SeqLM
        dtype = torch.bfloat16 if has_fast_bf16(self.device) else torch.float32
        with without_bars() if offline else nullcontext():
            model = loader.from_pretrained(self.source, dtype=dtype, **NO_HUB_KERNELS, **options)
        tokenizer = transformers.AutoTokenizer.from_pretrained(self.source, **options)
        tokenizer.padding_side = "right" if config.is_encoder_decoder else "left"
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        return tokenizer, model.to(self.device).eval()


def _writes_text(architecture: str) -> bool:
    """An encoder would load too, with a head of random weights."""
    return architecture.endswith(("ForCausalLM", "ForConditionalGeneration", "LMHeadModel"))

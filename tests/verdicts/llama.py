"""A real OpenAI-compatible server: llama.cpp's, with a small model from the Hugging Face hub."""

import json
import socket
import subprocess
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

from tests.processes import wait_for

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def write_gguf(file):
    """The model in the format that llama.cpp reads."""
    import gguf

    config, tokenizer, chat = (
        json.loads(Path(hf_hub_download(CHAT_MODEL, f"{name}.json")).read_text())
        for name in ("config", "tokenizer", "tokenizer_config")
    )
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(file, "llama")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])

    vocabulary, markers = tokenizer["model"]["vocab"], {t["id"] for t in tokenizer["added_tokens"]}
    kinds = gguf.TokenType.NORMAL, gguf.TokenType.CONTROL
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(vocabulary, key=vocabulary.get))
    writer.add_token_types([kinds[token in markers] for token in range(len(vocabulary))])
    writer.add_token_merges(tokenizer["model"]["merges"])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(chat["chat_template"])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, weight in load_file(hf_hub_download(CHAT_MODEL, "model.safetensors")).items():
        if n_heads := heads.get(name.split(".")[-2]):  # it rotates neighbours, not a head's halves
            weight = weight.unflatten(0, (n_heads, 2, -1)).transpose(1, 2).flatten(0, 2)
        weight = weight.half() if weight.dim() > 1 else weight.float()
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), weight.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@contextmanager
def llama_server(program, file, key, context):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = ["--model", file, "--host", "127.0.0.1", "--port", port, "--api-key", key]
    options += ["--ctx-size", context, "--parallel", 1, "--threads", 1, "--no-warmup"]

    def is_ready():
        assert server.poll() is None, "llama-server has ended"
        with suppress(OSError):
            return urllib.request.urlopen(f"http://127.0.0.1:{port}/health", timeout=5)

    with subprocess.Popen([program, *map(str, options)]) as server:
        try:
            wait_for(is_ready, pause=0.1)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            server.kill()

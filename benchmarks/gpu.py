"""Speed on the GPUs present, from generated texts and with no network. `make test-gpu` runs it."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from sentence_transformers import SentenceTransformer
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import BertConfig, BertModel, PreTrainedTokenizerFast

from lightning_mil.console import quieten, without_epochs
from lightning_mil.recipes.parser import RecipeParser
from lightning_mil.runs.training import Training
from lightning_mil.schema import EncoderChoice
from lightning_mil.tables.files import write_json
from lightning_mil.text.encoders.loading import load_encoder
from lightning_mil.text.encoders.pretrained import NO_HUB_KERNELS

WORDS = "the of and to in that it was for on are with they be at one have this from good".split()  # noqa: SIM905
SIGNAL = "awful"
METHODS = ("rl", "rl-paper", "mil", "mean-mlp", "transfer", "rl-finetune")
PRECISIONS = ("32-true", "bf16-mixed", "16-mixed")
BAG_SIZE, EPOCHS = 30, 2


def write_encoder(folder):
    """Random weights in the shape of the default encoder, which cost as much to run."""
    vocabulary = {word: n for n, word in enumerate(["[PAD]", "[UNK]", SIGNAL, *WORDS])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="[PAD]", model_max_length=256
    ).save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6}
    BertModel(BertConfig(vocab_size=len(vocabulary), **sizes)).save_pretrained(folder)
    return folder


def posts(n_bags, median_length):
    """Lengths have a long tail, as those of comments do. Every other bag has three signals."""
    random, bags = np.random.default_rng(0), np.arange(n_bags).repeat(BAG_SIZE)
    lengths = random.lognormal(np.log(median_length), 0.9, len(bags)).clip(2, 240).astype(int)
    signals = (bags % 2 == 1) & (np.arange(len(bags)) % BAG_SIZE < 3)
    texts = [
        " ".join([*[SIGNAL] * 4 * int(signal), *random.choice(WORDS, length)])
        for length, signal in zip(lengths, signals, strict=True)
    ]
    return pd.DataFrame({"bag": bags, "text": texts, "label": bags % 2})


def timed(work):
    start = time.perf_counter()
    result = work()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - start, result


def embedding(name, texts, device):
    ours = load_encoder(EncoderChoice(name, None), device).to(device)
    theirs = SentenceTransformer(name, device=str(device), model_kwargs={**NO_HUB_KERNELS})
    for warm_up in (ours.embed, theirs.encode):
        warm_up(texts[: len(texts) // 10])
    seconds, (features, _) = timed(lambda: ours.embed(texts))
    their_seconds, expected = timed(lambda: theirs.encode(texts))
    cosines = torch.cosine_similarity(torch.tensor(features).float(), torch.tensor(expected))
    if not cosines.min() > 0.99:
        sys.exit(f"Our features differ from sentence-transformers': a cosine of {cosines.min()}.")
    theirs.to(ours.dtype)
    return {
        "texts a second": len(texts) / seconds,
        "against sentence-transformers": their_seconds / seconds,
        f"against it in {ours.dtype}": timed(lambda: theirs.encode(texts))[0] / seconds,
        "least cosine": cosines.min().item(),
    }


def training(arguments, method, precision):
    """A whole short training: any pretraining, validation and the blend, with cached features."""
    own = [f"--config=methods/{method}", f"--trainer.precision={precision}", "--trainer.devices=1"]
    recipe = RecipeParser([*arguments, *own]).recipe()
    if on_gpu := torch.cuda.is_available():
        torch.cuda.reset_peak_memory_stats()
    with tempfile.TemporaryDirectory() as folder, without_epochs():
        seconds, trained = timed(Training(recipe, Path(folder), resumable=False).run_alone)
    figures = {"seconds": seconds, "validation score": trained.history["main"][-1]["val/score"]}
    return figures | ({"megabytes": torch.cuda.max_memory_allocated() / 2**20} if on_gpu else {})


def ddp(arguments, n_devices, out):
    """The whole command, with its start."""
    command = [sys.executable, "-m", "lightning_mil", "fit", *arguments, "--config=cluster/ddp"]
    command += [f"--trainer.devices={n_devices}", f"--out={out}"]
    seconds, _ = timed(lambda: subprocess.run(command, check=True, capture_output=True))
    score = json.loads((out / "metrics.json").read_text())["test/macro_f1"]
    return {"seconds": seconds, "test macro-F1": score}


def measure(given, work):
    """Each figure by its name, as soon as it is known."""
    device = torch.device("cpu" if given.rehearse else "cuda")
    n_devices = 1 if given.rehearse else torch.cuda.device_count()
    name = "CPU, as a rehearsal" if given.rehearse else torch.cuda.get_device_name()
    yield "hardware", {"device": name, "count": n_devices, "torch": torch.__version__}
    encoder = str(given.encoder or write_encoder(work / "encoder"))
    table = posts(20, 3) if given.rehearse else posts(600, 40)
    table.to_parquet(work / "posts.parquet")
    yield "embedding", embedding(encoder, table["text"].tolist(), device)
    arguments = [f"--data.path={work}/posts.parquet", f"--data.encoder={encoder}"]
    arguments += [f"--data.cache_dir={work}/cache", f"--trainer.accelerator={device.type}"]
    arguments += [f"--trainer.max_epochs={1 if given.rehearse else EPOCHS}"]
    arguments += ["--trainer.limit_train_batches=1"] * given.rehearse
    training(arguments, METHODS[0], PRECISIONS[0])  # it fills the cache, and pays for imports
    for method in METHODS:
        for precision in PRECISIONS[:1] if given.rehearse else PRECISIONS:
            yield f"{method}, {precision}", training(arguments, method, precision)
    for count in sorted({1, n_devices}):
        yield f"DDP on {count}", ddp(arguments, count, work / f"ddp-{count}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("runs/gpu/figures.json"))
    parser.add_argument("--encoder", type=Path, help="A model's folder, in place of a random one.")
    parser.add_argument("--rehearse", action="store_true", help="Check this script on a CPU.")
    given, figures = parser.parse_args(), {}
    if not (given.rehearse or torch.cuda.is_available()):
        sys.exit("torch finds no GPU.")
    quieten()
    with tempfile.TemporaryDirectory() as work:
        for name, own in measure(given, Path(work)):
            print(f"{name}: {own}", flush=True)
            write_json(given.output, figures := figures | {name: own})

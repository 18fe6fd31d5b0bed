"""Encoders on a node without a network, and what loading one fetches and prints."""

import logging
import shutil

import huggingface_hub
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from lightning_mil import InputError
from lightning_mil.schema import EncoderChoice
from lightning_mil.text.encoders.loading import load_encoder
from tests.text.test_encoders import write_sentence_model

CPU, NAME, COMMIT = torch.device("cpu"), "someone/encoder", "a" * 40


@pytest.fixture
def cached(encoder, tmp_path, monkeypatch):
    """The snapshot of a model that plain transformers has downloaded. The hub is out of reach."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    repository = tmp_path / "hub/models--someone--encoder"
    shutil.copytree(encoder, repository / "snapshots" / COMMIT)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(COMMIT)
    return repository


@pytest.mark.parametrize(("pooling", "length"), [(None, None), ("mean", None), (None, 16)])
def test_a_file_that_is_not_cached_may_still_exist(pooling, length, cached):
    with pytest.raises(InputError, match="hf download someone/encoder"):
        load_encoder(EncoderChoice(NAME, pooling, length), CPU)


def test_it_loads_offline_once_nothing_is_in_doubt(cached):
    assert load_encoder(EncoderChoice(NAME, "mean", 16), CPU).max_length == 16
    (absent := cached / ".no_exist" / COMMIT).mkdir(parents=True)
    for file in ("modules.json", "sentence_bert_config.json"):
        (absent / file).touch()
    assert load_encoder(EncoderChoice(NAME, None), CPU).max_length == 32


def test_a_damaged_file_is_not_taken_for_an_absent_one(encoder, tmp_path):
    shutil.copytree(encoder, tmp_path / "copy")
    (tmp_path / "copy/sentence_bert_config.json").write_text('{"max_seq_length": 1')
    with pytest.raises(InputError, match="Cannot read sentence_bert_config"):
        load_encoder(EncoderChoice(str(tmp_path / "copy"), None), CPU)


@pytest.mark.parametrize("has_own_layers", [False, True])
def test_no_kernels_are_fetched(has_own_layers, encoder, tmp_path):
    name = write_sentence_model("dense", encoder, tmp_path / "model") if has_own_layers else encoder
    ours = load_encoder(EncoderChoice(name, None), CPU)
    ours.prepare_training(16, None, checkpointing=False)
    assert not ours.model.use_kernels


@pytest.mark.parametrize(("lacking", "is_reported"), [("pooler", False), ("layer.1", True)])
def test_only_missing_weights_that_matter_are_reported(
    lacking, is_reported, encoder, tmp_path, caplog, monkeypatch
):
    file = shutil.copytree(encoder, tmp_path / "copy") / "model.safetensors"
    save_file({k: v.clone() for k, v in load_file(file).items() if lacking not in k}, file)
    monkeypatch.setattr(transformers.logging.get_logger(), "propagate", True)
    with caplog.at_level(logging.WARNING, "transformers"):
        load_encoder(EncoderChoice(str(file.parent), None), CPU)
    assert ("MISSING" in caplog.text) == is_reported

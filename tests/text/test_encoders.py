"""Encoders of many families, sentence-transformers' own layers, and devices."""

import copy
import json
import shutil
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

import lightning_mil
from lightning_mil import InputError
from lightning_mil.data import TableDataModule
from lightning_mil.schema import EncoderChoice
from lightning_mil.tasks import InstanceTransfer, PaperRLMIL, ReinforcedMIL
from lightning_mil.text.encoders.loading import load_encoder
from lightning_mil.text.encoders.static import StaticEncoder
from lightning_mil.text.encoders.transformer import TransformerEncoder
from tests.corpora import plain_trainer, point_data, points, posts

TEXTS = ["w1 w2 w3", "w4", "w5 " * 50, "w6 w7 " * 5]
CPU = torch.device("cpu")
SIZES = {"vocab_size": 80, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
BERT = SIZES | {"intermediate_size": 16, "max_position_embeddings": 34}
BART = {
    f"{side}_{size}": 2
    for side in ("encoder", "decoder")
    for size in ("layers", "attention_heads", "ffn_dim")
}
BART |= {"vocab_size": 80, "d_model": 16, "attention_dropout": 0.2, "activation_dropout": 0.2}
FAMILIES = {
    "xlnet": {"vocab_size": 80, "d_model": 16, "n_layer": 2, "n_head": 2, "d_inner": 16},
    # With the default range, its grouped layers hardly change a text's features.
    "squeezebert": BERT | {"embedding_size": 16, "initializer_range": 0.2},
    "mamba": {"vocab_size": 80, "hidden_size": 16, "num_hidden_layers": 2},
    "m2m_100": BART,
    "pegasus": BART,
    "bart": BART,
    "t5": {"vocab_size": 80, "d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 2, "num_heads": 2},
    "clip": {"text_config": BERT, "vision_config": BERT | {"image_size": 8, "patch_size": 4}},
    "gemma3": {
        "text_config": BERT | {"num_key_value_heads": 2, "head_dim": 8},
        "vision_config": SIZES | {"intermediate_size": 16, "image_size": 8, "patch_size": 4},
        "mm_tokens_per_image": 4,
    },
    "gpt2": BERT,
    "qwen3": BERT | {"num_key_value_heads": 1, "head_dim": 8},
    "modernbert": BERT | {"local_attention": 8, "pad_token_id": 0},
    "mpnet": BERT,
    "albert": BERT | {"embedding_size": 16},
    "BertweetTokenizer": BERT,
    "PhobertTokenizer": BERT,
}


def write_family(family, folder, tokenizer_folder):
    if family.endswith("Tokenizer"):  # these are written in Python
        pieces = ["w", *(f"{n}{end}" for n in range(10) for end in ("", ""))]
        (folder / "vocab.txt").write_text("".join(f"{piece} 1\n" for piece in pieces))
        (folder / "bpe.codes").write_text("a b 1\n")
        tokenizer = getattr(transformers, family)(
            str(folder / "vocab.txt"), str(folder / "bpe.codes")
        )
    else:
        tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_folder)
    tokenizer.save_pretrained(folder)
    kind = "roberta" if family.endswith("Tokenizer") else family
    config = transformers.AutoConfig.for_model(kind, **FAMILIES.get(family, BERT))
    torch.manual_seed(0)
    transformers.AutoModel.from_config(config).save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_embeds_is_saved_and_trains_without_dropout(family, encoder, tmp_path):
    ours = TransformerEncoder(write_family(family, tmp_path, encoder), max_length=20)
    features, cut = ours.embed(TEXTS)
    assert cut.tolist() == [False, False, True, family.endswith("Tokenizer")]
    assert len(np.unique(features, axis=0)) == 4
    tokens = ours.tokenize(TEXTS)[0]
    np.testing.assert_allclose(ours.encode_tokens(tokens, pad_to=16).detach(), features, atol=3e-3)

    ours.save(tmp_path / "copy")
    saved = TransformerEncoder(str(tmp_path / "copy"), max_length=20)
    np.testing.assert_array_equal(saved.embed(TEXTS)[0], features)
    assert (saved.identity, len(saved.fingerprint)) == (ours.identity, 32)

    ours.prepare_training(20, None, checkpointing=False)
    trained = ours.encode_tokens(tokens)
    assert trained.requires_grad
    np.testing.assert_allclose(trained.detach(), features, atol=3e-3)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_gives_several_layers_or_its_lower_half(family, encoder, tmp_path):
    name = write_family(family, tmp_path, encoder)
    last, several, lower = (
        TransformerEncoder(name, max_length=20, layers=layers).embed(TEXTS)[0].astype(float)
        for layers in ("last", "several", "lower")
    )
    assert several.shape == (4, 3 * 16)
    unit = last / np.linalg.norm(last, axis=1, keepdims=True)
    np.testing.assert_allclose(several[:, -16:], unit, atol=2e-3)
    np.testing.assert_allclose(several[:, :32], lower, atol=2e-3)
    assert not np.allclose(lower[:, -16:], unit, atol=2e-3)


@pytest.mark.parametrize("static", [False, True])
def test_features_of_a_normed_middle_layer_serve_only_their_model(static, encoder, tmp_path):
    name = write_family("gpt2", tmp_path, encoder)
    choice = EncoderChoice(name, static=static, layers="lower")
    today = load_encoder(choice, CPU, "fp32")
    normed = TransformerEncoder(name, layers="lower").with_final_norm()
    normed = StaticEncoder(normed, tmp_path) if static else normed
    assert today.fingerprint != normed.fingerprint
    assert not np.allclose(today.embed(TEXTS)[0], normed.embed(TEXTS)[0], atol=2e-3)
    for trained_on in (today, normed):
        loaded = load_encoder(replace(choice, identity=trained_on.identity), CPU, "fp32")
        assert loaded.fingerprint == trained_on.fingerprint
        np.testing.assert_array_equal(loaded.embed(TEXTS)[0], trained_on.embed(TEXTS)[0])


@pytest.mark.parametrize("family", ["mpnet", "albert", "xlnet", "squeezebert", "t5", "gpt2"])
def test_checkpointing_keeps_less_and_gives_the_same_gradients(family, encoder, tmp_path):
    def gradients(checkpointing):
        ours, kept = TransformerEncoder(name), []
        ours.prepare_training(20, None, checkpointing)
        ours = copy.deepcopy(ours)  # as weight averaging does
        with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
            features = ours.encode_tokens(ours.tokenize(TEXTS)[0])
        features[:, 0].sum().backward()
        return [weight.grad for weight in ours.parameters() if weight.requires_grad], len(kept)

    name = write_family(family, tmp_path, encoder)
    (plain, n_plain), (recomputed, n_kept) = gradients(False), gradients(True)
    assert any(gradient is not None and gradient.any() for gradient in plain)
    torch.testing.assert_close(recomputed, plain)
    assert n_kept < n_plain


def test_the_lower_half_skips_the_upper_layers_and_keeps_them(encoder, tmp_path):
    lower, passes = TransformerEncoder(encoder, layers="lower"), []
    for place, layer in enumerate(lower.model.encoder.layer):
        layer.register_forward_hook(lambda *_, place=place: passes.append(place))
    several = TransformerEncoder(encoder, layers="several").embed(TEXTS)[0]
    np.testing.assert_allclose(lower.embed(TEXTS)[0], several[:, :64], atol=1e-3)
    assert set(passes) == {0}
    lower.save(tmp_path)
    np.testing.assert_array_equal(
        TransformerEncoder(str(tmp_path), layers="several").embed(TEXTS)[0], several
    )


def test_a_long_job_runs_in_onnx_runtime_with_the_same_features(encoder, monkeypatch):
    ours, texts = TransformerEncoder(encoder, layers="several"), [*TEXTS, *posts(20)["text"]]
    ours.expect(pa.array(texts))
    by_torch, fingerprint = ours.embed(texts)[0], ours.fingerprint
    assert ours._engine is None
    ours.expect(pa.array(texts * 1000))
    monkeypatch.setattr(ours.model, "forward", None)
    np.testing.assert_allclose(ours.embed(texts)[0], by_torch, atol=5e-4)
    monkeypatch.undo()
    assert TransformerEncoder(encoder, layers="several").fingerprint == fingerprint
    np.testing.assert_array_equal(copy.deepcopy(ours).embed(texts)[0], by_torch)


@pytest.mark.parametrize(
    "family", ["roberta", "mpnet", "distilbert", "t5", "dense", "qwen3", "modernbert"]
)
def test_the_engine_runs_the_common_families_without_a_mask(family, encoder, tmp_path):
    if family == "dense":
        write_sentence_model(family, encoder, tmp_path)
    else:
        write_family(family, tmp_path, encoder)
    ours = load_encoder(EncoderChoice(str(tmp_path), None, 20, layers="several"), CPU, "fp32")
    by_torch = ours.embed(TEXTS)[0]
    ours.expect(pa.array(TEXTS * 10_000))
    assert ours._engine is not None
    np.testing.assert_allclose(ours.embed(TEXTS)[0], by_torch, atol=1e-3)


def test_an_engine_that_gives_other_features_is_not_used(encoder, monkeypatch):
    def wrong(_):
        return lambda batches: [np.ones((len(batch), 32)) for batch in batches]

    monkeypatch.setattr("lightning_mil.text.encoders.transformer.OnnxEngine", wrong)
    before = (ours := TransformerEncoder(encoder)).embed(TEXTS)[0]
    ours.expect(pa.array(TEXTS * 10_000))
    np.testing.assert_array_equal(ours.embed(TEXTS)[0], before)


def test_a_model_of_images_is_refused_by_name(encoder, tmp_path):
    shutil.copytree(encoder, tmp_path, dirs_exist_ok=True)
    config = transformers.ViTConfig(**SIZES, intermediate_size=16, image_size=8, patch_size=4)
    transformers.ViTModel(config).save_pretrained(tmp_path)
    with pytest.raises(InputError, match="is a ViTModel"):
        TransformerEncoder(str(tmp_path))


def test_a_folder_without_its_tokenizer_is_refused(encoder, tmp_path):
    shutil.copytree(encoder, tmp_path / "bare", ignore=shutil.ignore_patterns("tokenizer*"))
    with pytest.raises(InputError, match="tokenizer files are missing"):
        TransformerEncoder(str(tmp_path / "bare"))


def write_sentence_model(kind, encoder, folder):
    parts = [
        modules.Transformer(encoder),
        modules.Pooling(32, "cls" if kind == "cls" else "mean", kind != "hidden prompt"),
    ]
    parts += [modules.Dense(32, 12), modules.Normalize()] * (kind == "dense")
    prompt = (
        {"prompts": {"own": "great music "}, "default_prompt_name": "own"}
        if "prompt" in kind
        else {}
    )
    SentenceTransformer(modules=parts, **prompt).save(str(folder))
    return str(folder)


@pytest.mark.parametrize("kind", ["mean", "cls", "dense", "prompt", "hidden prompt"])
def test_features_are_those_of_sentence_transformers(kind, encoder, tmp_path):
    name = write_sentence_model(kind, encoder, tmp_path / "model")
    expected = SentenceTransformer(name).encode(TEXTS, convert_to_tensor=True).cpu()
    ours = TableDataModule(posts(6), encoder=name).view().encoder
    ours.save(tmp_path / "copy")
    choice = EncoderChoice(str(tmp_path / "copy"), None, layers="several", passages=True)
    for each in (ours, load_encoder(choice, CPU)):
        found = torch.tensor(each.embed(TEXTS)[0][:, 2 * 32 :]).float()
        assert torch.cosine_similarity(found, expected).min() > 0.999
        assert each.identity == ours.identity
    plain = TableDataModule(posts(6), encoder=encoder).view().encoder
    as_before = TableDataModule(posts(6), encoder=name, token_pooling="mean").view().encoder
    assert (ours.fingerprint == as_before.fingerprint) == (kind == "mean")
    np.testing.assert_array_equal(as_before.embed(TEXTS)[0], plain.embed(TEXTS)[0])


def test_a_saved_model_keeps_its_encoders_layers(encoder, tmp_path):
    name, table = write_sentence_model("dense", encoder, tmp_path / "model"), posts(40)
    data = TableDataModule(table, encoder=name)
    lightning_mil.fit(data, tmp_path / "run", model := ReinforcedMIL(epochs=2))
    shutil.rmtree(name)
    bags = table.groupby("bag", sort=False)["text"].agg(list)
    expected = model.model.read(data.embed()).outputs[0].softmax(-1)
    np.testing.assert_allclose(
        lightning_mil.load(tmp_path / "run").predict_proba(bags), expected, atol=0.02
    )
    assert (
        json.loads((tmp_path / "run/model/manifest.json").read_text())["model"]["schema"][
            "n_features"
        ]
        == 2 * 32 + 12
    )


def test_a_script_that_the_encoder_cannot_read(real_encoder):
    assert real_encoder.unread_script(["\u3042\u308a\u304c\u3068\u3046"] * 3) == "Hiragana"
    assert (
        real_encoder.unread_script(["Caf\xe9 \U0001f642", "Thanks", "Hi", "No", "\u0434\u0430"])
        is None
    )
    table = posts(12).assign(text=lambda t: "\u0441\u043b\u043e\u0432\u043e " + t.index.astype(str))
    assert "multilingual" in TableDataModule(table).embedding.encoder.name
    data = TableDataModule(table, as_typed=["text"])
    data.embed()
    assert any("(Cyrillic)" in note and "multilingual" in note for note in data.split.corpus.notes)


def test_the_encoder_follows_the_trainer(encoder, monkeypatch):
    monkeypatch.setattr(
        "lightning_mil.text.encoders.loading.has_fast_bf16", lambda device: device.type == "cuda"
    )
    data = TableDataModule(posts(20), encoder=encoder)
    for_a_gpu = data.embedding.load(torch.device("cuda", 0)).model
    assert (for_a_gpu.dtype, for_a_gpu.device) == (torch.bfloat16, CPU)
    plain_trainer(max_epochs=1).fit(ReinforcedMIL(blend=[]), data)
    assert data.embedding.loaded.model.dtype == torch.float32


class WithoutFloat64(TorchFunctionMode):
    """Takes for a device's tensors all that ``to`` has moved, and all that comes of those."""

    def __init__(self):
        super().__init__()
        self.on_device, self.n_checked = WeakIdKeyDictionary(), 0

    def __torch_function__(self, function, types, arguments=(), options=None):
        result, name = function(*arguments, **(options or {})), getattr(function, "__name__", "")
        given = tree_leaves((arguments, options))
        if name == "cpu" or (
            name == "to" and any(isinstance(x, str) and x == "cpu" for x in given)
        ):
            return result.clone()
        if any(
            isinstance(x, torch.device) or (isinstance(x, torch.Tensor) and x in self.on_device)
            for x in given
        ):
            if name == "to" and result is arguments[0] and not result.requires_grad:
                result = result.clone()
            for tensor in (x for x in tree_leaves(result) if isinstance(x, torch.Tensor)):
                assert tensor.dtype != torch.float64, f"{name} gave float64 on the device"
                self.on_device[tensor], self.n_checked = True, self.n_checked + 1
        return result


@pytest.mark.parametrize("kind", [ReinforcedMIL, PaperRLMIL, InstanceTransfer])
def test_no_float64_reaches_the_device(kind):
    table = points(30).assign(label=lambda table: table["bag"] / 7)
    data, trainer = (
        point_data(table, target="regression"),
        plain_trainer(max_epochs=1, limit_train_batches=2),
    )
    with WithoutFloat64() as device:
        trainer.fit(task := kind(), data)
        trainer.test(task, data, verbose=False)
        task.model.read(data.view().bags("test"))
        with pytest.raises(AssertionError, match="float64"):
            torch.ones(1).double().to(task.device)
    assert device.n_checked > 100

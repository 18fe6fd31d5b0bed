"""Ways to run the default encoder on a CPU, in the same batches. It needs the openvino package."""

import time

import numpy as np
import onnxruntime
import openvino
import pandas as pd
import torch
from common import options, record
from onnxruntime.quantization import quantize_dynamic
from sentence_transformers import SentenceTransformer

from lightning_mil.text.transformer import DEFAULT_ENCODER, TransformerEncoder

N_TEXTS = 1000


class Through(TransformerEncoder):
    """Our tokenizing and batching, with another engine for the pass."""

    engine = None

    def forward(self, token_ids, mask):
        if self.engine is None:
            return super().forward(token_ids, mask)
        inputs = {"token_ids": token_ids.numpy(), "mask": mask.numpy()}
        return torch.from_numpy(self.engine(inputs))


def engines(work):
    plain, eight, threads = work / "fp32.onnx", work / "int8.onnx", torch.get_num_threads()
    example = (torch.ones(5, 3, dtype=torch.long), torch.ones(5, 3, dtype=torch.bool))
    shapes = [dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC)] * 2
    program = torch.onnx.export(
        TransformerEncoder().eval(), example, dynamic_shapes=shapes, verbose=False
    )
    for node in program.model.graph:  # the quantizer infers the shapes itself
        for value in set(node.outputs) - set(program.model.graph.outputs):
            value.shape = None
    for value in program.model.graph.initializers.values():
        value.shape = value.const_value.shape
    program.save(plain, external_data=False)
    quantize_dynamic(plain, eight, per_channel=True, op_types_to_quantize=["MatMul"])
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = threads
    for name, file in (("fp32", plain), ("int8", eight)):
        session = onnxruntime.InferenceSession(file, settings)
        yield f"ONNX Runtime, {name}", lambda inputs, own=session: own.run(None, inputs)[0]
    for name, file, hint in (
        ("fp32", plain, "f32"),
        ("bf16", plain, "bf16"),
        ("int8", eight, "f32"),
    ):
        config = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": hint}
        compiled = openvino.Core().compile_model(file, "CPU", config)
        yield f"OpenVINO, {name}", lambda inputs, own=compiled: own(inputs)[0]


def ways(work):
    yield "sentence-transformers", SentenceTransformer(DEFAULT_ENCODER).encode
    for name, dtype in (("fp32", torch.float32), ("bf16", torch.bfloat16)):
        ours = TransformerEncoder(dtype=dtype)
        yield f"ours, {name}", lambda texts, own=ours: own.embed(texts)[0]
    encoder = Through()
    for name, engine in engines(work):
        encoder.engine = engine
        yield name, lambda texts: encoder.embed(texts)[0]


if __name__ == "__main__":
    given, figures, reference = options(__doc__), {}, None
    given.work.mkdir(parents=True, exist_ok=True)
    texts = pd.read_parquet(given.data / "toxic/comments.parquet")["comment_text"][
        :N_TEXTS
    ].tolist()
    for name, embed in ways(given.work):
        embed(texts[:20])
        started = time.perf_counter()
        features = torch.from_numpy(np.float32(embed(texts)))
        seconds = time.perf_counter() - started
        reference = reference or (seconds, features)
        cosines = torch.cosine_similarity(features, reference[1])
        figures[name] = {
            "texts a second": N_TEXTS / seconds,
            "ratio": reference[0] / seconds,
            "mean cosine": cosines.mean().item(),
            "least cosine": cosines.min().item(),
        }
    record("speed-backends", figures)

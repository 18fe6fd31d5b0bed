"""Encoders as ONNX graphs, for an export and for speed on a CPU."""

import contextlib
import io
import logging
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_mil.text.encoders.layers import called_with

ANY_SIZE = torch.export.Dim.DYNAMIC
LARGEST_GRAPH = 2 << 30  # bytes that ONNX allows
OPSET_WITH_ATTENTION = 23  # as one operator
SLOW_FUSIONS = ["SkipLayerNormFusion"]  # its kernel is slower than the two that it replaces


def traced(graph: nn.Module, example: Sequence[Any], shapes: Sequence[Any], **options: Any) -> Any:
    """An ``ONNXProgram``, without the exporter's chatter."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            contextlib.redirect_stderr(io.StringIO()),
            torch.no_grad(),
            torch.random.fork_rng(devices=[]),
        ):
            return torch.onnx.export(
                graph.eval(),
                tuple(example),
                dynamic_shapes=tuple(shapes),
                dynamo=True,
                verbose=False,
                **options,
            )
    finally:
        logger.setLevel(level)


class _Unpadded(nn.Module):
    def __init__(self, encoder: Any) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, token_ids: Tensor) -> Any:
        with called_with(self.encoder.text_model, attention_mask=None):  # masking takes a tenth
            return self.encoder(token_ids, torch.ones_like(token_ids, dtype=torch.bool))


class OnnxEngine:
    """An encoder's pass in ONNX Runtime, whose matrix products suit more CPUs than torch's do."""

    def __init__(self, encoder: nn.Module) -> None:
        import onnxruntime
        from onnxscript.optimizer import optimize_ir

        example, shapes = [torch.ones(5, 3, dtype=torch.long)], [{0: ANY_SIZE, 1: ANY_SIZE}]
        # The exporter's own optimizer would also fuse rotary embeddings, into a node that fails.
        program = traced(
            _Unpadded(encoder), example, shapes, opset_version=OPSET_WITH_ATTENTION, optimize=False
        )
        optimize_ir(program.model)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        graph = program.model_proto.SerializeToString()
        self.session = onnxruntime.InferenceSession(
            graph, options, ["CPUExecutionProvider"], disabled_optimizers=SLOW_FUSIONS
        )

    def __call__(self, batches: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Each thread takes whole batches, which is faster than sharing each product."""
        with ThreadPoolExecutor(torch.get_num_threads()) as threads:
            return list(threads.map(self._run, batches))

    def _run(self, token_ids: np.ndarray) -> np.ndarray:
        return np.asarray(self.session.run(None, {"token_ids": token_ids})[0])

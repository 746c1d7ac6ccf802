"""Quantise the convolutions of a float ONNX graph to INT8, with explicit Q/DQ nodes."""

import logging
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import onnx
from onnxruntime import quantization

CONVOLUTIONS = ["Conv", "ConvTranspose"]
Feed = dict[str, np.ndarray]


class FeedReader(quantization.CalibrationDataReader):
    def __init__(self, feeds: Iterable[Feed]):
        self.feeds = iter(feeds)

    def get_next(self) -> Feed | None:
        return next(self.feeds, None)


def quantise_model(
    float_path: Path, int8_path: Path, feeds: Iterable[Feed], float_node_names: Sequence[str] = ()
) -> None:
    """Quantise symmetrically with float biases, the only form that TensorRT accepts.

    `feeds` are the graph inputs that calibrate the scales. Nodes in `float_node_names` are not quantised.
    """
    # The quantiser warns on the root logger about a pre-processing step that these graphs do not need.
    logging.disable(logging.WARNING)
    quantization.quantize_static(
        float_path, int8_path, FeedReader(feeds), quant_format=quantization.QuantFormat.QDQ,
        activation_type=quantization.QuantType.QInt8, weight_type=quantization.QuantType.QInt8,
        per_channel=True, op_types_to_quantize=CONVOLUTIONS, nodes_to_exclude=list(float_node_names),
        extra_options={
            "ActivationSymmetric": True, "WeightSymmetric": True, "AddQDQPairToWeight": True,
            "DedicatedQDQPair": True, "QuantizeBias": False,
            "OpTypesToExcludeOutputQuantization": CONVOLUTIONS,
        },
    )  # fmt: skip
    logging.disable(logging.NOTSET)
    model = onnx.load(int8_path)
    _bypass_qdq_outside_convolutions(model.graph)
    onnx.save(model, int8_path)


def _bypass_qdq_outside_convolutions(graph: onnx.GraphProto) -> None:
    """Reconnect every node but convolutions to the float tensor from before its Q/DQ pair.

    The quantiser rounds a tensor for all its consumers, which would erase faint defects from scan - page.
    """
    producers = {node.output[0]: node for node in graph.node}
    for node in graph.node:
        if node.op_type in CONVOLUTIONS:
            continue
        for index, name in enumerate(node.input):
            if name in producers and producers[name].op_type == "DequantizeLinear":
                quantise_node = producers[producers[name].input[0]]
                node.input[index] = quantise_node.input[0]

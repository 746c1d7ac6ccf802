"""Converts one call of a kernel to a serialised ONNX graph."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from engines.runtime.half_precision import HalfPrecisionRewriter
from engines.runtime.kernel import KernelCall, is_tracing, map_leaves
from engines.runtime.tracing import (
    ONNX_TYPES,
    UINT8,
    Node,
    Shape,
    Trace,
    TracedArray,
    get_storage_dtype,
    make_int64,
    narrow_dtype,
)

OPSET = 17
IR_VERSION = 8


@dataclass(frozen=True)
class TensorSpec:
    name: str
    shape: Shape
    dtype: np.dtype

    @property
    def graph_shape(self) -> Shape:
        """A scalar crosses the graph's boundary as one element."""
        return self.shape or (1,)


@dataclass(frozen=True)
class KernelGraph:
    """`inputs` correspond to `KernelCall.inputs`, with None for one that the graph does not read."""

    name: str
    model: bytes
    inputs: list[TensorSpec | None]
    # The kernel's result, with a `TensorSpec` for each array.
    outputs: Any


def trace_kernel(call: KernelCall) -> KernelGraph:
    trace = Trace()
    inputs: list[TensorSpec] = []
    outputs: list[TensorSpec] = []

    def add_input(value: Any) -> TracedArray:
        spec = TensorSpec(f"input_{len(inputs)}", value.shape, narrow_dtype(value.dtype))
        inputs.append(spec)
        trace.declare_tensor(spec.name, spec.shape, spec.dtype)
        array = TracedArray(trace, spec.name, spec.graph_shape, spec.dtype)
        if spec.dtype == UINT8:
            array = array.apply("Cast", to=ONNX_TYPES[get_storage_dtype(UINT8)])
        return array.reshape(spec.shape)

    def add_output(array: TracedArray) -> TensorSpec:
        spec = TensorSpec(f"output_{len(outputs)}", array.shape, array.dtype)
        outputs.append(spec)
        if not array.shape:
            array = array.apply("Reshape", make_int64([1]), shape=(1,))
        attributes = {"to": ONNX_TYPES[UINT8]} if spec.dtype == UINT8 else {}
        trace.nodes.append(Node("Cast" if attributes else "Identity", [array.name], spec.name, attributes))
        trace.declare_tensor(spec.name, spec.shape, spec.dtype)
        return spec

    token = is_tracing.set(True)
    try:
        output_tree = map_leaves(add_output, call.run_with(add_input))
    finally:
        is_tracing.reset(token)
    _remove_unused_nodes(trace, outputs)
    trace.nodes = HalfPrecisionRewriter(trace).rewrite_nodes()
    used_names = {name for node in trace.nodes for name in node.inputs}
    name = call.function.__name__
    model = _serialise(trace, name, [spec for spec in inputs if spec.name in used_names], outputs, used_names)
    return KernelGraph(
        name, model, [spec if spec.name in used_names else None for spec in inputs], output_tree
    )


def _remove_unused_nodes(trace: Trace, outputs: list[TensorSpec]) -> None:
    used_names = {spec.name for spec in outputs}
    for node in reversed(trace.nodes):
        if node.output in used_names:
            used_names.update(node.inputs)
    trace.nodes = [node for node in trace.nodes if node.output in used_names]


def _serialise(
    trace: Trace, name: str, inputs: list[TensorSpec], outputs: list[TensorSpec], used_names: set[str]
) -> bytes:
    # Imported here, since the CPU runtime never needs it.
    from onnx import helper, numpy_helper

    def describe_tensors(specs: list[TensorSpec]) -> list[Any]:
        return [
            helper.make_tensor_value_info(spec.name, ONNX_TYPES[spec.dtype], spec.graph_shape)
            for spec in specs
        ]

    graph = helper.make_graph(
        [
            helper.make_node(operator, input_names, [output_name], output_name, **attributes)
            for operator, input_names, output_name, attributes in trace.nodes
        ],
        name,
        describe_tensors(inputs),
        describe_tensors(outputs),
        [numpy_helper.from_array(value, key) for key, value in trace.constants.items() if key in used_names],
    )
    opsets = [helper.make_opsetid("", OPSET)]
    return bytes(helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION).SerializeToString())

"""Rewrites a trace to hold 8-bit levels as float16, which represents them exactly in half the memory.

Only nodes that select, move, compare or briefly average levels are rewritten. Coordinates, filters and sums
stay float32.
"""

from collections import defaultdict
from math import prod

import numpy as np

from engines.runtime.tracing import BOOL, FLOAT, ONNX_TYPES, UINT8, Node, Trace

HALF = np.dtype(np.float16)
# `onnx.TensorProto.FLOAT16`.
ONNX_HALF = 10
VIEW_OPERATORS = {"Identity", "Reshape"}
EXACT_OPERATORS = {
    *VIEW_OPERATORS,
    *("Concat", "Expand", "Gather", "GatherElements", "Pad", "ScatterElements", "Slice", "Transpose"),
    *("Floor", "Max", "MaxPool", "Min", "Neg", "ReduceMax", "ReduceMin", "Round", "Where"),
}
# These give the same result, which is not a float, for either type of operand.
TYPE_CHANGING_OPERATORS = {"Cast", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"}
# The mean of this many levels is within half a level, even if it is accumulated in float16.
MAX_AVERAGED_COUNT = 16


class HalfPrecisionRewriter:
    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        # The float32 tensors that float16 can hold.
        self._levels = {name for name, value in trace.constants.items() if self._is_exact(value)}
        for node in trace.nodes:
            if trace.storage_dtypes[node.output] == FLOAT and self._preserves_levels(node):
                self._levels.add(node.output)
        # The types in which each float tensor is read.
        self._read_dtypes: dict[str, set[np.dtype]] = defaultdict(set)

    def rewrite_nodes(self) -> list[Node]:
        """Return the new nodes, and add their float16 constants to the trace."""
        # Readers come first, since they decide the type in which a tensor is computed.
        groups = [self._rewrite_node(node) for node in reversed(self._trace.nodes)]
        for name, value in list(self._trace.constants.items()):
            if HALF in self._read_dtypes[name]:
                self._trace.constants[_get_name(name, HALF)] = value.astype(HALF)
        return [node for group in reversed(groups) for node in group]

    @staticmethod
    def _is_exact(value: np.ndarray) -> bool:
        return value.dtype == FLOAT and bool(np.array_equal(value, value.clip(-255, 255).astype(HALF)))

    def _list_float_inputs(self, node: Node) -> list[str]:
        return [name for name in node.inputs if self._trace.storage_dtypes[name] == FLOAT]

    def _compute_reduction_ratio(self, node: Node) -> float:
        return self._trace.sizes[node.inputs[0]] / self._trace.sizes[node.output]

    def _preserves_levels(self, node: Node) -> bool:
        if node.operator == "Cast":
            return self._trace.storage_dtypes[node.inputs[0]] in (UINT8, BOOL)
        if not self._levels.issuperset(self._list_float_inputs(node)):
            return False
        if node.operator == "ReduceMean":
            return self._compute_reduction_ratio(node) <= MAX_AVERAGED_COUNT
        if node.operator == "AveragePool":
            return prod(node.attributes["kernel_shape"]) <= MAX_AVERAGED_COUNT
        if node.operator == "Add":
            # The offset of rounding half up.
            return np.array_equal(self._trace.constants.get(node.inputs[1], 0), 0.5)
        return node.operator in EXACT_OPERATORS

    def _rewrite_node(self, node: Node) -> list[Node]:
        float_inputs = self._list_float_inputs(node)
        if node.output not in self._levels:
            is_half = node.operator in TYPE_CHANGING_OPERATORS and self._levels.issuperset(float_inputs)
            return [self._convert_inputs(node, HALF if is_half else FLOAT)]
        read_dtypes = sorted(self._read_dtypes[node.output] or {FLOAT}, key=str)
        if node.operator in VIEW_OPERATORS or node.operator == "Cast":
            return [self._convert_node(node, dtype) for dtype in read_dtypes]
        # Unless the node reduces its input, a conversion after it would cost what float16 saves.
        if HALF not in read_dtypes and self._compute_reduction_ratio(node) < 2:
            return [self._convert_node(node, FLOAT)]
        conversion = Node("Cast", [_get_name(node.output, HALF)], node.output, {"to": ONNX_TYPES[FLOAT]})
        return [self._convert_node(node, HALF), *[conversion] * (FLOAT in read_dtypes)]

    def _convert_inputs(self, node: Node, dtype: np.dtype) -> Node:
        float_inputs = self._list_float_inputs(node)
        for name in float_inputs:
            self._read_dtypes[name].add(dtype)
        return node._replace(
            inputs=[_get_name(name, dtype) if name in float_inputs else name for name in node.inputs]
        )

    def _convert_node(self, node: Node, dtype: np.dtype) -> Node:
        attributes = {"to": ONNX_HALF} if node.operator == "Cast" and dtype == HALF else node.attributes
        return self._convert_inputs(node, dtype)._replace(
            output=_get_name(node.output, dtype), attributes=attributes
        )


def _get_name(name: str, dtype: np.dtype) -> str:
    return f"{name}_half" if dtype == HALF else name

"""Replace CumSum nodes with Range, because TensorRT evaluates them slowly or incorrectly.

Before 10.8 its parser expands CumSum into a sequential loop. From 10.8, two CumSum nodes with the same input
accumulate along the same axis (NVIDIA/TensorRT#4551). The flow graphs of sheetgate 0.3 and earlier, which
installed bundles still contain, compute their pixel coordinates with such a pair.
"""

import numpy as np
import onnx
from onnx import helper, numpy_helper

# The coordinate grid of the flow graphs is (1, rows, columns).
GRID_RANK = 3


def replace_cumsum_nodes(graph: onnx.GraphProto) -> None:
    """Rewrite each cumulative sum of a grid of ones in place, with bit-identical results.

    Raises `ValueError` for any other CumSum node.
    """
    producers = {output: node for node in graph.node for output in node.output}
    nodes: list[onnx.NodeProto] = []
    for node in graph.node:
        nodes += _make_range_nodes(node, producers) if node.op_type == "CumSum" else [node]
    del graph.node[:]
    graph.node.extend(nodes)


def _get_scalar(producer: onnx.NodeProto | None, op_type: str) -> float | None:
    """The `value` attribute of `producer`, or None unless it is an `op_type` node with a single value."""
    if producer is None or producer.op_type != op_type:
        return None
    values = [
        numpy_helper.to_array(attribute.t) for attribute in producer.attribute if attribute.name == "value"
    ]
    return values[0].item() if values and values[0].size == 1 else None


def _make_range_nodes(node: onnx.NodeProto, producers: dict[str, onnx.NodeProto]) -> list[onnx.NodeProto]:
    ones, axis_name = node.input
    (output,) = node.output
    axis = _get_scalar(producers.get(axis_name), "Constant")
    is_inclusive_and_forward = not any(attribute.i for attribute in node.attribute)
    if _get_scalar(producers.get(ones), "ConstantOfShape") != 1 or axis not in (1, 2):
        raise ValueError(f"CumSum node '{output}' does not sum a grid of ones along axis 1 or 2")
    if not is_inclusive_and_forward:
        raise ValueError(f"CumSum node '{output}' sets `exclusive` or `reverse`")
    shape = producers[ones].input[0]
    one, index, broadcast_shape, length, limit, integers, floats, vector = (
        f"{output}/{name}"
        for name in ("one", "index", "broadcast_shape", "length", "limit", "integers", "floats", "vector")
    )
    constants = {one: 1, index: axis, broadcast_shape: [-1 if i == axis else 1 for i in range(GRID_RANK)]}
    return [
        *(
            helper.make_node("Constant", [], [name], value=numpy_helper.from_array(np.array(value, np.int64)))
            for name, value in constants.items()
        ),
        helper.make_node("Gather", [shape, index], [length], axis=0),
        helper.make_node("Add", [length, one], [limit]),
        # In integers: TensorRT's parser requires constant bounds for a floating-point Range.
        helper.make_node("Range", [one, limit, one], [integers]),
        helper.make_node("Cast", [integers], [floats], to=onnx.TensorProto.FLOAT),
        helper.make_node("Reshape", [floats, broadcast_shape], [vector]),
        helper.make_node("Mul", [ones, vector], [output]),
    ]

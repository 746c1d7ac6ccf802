"""Builds ONNX graphs layer by layer, because decors are trained on the appliance, which has no torch."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from engines.decor.network import MID_GREY, PaddingMode

OPSET = 17
IR_VERSION = 8


class GraphWriter:
    """Methods take and return tensor names. `image` is the uint8 NHWC input `pixels`, as float32 NCHW."""

    def __init__(self, padding_mode: PaddingMode = "edge") -> None:
        self._padding_mode = padding_mode
        self._nodes: list[Any] = []
        self._initialisers: list[Any] = []
        # The convolutions of the colour or grey image, which quantisation leaves in float.
        self.input_conv_names: list[str] = []
        self.image = self.add_node(
            "Transpose", self.add_node("Cast", "pixels", to=TensorProto.FLOAT), perm=[0, 3, 1, 2]
        )

    def add_node(self, operator: str, *inputs: str | np.ndarray, **attributes: Any) -> str:
        """An array among `inputs` becomes an initialiser."""
        name = f"{operator}_{len(self._nodes)}"
        input_names = [value if isinstance(value, str) else self._add_initialiser(value) for value in inputs]
        self._nodes.append(helper.make_node(operator, input_names, [name], name, **attributes))
        return name

    def add_conv(
        self,
        source: str,
        weights: np.ndarray,
        bias: np.ndarray,
        stride: int = 1,
        pad: int = 0,
        groups: int = 1,
    ) -> str:
        arrays = (array.astype(np.float32) for array in (weights, bias))
        name = self.add_node("Conv", source, *arrays, strides=[stride] * 2, pads=[pad] * 4, group=groups)
        if weights.shape[1] in (1, 3):
            self.input_conv_names.append(name)
        return name

    def add_pooling(self, source: str, kind: str, size: Sequence[int]) -> str:
        """`kind` is "Average" or "Max". `size` (rows, columns) is also the stride."""
        return (
            source
            if max(size) == 1
            else self.add_node(f"{kind}Pool", source, kernel_shape=size, strides=size)
        )

    def add_squared_norm(self, source: str) -> str:
        """The sum of the channels' squares."""
        return self.add_node("ReduceSum", self.add_node("Mul", source, source), np.array([1], np.int64))

    def add_padding(self, source: str, padding_px: int, mode: str | None = None) -> str:
        """`mode` overrides the writer's padding mode."""
        mode = mode or self._padding_mode
        widths = np.array([0, 0, padding_px, padding_px] * 2, np.int64)
        fill = [np.array(MID_GREY, np.float32)] if mode == "constant" else []
        return self.add_node("Pad", source, widths, *fill, mode=mode)

    def add_upsampling(self, source: str, factors: Sequence[int]) -> str:
        attributes = {
            "mode": "nearest",
            "coordinate_transformation_mode": "asymmetric",
            "nearest_mode": "floor",
        }
        scales = np.array([1, 1, *factors], np.float32)
        return source if max(factors) == 1 else self.add_node("Resize", source, "", scales, **attributes)

    def serialise_model(self, **outputs: str) -> bytes:
        """`outputs` maps each graph output's name to its tensor. More nodes may be added afterwards."""
        nodes = [helper.make_node("Identity", [source], [name]) for name, source in outputs.items()]
        graph = helper.make_graph(
            self._nodes + nodes,
            "decor",
            [helper.make_tensor_value_info("pixels", TensorProto.UINT8, ["images", "rows", "columns", 3])],
            [helper.make_tensor_value_info(name, TensorProto.FLOAT, [None] * 4) for name in outputs],
            self._initialisers,
        )
        opsets = [helper.make_opsetid("", OPSET)]
        return bytes(
            helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION).SerializeToString()
        )

    def _add_initialiser(self, array: np.ndarray) -> str:
        self._initialisers.append(numpy_helper.from_array(array, f"weights_{len(self._initialisers)}"))
        return str(self._initialisers[-1].name)

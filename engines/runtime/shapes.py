"""A shape check. Both runtimes apply it, so that code tested on the CPU also fits the GPU."""

from collections.abc import Mapping

import numpy as np

from engines.runtime.base import EngineError, ShapeRanges


def check_input_shapes(graph_name: str, inputs: Mapping[str, np.ndarray], shapes: ShapeRanges) -> None:
    for name in shapes.keys() & inputs.keys():
        min_shape, _, max_shape = shapes[name]
        shape = inputs[name].shape
        if len(shape) != len(min_shape) or not all(
            low <= size <= high for low, size, high in zip(min_shape, shape, max_shape, strict=True)
        ):
            raise EngineError(f"{graph_name}: input '{name}' is {shape}, outside {min_shape} to {max_shape}.")

"""The interface between the pipeline and an inference runtime."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Protocol

# The command line imports this module, and `--help` must not wait for numpy.
if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import DTypeLike

    from engines.runtime.device_array import Array

Precision = Literal["float", "int8"]
Shape = tuple[int, ...]
Arrays = Mapping[str, "np.ndarray"]
# The (min, optimal, max) shapes of each input that has a dynamic axis.
ShapeRanges = Mapping[str, tuple[Shape, Shape, Shape]]


class EngineError(Exception):
    """A graph failed to build or run, or returned an invalid result."""


class Graph(Protocol):
    def run(self, **inputs: Array) -> dict[str, np.ndarray]:
        """Return the outputs by name, on the host."""

    def run_on_device(self, **inputs: Array) -> dict[str, Array]:
        """Return the outputs as the runtime's own arrays, for kernels to read. It does not synchronise."""


class Runtime(Hashable, Protocol):
    name: str
    precision: Precision
    # Display text: the library, its version, the device and the precision.
    target: str
    # A scan is padded to a multiple of this many pixels, so that its kernels have few shapes.
    scan_alignment_px: int

    def load(self, onnx_file: Path, shapes: ShapeRanges) -> Graph: ...

    def allocate_buffer(self, shape: Shape, dtype: DTypeLike) -> np.ndarray:
        """Return an uninitialised array that graphs access without a copy. Other arrays are copied."""

    def upload(self, array: np.ndarray) -> Array:
        """Return `array` as the runtime's own, on which kernels run there. It must not change afterwards."""

    def wait_for_builds(self) -> AbstractContextManager[None]:
        """Within it, the calling thread waits for a kernel's engine, instead of running it on the host."""


def copy_to_buffer(runtime: Runtime, array: np.ndarray) -> np.ndarray:
    """Copy `array` into a buffer that graphs access without a further copy."""
    copy = runtime.allocate_buffer(array.shape, array.dtype)
    copy[...] = array
    return copy

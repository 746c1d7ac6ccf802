"""Kernels: per-pixel functions that are written once, and run where their arguments are.

With NumPy arguments a kernel is an ordinary function. If an argument is a `DeviceArray`, the kernel is traced
to an ONNX graph for its arguments' shapes, runs on that device, and returns `DeviceArray`s.

- Its body may use the NumPy subset of `tracing`, and the primitives of `engines.imaging.ops`.
- Arrays and NumPy scalars, also within tuples and lists, are the graph's inputs. Any other argument is
  compiled in, as are all shapes. So both must be constant within a job: each new value needs a new engine.
- It returns an array, or a tuple or list of them, and modifies no argument.
"""

from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from functools import update_wrapper
from typing import Any, Generic, ParamSpec, TypeVar

import numpy as np

from engines.runtime.device_array import DeviceArray

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")
is_tracing: ContextVar[bool] = ContextVar("is_tracing", default=False)


def iterate_leaves(tree: Any) -> Iterator[Any]:
    if isinstance(tree, tuple | list):
        for item in tree:
            yield from iterate_leaves(item)
    else:
        yield tree


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """Apply `function` to the leaves of nested tuples and lists, in the order of `iterate_leaves`."""
    if not isinstance(tree, tuple | list):
        return function(tree)
    items = [map_leaves(function, item) for item in tree]
    return type(tree)._make(items) if hasattr(tree, "_make") else type(tree)(items)  # type: ignore[attr-defined]


def is_graph_input(value: Any) -> bool:
    return isinstance(value, DeviceArray | np.ndarray | np.generic)


@dataclass(frozen=True)
class KernelCall:
    function: Callable[..., Any]
    # The positional arguments, and the keyword arguments as (name, value) pairs.
    arguments: tuple[tuple[Any, ...], tuple[tuple[str, Any], ...]]

    @property
    def inputs(self) -> list[Any]:
        return list(filter(is_graph_input, iterate_leaves(self.arguments)))

    @property
    def signature(self) -> Hashable:
        """Calls with equal signatures have the same graph."""
        leaves = iterate_leaves(self.arguments)
        return self.function, *((leaf.shape, leaf.dtype) if is_graph_input(leaf) else leaf for leaf in leaves)

    def run_with(self, convert_input: Callable[[Any], Any]) -> Any:
        """Run the function, with each of `inputs` replaced by `convert_input` of it."""
        args, kwargs = map_leaves(
            lambda leaf: convert_input(leaf) if is_graph_input(leaf) else leaf, self.arguments
        )
        return self.function(*args, **dict(kwargs))


class Kernel(Generic[Parameters, Result]):
    def __init__(self, function: Callable[Parameters, Result]) -> None:
        self._function = function
        update_wrapper(self, function)

    def __call__(self, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        arguments = args, tuple(kwargs.items())
        for leaf in iterate_leaves(arguments):
            if isinstance(leaf, DeviceArray):
                return leaf.device.run_kernel(KernelCall(self._function, arguments))
        return self._function(*args, **kwargs)


kernel = Kernel

"""Arrays that stay in a GPU's memory between kernels and networks."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

import numpy as np

if TYPE_CHECKING:
    from engines.runtime.kernel import KernelCall

# An `np.ndarray` on the CPU runtime. On a GPU, a `DeviceArray` outside kernels and a `TracedArray` inside.
Array: TypeAlias = Any


class Device(Protocol):
    def run_kernel(self, call: KernelCall) -> Any: ...

    def download(self, arrays: Sequence[DeviceArray]) -> None:
        """Set each array's `host_copy`, with one synchronisation."""


class ShapeMixin:
    """The attributes of `np.ndarray` that follow from its shape."""

    shape: tuple[int, ...]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return prod(self.shape)

    def __len__(self) -> int:
        return self.shape[0]


class DeviceArray(ShapeMixin):
    """An immutable, contiguous array. Either copy is made only when it is first needed."""

    def __init__(
        self,
        device: Device,
        shape: tuple[int, ...],
        dtype: np.dtype,
        block: Any = None,
        host_copy: np.ndarray | None = None,
    ) -> None:
        self.device = device
        self.shape = shape
        self.dtype = dtype
        self.block = block
        self.host_copy = host_copy

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def reshape(self, *shape: Any) -> DeviceArray:
        new_shape = np.broadcast_to(np.False_, self.shape).reshape(*shape).shape
        host_copy = None if self.host_copy is None else self.host_copy.reshape(new_shape)
        return DeviceArray(self.device, new_shape, self.dtype, self.block, host_copy)

    def __array__(self, *args: object, **kwargs: object) -> np.ndarray:
        raise TypeError("A DeviceArray is read by a kernel, or explicitly through `to_host`.")


def to_host(array: Array) -> np.ndarray:
    """Return `array` as an `np.ndarray`, which the caller must not modify. On a GPU this synchronises."""
    return all_to_host(array)[0]


def all_to_host(*arrays: Array) -> list[np.ndarray]:
    """`to_host` for several arrays, with one synchronisation."""
    missing = [array for array in arrays if isinstance(array, DeviceArray) and array.host_copy is None]
    if missing:
        missing[0].device.download(missing)
    copies: list[Array] = [getattr(array, "host_copy", array) for array in arrays]
    return copies

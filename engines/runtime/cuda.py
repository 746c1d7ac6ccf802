"""GPU access through PyCUDA: the context's owner thread, one stream, and mapped and device memory."""

import threading
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from math import prod
from types import ModuleType
from typing import Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from engines.runtime.base import EngineError, Shape

ALIGNMENT_BYTES = 256
# Scan lengths vary slightly, so allocations are oversized to fit the next scan too.
HEADROOM_FACTOR = 1.25
# Pinning is slow, so memory is pinned in slabs that hold all the arrays of a small sheet.
SLAB_BYTES = 64 << 20
MAX_IN_FLIGHT_BYTES = 128 << 20

Result = TypeVar("Result")


class MappedMemory:
    """Memory that both host and GPU address. Graphs access `np.asarray` of it, and views, without a copy."""

    def __init__(self, host_address: int, device_address: int, size_bytes: int, owner: object) -> None:
        self.__array_interface__ = {
            "version": 3,
            "shape": (size_bytes,),
            "typestr": "|u1",
            "data": (host_address, False),
        }
        self.device_offset = device_address - host_address
        # Keeps the allocation alive.
        self._owner = owner


def get_device_address(array: np.ndarray) -> int | None:
    """Return None unless `array` is mapped, contiguous and aligned, as TensorRT requires."""
    memory: object = array
    while isinstance(memory, np.ndarray):
        memory = memory.base
    if not isinstance(memory, MappedMemory) or not array.flags.c_contiguous:
        return None
    address = array.ctypes.data + memory.device_offset
    return None if address % ALIGNMENT_BYTES else address


class DeviceBlock:
    """Part of a slab. It is freed with its last reference, and reused in stream order."""

    def __init__(self, address: int, slab: "Slab") -> None:
        self.address = address
        self.slab = slab


class Slab:
    """One allocation, pinned or on the device, divided into aligned blocks."""

    def __init__(self, memory: Any, device_address: int, size_bytes: int) -> None:
        self.memory = memory
        self.device_address = device_address
        self._size_bytes = size_bytes
        # The end offset of each allocated block, by its start offset.
        self._blocks: dict[int, int] = {}

    def allocate_block(self, size_bytes: int) -> DeviceBlock | None:
        """Allocate by first fit. Return None if no gap is large enough."""
        start = 0
        length = _align_size(max(1, size_bytes))
        # Iterate over a copy, because finalisers remove blocks from any thread at any time.
        for block_start, block_end in sorted(self._blocks.copy().items()):
            if start + length <= block_start:
                break
            start = block_end
        if start + length > self._size_bytes:
            return None
        self._blocks[start] = start + length
        block = DeviceBlock(self.device_address + start, self)
        weakref.finalize(block, self._blocks.pop, start)
        return block


class CudaDevice:
    """Makes all driver calls on one thread, since PyCUDA frees resources only on the context's thread."""

    def __init__(self, driver: ModuleType) -> None:
        self._driver = driver
        self._executor = ThreadPoolExecutor(1, "gpu")
        self._thread_state = threading.local()
        self._pinned_slabs: list[Slab] = []
        self._device_slabs: list[Slab] = []
        # Arrays that queued work may still access. Only the GPU thread uses this list.
        self._in_flight: list[np.ndarray] = []
        self._slab_lock = threading.Lock()
        self._scratch: Any = None
        self._scratch_bytes = 0
        # The bytes that the host has copied into mapped memory.
        self.copied_bytes = 0
        self.synchronisation_count = 0
        self._executor.submit(self._open_context).result()
        self.stream = self.call(driver.Stream)

    def call(self, function: Callable[..., Result], *args: Any) -> Result:
        """Run `function` on the GPU thread. Calls are serialised: graphs share the stream and scratch."""
        future = self._executor.submit(self._call_in_context, function, *args)
        wait([future])
        for submitted in vars(self._thread_state).pop("submitted", ()):
            submitted.result()
        return future.result()

    def submit(self, function: Callable[..., object], *args: Any) -> None:
        """`call` without waiting, so that one sheet's host work continues while another sheet synchronises.

        If `function` fails, this thread's next `call` raises its error, so no result of it is ever read.
        """
        future = self._executor.submit(self._call_in_context, function, *args)
        submitted = vars(self._thread_state).setdefault("submitted", deque())
        while submitted and submitted[0].done() and not submitted[0].exception():
            submitted.popleft()
        submitted.append(future)

    def allocate_mapped(self, shape: Shape, dtype: DTypeLike) -> np.ndarray:
        """Return a mapped array. Waits for the GPU thread to pin a new slab, so never call it there."""
        size_bytes = prod(shape) * np.dtype(dtype).itemsize
        block = self._allocate_block(self._pinned_slabs, self._pin_slab, size_bytes)
        host_address = block.slab.memory.ctypes.data + block.address - block.slab.device_address
        memory = MappedMemory(host_address, block.address, size_bytes, block)
        return np.asarray(memory).view(dtype).reshape(shape)

    def allocate_device(self, size_bytes: int) -> DeviceBlock:
        """Like `allocate_mapped`, for memory that only the GPU accesses, and caches."""
        return self._allocate_block(self._device_slabs, self._allocate_device_slab, size_bytes)

    def stage_array(self, array: np.ndarray) -> np.ndarray:
        """Return `array` if the GPU can read it in place, and otherwise a mapped copy."""
        if get_device_address(array) is not None:
            return array
        staged = self.allocate_mapped(array.shape, array.dtype)
        staged[...] = array
        self.copied_bytes += array.nbytes
        return staged

    def upload(self, array: np.ndarray) -> DeviceBlock:
        """Queue a copy of `array` into device memory."""
        staged = self.stage_array(array)
        block = self.allocate_device(array.nbytes)

        def queue_copy(address: int) -> None:
            self.hold_until_synchronised(staged)
            self._driver.memcpy_htod_async(address, staged, self.stream)

        self.submit(queue_copy, block.address)
        return block

    def download(self, sources: list[tuple[DeviceBlock, Shape, np.dtype]]) -> list[np.ndarray]:
        targets = [self.allocate_mapped(shape or (1,), dtype) for _, shape, dtype in sources]

        def copy_arrays() -> None:
            for target, (block, _, _) in zip(targets, sources, strict=True):
                self._driver.memcpy_dtoh_async(target, block.address, self.stream)
            self.synchronise()

        self.call(copy_arrays)
        return [target.reshape(shape) for target, (_, shape, _) in zip(targets, sources, strict=True)]

    def hold_until_synchronised(self, *arrays: np.ndarray) -> None:
        """Keep mapped `arrays` from being reused by the host. Call it on the GPU thread only."""
        # A sheet that is rejected by its size queues work, but reads no result.
        if sum(array.nbytes for array in self._in_flight) > MAX_IN_FLIGHT_BYTES:
            self.synchronise()
        self._in_flight += arrays

    def synchronise(self) -> None:
        """Wait for all queued work. Call it on the GPU thread only."""
        self.stream.synchronize()
        self._in_flight.clear()
        self.synchronisation_count += 1

    def reserve_scratch(self, size_bytes: int) -> int:
        """Return the address of device memory for intermediate tensors. Call it on the GPU thread only.

        The GPU caches device memory, but not mapped memory.
        """
        if self._scratch is None or size_bytes > self._scratch_bytes:
            self.synchronise()
            self._scratch = None
            self._scratch_bytes = _add_headroom(size_bytes)
            self._scratch = self._driver.mem_alloc(self._scratch_bytes)
        return int(self._scratch)

    def _open_context(self) -> None:
        self._driver.init()
        device = self._driver.Device(0)
        self.gpu_name = f"{device.name()} {device.compute_capability()}"
        # TensorRT and jetson-utils use the primary context; handles from any other are invalid to them.
        self._context = device.retain_primary_context()

    def _call_in_context(self, function: Callable[..., Result], *args: Any) -> Result:
        """Pop the context after each call: PyCUDA aborts if a thread exits with one on its stack."""
        try:
            self._context.push()
            try:
                return function(*args)
            finally:
                self._context.pop()
        except self._driver.Error as error:
            raise EngineError(f"The GPU failed: {error}") from error

    def _allocate_block(
        self, slabs: list[Slab], create_slab: Callable[[int], Slab], size_bytes: int
    ) -> DeviceBlock:
        while True:
            with self._slab_lock:
                if block := next(filter(None, (slab.allocate_block(size_bytes) for slab in slabs)), None):
                    return block
            slabs.append(self.call(create_slab, max(SLAB_BYTES, _add_headroom(size_bytes))))

    def _allocate_device_slab(self, size_bytes: int) -> Slab:
        memory = self._driver.mem_alloc(size_bytes)
        return Slab(memory, int(memory), size_bytes)

    def _pin_slab(self, size_bytes: int) -> Slab:
        flags = self._driver.host_alloc_flags.DEVICEMAP
        pinned = self._driver.pagelocked_empty(size_bytes, np.uint8, mem_flags=flags)
        return Slab(pinned, pinned.base.get_device_pointer(), size_bytes)


def _align_size(size_bytes: int) -> int:
    return size_bytes + -size_bytes % ALIGNMENT_BYTES


def _add_headroom(size_bytes: int) -> int:
    return _align_size(int(size_bytes * HEADROOM_FACTOR) + 1)

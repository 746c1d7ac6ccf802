"""A strict fake of `pycuda.driver`.

It accepts calls only from the thread that retained the context, offsets device addresses from host addresses,
runs queued work only on `synchronize`, and counts the bytes that cross between host and device.
"""

import mmap
import threading
import weakref
from math import prod
from types import ModuleType, SimpleNamespace

import numpy as np

DEVICE_ADDRESS_OFFSET = 1 << 50
DEVICEMAP = 2
ALLOCATION_STRIDE = 1 << 36


class DriverError(Exception):
    pass


class UndefinedBehaviourError(AssertionError):
    """A call that is undefined behaviour on a real GPU, where it could go undetected."""


class PinnedMemory(mmap.mmap):
    def get_device_pointer(self):
        return np.frombuffer(self, np.uint8).ctypes.data + DEVICE_ADDRESS_OFFSET


class DeviceMemory:
    def __init__(self, address, size):
        self.address = address
        self.contents = np.empty(size, np.uint8)

    def __int__(self):
        return self.address


class Driver(ModuleType):
    Error = DriverError
    host_alloc_flags = SimpleNamespace(DEVICEMAP=DEVICEMAP)

    def __init__(self):
        super().__init__("pycuda.driver")
        self.gpu = "Orin"
        self.owner_thread = None
        self.context_depth = 0
        self.pinned = []
        # The contents of each device allocation, by address.
        self.device_memory = {}
        self.queued = []
        self.allocation_count = 0
        self.synchronisation_count = 0
        # Copied, or accessed by a graph in mapped memory.
        self.bytes_to_device = 0
        self.bytes_to_host = 0
        self.download_sizes = []

    def init(self):
        if self.gpu is None:
            raise DriverError("cuInit failed: no CUDA-capable device is detected")

    def Device(self, index):
        return SimpleNamespace(
            name=lambda: self.gpu,
            compute_capability=lambda: (8, 7),
            retain_primary_context=self._retain_context,
        )

    def _retain_context(self):
        self.owner_thread = threading.current_thread()
        return SimpleNamespace(
            push=lambda: self._change_context_depth(1), pop=lambda: self._change_context_depth(-1)
        )

    def _change_context_depth(self, change):
        if threading.current_thread() is not self.owner_thread:
            raise UndefinedBehaviourError("wrong thread: another thread retained the context")
        self.context_depth += change

    def require_context(self):
        if threading.current_thread() is not self.owner_thread or not self.context_depth:
            raise UndefinedBehaviourError("wrong thread: the context is not current on this one")

    def Stream(self):
        self.require_context()
        return SimpleNamespace(handle=7, synchronize=self._synchronize)

    def _synchronize(self):
        self.require_context()
        self.synchronisation_count += 1
        while self.queued:
            self.queued.pop(0)()

    def mem_alloc(self, size):
        self.require_context()
        self.allocation_count += 1
        memory = DeviceMemory(self.allocation_count * ALLOCATION_STRIDE, size)
        self.device_memory[memory.address] = memory.contents
        weakref.finalize(memory, self.device_memory.pop, memory.address)
        return memory

    def pagelocked_empty(self, size, dtype, mem_flags):
        self.require_context()
        assert mem_flags == DEVICEMAP
        self.allocation_count += 1
        self.pinned.append(np.ndarray(size, dtype, PinnedMemory(-1, size)))
        return self.pinned[-1]

    def memcpy_htod_async(self, address, source, stream):
        self._require_pinned(source)
        self.bytes_to_device += source.nbytes
        snapshot = source.tobytes()

        def copy_to_device():
            if source.tobytes() != snapshot:
                raise UndefinedBehaviourError("a copy's source was reused before the stream was synchronised")
            self.get_array(address, source.shape, source.dtype)[...] = source

        self.queued.append(copy_to_device)

    def memcpy_dtoh_async(self, target, address, stream):
        self._require_pinned(target)
        self.bytes_to_host += target.nbytes
        self.download_sizes.append(target.nbytes)
        self.queued.append(lambda: np.copyto(target, self.get_array(address, target.shape, target.dtype)))

    def _require_pinned(self, array):
        self.require_context()
        if not array.flags.c_contiguous or not any(np.may_share_memory(array, slab) for slab in self.pinned):
            raise UndefinedBehaviourError("an asynchronous copy needs contiguous pinned memory")

    def is_mapped(self, address):
        return address >= DEVICE_ADDRESS_OFFSET

    def get_array(self, address, shape, dtype):
        """Return a view of the pinned or device memory at a device address."""
        size = prod(shape) * np.dtype(dtype).itemsize
        offset = address % ALLOCATION_STRIDE
        contents = self.device_memory.get(address - offset)
        if contents is not None and offset + size <= contents.size:
            return contents[offset : offset + size].view(dtype).reshape(shape)
        for slab in self.pinned:
            offset = address - DEVICE_ADDRESS_OFFSET - slab.ctypes.data
            if 0 <= offset <= slab.size - size:
                return slab[offset : offset + size].view(dtype).reshape(shape)
        raise DriverError("an illegal memory access was encountered")

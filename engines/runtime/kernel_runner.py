"""Runs kernels on the GPU, each with a TensorRT engine that is built for its arguments' shapes."""

import atexit
import logging
import queue
import threading
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from engines.runtime.base import EngineError, Shape
from engines.runtime.cuda import CudaDevice
from engines.runtime.device_array import Array, DeviceArray, all_to_host
from engines.runtime.kernel import KernelCall, iterate_leaves, map_leaves
from engines.runtime.kernel_graph import KernelGraph, trace_kernel
from engines.runtime.tracing import narrow_dtype

# Enough for the kernels of several page sizes. An evicted engine is loaded again from the disk cache.
MAX_VARIANT_COUNT = 400
# A shape that occurs once, as in a directory of assorted scans, is not worth a build.
MIN_CALLS_BEFORE_BUILD = 2
waits_for_builds: ContextVar[bool] = ContextVar("waits_for_builds", default=False)
log = logging.getLogger(__name__)


class StaticEngine(Protocol):
    def enqueue(self, tensors: dict[str, Array]) -> None:
        """Queue one run on the stream, without waiting for it."""


@dataclass
class Variant:
    """A kernel at one signature. `loaded` stays None if TensorRT can't build it."""

    call_count: int = 0
    loaded: tuple[KernelGraph, StaticEngine] | None = None
    finished: threading.Event = field(default_factory=threading.Event)


class KernelRunner:
    """A build can take a minute, so a kernel runs on the host until its engine is ready."""

    def __init__(self, cuda: CudaDevice, load_engine: Callable[[KernelGraph], StaticEngine]) -> None:
        self._cuda = cuda
        self._load_engine = load_engine
        self._variants: OrderedDict[Hashable, Variant] = OrderedDict()
        self._lock = threading.Lock()
        self._build_queue: queue.Queue[tuple[Variant, KernelGraph]] = queue.Queue()
        self._builder: threading.Thread | None = None
        # The calls that ran on the host, by kernel name.
        self.host_run_counts: Counter[str] = Counter()

    def upload(self, array: np.ndarray) -> DeviceArray:
        return DeviceArray(self, array.shape, array.dtype, host_copy=array)

    def allocate(self, shape: Shape, dtype: np.dtype) -> DeviceArray:
        array = DeviceArray(self, shape, dtype)
        array.block = self._cuda.allocate_device(array.nbytes)
        return array

    def download(self, arrays: Sequence[DeviceArray]) -> None:
        copies = self._cuda.download([(array.block, array.shape, array.dtype) for array in arrays])
        for array, copy in zip(arrays, copies, strict=True):
            # NaN would be within every limit. The minimum propagates it, without a temporary array.
            if copy.dtype.kind == "f" and np.isnan(copy.min(initial=0)):
                raise EngineError("The GPU returned a value that is not a number. Restart the appliance.")
            array.host_copy = copy

    def run_kernel(self, call: KernelCall) -> Any:
        loaded = self._find_engine(call)
        if loaded is None:
            return self._run_on_host(call)
        graph, engine = loaded
        tensors = {
            spec.name: self._convert_input(value, spec.dtype)
            for spec, value in zip(graph.inputs, call.inputs, strict=True)
            if spec
        }
        results = map_leaves(lambda spec: self.allocate(spec.shape, spec.dtype), graph.outputs)
        names = (spec.name for spec in iterate_leaves(graph.outputs))
        engine.enqueue(tensors | dict(zip(names, iterate_leaves(results), strict=True)))
        return results

    def _convert_input(self, value: Any, dtype: np.dtype) -> Array:
        if value.dtype == dtype and not isinstance(value, np.generic):
            return value
        return np.asarray(all_to_host(value)[0], dtype)

    def _run_on_host(self, call: KernelCall) -> Any:
        self.host_run_counts[call.function.__name__] += 1
        host_inputs = iter(all_to_host(*call.inputs))
        results = call.run_with(lambda _: next(host_inputs))
        # In the graph's dtypes, so that the next kernel's signature does not depend on where this one ran.
        return map_leaves(lambda result: self.upload(np.asarray(result, narrow_dtype(result.dtype))), results)

    def _find_engine(self, call: KernelCall) -> tuple[KernelGraph, StaticEngine] | None:
        signature = call.signature
        with self._lock:
            variant = self._variants.setdefault(signature, Variant())
            self._variants.move_to_end(signature)
            if len(self._variants) > MAX_VARIANT_COUNT:
                self._variants.popitem(last=False)
            previous_count = variant.call_count
            variant.call_count += MIN_CALLS_BEFORE_BUILD if waits_for_builds.get() else 1
            needs_build = previous_count < MIN_CALLS_BEFORE_BUILD <= variant.call_count
            if needs_build:
                self._queue_build(variant, call)
        if waits_for_builds.get():
            variant.finished.wait()
        return variant.loaded

    def _queue_build(self, variant: Variant, call: KernelCall) -> None:
        try:
            graph = trace_kernel(call)
        except Exception:
            variant.finished.set()
            if waits_for_builds.get():
                raise
            log.exception("The kernel %s can't be traced, so it will run on the CPU.", call.function.__name__)
            return
        if self._builder is None:
            self._builder = threading.Thread(target=self._build_queued_graphs, name="builder", daemon=True)
            self._builder.start()
            atexit.register(self._finish_current_build)
        self._build_queue.put((variant, graph))

    def _build_queued_graphs(self) -> None:
        while True:
            variant, graph = self._build_queue.get()
            try:
                variant.loaded = graph, self._load_engine(graph)
            except EngineError as error:
                log.warning("The kernel %s will run on the CPU, which is slower: %s", graph.name, error)
            finally:
                variant.finished.set()
                self._build_queue.task_done()

    def _finish_current_build(self) -> None:
        """The interpreter must not exit while a thread is inside TensorRT's builder."""
        with self._build_queue.mutex:
            self._build_queue.unfinished_tasks -= len(self._build_queue.queue)
            self._build_queue.queue.clear()
        self._build_queue.join()

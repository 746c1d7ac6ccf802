"""The TensorRT backend, which binds its inputs and outputs to mapped or device memory."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from engines.runtime.base import EngineError, Precision, Shape, ShapeRanges
from engines.runtime.cuda import CudaDevice, DeviceBlock, get_device_address
from engines.runtime.device_array import Array, DeviceArray, to_host
from engines.runtime.engine_builder import EngineCache, get_logger
from engines.runtime.kernel_graph import KernelGraph
from engines.runtime.kernel_runner import KernelRunner, waits_for_builds
from engines.runtime.shapes import check_input_shapes

MIN_TENSORRT_VERSION = (10, 3)
# On disk. A page size needs about a hundred.
MAX_CACHED_KERNEL_COUNT = 2000

# One per process, so that a new runtime reuses the pinned memory of the previous one.
_get_cuda_device = cache(CudaDevice)


class TensorRtGraph:
    def __init__(
        self,
        name: str,
        engine: Any,
        shapes: ShapeRanges,
        trt: ModuleType,
        cuda: CudaDevice,
        kernels: KernelRunner,
    ) -> None:
        self._name = name
        # The execution context must not outlive its engine.
        self._engine = engine
        self._shapes = shapes
        self._cuda = cuda
        self._kernels = kernels
        # By default each context would reserve its own scratch memory, for its maximum shapes.
        self._context = engine.create_execution_context(trt.ExecutionContextAllocationStrategy.USER_MANAGED)
        self._check_success(self._context is not None, "create an execution context")
        self._bound_shapes: dict[str, Shape] = {}
        self._enqueued_at_count = -1
        self._input_dtypes: dict[str, np.dtype] = {}
        self._output_dtypes: dict[str, np.dtype] = {}
        self._output_shapes: dict[object, dict[str, Shape]] = {}
        for tensor in map(engine.get_tensor_name, range(engine.num_io_tensors)):
            is_input = engine.get_tensor_mode(tensor) == trt.TensorIOMode.INPUT
            dtypes = self._input_dtypes if is_input else self._output_dtypes
            dtypes[tensor] = np.dtype(trt.nptype(engine.get_tensor_dtype(tensor)))

    def run(self, **inputs: Array) -> dict[str, np.ndarray]:
        outputs = {
            name: self._cuda.allocate_mapped(shape, self._output_dtypes[name])
            for name, shape in self._check_inputs(inputs).items()
        }
        self.enqueue(inputs | outputs)
        self._cuda.call(self._cuda.synchronise)
        return outputs

    def run_on_device(self, **inputs: Array) -> dict[str, Array]:
        outputs = {
            name: self._kernels.allocate(shape, self._output_dtypes[name])
            for name, shape in self._check_inputs(inputs).items()
        }
        self.enqueue(inputs | outputs)
        return outputs

    def enqueue(self, tensors: dict[str, Array]) -> None:
        """Queue a run. A mapped array among `tensors` must not change until the stream is synchronised."""
        # The blocks and the mapped arrays, which must stay allocated until the run is submitted.
        memory = {name: self._get_memory(tensor) for name, tensor in tensors.items()}
        addresses = {
            name: item.address if isinstance(item, DeviceBlock) else get_device_address(item)
            for name, item in memory.items()
        }
        mapped = [item for item in memory.values() if isinstance(item, np.ndarray)]
        input_shapes = [(name, tensors[name].shape or (1,)) for name in self._input_dtypes]
        self._cuda.submit(self._execute, input_shapes, addresses, mapped)

    def _get_memory(self, tensor: Array) -> DeviceBlock | np.ndarray:
        if not isinstance(tensor, DeviceArray):
            return self._cuda.stage_array(tensor)
        if tensor.block is None:
            tensor.block = self._cuda.upload(to_host(tensor))
        return tensor.block

    def _check_inputs(self, inputs: dict[str, Array]) -> dict[str, Shape]:
        """Return the shapes of the outputs."""
        check_input_shapes(self._name, inputs, self._shapes)
        # TensorRT receives only addresses, so it would reinterpret an array of another dtype.
        if (dtypes := {name: array.dtype for name, array in inputs.items()}) != self._input_dtypes:
            raise EngineError(f"{self._name} expects the inputs {self._input_dtypes}, got {dtypes}.")
        return self._get_output_shapes(tuple((name, array.shape) for name, array in inputs.items()))

    def _execute(
        self, input_shapes: list[tuple[str, Shape]], addresses: dict[str, int], mapped: list[np.ndarray]
    ) -> None:
        context = self._context
        self._set_input_shapes(input_shapes)
        # Growing the scratch memory synchronises, so it comes before the arrays are held.
        scratch_bytes = context.update_device_memory_size_for_shapes()
        context.set_device_memory(self._cuda.reserve_scratch(scratch_bytes), scratch_bytes)
        self._cuda.hold_until_synchronised(*mapped)
        for name, address in addresses.items():
            self._check_success(context.set_tensor_address(name, address), f"bind '{name}'")
        self._enqueued_at_count = self._cuda.synchronisation_count
        if not context.execute_async_v3(self._cuda.stream.handle):
            # Some of its kernels may be running, and the caller is about to free the arrays.
            self._cuda.synchronise()
            self._check_success(False, "run")

    def _set_input_shapes(self, input_shapes: Iterable[tuple[str, Shape]]) -> None:
        changed = {name: shape for name, shape in input_shapes if self._bound_shapes.get(name) != shape}
        # TensorRT does not say that a context may be reshaped while one of its runs is queued.
        if changed and self._enqueued_at_count == self._cuda.synchronisation_count:
            self._cuda.synchronise()
        for name, shape in changed.items():
            self._bound_shapes.pop(name, None)
            self._check_success(self._context.set_input_shape(name, shape), f"set '{name}' to shape {shape}")
            self._bound_shapes[name] = shape

    def _get_output_shapes(self, input_shapes: tuple[tuple[str, Shape], ...]) -> dict[str, Shape]:
        def infer_shapes() -> dict[str, Shape]:
            self._set_input_shapes(input_shapes)
            return {name: self._get_tensor_shape(name) for name in self._output_dtypes}

        # Most runs repeat earlier shapes, and so skip this round trip to the GPU thread.
        if input_shapes not in self._output_shapes:
            self._output_shapes[input_shapes] = self._cuda.call(infer_shapes)
        return self._output_shapes[input_shapes]

    def _get_tensor_shape(self, name: str) -> Shape:
        try:
            shape = tuple(self._context.get_tensor_shape(name))
        except ValueError:  # With inconsistent input shapes, TensorRT returns a shape of length -1.
            shape = (-1,)
        self._check_success(min(shape, default=0) >= 0, f"infer the shape of '{name}'")
        return shape

    def _check_success(self, succeeded: bool, action: str) -> None:
        if not succeeded:
            raise EngineError(f"{self._name}: TensorRT could not {action}; see its log.")


@cache
def _get_engine_cache(directory: Path, trt: ModuleType, cuda: CudaDevice) -> EngineCache:
    trt_runtime = cuda.call(trt.Runtime, get_logger(trt))
    return EngineCache(directory, trt, cuda.gpu_name, partial(cuda.call, trt_runtime.deserialize_cuda_engine))


@cache
def _get_kernel_runner(directory: Path, trt: ModuleType, cuda: CudaDevice) -> KernelRunner:
    """Kernels don't depend on the models, so their engines stay loaded when a bundle is replaced."""
    engine_cache = _get_engine_cache(directory, trt, cuda)

    def load_kernel(graph: KernelGraph) -> TensorRtGraph:
        engine = engine_cache.load_or_build(Path(graph.name), {}, graph.model)
        engine_cache.evict_lru_engines(MAX_CACHED_KERNEL_COUNT)
        return cuda.call(TensorRtGraph, graph.name, engine, {}, trt, cuda, runner)

    runner = KernelRunner(cuda, load_kernel)
    return runner


class TensorRtRuntime:
    name = "tensorrt"
    # Kernels are built for each shape, and the scans of a job differ by a few lines.
    scan_alignment_px = 128

    def __init__(
        self, precision: Precision, cache_dir: Path, kernel_cache_dir: Path, trt: ModuleType, cuda: CudaDevice
    ) -> None:
        self.precision = precision
        self.target = f"TensorRT {trt.__version__} on {cuda.gpu_name}, {precision}"
        self._trt = trt
        self.cuda = cuda
        self._engine_cache = _get_engine_cache(cache_dir, trt, cuda)
        self.kernels = _get_kernel_runner(kernel_cache_dir / "kernels", trt, cuda)

    def load(self, onnx_file: Path, shapes: ShapeRanges) -> TensorRtGraph:
        # A build takes minutes and needs no PyCUDA call, so it runs on this thread and inference continues.
        engine = self._engine_cache.load_or_build(onnx_file, shapes)
        return self.cuda.call(
            TensorRtGraph, onnx_file.name, engine, shapes, self._trt, self.cuda, self.kernels
        )

    def allocate_buffer(self, shape: Shape, dtype: DTypeLike) -> np.ndarray:
        return self.cuda.allocate_mapped(shape, dtype)

    def upload(self, array: np.ndarray) -> Array:
        return self.kernels.upload(array)

    @contextmanager
    def wait_for_builds(self) -> Iterator[None]:
        token = waits_for_builds.set(True)
        try:
            yield
        finally:
            waits_for_builds.reset(token)


def open_tensorrt(
    precision: Precision, cache_dir: Path | None, kernel_cache_dir: Path | None = None
) -> TensorRtRuntime:
    remedy = "Repair the installation, or choose the onnxruntime runtime to inspect on the CPU."
    # A broken installation fails in many ways: missing libraries, another numpy, no access to the device.
    try:
        trt = import_module("tensorrt")
        version = tuple(int(part) for part in trt.__version__.split(".")[:2])
        cuda = _get_cuda_device(import_module("pycuda.driver"))
    except Exception as error:
        raise EngineError(f"TensorRT and PyCUDA can't be used ({error}). {remedy}") from error
    if version < MIN_TENSORRT_VERSION:
        raise EngineError(f"TensorRT {trt.__version__} is too old: 10.3 (JetPack 6.1) is required. {remedy}")
    if cache_dir is None:
        cache_dir = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "sheetgate", "engines")
    return TensorRtRuntime(precision, cache_dir, kernel_cache_dir or cache_dir, trt, cuda)

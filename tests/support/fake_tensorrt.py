"""A strict fake of `tensorrt`, which runs graphs with ONNX Runtime on the bound addresses.

API methods have the names and arguments of the Python bindings of TensorRT 10.3 and 11.4.
"""

from functools import partial
from itertools import product
from types import ModuleType, SimpleNamespace

import numpy as np
import onnx
import onnxruntime

from tests.support.fake_cuda_driver import Driver, UndefinedBehaviourError
from tests.support.fake_tensorrt_builder import TF32, WORKSPACE, Builder

__all__ = ["Driver", "Engine", "TensorRt"]

POISON_BYTE = 0xA5


class Engine:
    """An engine and its execution context. Unlike TensorRT's, it clears its addresses after each run."""

    def __init__(self, trt, plan):
        self.trt = trt
        self.plan = plan
        self.graph = onnx.load_from_string(plan).graph
        self.inputs = [tensor.name for tensor in self.graph.input]
        self.outputs = [tensor.name for tensor in self.graph.output]
        self.dtypes = {
            tensor.name: onnx.helper.tensor_dtype_to_np_dtype(tensor.type.tensor_type.elem_type)
            for tensor in (*self.graph.input, *self.graph.output)
        }
        self.num_io_tensors = len(self.dtypes)
        self.get_tensor_name = list(self.dtypes).__getitem__
        self.get_tensor_dtype = self.dtypes.__getitem__
        self.shapes = {}
        self.output_shapes = {}
        self.addresses = {}
        self.scratch = None, 0
        self.queued_run_count = 0

    def get_tensor_mode(self, name):
        return "input" if name in self.inputs else "output"

    def set_input_shape(self, name, shape):
        self.require_context()
        if self.queued_run_count and self.shapes[name] != shape:
            raise UndefinedBehaviourError("a context was reused for other shapes before it was synchronised")
        self.shapes[name] = shape
        return True

    def get_tensor_shape(self, name):
        self.require_context()
        key = tuple(self.shapes[tensor] for tensor in self.inputs)
        declared = {
            tensor.name: tuple(axis.dim_value for axis in tensor.type.tensor_type.shape.dim)
            for tensor in self.graph.output
        }
        if all(shape and all(shape) for shape in declared.values()):
            self.output_shapes[key] = declared
        if key not in self.output_shapes:
            results = self.compute_outputs({tensor: self.make_zero_input(tensor) for tensor in self.inputs})
            self.output_shapes[key] = dict(zip(self.outputs, (tuple(r.shape) for r in results), strict=True))
        return self.shapes[name] if name in self.inputs else self.output_shapes[key][name]

    def set_tensor_address(self, name, memory):
        self.require_context()
        if memory % 256:
            raise UndefinedBehaviourError(f"'{name}' is misaligned")
        self.addresses[name] = memory
        return True

    def update_device_memory_size_for_shapes(self):
        return 4 * max(int(np.prod(shape)) for shape in self.shapes.values())

    def set_device_memory(self, memory, size):
        self.require_context()
        self.scratch = memory, size

    def execute_async_v3(self, stream_handle):
        self.require_context()
        if unbound := self.dtypes.keys() - self.addresses.keys():
            raise UndefinedBehaviourError(f"{sorted(unbound)} is unbound")
        bindings = {
            name: (self.addresses.pop(name), self.get_tensor_shape(name), self.dtypes[name])
            for name in self.dtypes
        }
        self.trt.run_bindings.append(bindings)
        self.enqueue(bindings, stream_handle)
        return self.trt.run_succeeds

    # The methods below emulate the GPU. `TorchEngine` overrides them.

    def create_execution_context(self, strategy):
        self.require_context()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self.session = onnxruntime.InferenceSession(self.plan, options)
        return self

    def require_context(self):
        self.trt.driver.require_context()

    def make_zero_input(self, name):
        return np.zeros(self.shapes[name], self.dtypes[name])

    def compute_outputs(self, inputs):
        return self.session.run(self.outputs, inputs)

    def enqueue(self, bindings, stream_handle):
        assert stream_handle, "the default stream would synchronise with all others"
        arrays = {name: self.trt.driver.get_array(*binding) for name, binding in bindings.items()}
        for output, other in product(self.outputs, arrays):
            if output != other and np.may_share_memory(arrays[output], arrays[other]):
                raise UndefinedBehaviourError(f"'{output}' overlaps '{other}'")
        driver = self.trt.driver
        mapped = {name: arrays[name] for name in arrays if driver.is_mapped(bindings[name][0])}
        for name, array in mapped.items():
            if name in self.outputs:
                array.view(np.uint8).fill(POISON_BYTE)
                driver.bytes_to_host += array.nbytes
            else:
                driver.bytes_to_device += array.nbytes
        snapshots = {name: array.tobytes() for name, array in mapped.items()}
        required_bytes = self.update_device_memory_size_for_shapes()
        self.queued_run_count += 1
        driver.queued.append(partial(self.finish_run, arrays, snapshots, self.scratch, required_bytes))

    def finish_run(self, arrays, snapshots, scratch, required_bytes):
        self.queued_run_count -= 1
        self.trt.on_busy()
        for name, snapshot in snapshots.items():
            if arrays[name].tobytes() != snapshot:
                raise UndefinedBehaviourError(f"'{name}' was reused before the stream was synchronised")
        address, size = scratch
        memory = self.trt.driver.device_memory.get(address)
        if memory is None or not required_bytes <= size <= memory.size:
            raise UndefinedBehaviourError("the scratch memory is missing, freed or too small")
        results = self.compute_outputs({name: arrays[name] for name in self.inputs})
        for name, result in zip(self.outputs, results, strict=True):
            arrays[name][...] = result


class TensorRt(ModuleType):
    """Its serialised engines are ONNX bytes. `test_engine_builder.py` tests the real builder."""

    BuilderFlag = SimpleNamespace(TF32=TF32)
    MemoryPoolType = SimpleNamespace(WORKSPACE=WORKSPACE)
    TensorIOMode = SimpleNamespace(INPUT="input")
    NetworkDefinitionCreationFlag = SimpleNamespace(STRONGLY_TYPED=1)
    ExecutionContextAllocationStrategy = SimpleNamespace(USER_MANAGED=2)

    class Logger(int):
        ERROR = 1

    def __init__(self, driver, engine_class=Engine):
        super().__init__("tensorrt")
        self.__version__ = "10.3.0"
        self.driver = driver
        self._engine_class = engine_class
        self.__spec__ = SimpleNamespace()
        self.builds = 0
        self.run_succeeds = True
        self.builder_configs = []
        # For each run, the (address, shape, dtype) of each tensor.
        self.run_bindings = []
        # Called while a graph is running or building.
        self.on_busy = lambda: None

    def nptype(self, dtype):
        return dtype

    def Builder(self, logger):
        self.builds += 1
        return Builder(self)

    def OnnxParser(self, network, logger):
        return SimpleNamespace(parse=lambda graph: network.extend(graph) or True)

    def Runtime(self, logger):
        return SimpleNamespace(deserialize_cuda_engine=lambda plan: self._engine_class(self, plan))

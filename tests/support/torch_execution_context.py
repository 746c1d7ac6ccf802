"""A fake execution context that runs ONNX graphs with PyTorch, on the bound device pointers."""

from collections import Counter
from types import SimpleNamespace

import numpy as np
import onnx
import torch
from torch.nn import functional as F

from tests.support.fake_tensorrt import Engine

TORCH_DTYPES = {
    onnx.TensorProto.FLOAT: torch.float32,
    onnx.TensorProto.FLOAT16: torch.float16,
    onnx.TensorProto.BOOL: torch.bool,
    onnx.TensorProto.INT32: torch.int32,
    onnx.TensorProto.UINT8: torch.uint8,
    onnx.TensorProto.INT64: torch.int64,
}


def broadcast_along(axis, values, x):
    """Reshape per-channel `values` to broadcast along `axis` of `x`."""
    axis = 1 if axis is None else axis
    return values.reshape([-1 if index == axis else 1 for index in range(x.ndim)]) if values.ndim else values


def slice_tensor(a, x, starts, ends, axes=None, steps=None):
    axes = range(len(starts)) if axes is None else axes.tolist()
    steps = [1] * len(starts) if steps is None else steps.tolist()
    for start, end, axis, step in zip(starts.tolist(), ends.tolist(), axes, steps, strict=True):
        if step > 0:
            x = x.movedim(axis, 0)[start:end:step].movedim(0, axis)
        else:
            x = x.index_select(axis, torch.tensor(range(x.shape[axis])[start:end:step], device=x.device))
    return x


def reshape(a, x, shape):
    return x.reshape([side or x.shape[axis] for axis, side in enumerate(shape.tolist())])


def gather(a, x, indices):
    axis = a.axis or 0
    if not indices.ndim and indices.dtype is torch.int64:
        return x.select(axis, indices.item())
    selected = x.index_select(axis, indices.ravel().to(x.device))
    return selected.reshape(*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])


def pad(a, x, pads, value=None):
    widths = pads.reshape(2, -1).T
    if a.mode in (None, b"constant"):
        return F.pad(x, widths.flip(0).flatten().tolist(), value=0 if value is None else value.item())
    for axis, (before, after) in enumerate(widths.tolist()):
        if before or after:
            last = x.shape[axis] - 1
            indices = torch.arange(-before, last + 1 + after, device=x.device)
            is_reflected = a.mode == b"reflect"
            x = x.index_select(
                axis, last - (last - indices.abs()).abs() if is_reflected else indices.clamp(0, last)
            )
    return x


def pool_maxima(a, x):
    top, left, bottom, right = a.pads or [0] * 4
    padded = F.pad(x, (left, right, top, bottom), value=-torch.inf)
    return F.max_pool2d(padded, a.kernel_shape, a.strides or 1, ceil_mode=bool(a.ceil_mode))


def resize(a, x, roi, scales, sizes=None):
    size = {"scale_factor": scales.tolist()[2:]} if sizes is None else {"size": sizes.tolist()[2:]}
    return F.interpolate(x, mode="bilinear" if a.mode == b"linear" else "nearest", **size)


class Attributes(SimpleNamespace):
    def __getattr__(self, name):
        """An attribute that the node omits."""


# ONNX operators that are a PyTorch function of the inputs alone.
FUNCTION_NAMES = {
    **{
        name: name.lower()
        for name in (
            *("Abs", "Add", "Ceil", "Cos", "Exp", "Floor", "Log", "MatMul", "Mul", "Neg", "Pow", "Relu"),
            *("Round", "Sign", "Sin", "Sqrt", "Sub", "Tanh", "Where", "Less", "Greater"),
        )
    },
    "And": "logical_and",
    "Equal": "eq",
    "GreaterOrEqual": "ge",
    "LessOrEqual": "le",
    "Max": "maximum",
    "Min": "minimum",
    "Not": "logical_not",
    "Or": "logical_or",
}
# The operators of the kernels and the networks. Each takes the node's attributes `a`, then its inputs.
OPERATORS = {
    **{
        operator: lambda a, *inputs, name=name: getattr(torch, name)(*inputs)
        for operator, name in FUNCTION_NAMES.items()
    },
    "AveragePool": lambda a, x: F.avg_pool2d(
        x, a.kernel_shape, a.strides, (a.pads or [0, 0])[:2], False, bool(a.count_include_pad)
    ),
    "Cast": lambda a, x: x.to("cpu" if TORCH_DTYPES[a.to] is torch.int64 else a.device, TORCH_DTYPES[a.to]),
    "Clip": lambda a, x, low=None, high=None: x.clamp(low, high),
    "Concat": lambda a, *inputs: torch.cat(inputs, a.axis),
    "Constant": lambda a: a.value,
    "ConstantOfShape": lambda a, shape: a.value.reshape(()).expand(shape.tolist()),
    "Conv": lambda a, x, w, b=None: F.conv2d(
        x, w, b, a.strides or 1, (a.pads or [0, 0])[:2], a.dilations or 1, a.group or 1
    ),
    "ConvTranspose": lambda a, x, w, b=None: F.conv_transpose2d(x, w, b, a.strides, a.pads[:2]),
    "DequantizeLinear": lambda a, x, scale, zero: x * broadcast_along(a.axis, scale, x),
    "Div": lambda a, x, y: x.div(y, rounding_mode=None if x.is_floating_point() else "trunc"),
    "Expand": lambda a, x, shape: x.expand(torch.broadcast_shapes(x.shape, shape.tolist())),
    "Flatten": lambda a, x: x.flatten(a.axis),
    "Gather": gather,
    "GatherElements": lambda a, x, indices: x.gather(a.axis, indices.long()),
    "GridSample": lambda a, x, grid: F.grid_sample(x, grid, a.mode.decode(), a.padding_mode.decode(), False),
    "Identity": lambda a, x: x,
    "LeakyRelu": lambda a, x: F.leaky_relu(x, a.alpha),
    "MaxPool": pool_maxima,
    "Pad": pad,
    "QuantizeLinear": lambda a, x, scale, zero: (
        (x / broadcast_along(a.axis, scale, x)).round().clamp(-128, 127)
    ),
    "Range": lambda a, start, limit, delta: torch.arange(start, limit, delta),
    "ReduceL2": lambda a, x: torch.linalg.vector_norm(x, 2, a.axes, bool(a.keepdims)),
    "ReduceMax": lambda a, x: x.amax(a.axes, bool(a.keepdims)),
    "ReduceMin": lambda a, x: x.amin(a.axes, bool(a.keepdims)),
    "ReduceMean": lambda a, x: x.mean(a.axes, bool(a.keepdims)),
    "ReduceSum": lambda a, x, axes: x.sum(axes.tolist(), bool(a.keepdims), dtype=x.dtype),
    "Reshape": reshape,
    "Resize": resize,
    "ScatterElements": lambda a, x, indices, updates: x.scatter(a.axis, indices.long(), updates),
    "Shape": lambda a, x: torch.tensor(x.shape),
    "Slice": slice_tensor,
    "Split": lambda a, x, sizes: x.split(sizes.tolist(), a.axis),
    "Tile": lambda a, x, repeats: x.repeat(repeats.tolist()),
    "Transpose": lambda a, x: x.permute(a.perm),
    "Unsqueeze": lambda a, x, axes: x.unsqueeze(axes.item()),
}


class TorchGraph:
    """An ONNX interpreter. It emulates INT8 by rounding, which gives INT8 results at float speed."""

    def __init__(self, graph, device):
        self.device = device
        self.outputs = [tensor.name for tensor in graph.output]
        self.steps = []
        self.constants = {tensor.name: self.convert_value(tensor) for tensor in graph.initializer} | {
            "": None
        }
        for node in graph.node:
            attributes = {
                attribute.name: self.convert_value(onnx.helper.get_attribute_value(attribute))
                for attribute in node.attribute
            }
            step = node, Attributes(device=device, **attributes)
            if all(name in self.constants for name in node.input):
                self.evaluate_node(*step, self.constants)
            else:
                self.steps.append(step)
            # Reading the scales from the GPU would stall each run.
            if node.op_type == "Resize":
                self.constants[node.input[2]] = self.constants[node.input[2]].cpu()
        self.use_counts = Counter([*self.outputs, *(name for node, _ in self.steps for name in node.input)])
        self.constants = {name: value for name, value in self.constants.items() if name in self.use_counts}

    def convert_value(self, value):
        """int64 tensors are sizes and axes, so they stay on the host."""
        if not isinstance(value, onnx.TensorProto):
            return value
        tensor = torch.tensor(onnx.numpy_helper.to_array(value))
        return tensor if tensor.dtype is torch.int64 else tensor.to(self.device)

    def evaluate_node(self, node, attributes, values):
        result = OPERATORS[node.op_type](attributes, *(values[name] for name in node.input))
        values.update(zip(node.output, result if isinstance(result, tuple) else [result], strict=True))

    def run(self, inputs):
        values = self.constants | inputs
        use_counts = self.use_counts.copy()
        for node, attributes in self.steps:
            self.evaluate_node(node, attributes, values)
            use_counts.subtract(node.input)
            for name in {name for name in node.input if not use_counts[name]}:
                del values[name]
        return [values[name] for name in self.outputs]


def wrap_device_memory(address, shape, dtype):
    interface = {"version": 2, "shape": shape, "typestr": np.dtype(dtype).str, "data": (address, False)}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device="cuda")


class TorchEngine(Engine):
    """PyTorch shares the primary context with PyCUDA, and queues its work on PyCUDA's stream."""

    def create_execution_context(self, strategy):
        # cuDNN also defaults to TF32. If the builder's flag is set, the plan itself does that rounding.
        torch.backends.cudnn.allow_tf32 = False
        self.network = TorchGraph(self.graph, "cuda")
        torch.cuda.synchronize()
        return self

    def require_context(self):
        """The real driver enforces its own rules."""

    def make_zero_input(self, name):
        return torch.from_numpy(super().make_zero_input(name)).cuda()

    def compute_outputs(self, inputs):
        return self.network.run(inputs)

    def enqueue(self, bindings, stream_handle):
        with torch.cuda.stream(torch.cuda.ExternalStream(stream_handle)):
            results = self.compute_outputs(
                {name: wrap_device_memory(*bindings[name]) for name in self.inputs}
            )
            for name, result in zip(self.outputs, results, strict=True):
                wrap_device_memory(*bindings[name]).copy_(result)

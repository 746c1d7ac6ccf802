"""Traces NumPy code to ONNX nodes that TensorRT 10.3 supports. All shapes are static.

TensorRT has no arithmetic on uint8, so such an array is held as float32 of the same values. It does not wrap
around, and `half_precision` then narrows it where it can. Floats are held as float32, and integers as int32.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import DTypeLike

from engines.runtime.device_array import ShapeMixin

Shape = tuple[int, ...]
Axes = int | Sequence[int] | None
FLOAT: np.dtype = np.dtype(np.float32)
INT: np.dtype = np.dtype(np.int32)
BOOL: np.dtype = np.dtype(np.bool_)
UINT8: np.dtype = np.dtype(np.uint8)
# `onnx.TensorProto.DataType`. The onnx package is imported only to serialise a graph.
ONNX_TYPES = {FLOAT: 1, UINT8: 2, INT: 6, BOOL: 9}


def narrow_dtype(dtype: DTypeLike) -> np.dtype:
    """Return the dtype with which a graph reads or writes an array of `dtype`."""
    dtype = np.dtype(dtype)
    return dtype if dtype in ONNX_TYPES else FLOAT if dtype.kind == "f" else INT


def get_storage_dtype(dtype: np.dtype) -> np.dtype:
    return FLOAT if dtype == UINT8 else dtype


class Node(NamedTuple):
    operator: str
    inputs: list[str]
    output: str
    attributes: dict[str, Any]


class Trace:
    """The nodes and constants of a graph, in topological order."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.constants: dict[str, np.ndarray] = {}
        # Each tensor's dtype in the graph, and its element count.
        self.storage_dtypes: dict[str, np.dtype] = {}
        self.sizes: dict[str, int] = {}
        # Equal nodes and equal constants are added once.
        self._names: dict[tuple[Any, ...], str] = {}

    def add_node(
        self,
        operator: str,
        *inputs: TracedArray | np.ndarray,
        shape: Shape,
        dtype: np.dtype,
        **attributes: Any,
    ) -> TracedArray:
        """Add an ONNX node with one output. An `np.ndarray` among `inputs` is a constant of its own dtype."""
        names = [
            value.name if isinstance(value, TracedArray) else self._add_constant(value) for value in inputs
        ]
        key = operator, *names, repr(attributes)
        if key not in self._names:
            self._names[key] = f"{operator}_{len(self.nodes)}"
            self.nodes.append(Node(operator, names, self._names[key], attributes))
            self.declare_tensor(self._names[key], shape, get_storage_dtype(dtype))
        return TracedArray(self, self._names[key], tuple(map(int, shape)), dtype)

    def declare_tensor(self, name: str, shape: Shape, storage_dtype: np.dtype) -> None:
        self.storage_dtypes[name] = storage_dtype
        self.sizes[name] = prod(map(int, shape))

    def _add_constant(self, value: np.ndarray) -> str:
        name = self._names.setdefault(
            (value.dtype, value.shape, value.tobytes()), f"constant_{len(self.constants)}"
        )
        self.constants[name] = value
        self.declare_tensor(name, value.shape, value.dtype)
        return name


def find_trace(*values: Any) -> Trace:
    return next(value.trace for value in values if isinstance(value, TracedArray))


def convert_operand(value: Any, dtype: np.dtype) -> TracedArray | np.ndarray:
    """Return a traced or constant `value` in the storage type of `dtype`."""
    if isinstance(value, TracedArray):
        return value if get_storage_dtype(value.dtype) == get_storage_dtype(dtype) else value.astype(dtype)
    return np.asarray(value).astype(get_storage_dtype(dtype))


def get_result_dtype(*values: Any) -> np.dtype:
    return narrow_dtype(np.result_type(*(getattr(value, "dtype", value) for value in values)))


def convert_axes(axes: Axes, ndim: int) -> list[int]:
    return list(range(ndim)) if axes is None else [int(axis) % ndim for axis in np.atleast_1d(axes)]


def make_int64(values: Any) -> np.ndarray:
    return np.array(values, np.int64)


class TracedArray(ShapeMixin, NDArrayOperatorsMixin):
    """Stands for an array in a graph. It has the operators and the `np.ndarray` methods defined here."""

    def __init__(self, trace: Trace, name: str, shape: Shape, dtype: np.dtype) -> None:
        self.trace = trace
        self.name = name
        self.shape = shape
        self.dtype = dtype

    @property
    def T(self) -> TracedArray:
        return self.transpose(*reversed(range(self.ndim)))

    def __iter__(self) -> Any:
        return (self[index] for index in range(len(self)))

    def __bool__(self) -> bool:
        raise TypeError("A kernel can't branch on an array's values. Use np.where.")

    def __array__(self, *args: object, **kwargs: object) -> np.ndarray:
        raise TypeError("This function is not available in a kernel. See `tracing` and `imaging.ops`.")

    def apply(self, operator: str, *others: TracedArray | np.ndarray, **options: Any) -> TracedArray:
        """Add a node on this array. `shape` and `dtype` default to its own."""
        options.setdefault("shape", self.shape)
        options.setdefault("dtype", self.dtype)
        return self.trace.add_node(operator, self, *others, **options)

    def astype(self, dtype: DTypeLike, copy: bool = True) -> TracedArray:
        dtype = narrow_dtype(dtype)
        array = self
        if dtype == BOOL and self.dtype != BOOL:
            return self != 0
        if dtype == UINT8 and self.dtype == FLOAT:
            array = self.apply("Floor")
        if get_storage_dtype(dtype) != get_storage_dtype(self.dtype):
            array = array.apply("Cast", dtype=dtype, to=ONNX_TYPES[get_storage_dtype(dtype)])
        return TracedArray(self.trace, array.name, self.shape, dtype)

    def reshape(self, *shape: Any) -> TracedArray:
        shape = np.broadcast_to(np.False_, self.shape).reshape(*shape).shape
        return self if shape == self.shape else self.apply("Reshape", make_int64(shape), shape=shape)

    def ravel(self) -> TracedArray:
        return self.reshape(-1)

    def copy(self) -> TracedArray:
        return self

    def transpose(self, *axes: Any) -> TracedArray:
        order = convert_axes(np.ravel(axes).tolist(), self.ndim)
        return self.apply("Transpose", shape=tuple(self.shape[axis] for axis in order), perm=order)

    def swapaxes(self, first: int, second: int) -> TracedArray:
        order = list(range(self.ndim))
        order[first], order[second] = order[second], order[first]
        return self.transpose(order)

    def take(self, indices: Any, axis: int | None = None) -> TracedArray:
        """Indices must be in range, and not negative."""
        if axis is None:
            return self.ravel().take(indices, 0)
        axis %= self.ndim
        indices = convert_operand(indices, INT)
        shape = (*self.shape[:axis], *indices.shape, *self.shape[axis + 1 :])
        return self.apply("Gather", indices, shape=shape, axis=axis)

    def __getitem__(self, key: Any) -> TracedArray:
        """Basic indexing, with at most one array of integers and then no integer."""
        key = key if isinstance(key, tuple) else (key,)
        indexed_count = sum(item is not None and item is not Ellipsis for item in key)
        if not any(item is Ellipsis for item in key):
            key = (*key, Ellipsis)
        position = next(index for index, item in enumerate(key) if item is Ellipsis)
        key = (*key[:position], *[slice(None)] * (self.ndim - indexed_count), *key[position + 1 :])
        array = self
        shape: list[int] = []
        ranges: list[range] = []
        gathers = []
        for item in key:
            axis = len(ranges)
            if item is None:
                shape.append(1)
                continue
            selected = range(self.shape[axis])
            if isinstance(item, slice):
                selected = selected[item]
                shape.append(len(selected))
            elif isinstance(item, int | np.integer):
                selected = range(selected[item], selected[item] + 1)
            else:
                gathers.append((item, axis))
                shape += item.shape if isinstance(item, TracedArray) else np.shape(item)
            ranges.append(selected)
        if gathers and (len(gathers) > 1 or any(isinstance(item, int | np.integer) for item in key)):
            raise TypeError("A kernel can index only one axis with an array. Use `take` with flat indices.")
        if ranges != list(map(range, self.shape)):
            # ONNX counts a negative stop from the end, so "before the first element" needs a lower one.
            bounds = [(span.start, span.stop if span.stop >= 0 else -(2**31), span.step) for span in ranges]
            starts, stops, steps = map(make_int64, zip(*bounds, strict=True))
            axes = make_int64(range(self.ndim))
            array = array.apply("Slice", starts, stops, axes, steps, shape=tuple(map(len, ranges)))
        for indices, axis in gathers:
            array = array.take(indices, axis)
        return array.reshape(shape)

    def clip(self, low: Any = None, high: Any = None) -> TracedArray:
        if self.dtype == FLOAT and all(isinstance(limit, int | float) for limit in (low, high)):
            return self.apply("Clip", np.array(low, FLOAT), np.array(high, FLOAT))
        array: Any = self if low is None else np.maximum(self, low)
        return array if high is None else np.minimum(array, high)

    def round(self) -> TracedArray:
        return self.apply("Round") if self.dtype == FLOAT else self

    def reduce_axes(self, operator: str, axis: Axes, keepdims: bool, dtype: np.dtype) -> TracedArray:
        axes = convert_axes(axis, self.ndim)
        shape = tuple(
            1 if index in axes else size
            for index, size in enumerate(self.shape)
            if keepdims or index not in axes
        )
        array = self.astype(dtype)
        if operator == "ReduceSum":
            return array.apply(operator, make_int64(axes), shape=shape, keepdims=int(keepdims))
        return array.apply(operator, shape=shape, axes=axes, keepdims=int(keepdims))

    def sum(self, axis: Axes = None, keepdims: bool = False) -> TracedArray:
        return self.reduce_axes("ReduceSum", axis, keepdims, FLOAT if self.dtype == FLOAT else INT)

    def mean(self, axis: Axes = None, keepdims: bool = False) -> TracedArray:
        return self.reduce_axes("ReduceMean", axis, keepdims, FLOAT)

    def max(self, axis: Axes = None, keepdims: bool = False) -> TracedArray:
        return self.reduce_axes("ReduceMax", axis, keepdims, self.dtype)

    def min(self, axis: Axes = None, keepdims: bool = False) -> TracedArray:
        return self.reduce_axes("ReduceMin", axis, keepdims, self.dtype)

    def any(self, axis: Axes = None, keepdims: bool = False) -> TracedArray:
        return self.astype(BOOL).astype(FLOAT).max(axis, keepdims) > 0

    def all(self, axis: Axes = None, keepdims: bool = False) -> TracedArray:
        return self.astype(BOOL).astype(FLOAT).min(axis, keepdims) > 0

    def argmax(self, axis: int) -> TracedArray:
        """The first maximum. TensorRT's ArgMax is a TopK, which does not define the order of ties."""
        values = self.astype(FLOAT)
        length = self.shape[axis]
        positions = np.arange(length, dtype=FLOAT).reshape(-1, *[1] * (self.ndim - 1 - axis % self.ndim))
        return select(values == values.max(axis, keepdims=True), positions, length).min(axis).astype(INT)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        # `x += y` passes `out`, and then rebinds `x` to the result.
        if method != "__call__" or options.keys() - {"out"} or ufunc not in UFUNCS:
            return NotImplemented
        return UFUNCS[ufunc](*inputs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return FUNCTIONS[function](*args, **kwargs) if function in FUNCTIONS else NotImplemented


def apply_elementwise(
    operator: str, *values: Any, operand_dtype: np.dtype | None = None, dtype: np.dtype | None = None
) -> TracedArray:
    operand_dtype = operand_dtype or get_result_dtype(*values)
    if operand_dtype == BOOL and operator not in ("And", "Or", "Not"):
        operand_dtype = FLOAT
    operands = [convert_operand(value, operand_dtype) for value in values]
    shape = np.broadcast_shapes(*(operand.shape for operand in operands))
    return find_trace(*values).add_node(operator, *operands, shape=shape, dtype=dtype or operand_dtype)


def compare(operator: str, first: Any, second: Any) -> TracedArray:
    return apply_elementwise(operator, first, second, dtype=BOOL)


def combine_masks(operator: str, level_operator: str, first: Any, second: Any) -> TracedArray:
    """uint8 masks must be 0 or 255."""
    is_boolean = get_result_dtype(first, second) == BOOL
    return apply_elementwise(operator if is_boolean else level_operator, first, second)


def select(condition: Any, if_true: Any, if_false: Any) -> TracedArray:
    dtype = get_result_dtype(if_true, if_false)
    operands = [convert_operand(condition, BOOL), *(convert_operand(x, dtype) for x in (if_true, if_false))]
    shape = np.broadcast_shapes(*(operand.shape for operand in operands))
    return find_trace(condition, if_true, if_false).add_node("Where", *operands, shape=shape, dtype=dtype)


def multiply_matrices(first: Any, second: Any) -> TracedArray:
    left, right = (convert_operand(value, FLOAT) for value in (first, second))
    batch_shape = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    shape = (*batch_shape, *left.shape[-2:-1], *(right.shape[-1:] if right.ndim > 1 else ()))
    return find_trace(first, second).add_node("MatMul", left, right, shape=shape, dtype=FLOAT)


def concatenate(arrays: Sequence[Any], axis: int = 0) -> TracedArray:
    dtype = get_result_dtype(*arrays)
    operands = [convert_operand(array, dtype) for array in arrays]
    shape = list(operands[0].shape)
    shape[axis] = sum(operand.shape[axis] for operand in operands)
    return find_trace(*arrays).add_node(
        "Concat", *operands, shape=tuple(shape), dtype=dtype, axis=axis % len(shape)
    )


def stack(arrays: Sequence[Any], axis: int = 0) -> TracedArray:
    axis %= arrays[0].ndim + 1
    return concatenate([array.reshape(*array.shape[:axis], 1, *array.shape[axis:]) for array in arrays], axis)


def pad(array: TracedArray, widths: Any, mode: str = "constant", constant_values: float = 0) -> TracedArray:
    widths = np.broadcast_to(widths, (array.ndim, 2))
    shape = tuple(np.add(array.shape, widths.sum(1)).tolist())
    if shape == array.shape:
        return array
    if mode == "constant":
        value = np.array(constant_values, get_storage_dtype(array.dtype))
        return array.apply("Pad", make_int64(widths.T.ravel()), value, shape=shape)
    # TensorRT reflects only once.
    is_native = mode == "edge" or (mode == "reflect" and (widths.max(1) < array.shape).all())
    if is_native and get_storage_dtype(array.dtype) == FLOAT:
        return array.apply("Pad", make_int64(widths.T.ravel()), shape=shape, mode=mode)
    for axis, width in enumerate(widths):
        if width.any():
            array = array.take(np.pad(np.arange(array.shape[axis]), width, mode), axis)  # type: ignore[call-overload]
    return array


def move_axis(array: TracedArray, source: int, destination: int) -> TracedArray:
    order = [axis for axis in range(array.ndim) if axis != source % array.ndim]
    order.insert(destination % array.ndim, source % array.ndim)
    return array.transpose(order)


def make_3d(array: Any) -> Any:
    return array.reshape(np.atleast_3d(np.broadcast_to(np.False_, array.shape)).shape)


def raise_to_power(base: Any, exponent: Any) -> TracedArray:
    if isinstance(exponent, int) and exponent == 2:
        return apply_elementwise("Mul", base, base)
    return apply_elementwise("Pow", base, exponent, operand_dtype=FLOAT)


ARITHMETIC = {
    np.add: "Add",
    np.subtract: "Sub",
    np.multiply: "Mul",
    np.minimum: "Min",
    np.maximum: "Max",
    np.negative: "Neg",
    np.absolute: "Abs",
    np.sign: "Sign",
}
FLOAT_ARITHMETIC = {
    np.true_divide: "Div",
    np.sqrt: "Sqrt",
    np.exp: "Exp",
    np.log: "Log",
    np.floor: "Floor",
    np.ceil: "Ceil",
    np.rint: "Round",
    np.sin: "Sin",
    np.cos: "Cos",
    np.tanh: "Tanh",
}
COMPARISONS = {
    np.less: "Less",
    np.less_equal: "LessOrEqual",
    np.greater: "Greater",
    np.greater_equal: "GreaterOrEqual",
    np.equal: "Equal",
}
UFUNCS: dict[Any, Callable[..., TracedArray]] = {
    **{ufunc: partial(apply_elementwise, operator) for ufunc, operator in ARITHMETIC.items()},
    **{
        ufunc: partial(apply_elementwise, operator, operand_dtype=FLOAT)
        for ufunc, operator in FLOAT_ARITHMETIC.items()
    },
    **{ufunc: partial(compare, operator) for ufunc, operator in COMPARISONS.items()},
    np.not_equal: lambda first, second: compare("Equal", first, second).apply("Not"),
    np.bitwise_and: partial(combine_masks, "And", "Min"),
    np.bitwise_or: partial(combine_masks, "Or", "Max"),
    np.invert: lambda array: array.apply("Not") if array.dtype == BOOL else 255 - array,
    np.square: lambda array: array * array,
    np.power: raise_to_power,
    np.matmul: multiply_matrices,
}
FUNCTIONS: dict[Any, Callable[..., Any]] = {
    np.where: select,
    np.concatenate: concatenate,
    np.stack: stack,
    np.dstack: lambda arrays: concatenate(list(map(make_3d, arrays)), 2),
    np.atleast_3d: make_3d,
    np.pad: pad,
    np.moveaxis: move_axis,
    np.broadcast_to: lambda array, shape: array.apply("Expand", make_int64(shape), shape=shape),
    np.take: TracedArray.take,
    np.clip: TracedArray.clip,
}


def make_constant(trace: Trace, array: np.ndarray) -> TracedArray:
    dtype = narrow_dtype(array.dtype)
    return trace.add_node("Identity", convert_operand(array, dtype), shape=array.shape, dtype=dtype)

"""Compares a kernel's graph with its NumPy form, and builds the graph with NVIDIA's real builder."""

import platform
from pathlib import Path

import numpy as np
import pytest

from engines.runtime.device_array import all_to_host
from engines.runtime.engine_builder import build_engine
from engines.runtime.kernel import KernelCall, iterate_leaves
from engines.runtime.kernel_graph import trace_kernel
from engines.runtime.tracing import narrow_dtype

# Those that kernels use. Each is in TensorRT 8.4's support matrix, except GridSample, which came in 8.5.
TENSORRT_OPERATORS = {
    *("Abs", "Add", "And", "AveragePool", "Cast", "Ceil", "Clip", "Concat", "Conv", "Cos", "Div", "Equal"),
    *("Exp", "Expand", "Floor", "Gather", "GatherElements", "Greater", "GreaterOrEqual", "GridSample"),
    *("Identity", "Less", "LessOrEqual", "Log", "MatMul", "Max", "MaxPool", "Min", "Mul", "Neg", "Not", "Or"),
    *("Pad", "Pow", "ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum", "Reshape", "Resize", "Round"),
    *("ScatterElements", "Sign", "Sin", "Slice", "Sqrt", "Sub", "Tanh", "Transpose", "Where"),
}


def assert_kernel_parity(runtime, kernel, first, *others, tolerance=1e-3):
    with runtime.wait_for_builds():
        results = all_to_host(*iterate_leaves(kernel(runtime.upload(first), *others)))
    assert not runtime.kernels.host_run_counts
    assert_results_agree(results, iterate_leaves(kernel(first, *others)), tolerance)


def assert_results_agree(results, expected_results, tolerance=1e-3):
    """uint8 results may differ by one level, and floats by `tolerance` of their largest magnitude."""
    for result, expected in zip(results, expected_results, strict=True):
        assert (result.shape, result.dtype) == (expected.shape, narrow_dtype(expected.dtype))
        max_error = {"u": 1, "f": tolerance * np.abs(expected.astype(float)).max()}.get(
            expected.dtype.kind, 0
        )
        np.testing.assert_allclose(result.astype(float), expected.astype(float), rtol=0, atol=max_error)


def build_graph_with_tensorrt_rtx(graph):
    if platform.machine() != "x86_64":
        pytest.skip("tensorrt-rtx is installed on x86-64 only")
    import tensorrt_rtx

    return build_engine(tensorrt_rtx, Path(graph.name), {}, graph.model)


def build_with_tensorrt_rtx(function, *arguments):
    return build_graph_with_tensorrt_rtx(trace_kernel(KernelCall(function, (arguments, ()))))

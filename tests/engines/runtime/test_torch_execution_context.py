"""The arithmetic of the PyTorch-backed fake, on the CPU."""

import numpy as np
import onnx
import pytest
import torch

from engines.benchmark.paper_size import PAPER_MODELS
from engines.runtime import open_runtime
from engines.runtime.kernel import KernelCall, iterate_leaves
from engines.runtime.kernel_graph import trace_kernel
from engines.runtime.manifest import load_manifest
from tests.engines.runtime.test_kernels import CASES as KERNEL_CASES
from tests.support.kernel_checks import assert_results_agree
from tests.support.torch_execution_context import OPERATORS, TorchGraph

RNG = np.random.default_rng(0)
GRAPHS = load_manifest().graphs


def make_pixels(*shape):
    return RNG.integers(0, 256, shape, np.uint8)


def make_pair(channel_count):
    page = make_pixels(1, 8, 12, channel_count).repeat(8, 1).repeat(8, 2)
    return {"page": page, "scan": np.roll(page, 1, 1)}


# Each graph's inputs, and its tolerance as a fraction of the output range. Rounding can go either way.
CASES = {
    GRAPHS["flow"].get_path("float"): (make_pair(1), 1e-3),
    GRAPHS["detector"].get_path("float"): (make_pair(3), 1e-3),
    GRAPHS["referee"].get_path("float"): (
        {
            name: np.stack([image[0, :46, :46], image[0, 9:55, :46] // 4])
            for name, image in make_pair(3).items()
        },
        1e-3,
    ),
    GRAPHS["flow"].get_path("int8"): (make_pair(1), 0.1),
    GRAPHS["detector"].get_path("int8"): (make_pair(3), 0.15),
}


@pytest.mark.parametrize("file", CASES, ids=lambda file: file.name)
def test_pytorch_agrees_with_onnx_runtime(file):
    inputs, tolerance_fraction = CASES[file]
    expected = open_runtime("onnxruntime", threads=1).load(file, {}).run(**inputs).values()
    actual = TorchGraph(onnx.load(file).graph, "cpu").run(
        {name: torch.tensor(array) for name, array in inputs.items()}
    )
    for actual_output, expected_output in zip(actual, expected, strict=True):
        np.testing.assert_allclose(
            actual_output.float(), expected_output, atol=tolerance_fraction * np.ptp(expected_output)
        )


@pytest.mark.parametrize("name", KERNEL_CASES)
def test_pytorch_agrees_with_the_host_on_kernels(name):
    function, *arguments = KERNEL_CASES[name]
    graph = trace_kernel(KernelCall(function, (tuple(arguments), ())))
    inputs = {
        spec.name: torch.tensor(np.array(argument, spec.dtype).reshape(spec.graph_shape))
        for spec, argument in zip(graph.inputs, arguments, strict=True)
    }
    results = TorchGraph(onnx.load_from_string(graph.model).graph, "cpu").run(inputs)
    expected = list(iterate_leaves(function(*arguments)))
    assert_results_agree(
        [x.numpy().reshape(y.shape) for x, y in zip(results, expected, strict=True)], expected
    )


def test_every_operator_of_the_paper_size_graphs_is_implemented():
    op_types = {node.op_type for file in PAPER_MODELS.glob("*.onnx") for node in onnx.load(file).graph.node}
    assert "Conv" in op_types and op_types <= OPERATORS.keys()

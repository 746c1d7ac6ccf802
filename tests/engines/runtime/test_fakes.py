"""The TensorRT and PyCUDA fakes detect each misuse that they are meant to."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from tests.support.fake_cuda_driver import DEVICE_ADDRESS_OFFSET, DEVICEMAP, UndefinedBehaviourError


@pytest.fixture
def bound_graph(trt, doubling_graph):
    """An execution context with shapes, addresses and scratch memory set, made directly on the fakes."""
    driver = trt.driver
    cuda = driver.Device(0).retain_primary_context()
    cuda.push()
    context = (
        trt.Runtime(None).deserialize_cuda_engine(doubling_graph[0].read_bytes()).create_execution_context(2)
    )
    x, y = arrays = [driver.pagelocked_empty(256, np.uint8, DEVICEMAP).view(np.float32) for _ in "xy"]
    x[:] = 1
    context.set_input_shape("x", (1, 64))
    for name, array in zip("xy", arrays, strict=True):
        context.set_tensor_address(name, array.ctypes.data + DEVICE_ADDRESS_OFFSET)
    resources = SimpleNamespace(
        cuda=cuda, context=context, x=x, y=y, scratch=driver.mem_alloc(256), stream=driver.Stream()
    )
    context.set_device_memory(int(resources.scratch), 256)
    yield resources
    cuda.pop()


def test_outputs_are_written_only_on_synchronisation(bound_graph):
    assert bound_graph.context.execute_async_v3(bound_graph.stream.handle)
    assert not (bound_graph.y == 2).any()
    bound_graph.stream.synchronize()
    assert (bound_graph.y == 2).all()


def test_another_thread_is_refused(bound_graph):
    with ThreadPoolExecutor(1) as other_thread:
        for call in (
            bound_graph.cuda.push,
            bound_graph.stream.synchronize,
            lambda: bound_graph.context.execute_async_v3(7),
        ):
            with pytest.raises(UndefinedBehaviourError, match="wrong thread"):
                other_thread.submit(call).result()


@pytest.mark.parametrize(
    ("fault", "misuse"),
    [
        ("unbound", lambda context: context.addresses.pop("y")),
        ("misaligned", lambda context: context.set_tensor_address("y", context.addresses["y"] + 128)),
        ("overlaps", lambda context: context.set_tensor_address("y", context.addresses["x"])),
    ],
)
def test_a_bad_binding_is_refused(bound_graph, fault, misuse):
    with pytest.raises(UndefinedBehaviourError, match=fault):
        misuse(bound_graph.context)
        bound_graph.context.execute_async_v3(bound_graph.stream.handle)


@pytest.mark.parametrize(
    "misuse",
    [
        lambda bound_graph: bound_graph.x.fill(0),
        lambda bound_graph: bound_graph.y.fill(0),
        lambda bound_graph: bound_graph.context.set_input_shape("x", (2, 64)),
        lambda bound_graph: delattr(bound_graph, "scratch"),
    ],
)
def test_modifying_memory_before_synchronisation_is_refused(bound_graph, misuse):
    bound_graph.context.execute_async_v3(bound_graph.stream.handle)
    with pytest.raises(UndefinedBehaviourError, match=r"reused|freed"):
        misuse(bound_graph)
        bound_graph.stream.synchronize()

"""A fake TensorRT builder, with its documented defaults and its known numerical behaviour."""

from math import prod

import numpy as np
import onnx
from onnx import helper, numpy_helper

# The values of `BuilderFlag.TF32` and `MemoryPoolType.WORKSPACE`.
TF32 = 6
WORKSPACE = 0
# An Orin Nano 4GB. The builder may use 75% of an embedded device's memory (`MemoryPoolType.TACTIC_DRAM`).
DEVICE_MEMORY_BYTES = 4 << 30
MAX_BUILD_BYTES = DEVICE_MEMORY_BYTES * 3 // 4
FIRST_VERSION_WITH_CUMULATIVE_LAYER = (10, 8)


class Profile(dict):
    def set_shape(self, name, min_shape, opt_shape, max_shape):
        self[name] = min_shape, opt_shape, max_shape


class BuilderConfig:
    def __init__(self):
        self.flags = {TF32}
        self.memory_pool_limits = {WORKSPACE: DEVICE_MEMORY_BYTES}
        self.profiles = []

    def clear_flag(self, flag):
        self.flags.discard(flag)

    def set_memory_pool_limit(self, pool, pool_size):
        self.memory_pool_limits[pool] = pool_size

    def add_optimization_profile(self, profile):
        self.profiles.append(profile)
        return len(self.profiles) - 1


class Builder:
    create_builder_config = BuilderConfig
    create_optimization_profile = Profile

    def __init__(self, trt):
        self.trt = trt

    def create_network(self, flags):
        return bytearray()

    def build_serialized_network(self, network, config):
        self.trt.on_busy()
        self.trt.builder_configs.append(config)
        max_sizes = [prod(shapes[2]) for profile in config.profiles for shapes in profile.values()]
        # A lower bound: one layer's float32 input and output, at the largest shape of the profile.
        if 2 * 4 * max(max_sizes, default=0) > MAX_BUILD_BYTES:
            return None
        model = onnx.load_from_string(bytes(network))
        if tuple(map(int, self.trt.__version__.split(".")[:2])) >= FIRST_VERSION_WITH_CUMULATIVE_LAYER:
            merge_cumsum_axes(model.graph)
        if TF32 in config.flags:
            insert_tf32_rounding(model.graph)
        return model.SerializeToString()


def merge_cumsum_axes(graph):
    """NVIDIA/TensorRT#4551: CumSum nodes with the same input accumulate along the same axis."""
    axes = {}
    for node in graph.node:
        if node.op_type == "CumSum":
            node.input[1] = axes.setdefault(node.input[0], node.input[1])


def insert_tf32_rounding(graph):
    """Round the factors of each inner product to a 10-bit mantissa, by Veltkamp splitting."""
    graph.initializer.append(numpy_helper.from_array(np.array(2**13 + 1, np.float32), "tf32_factor"))
    nodes = []
    for node in graph.node:
        for index in (0, 1) if node.op_type in ("Conv", "ConvTranspose", "MatMul") else ():
            scaled, excess, rounded = (f"{node.output[0]}/tf32_{index}_{step}" for step in range(3))
            nodes += [
                helper.make_node("Mul", [node.input[index], "tf32_factor"], [scaled]),
                helper.make_node("Sub", [scaled, node.input[index]], [excess]),
                helper.make_node("Sub", [scaled, excess], [rounded]),
            ]
            node.input[index] = rounded
        nodes.append(node)
    del graph.node[:]
    graph.node.extend(nodes)

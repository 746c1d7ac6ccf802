"""The TensorRT and ONNX Runtime backends. Each imports its libraries only when it is selected."""

from importlib.util import find_spec
from pathlib import Path
from typing import Literal

from engines.runtime.base import EngineError, Precision, Runtime

RuntimeName = Literal["auto", "tensorrt", "onnxruntime"]


def open_runtime(
    name: RuntimeName = "auto",
    precision: Precision | None = None,
    cache_dir: Path | None = None,
    threads: int | None = None,
    kernel_cache_dir: Path | None = None,
) -> Runtime:
    """`auto` selects TensorRT if it is installed, even if broken: a CPU fallback would hide the slowdown.

    `cache_dir` stores TensorRT's built engines, except that `kernel_cache_dir`, if given, has the kernels'.
    `threads` is ONNX Runtime's intra-op thread count.
    """
    if name == "auto":
        name = "tensorrt" if find_spec("tensorrt") else "onnxruntime"
    if name == "tensorrt":
        from engines.runtime.tensorrt_backend import open_tensorrt

        return open_tensorrt(precision or "int8", cache_dir, kernel_cache_dir)
    if name == "onnxruntime":
        from engines.runtime.onnx_backend import OnnxRuntime

        return OnnxRuntime(precision or "float", threads)
    raise EngineError(f"The runtime must be auto, tensorrt or onnxruntime, got '{name}'.")

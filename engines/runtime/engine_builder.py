"""Build TensorRT engines from ONNX, and cache them on disk."""

import hashlib
import logging
import os
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from calibration.atomic_write import open_atomic
from engines.runtime.base import EngineError, ShapeRanges

CACHE_HEADER = b"sheetgate engine 1\n"
DIGEST_BYTES = hashlib.sha256().digest_size
# Part of the cache key. Increment it when `build_engine` produces a different engine from the same graph.
BUILD_VERSION = 2
# TensorRT's default is all device memory, which a Jetson shares with the host.
MAX_WORKSPACE_BYTES = 1 << 30

log = logging.getLogger(__name__)


@cache
def get_logger(trt: ModuleType) -> Any:
    """Cached, because TensorRT uses its first logger for the lifetime of the process."""
    return trt.Logger(trt.Logger.ERROR)


def build_engine(trt: ModuleType, onnx_file: Path, shapes: ShapeRanges, model: bytes | None = None) -> bytes:
    """Return the serialised engine. `trt` is `tensorrt`, or `tensorrt_rtx`, which needs no GPU.

    If `model` is given, it is the serialised graph, and `onnx_file` only names it.
    """
    builder = trt.Builder(get_logger(trt))
    # The graph's types and Q/DQ pairs set the precision. TensorRT 11 supports only strong typing.
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, get_logger(trt))
    if not parser.parse(model or _read_without_cumsum(onnx_file)):
        causes = "; ".join(parser.get_error(index).desc() for index in range(parser.num_errors))
        raise EngineError(f"{onnx_file}: TensorRT can't parse it ({causes}). Install the models again.")
    config = builder.create_builder_config()
    config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, MAX_WORKSPACE_BYTES)
    # TF32 is on by default, even in a strongly typed network. It rounds the inputs of convolutions and matrix
    # products to 10-bit mantissas, and the layers that stay in float subtract nearly equal numbers.
    config.clear_flag(trt.BuilderFlag.TF32)
    if shapes:
        profile = builder.create_optimization_profile()
        try:
            for name, (min_shape, opt_shape, max_shape) in shapes.items():
                profile.set_shape(name, min_shape, opt_shape, max_shape)
        except (RuntimeError, ValueError) as error:
            raise EngineError(f"{onnx_file}: invalid shape range for '{name}' ({error}).") from error
        config.add_optimization_profile(profile)
    plan = builder.build_serialized_network(network, config)
    if plan is None:
        raise EngineError(
            f"{onnx_file}: TensorRT {trt.__version__} can't build it; see its log above. "
            "Free GPU memory, or use models made for this version."
        )
    return bytes(plan)


class EngineCache:
    """A build takes minutes on a Jetson, and is valid only for that TensorRT version and GPU."""

    def __init__(
        self, directory: Path, trt: ModuleType, gpu_name: str, deserialise: Callable[[bytes], Any]
    ) -> None:
        self._directory = directory
        self._trt = trt
        self._gpu_name = gpu_name
        self._deserialise = deserialise

    def load_or_build(self, onnx_file: Path, shapes: ShapeRanges, model: bytes | None = None) -> Any:
        """See `build_engine` for `model`."""
        ranges = sorted((name, [list(shape) for shape in bounds]) for name, bounds in shapes.items())
        build_parameters = ranges, self._trt.__version__, self._gpu_name, BUILD_VERSION
        key = hashlib.sha256((model or _read_onnx(onnx_file)) + repr(build_parameters).encode())
        path = self._directory / f"{onnx_file.stem}-{key.hexdigest()[:24]}.engine"
        plan = _read_cached_plan(path)
        engine = self._deserialise(plan) if plan else None
        if engine is None:
            # Nothing waits for a kernel's engine, and a page size has dozens.
            level = logging.INFO if model else logging.WARNING
            log.log(
                level, "Building %s for this GPU. This is done once, and can take minutes.", onnx_file.name
            )
            plan = build_engine(self._trt, onnx_file, shapes, model)
            engine = self._deserialise(plan)
            if engine is None:
                raise EngineError(f"{onnx_file}: TensorRT can't load the engine it built. Free GPU memory.")
            _write_cached_plan(path, plan)
        with suppress(OSError):
            os.utime(path)
        return engine

    def evict_lru_engines(self, max_count: int) -> None:
        # Another process may be removing them too.
        with suppress(OSError):
            for path in sorted(self._directory.glob("*.engine"), key=os.path.getmtime)[:-max_count]:
                path.unlink()


def _read_onnx(onnx_file: Path) -> bytes:
    try:
        return onnx_file.read_bytes()
    except OSError as error:
        raise EngineError(f"{onnx_file}: {error.strerror}. Install the models again.") from error


def _read_without_cumsum(onnx_file: Path) -> bytes:
    serialized = _read_onnx(onnx_file)
    if b"CumSum" not in serialized:
        return serialized
    # Imported here, because only graphs from earlier releases need onnx loaded.
    import onnx
    from google.protobuf.message import DecodeError

    from engines.runtime.cumsum import replace_cumsum_nodes

    try:
        model = onnx.load_from_string(serialized)
        replace_cumsum_nodes(model.graph)
    except (DecodeError, ValueError) as error:
        raise EngineError(
            f"{onnx_file}: can't replace its CumSum nodes, which TensorRT miscomputes ({error}). "
            "Export the models again, or choose the onnxruntime runtime."
        ) from error
    return model.SerializeToString()


def _read_cached_plan(path: Path) -> bytes | None:
    """Return None if the file is missing or fails its SHA-256. TensorRT would run a corrupt plan."""
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    plan = stored[len(CACHE_HEADER) + DIGEST_BYTES :]
    return plan if stored.startswith(CACHE_HEADER + hashlib.sha256(plan).digest()) else None


def _write_cached_plan(path: Path, plan: bytes) -> None:
    try:
        # A plan is executable code, so only the owner may write to the directory.
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with open_atomic(path) as file:
            file.write(CACHE_HEADER + hashlib.sha256(plan).digest() + plan)
    except OSError as error:
        log.warning("%s: can't cache the engine (%s), so the next start rebuilds it.", path, error.strerror)

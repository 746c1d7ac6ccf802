"""ONNX Runtime on the CPU."""

import os
import threading
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import numpy as np
import onnxruntime
from numpy.typing import DTypeLike

from engines.runtime.base import EngineError, Precision, Shape, ShapeRanges
from engines.runtime.shapes import check_input_shapes

LOG_SEVERITY_FATAL = 4


class OnnxGraph:
    def __init__(
        self,
        onnx_file: Path,
        shapes: ShapeRanges,
        options: onnxruntime.SessionOptions,
        run_lock: AbstractContextManager[object],
    ) -> None:
        self._run_lock = run_lock
        self._name = onnx_file.name
        self._shapes = shapes
        # ONNX Runtime's errors have no common base class other than Exception.
        try:
            self._session = onnxruntime.InferenceSession(onnx_file, options, ["CPUExecutionProvider"])
        except Exception as error:
            raise EngineError(f"{onnx_file}: can't load it ({error}). Install the models again.") from error
        self._output_names = [output.name for output in self._session.get_outputs()]

    def run(self, **inputs: np.ndarray) -> dict[str, np.ndarray]:
        check_input_shapes(self._name, inputs, self._shapes)
        try:
            with self._run_lock:
                results = self._session.run(self._output_names, inputs)
        except Exception as error:
            raise EngineError(f"{self._name} failed to run: {error}") from error
        return dict(zip(self._output_names, results, strict=True))

    run_on_device = run


class OnnxRuntime:
    name = "onnxruntime"
    scan_alignment_px = 1

    def __init__(self, precision: Precision, threads: int | None) -> None:
        self.precision = precision
        self.target = f"ONNX Runtime {onnxruntime.__version__} on the CPU, {precision}"
        self._options = onnxruntime.SessionOptions()
        # The default counts all cores, including those outside this process's CPU affinity.
        self._options.intra_op_num_threads = threads or len(os.sched_getaffinity(0))
        # Spinning between runs would take CPU time from the scanner and the gate.
        self._options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        # A memory pattern duplicates the working memory for each page size.
        self._options.enable_mem_pattern = False
        # A run that uses several cores gains nothing from a second beside it, which would double its memory.
        self._run_lock = threading.Lock() if self._options.intra_op_num_threads > 1 else nullcontext()
        self._options.log_severity_level = LOG_SEVERITY_FATAL

    def load(self, onnx_file: Path, shapes: ShapeRanges) -> OnnxGraph:
        return OnnxGraph(onnx_file, shapes, self._options, self._run_lock)

    def allocate_buffer(self, shape: Shape, dtype: DTypeLike) -> np.ndarray:
        return np.empty(shape, dtype)

    def upload(self, array: np.ndarray) -> np.ndarray:
        return array

    def wait_for_builds(self) -> AbstractContextManager[None]:
        return nullcontext()

"""Time and memory per pipeline stage, measured through `sys.settrace`, so the pipeline has no timing code."""

import sys
import time
import tracemalloc
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType
from typing import Any, Literal

# Each stage's modules under `engines`. A call into one counts for its stage, with all nested calls.
STAGES = {
    "flat-field": ("preprocessing.corrected_scan",),
    "find the sheet": ("preprocessing.framing_validation",),
    "register": (
        "registration.pyramid",
        "registration.schedule",
        "registration.coarse_search",
        "registration.validation",
    ),
    "warp": ("imaging.warp", "runtime"),
    "match appearance": ("photometric.detector_input",),
    "detect": ("detection.detector",),
    "look again and size": (
        "detection.verifier",
        "detection.local_realignment",
        "postprocessing.measurement",
    ),
    "checks": ("checks",),
}
OTHER_STAGE = "the rest"
RUNTIME_MODULE = "runtime"
STAGE_BY_MODULE = {module: stage for stage, modules in STAGES.items() for module in modules}
BYTES_PER_MB = 1e6


def read_memory_mb(field: Literal["VmHWM", "Pss"], pid: int | str = "self") -> float:
    """Return a process's peak resident set size ("VmHWM") or its current proportional set size ("Pss").

    `getrusage` is not used, because a child process inherits its parent's peak there.
    """
    path = Path(f"/proc/{pid}", "status" if field == "VmHWM" else "smaps_rollup")
    size_kib = int(path.read_text().partition(f"\n{field}:")[2].split()[0])
    return size_kib * 1024 / BYTES_PER_MB


def _get_stage_key(module_name: str) -> str:
    """The name that `STAGES` would list for a module of `engines`: its own, or its whole package's."""
    module = module_name.removeprefix("engines.")
    package = module.partition(".")[0]
    # `runtime.manifest` selects graphs and runs none, so its time belongs to the calling stage.
    return package if package in STAGE_BY_MODULE and module != "runtime.manifest" else module


class StageProfiler:
    """Profiles one sheet on the calling thread. The dictionaries are keyed by stage.

    `runtime_seconds` is the part of `seconds` spent in the inference runtime. `peak_mb` needs tracemalloc.
    """

    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self.runtime_seconds: dict[str, float] = defaultdict(float)
        self.peak_mb: dict[str, float] = defaultdict(float)
        self._stage = OTHER_STAGE
        self._in_runtime = False
        self._start_s = 0.0

    @contextmanager
    def trace_calls(self) -> Iterator[None]:
        previous_trace = sys.gettrace()
        self._start_s = time.perf_counter()
        sys.settrace(self._trace_call)
        try:
            yield
        finally:
            sys.settrace(previous_trace)
            self._switch_stage(OTHER_STAGE, in_runtime=False)

    def _trace_call(self, frame: FrameType, event: str, argument: Any) -> Callable[..., Any] | None:
        qualified_name = frame.f_globals.get("__name__", "")
        if self._in_runtime or not qualified_name.startswith("engines."):
            return None
        module = _get_stage_key(qualified_name)
        outer_stage = self._stage
        stage = STAGE_BY_MODULE.get(module, OTHER_STAGE) if outer_stage == OTHER_STAGE else outer_stage
        if stage == outer_stage and module != RUNTIME_MODULE:
            return None

        def trace_return(frame: FrameType, event: str, argument: Any) -> Callable[..., Any]:
            if event == "return":
                self._switch_stage(outer_stage, in_runtime=False)
            return trace_return

        frame.f_trace_lines = False
        self._switch_stage(stage, in_runtime=module == RUNTIME_MODULE)
        return trace_return

    def _switch_stage(self, stage: str, in_runtime: bool) -> None:
        """Record the current stage's elapsed time and peak memory, and start timing `stage`."""
        now_s = time.perf_counter()
        elapsed_s = now_s - self._start_s
        self.seconds[self._stage] += elapsed_s
        self.runtime_seconds[self._stage] += elapsed_s * self._in_runtime
        peak_mb = tracemalloc.get_traced_memory()[1] / BYTES_PER_MB
        self.peak_mb[self._stage] = max(self.peak_mb[self._stage], peak_mb)
        tracemalloc.reset_peak()
        self._stage = stage
        self._in_runtime = in_runtime
        self._start_s = now_s

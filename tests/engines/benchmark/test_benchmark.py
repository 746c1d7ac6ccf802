"""`sheetgate bench`, its stage profiler and its paper-size baseline."""

import json
import subprocess
import sys
import tracemalloc
from itertools import count
from math import prod

import numpy as np
import onnx
import pytest
import torch

from edge.cli.commands.bench import format_summary
from engines.benchmark import stage_profiler
from engines.benchmark.paper_size import INPUT_SIZES, PAPER_MODELS
from engines.runtime import open_runtime
from engines.runtime.manifest import load_manifest
from engines.training.networks.correlation import correlate


def test_the_command_times_every_stage_of_whole_inspections():
    options = ["--json", "--sheets", "3", "--paper-runs", "0", "--size-mm", "80", "100", "--threads", "1"]
    process = subprocess.run(
        [sys.executable, "-m", "edge", "bench", *options], capture_output=True, check=True
    )
    summary = json.loads(process.stdout)
    assert list(summary["systems"]) == ["sheetgate", "legacy"]
    system_summary = summary["systems"]["sheetgate"]
    assert system_summary["reasons"] == {"ok": 2, "defect": 1}
    # A module that has been renamed would leave its stage empty.
    assert all(stage["p99_ms"] > 0 and stage["peak_mb"] > 0 for stage in system_summary["stages"].values())
    for name in ("flat-field", "register", "match appearance", "detect", "checks"):
        assert (
            0 < system_summary["stages"][name]["on_runtime_ms"] < system_summary["stages"][name]["median_ms"]
        )
    text = "\n".join(format_summary(summary))
    assert all(name in text for name in ("the legacy system", *stage_profiler.STAGES))


def wrap_in_module(module, function):
    """Return a function of `engines.<module>` that calls `function`."""
    return eval("lambda: function()", {"__name__": f"engines.{module}", "function": function})


def test_time_is_attributed_to_the_outermost_stage_even_if_it_raises(monkeypatch):
    ticks = count()
    monkeypatch.setattr(stage_profiler.time, "perf_counter", lambda: next(ticks))

    def raise_after_100_ticks():
        for _ in range(100):
            next(ticks)
        raise ValueError

    profiler = stage_profiler.StageProfiler()
    original_trace = sys.gettrace()
    failing_stage = wrap_in_module(
        "registration.schedule",
        wrap_in_module("imaging.warp", wrap_in_module("runtime.onnx_backend", raise_after_100_ticks)),
    )
    next_stage = wrap_in_module("photometric.detector_input", list)
    with profiler.trace_calls():
        with pytest.raises(ValueError):
            failing_stage()
        next_stage()
    assert profiler.seconds == {"the rest": 3, "register": 103, "match appearance": 1}
    assert profiler.runtime_seconds["register"] == sum(profiler.runtime_seconds.values()) == 101
    assert sys.gettrace() is original_trace


def test_peak_memory_is_attributed_to_the_allocating_stage():
    profiler = stage_profiler.StageProfiler()
    tracemalloc.start()
    with profiler.trace_calls():
        wrap_in_module("photometric.detector_input", lambda: np.ones(5_000_000, np.uint8).size)()
        wrap_in_module("detection.detector", list)()
    tracemalloc.stop()
    assert profiler.peak_mb["match appearance"] == pytest.approx(5, abs=0.5)
    assert profiler.peak_mb["detect"] < 0.5


@pytest.mark.parametrize(("name", "millions"), [("flow", 162.5), ("detector", 29.2)])
def test_the_baseline_has_the_papers_size_and_bounded_activations(name, millions, tmp_path):
    entry = load_manifest(PAPER_MODELS).graphs[name]
    model = onnx.load(entry.get_path("float"))
    shapes = [
        onnx.numpy_helper.to_array(tensor)
        for tensor in model.graph.initializer
        if tensor.name.endswith(".shape")
    ]
    assert sum(map(prod, shapes)) / 1e6 == pytest.approx(millions, abs=0.1)
    # The whole page would take seconds.
    side_px = {"flow": 64, "detector": 272}[name]
    for tensor in model.graph.input:
        rows, columns = tensor.type.tensor_type.shape.dim[1:3]
        assert (columns.dim_value, rows.dim_value) == INPUT_SIZES[name]
        rows.dim_value = columns.dim_value = side_px
    onnx.save(model, tmp_path / "small.onnx")
    page, scan = np.random.default_rng(0).integers(0, 256, (2, 1, side_px, side_px, 3), np.uint8)
    outputs = (
        open_runtime("onnxruntime", threads=1).load(tmp_path / "small.onnx", {}).run(page=page, scan=scan)
    )
    assert all(1e-3 < output.std() < 1e3 for output in outputs.values())


def test_correlation_is_the_mean_product_at_each_displacement():
    first, second = np.random.default_rng(0).normal(size=(2, 2, 5, 7, 9))
    padded = np.pad(second, ((0, 0), (0, 0), (4, 4), (4, 4)))
    offsets = range(0, 9, 2)
    expected = [(first * padded[..., y : y + 7, x : x + 9]).mean(1) for y in offsets for x in offsets]
    actual = correlate(torch.tensor(first), torch.tensor(second), 2)
    np.testing.assert_allclose(actual, np.stack(expected, 1), atol=1e-12)

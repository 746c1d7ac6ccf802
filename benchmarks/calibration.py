"""Measure the accuracy and CPU time of calibration on simulated scanners. Exits 1 if a target is missed.

python -m benchmarks.calibration [--only accuracy|speed] [--lines N]
"""

import argparse
import contextlib
import io
import resource
import subprocess
import sys
import tempfile
import time
import timeit
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from calibration import targets
from calibration.ciede2000 import compute_delta_e_2000
from calibration.colour_space import convert_to_lab, convert_to_light
from calibration.flat_field import convert_to_signal
from edge.commissioning.calibration.routines import CalibrationSession, NamedScan, render_colour_chart
from edge.commissioning.calibration.virtual_line import VirtualSource
from edge.formats.images import write_image
from engines.imaging.raster import MM_PER_INCH, Raster
from engines.preprocessing.flat_field import FlatFieldCorrector
from engines.preprocessing.rectification import Rectification, rectify_scan
from simulator.line import WHITE_TILE_REFLECTANCE, Line

SIZE_MM = (127, 317.5)
SCAN_LINE_COUNT = 512
GREY_REFLECTANCE = 0.4
TARGETS = {
    "non-uniformity %": 0.3,
    "  rounded to 8-bit levels %": 0.3,
    "resolution, exact grid %": 0.1,
    "ΔE2000 RGB": 1.5,
    "ΔE2000 CMYK": 1.5,
}
PRINTED_PASS_COUNT = 10


def create_line(seed: int, dpi: float = 100, **overrides: object) -> Line:
    line = Line.draw(seed, dpi)
    # Disable per-scan streaks and JPEG compression, which no calibration can remove.
    defaults = {"vignetting": 0.35, "gain_spread": 0.03, "streakiness": 0, "jpeg_quality": None}
    return replace(line, scanner=replace(line.scanner, **defaults | overrides))  # type: ignore[arg-type]


def scan_exact_grid(line: Line, rng: np.random.Generator) -> NamedScan:
    """Scan a grid without scale error or slip, as on film or glass. Skew, distortion and jitter remain."""
    transport = replace(line.transport, slip_mm=0, stretch_mm=0)
    grid_image = targets.build_geometry_chart(SIZE_MM).render_artwork(100)
    size = grid_image.shape[1], grid_image.shape[0]
    passage = transport.draw_passage(rng, size, line.px_per_mm)
    passage.to_page[:, :2] /= np.sqrt(np.linalg.det(passage.to_page[:, :2]))
    light = line.press.print_plates(line.press.make_plates(grid_image, line.px_per_mm), rng, line.px_per_mm)
    background = transport.draw_background(rng, transport.get_scan_size(size, line.px_per_mm), line.px_per_mm)
    scene = passage.warp_to_scan(
        light, np.ones(grid_image.shape[:2], np.float32), line.press.paper, background
    )
    return NamedScan("grid", Raster(line.scanner.capture_scan(scene, rng), 100))


def measure_resolution_error_percent(visit: CalibrationSession, line: Line) -> float:
    """Return the larger error of the two axes. Across, the true dpi is the cubic lens's mean on the grid."""
    geometry = visit.calibration.geometry
    grid_mm = np.ptp(targets.build_geometry_chart(SIZE_MM).boxes_mm[:, 0])
    assert geometry
    half_mm = len(geometry.distortion_px) * MM_PER_INCH / line.dpi / 2
    across_dpi = line.dpi / (1 + line.transport.lens_mm / half_mm * 0.6 * (grid_mm / 2 / half_mm) ** 2)
    errors = geometry.dpi / across_dpi - 1, geometry.along_dpi / (line.dpi * line.scanner.aspect) - 1
    return float(100 * np.abs(errors).max())


def measure_colour_error(
    visit: CalibrationSession, line: Line, channels: int, rng: np.random.Generator
) -> float:
    """Return the mean ΔE2000 of random colours, against the simulated press and an ideal sensor."""
    colours = rng.integers(256, size=(1, 2000, channels), dtype=np.uint8)
    expected = line.scanner.compute_response(
        line.press.compute_reflectance(line.press.separate_inks(colours))
    )
    expected /= WHITE_TILE_REFLECTANCE**line.scanner.non_linearity
    predicted = convert_to_light(visit.calibration.tables[channels].apply(colours))
    return float(
        compute_delta_e_2000(convert_to_lab(predicted), convert_to_lab(expected.transpose(1, 2, 0))).mean()
    )


def measure_non_uniformity_percent(light: np.ndarray) -> float:
    """Return the column means' relative deviation in the worst channel. `light` is (rows, columns, 3)."""
    columns = light.mean(0, np.float64)
    return float(100 * (columns.std(0) / columns.mean(0)).max())


def measure_line(seed: int, printed_pass_count: int = 0) -> dict[str, float]:
    rng = np.random.default_rng(seed)
    line = create_line(seed)
    source = VirtualSource(line, SIZE_MM, seed)
    visit = CalibrationSession(Path("/nonexistent"), "onnxruntime")
    visit.calibrate_flat_field(
        source.acquire_scan("dark", SCAN_LINE_COUNT), source.acquire_scan("white", SCAN_LINE_COUNT)
    )
    flat_field = visit.require_flat_field()
    grey = source.scan_uniform(GREY_REFLECTANCE, 2 * SCAN_LINE_COUNT)
    metrics = {
        "non-uniformity %": measure_non_uniformity_percent(
            flat_field.compute_reflectance(convert_to_signal(grey, flat_field.gamma))
        ),
        "  rounded to 8-bit levels %": measure_non_uniformity_percent(
            convert_to_light(FlatFieldCorrector(flat_field).correct(grey))
        ),
    }
    # Without the press's sheet-to-sheet drift, which the variation routine measures separately.
    drift_free_source = VirtualSource(replace(line, press=replace(line.press, drift=0)), SIZE_MM, seed)
    for channels, space in ((3, "RGB"), (4, "CMYK")):
        visit.calibrate_colour(
            chart := render_colour_chart(SIZE_MM, channels), drift_free_source.acquire_scan(chart)
        )
        metrics[f"ΔE2000 {space}"] = measure_colour_error(visit, line, channels, rng)
    line = create_line(seed, aspect=round(rng.uniform(0.97, 1.03), 3))
    visit.calibrate_geometry([scan_exact_grid(line, rng)], None)
    metrics["resolution, exact grid %"] = measure_resolution_error_percent(visit, line)
    source = VirtualSource(line, SIZE_MM, seed)
    grid = targets.build_geometry_chart(SIZE_MM)
    passes = [source.acquire_scan(grid) for _ in range(printed_pass_count)]
    for count in (1, printed_pass_count) if passes else ():
        visit.calibrate_geometry(passes[:count], None)
        metrics[f"resolution, {count} printed %"] = measure_resolution_error_percent(visit, line)
    return metrics


def report_accuracy(line_count: int) -> bool:
    with contextlib.redirect_stdout(io.StringIO()):
        results = [measure_line(seed, PRINTED_PASS_COUNT) for seed in range(line_count)]
    print(f"{f'{line_count} simulated lines':<28}{'mean':>8}{'worst':>8}{'target':>8}")
    for name in results[0]:
        values = [metrics[name] for metrics in results]
        print(f"{name:<28}{np.mean(values):8.3f}{max(values):8.3f}{TARGETS.get(name, ''):>8}")
    return all(metrics[name] < limit for metrics in results for name, limit in TARGETS.items())


def time_command(*arguments: object) -> float:
    """Return the CPU seconds, user and system, of `sheetgate calibrate` with `arguments`."""

    def read_child_cpu_s() -> float:
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    before_s = read_child_cpu_s()
    subprocess.run(
        [sys.executable, "-m", "edge", "calibrate", *map(str, arguments)],
        check=True,
        stdout=subprocess.DEVNULL,
    )
    return read_child_cpu_s() - before_s


def report_speed(directory: Path) -> None:
    """Time each routine and correction at 100 dpi and at 316 dpi, which has ten times the pixels."""
    for dpi in (100, 316):
        line = create_line(0, dpi, line_offset_px=2, aspect=1.02, dead_columns=(100,))
        source = VirtualSource(line, SIZE_MM)
        calibration_path = directory / f"{dpi}.cal"
        targets_by_name = {
            "dark": "dark",
            "white": "white",
            "wedge": "wedge",
            "bars": targets.build_focus_chart(SIZE_MM),
            "grid": targets.build_geometry_chart(SIZE_MM),
            "chart": targets.build_colour_chart(SIZE_MM, 3),
        }
        for name, target in targets_by_name.items():
            raw = source.acquire_scan(target, SCAN_LINE_COUNT * dpi // 100).raster.pixels  # type: ignore[arg-type]
            write_image(directory / f"{name}.tif", raw, dpi)
        routines = {
            "flat-field": ("--dark", directory / "dark.tif", "--white", directory / "white.tif"),
            "focus": ("--scan", directory / "bars.tif"),
            "linearity": ("--scan", directory / "wedge.tif"),
            "geometry": ("--scan", directory / "grid.tif"),
            "colour": ("--scan", directory / "chart.tif", "--size", "{}x{}".format(*SIZE_MM)),
        }
        timings = (
            f"{name} {time_command(name, *arguments, '--calibration', calibration_path):.1f}"
            for name, arguments in routines.items()
        )
        print(f"{raw.shape[1]} × {len(raw)} px, CPU seconds a command: {', '.join(timings)}")
        print(
            f"  CPU ms a sheet: {time_corrections(CalibrationSession(calibration_path, 'onnxruntime'), raw)}"
        )


def time_corrections(visit: CalibrationSession, raw: np.ndarray) -> str:
    flat_field = visit.calibration.flat_field
    geometry = visit.calibration.geometry
    assert flat_field and geometry
    flat_fields = {
        "flat-field alone": replace(flat_field, bad_pixels=None, response=None),
        "with a dead pixel": replace(flat_field, response=None),
        "and linearity": flat_field,
    }
    rectification = Rectification.from_geometry(geometry)
    rectifications = {
        "colour lines": rectification._replace(line_ratio=1, raw_columns=None),
        "aspect and lens": rectification._replace(channel_offsets_lines=()),
    }
    steps = {name: partial(FlatFieldCorrector(field).correct, raw) for name, field in flat_fields.items()}
    steps |= {name: partial(rectify_scan, raw, variant) for name, variant in rectifications.items()}
    durations_s = (
        min(timeit.repeat(step, timer=time.process_time, number=1, repeat=4)) for step in steps.values()
    )
    return ", ".join(f"{name} {1000 * seconds:.1f}" for name, seconds in zip(steps, durations_s, strict=True))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("accuracy", "speed"))
    parser.add_argument("--lines", type=int, default=8)
    options = parser.parse_args()
    targets_met = options.only == "speed" or report_accuracy(options.lines)
    if options.only != "accuracy":
        with tempfile.TemporaryDirectory() as temporary_directory:
            report_speed(Path(temporary_directory))
    sys.exit(not targets_met)

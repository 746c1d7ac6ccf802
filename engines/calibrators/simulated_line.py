"""Calibration of a simulated line, by the same procedure as a real one."""

import numpy as np

from calibration.flat_field import estimate_flat_field
from calibration.store import Calibration
from engines.calibrators.colour_chart import calibrate_colour
from engines.imaging.raster import Raster
from engines.imaging.warp import Size
from engines.runtime import open_runtime
from engines.runtime.manifest import ModelSet, load_manifest
from simulator.line import Line
from simulator.pages import compose_colour_chart

CHART_AREA_PX_AT_100_DPI = 500 * 1250


def calibrate_line(line: Line, size_px: Size, engine: ModelSet | None = None) -> Calibration:
    """Calibrate from the line's own dark, white and chart scans, for pages of the width in `size_px`."""
    calibration = Calibration(estimate_flat_field(line.scan_dark(size_px), line.scan_white(size_px)))
    rng = np.random.default_rng(line.scanner.sensor_seed)
    width_px = size_px[0]
    area_px = CHART_AREA_PX_AT_100_DPI * (line.dpi / 100) ** 2
    length_px = min(4 * width_px + 1000, round(area_px / width_px))
    chart = compose_colour_chart(rng, (width_px, length_px), line.dpi)
    artwork = Raster(chart.artwork, line.dpi)
    scan = Raster(line.run(chart, rng, dusty=False).scan, line.dpi)
    engine = engine or ModelSet(open_runtime("onnxruntime"), load_manifest())
    return calibrate_colour(engine, calibration, artwork, scan)[0]

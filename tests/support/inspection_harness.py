"""A calibrated simulated line and synthetic pages, for tests of the real pipeline."""

from typing import ClassVar

import cv2
import numpy as np

from engines.calibrators.simulated_line import calibrate_line
from engines.imaging.raster import Raster
from engines.inspector import Inspector
from engines.preprocessing.reference import prepare_page
from engines.runtime.manifest import SHIPPED_MODELS
from engines.runtime.onnx_backend import OnnxRuntime
from engines.settings import Handling, Sensitivity
from simulator import text as simulator_text
from simulator.line import Line
from simulator.pages import Page

SIZE_PX = (360, 440)
SOLID_COLOURS = [(200, 30, 40), (240, 210, 20), (30, 90, 170), (20, 20, 20)]


def create_letter_page(amount="1380.50", size_px=SIZE_PX, scale_factor=1):
    """Return a page of text, four solids and `amount`, in Pillow's font, which is the same on any machine."""
    rng = np.random.default_rng(5)
    background = np.full((size_px[1], size_px[0], 3), 255, np.uint8)
    for index, colour in enumerate(SOLID_COLOURS):
        left, top, right, bottom = scale_factor * np.array([30 + 75 * index, 30, 100 + 75 * index, 100])
        background[top:bottom, left:right] = colour
    style = simulator_text.Glyph(
        " ", simulator_text.BUILT_IN_FONT, 15 * scale_factor, 30 * scale_factor, 0, (0, 0, 0)
    )
    right_margin_px = size_px[0] - 30
    glyphs = []
    for baseline in range(130 * scale_factor, 290 * scale_factor, 22 * scale_factor):
        text = simulator_text.generate_prose(rng, 60)
        glyphs += simulator_text.typeset_line(text, style._replace(baseline=baseline), right_margin_px)
    total_style = style._replace(baseline=330 * scale_factor, size_px=25 * scale_factor)
    glyphs += simulator_text.typeset_line(f"Total {amount}", total_style, right_margin_px)
    return Page(simulator_text.render_glyphs(background, glyphs), 100 * scale_factor, background, glyphs)


def paint_page(page, draw):
    """Return a copy of `page` whose artwork `draw` has modified in place."""
    artwork = page.artwork.copy()
    draw(artwork)
    return Page(artwork, page.dpi)


def paint_spot(page, centre=(200, 385), radius_px=6, colour=(0, 0, 0)):
    return paint_page(page, lambda artwork: cv2.circle(artwork, centre, radius_px, colour, -1, cv2.LINE_AA))


def create_uniform_page(colour):
    return Page(np.full((SIZE_PX[1], SIZE_PX[0], 3), colour, np.uint8), 100)


def box_contains_point(box, point):
    return box[0] <= point[0] < box[2] and box[1] <= point[1] < box[3]


class CachingRuntime(OnnxRuntime):
    """Loads each shipped graph once in a process, since that takes a third as long as an inspection."""

    _shipped_graphs: ClassVar = {}

    def __init__(self):
        super().__init__("float", threads=1)

    def load(self, onnx_file, shapes):
        if onnx_file.parent != SHIPPED_MODELS:
            return super().load(onnx_file, shapes)
        key = onnx_file, repr(shapes)
        if key not in self._shipped_graphs:
            self._shipped_graphs[key] = super().load(onnx_file, shapes)
        return self._shipped_graphs[key]


class InspectionHarness:
    """A simulated line, calibrated unless its scans are cropped, and an inspector for its scans."""

    def __init__(self, seed, size_px=SIZE_PX, **line_options):
        self.line = Line.draw(seed, **line_options)
        self.calibration = None if self.line.transport.cropped else calibrate_line(self.line, size_px)
        self.runtime = CachingRuntime()

    def simulate_scan(self, page, seed=0, kinds=(), dusty=False, **options):
        return self.line.run(page, np.random.default_rng(seed), kinds, dusty=dusty, **options).scan

    def run_inspector(self, page, scan, handling=None, zone_mask=None, **sensitivity):
        settings = Sensitivity(**sensitivity)
        inspector = Inspector(self.runtime, self.calibration, settings, handling or Handling(framing="auto"))
        prepared = prepare_page(Raster(page.artwork, page.dpi), self.calibration, settings, zone_mask)
        return inspector.inspect_with_details(prepared, Raster(np.ascontiguousarray(scan), self.line.dpi))

    def inspect(self, page, scan, **options):
        return self.run_inspector(page, scan, **options).inspection

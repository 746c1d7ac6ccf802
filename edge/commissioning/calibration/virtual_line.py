"""Scans calibration targets on the simulator, for trying the commands without hardware and for tests."""

import time
from contextlib import closing

import cv2
import numpy as np

from calibration.linearity import DEFAULT_DENSITIES
from calibration.targets import SizeMm, Target
from edge.commissioning.calibration.routines import NamedScan
from edge.commissioning.calibration.scan_sources import ScanSource, TargetSpec
from edge.formats.page_sources import open_pages
from edge.scanners.virtual import VirtualConfig
from engines.imaging.raster import MM_PER_INCH, Raster
from simulator.line import WHITE_TILE_REFLECTANCE, Line
from simulator.pages import Page

UNIFORM_REFLECTANCES = {"dark": 0.0, "white": WHITE_TILE_REFLECTANCE}
WEDGE_SIZE_MM = (25, 200)


class VirtualSource(ScanSource):
    """The simulated sensor's width follows from the sheet size, so every target has the same `size_mm`."""

    def __init__(self, line: Line, size_mm: SizeMm, seed: int = 0) -> None:
        self.line = line
        self.size_mm = size_mm
        self._rng = np.random.default_rng(seed)
        self.size_px = round(size_mm[0] * line.px_per_mm), round(size_mm[1] * line.px_per_mm)
        self._scan_size_px = line.transport.get_scan_size(self.size_px, line.px_per_mm)

    @classmethod
    def from_config(cls, config: VirtualConfig) -> "VirtualSource":
        with closing(open_pages(config.pages)) as pages:
            page = pages.read(0)
        height_mm, width_mm = (px * MM_PER_INCH / (page.dpi or config.dpi) for px in page.pixels.shape[:2])
        line = Line.draw(config.seed, config.dpi, cropped=config.framing == "cropped")
        return cls(line, (width_mm, height_mm))

    def poll_scan(self, target: TargetSpec, line_count: int) -> NamedScan:
        if isinstance(target, Target):
            pixels = self.print_and_scan(target.render_artwork(self.line.dpi))
        elif isinstance(target, Raster):
            artwork = target.pixels.repeat(3, 2) if target.pixels.shape[2] == 1 else target.pixels
            pixels = self.print_and_scan(cv2.resize(artwork, self.size_px, interpolation=cv2.INTER_AREA))
        elif target == "blank":
            pixels = self.print_and_scan(np.full((*self.size_px[::-1], 3), 255, np.uint8))
        else:
            pixels = (
                self.scan_wedge()
                if target == "wedge"
                else self.scan_uniform(UNIFORM_REFLECTANCES[target], line_count)
            )
        return NamedScan("the scan", Raster(pixels, self.line.dpi), time.monotonic())

    def print_and_scan(self, artwork: np.ndarray) -> np.ndarray:
        """Print (height, width, 3 or 4) uint8 `artwork`, and return its raw uint8 scan, without dust."""
        return self.line.run(Page(artwork, self.line.dpi), self._rng, dusty=False).scan

    def scan_uniform(self, reflectance: float, line_count: int) -> np.ndarray:
        """Return a raw (line_count, columns, channels) uint8 scan of a uniform linear `reflectance`."""
        light = np.full((3, line_count, self._scan_size_px[0]), reflectance, np.float32)
        return self.line.scanner.capture_scan(light, self._rng)

    def scan_wedge(self) -> np.ndarray:
        """Return a raw uint8 scan of a step wedge along the belt, at a random position and up to 1° skew."""
        width_px, length_px = (round(mm * self.line.px_per_mm) for mm in WEDGE_SIZE_MM)
        size = self._scan_size_px[0], round(1.15 * length_px)
        reflectances = np.float32(10) ** -np.array(DEFAULT_DENSITIES, np.float32)
        strip = cv2.resize(reflectances[:, None], (width_px, length_px), interpolation=cv2.INTER_NEAREST)
        transform = cv2.getRotationMatrix2D((width_px / 2, length_px / 2), self._rng.uniform(-1, 1), 1)
        transform[:, 2] += self._rng.uniform(0.2, 0.8, 2) * (np.array(size) - (width_px, length_px))
        light, coverage = (cv2.warpAffine(layer, transform, size) for layer in (strip, np.ones_like(strip)))
        background = self.line.transport.draw_background(self._rng, size, self.line.px_per_mm)
        return self.line.scanner.capture_scan(light + (1 - coverage) * background, self._rng)

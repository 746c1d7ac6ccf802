"""A simulated decor, press and scanner, which produce arrays or the files that a user would have."""

import zlib
from pathlib import Path

import numpy as np

from calibration import store
from calibration.flat_field import estimate_flat_field
from edge.formats.images import write_image
from engines.evaluation.metrics import EvaluatedSheet, Label
from simulator.decors import draw_decor
from simulator.web import Web, WebScan

DPI = 600


class DecorHarness:
    """`artwork_px` and `window_px` are (width, height)."""

    def __init__(self, style, artwork_px=(1536, 1152), window_px=(512, 512), seed=0):
        seed += zlib.crc32(Path(style).name.encode())
        self.rng = np.random.default_rng(seed)
        self.window_px = window_px
        self.artwork = draw_decor(self.rng, artwork_px, style)
        self.web = Web(self.artwork, seed)
        self.calibration = store.Calibration(estimate_flat_field(*self.web.scan_dark_and_white(window_px[0])))

    def scan_window(self, *defect_kinds) -> WebScan:
        return self.web.scan_random_region(self.rng, self.window_px, defect_kinds)

    def write_training_files(self, directory, scan_count):
        """Returns the options for `sheetgate teach`. The last two are `--calibration FILE`."""
        (directory / "good").mkdir()
        for index in range(scan_count):
            write_image(directory / "good" / f"{index}.tif", self.scan_window().scan, DPI)
        write_image(directory / "artwork.tif", self.artwork, DPI)
        store.write_calibration_file(self.calibration, directory / "scanner.cal")
        names = {"--artwork": "artwork.tif", "--good": "good", "--calibration": "scanner.cal"}
        return [argument for option, name in names.items() for argument in (option, str(directory / name))]


def make_trial(window: WebScan, inspection) -> EvaluatedSheet:
    labels = [Label(kind, box, 0) for kind, box in window.defects]
    return EvaluatedSheet("", labels, bool(labels), inspection.reason, inspection.defects)

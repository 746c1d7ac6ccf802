"""Small simulated sheets, each from its own line, that any method can inspect."""

from typing import NamedTuple

from calibration.store import Calibration
from engines.evaluation.assets import AssetSet
from engines.evaluation.metrics import Label
from engines.imaging.raster import Raster
from engines.imaging.resolution import NOMINAL_DPI
from engines.preprocessing.reference import PreparedReference, prepare_page
from engines.settings import Sensitivity
from engines.training.datasets.simulated import SHEET_PX, synthesise_calibration
from simulator.defects import KINDS
from simulator.line import Line
from simulator.random_fields import Rng


class SimulatedSample(NamedTuple):
    calibration: Calibration
    page: PreparedReference
    scan: Raster
    labels: list[Label]


def simulate_sample(assets: AssetSet, rng: Rng, defect_count: int) -> SimulatedSample:
    line = Line.draw(rng, NOMINAL_DPI)
    size = (SHEET_PX, SHEET_PX)
    page = assets.generate_page(rng, size, line.dpi)
    sheet = line.run(page, rng, rng.choice(KINDS, defect_count).tolist())
    calibration = synthesise_calibration(line, size, rng)
    return SimulatedSample(
        calibration,
        prepare_page(Raster(page.artwork, line.dpi), calibration, Sensitivity()),
        Raster(sheet.scan, line.dpi),
        [Label(defect.kind, defect.box, defect.area_mm2) for defect in sheet.defects],
    )

"""The calibration routines, on scans from any source. The file changes only when the session is saved."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from calibration.colour_space import GAMMA
from calibration.errors import InputError
from calibration.flat_field import FlatField, estimate_flat_field
from calibration.geometry import check_sensor_shape
from calibration.linearity import estimate_linearity
from calibration.measurements import Measurement
from calibration.sensor import measure_sensor
from calibration.store import Calibration
from calibration.targets import SizeMm, build_colour_chart
from calibration.versions import CalibrationHistory
from engines.imaging.raster import Raster
from engines.preprocessing.flat_field import FlatFieldCorrector
from engines.runtime import RuntimeName, open_runtime
from engines.runtime.manifest import ModelSet, load_manifest

SCANNER_ROUTINES = ("focus", "flat-field", "linearity", "geometry")
CHART_DPI = 100


@dataclass(frozen=True)
class NamedScan:
    """`name` appears in error messages. `started_s` is the monotonic time of a live scan's leading edge."""

    name: str
    raster: Raster
    started_s: float = 0.0


def render_colour_chart(size_mm: SizeMm, channels: int) -> Raster:
    """Return the built-in colour chart's artwork: RGB if `channels` is 3, and CMYK if it is 4."""
    return Raster(build_colour_chart(size_mm, channels).render_artwork(CHART_DPI), CHART_DPI)


class CalibrationSession:
    """A working copy of the calibration at `path`, and the measurements of the routines run on it."""

    def __init__(self, path: Path, runtime: RuntimeName = "auto") -> None:
        self.history = CalibrationHistory(path)
        self._runtime = runtime
        # The daemon's cache of TensorRT engines. Set only if this user may write there.
        self.plan_directory: Path | None = None
        self.calibration = self.history.load_current()
        self.measurements: dict[str, Measurement] = {}
        self._invalidated_routines: tuple[str, ...] = ()

    @cached_property
    def engine(self) -> ModelSet:
        return ModelSet(open_runtime(self._runtime, cache_dir=self.plan_directory), load_manifest())

    @property
    def gamma(self) -> float:
        return self.calibration.flat_field.gamma if self.calibration.flat_field else GAMMA

    def record_measurement(
        self, routine: str, measurement: Measurement, calibration: Calibration | None = None
    ) -> None:
        """Keep and print a routine's measurement, and adopt `calibration` if it is given."""
        self.calibration = calibration or self.calibration
        self.measurements[routine] = measurement
        metrics = measurement.figures.values()
        width = max((len(metric.label) for metric in metrics), default=0)
        lines = [f"  {metric.label:<{width}}  {metric.text}" for metric in metrics]
        print(f"{routine}:", *lines, *(f"  Note: {note}" for note in measurement.notes), sep="\n", flush=True)

    def save_version(self) -> None:
        version = self.history.add_version(self.calibration, self.measurements, self._invalidated_routines)
        print(
            f"{self.history.path}: version {version.number}. "
            f"Report: {self.history.get_report_path(version.number)}"
        )

    def clear_scanner_calibration(self) -> None:
        """Drop the scanner data. Colour tables are relative to the white tile, so they remain valid."""
        self.calibration = replace(self.calibration.with_flat_field(None), geometry=None)
        self._invalidated_routines = SCANNER_ROUTINES

    def copy_scanner_calibration(self, line_history: CalibrationHistory) -> None:
        """Copy the flat-field, geometry and scanner measurements of the line into a paper's calibration."""
        source = line_history.load_current()
        self.calibration = replace(
            self.calibration.with_flat_field(source.flat_field), geometry=source.geometry
        )
        measurements = line_history.load_measurements(line_history.get_active_version())
        self.measurements |= {name: measurements[name] for name in SCANNER_ROUTINES if name in measurements}
        self._invalidated_routines = SCANNER_ROUTINES

    def calibrate_flat_field(self, dark: NamedScan, white: NamedScan, gamma: float | None = None) -> None:
        scans = dark.raster.pixels, white.raster.pixels
        previous = self.calibration.flat_field
        flat = estimate_flat_field(*scans, gamma or self.gamma, (dark.name, white.name))
        if any(table.nodes.shape[-1] != flat.dark.shape[1] for table in self.calibration.tables.values()):
            raise InputError(
                f"{self.history.path} has colour tables for a scanner with other channels. Name a new file."
            )
        if (sensor_shape := self.calibration.sensor_shape) and sensor_shape != flat.dark.shape:
            raise InputError(
                f"{white.name} has {len(flat.dark)} columns of {flat.dark.shape[1]} channel(s), but "
                f"{self.history.path} is for a sensor with {sensor_shape[0]} of {sensor_shape[1]}. "
                "Use that scanner's scans, or add `--new-scanner` if it has been changed."
            )
        measurement = measure_sensor(flat, *scans)
        if previous and previous.gamma == flat.gamma:
            flat = replace(flat, response=previous.response)
        else:
            self._invalidated_routines += ("linearity",)
        self.record_measurement("flat-field", measurement, self.calibration.with_flat_field(flat))

    def calibrate_linearity(self, wedge: NamedScan, densities: Sequence[float]) -> None:
        flat, measurement = estimate_linearity(
            self.require_flat_field(), wedge.raster.pixels, densities, wedge.name
        )
        self.record_measurement("linearity", measurement, self.calibration.with_flat_field(flat))

    def calibrate_geometry(self, scans: Iterable[NamedScan], pitch_mm: tuple[float, float] | None) -> None:
        from calibration.geometry_estimation import estimate_geometry

        # A flat-field also proves a fixed scan width: a cropping scanner has no fixed columns to measure.
        corrector = FlatFieldCorrector(self.require_flat_field())
        passes = (
            (scan.name, corrector.correct(self._get_checked_pixels(scan)), scan.raster.dpi) for scan in scans
        )
        geometry, measurement = estimate_geometry(passes, pitch_mm)
        self.record_measurement("geometry", measurement, replace(self.calibration, geometry=geometry))

    def calibrate_colour(self, artwork: Raster, scan: NamedScan) -> None:
        from engines.calibrators.colour_chart import calibrate_colour, summarise_colour_fit

        calibration, fit = calibrate_colour(self.engine, self.calibration, artwork, scan.raster, scan.name)
        measurement = summarise_colour_fit(fit)
        if calibration.flat_field is None:
            measurement.notes.append(
                "There is no flat-field. For raw scans, calibrate that and then this again."
            )
        self.record_measurement(
            f"colour ({'CMYK' if artwork.pixels.shape[2] == 4 else 'RGB'})", measurement, calibration
        )

    def calibrate_variation(self, sheets: Iterable[tuple[Raster, NamedScan]]) -> None:
        from engines.calibrators.variation import measure_variation

        named_pairs = ((page, scan.raster, scan.name) for page, scan in sheets)
        variation, measurement = measure_variation(self.engine, self.calibration, named_pairs)
        self.record_measurement("variation", measurement, replace(self.calibration, variation=variation))

    def require_flat_field(self) -> FlatField:
        if self.calibration.flat_field is None:
            raise InputError(
                f"{self.history.path} has no flat-field. Run `sheetgate calibrate flat-field` first."
            )
        return self.calibration.flat_field

    def _get_checked_pixels(self, scan: NamedScan) -> np.ndarray:
        check_sensor_shape(scan.raster.pixels, self.require_flat_field().dark.shape, scan.name)
        return scan.raster.pixels

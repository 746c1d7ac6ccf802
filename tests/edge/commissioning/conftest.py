from types import SimpleNamespace

import pytest

from calibration import targets
from calibration.versions import CalibrationHistory
from tests.edge.conftest import harness  # noqa: F401
from tests.support.calibration_harness import SIZE_MM, create_source, run_sheetgate, save_image

# Far worse than any scanner from `Line.draw`: no sheet passes without its calibration.
SCANNER_FLAWS = {
    "vignetting": 0.35,
    "gain_spread": 0.03,
    "non_linearity": 1.1,
    "compression": 0.1,
    "dead_columns": (200,),
    "hot_columns": (330,),
    "line_offset_px": 3,
    "colour_fringe_px": 0,
    "aspect": 1.04,
}


@pytest.fixture(scope="session")
def flawed_line(tmp_path_factory):
    """A scanner with `SCANNER_FLAWS`, its scans of each target, and the calibration made from those files."""
    directory = tmp_path_factory.mktemp("flawed")
    source = create_source(**SCANNER_FLAWS)
    line = SimpleNamespace(source=source, file=directory / "line.cal")
    targets_by_name = {
        "dark": "dark",
        "white": "white",
        "wedge": "wedge",
        "grid": targets.build_geometry_chart(SIZE_MM),
        "bars": targets.build_focus_chart(SIZE_MM),
        "chart": targets.build_colour_chart(SIZE_MM, 3),
    }
    for name, target in targets_by_name.items():
        setattr(
            line, name, save_image(directory / f"{name}.tif", source.acquire_scan(target, 256).raster.pixels)
        )
    for arguments in (
        ("flat-field", "--dark", line.dark, "--white", line.white),
        ("geometry", "--scan", line.grid),
        ("colour", "--scan", line.chart, "--size", "127x200.152"),
        ("linearity", "--scan", line.wedge),
    ):
        run_sheetgate("calibrate", *arguments, "--calibration", line.file)
    line.history = CalibrationHistory(line.file)
    line.calibration = line.history.load_current()
    line.measurements = line.history.load_measurements(line.history.get_active_version())
    return line

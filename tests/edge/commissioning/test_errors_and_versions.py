import contextlib
import json
import shutil
from html.parser import HTMLParser
from pathlib import Path

import cv2
import numpy as np
import pytest

from calibration import store
from calibration.errors import InputError
from calibration.store import Calibration
from calibration.variation import Variation
from calibration.versions import CalibrationHistory
from edge.formats.images import read_scan
from tests.support.calibration_harness import create_job_page, run_sheetgate, save_image

RELEASED_CALIBRATION = Path(__file__).parent / "released.cal"
COLOUR_ARGUMENTS = ("colour", "--size", "127x200.152", "--scan")


def scale_columns(scan, columns, factor):
    scan = scan.astype(float)
    scan[:, columns] *= factor
    return scan.clip(0, 255).astype(np.uint8)


def build_invalid_target_cases(line):
    """Return pairs of (command arguments, with arrays in place of scan files; expected error pattern)."""
    dark, white, wedge, grid, chart = (
        read_scan(file).pixels for file in (line.dark, line.white, line.wedge, line.grid, line.chart)
    )
    speckled = white.copy()
    speckled[:, 20::40] = dark[:, 20::40]

    def build_flat_field_arguments(dark, white):
        return "flat-field", "--dark", dark, "--white", white

    return [
        (build_flat_field_arguments(white, dark), "swapped"),
        (build_flat_field_arguments(dark, dark), "too dark at columns 0-593"),
        (
            build_flat_field_arguments(dark, scale_columns(white, np.s_[280:300], 2)),
            "clipped at columns 280-299",
        ),
        (
            build_flat_field_arguments(dark, scale_columns(white, np.s_[50:53], 0.7)),
            "dark line at columns 50-52",
        ),
        (
            build_flat_field_arguments(dark, scale_columns(white, np.s_[50:53], 0)),
            "dark line at columns 50-52",
        ),
        (
            build_flat_field_arguments(dark, scale_columns(white, np.s_[500:], 0.3)),
            "too dark at columns 500-593",
        ),
        (build_flat_field_arguments(dark, speckled), "too many dead or hot pixels at columns 20, 60"),
        (
            build_flat_field_arguments(line.source.scan_uniform(0.5, 32), white),
            "too bright for a dark scan at columns 0-593",
        ),
        (build_flat_field_arguments(line.source.scan_uniform(0.07, 32), white), "too bright for a dark scan"),
        (
            build_flat_field_arguments(scale_columns(dark, np.s_[560:], 4), white),
            "too bright for a dark scan at columns 560-593",
        ),
        (build_flat_field_arguments(dark[:, :500], white[:, :500]), "has 500 columns .* sensor with 594"),
        (("linearity", "--scan", grid), "no wedge of 20|doesn't follow"),
        (("linearity", "--scan", scale_columns(wedge, np.s_[:], 1.5)), "clipped at columns"),
        (("linearity", "--scan", wedge[:, 1:]), "has 593 columns"),
        (
            ("linearity", "--scan", wedge, "--densities", ",".join(f"{n * n / 200}" for n in range(20))),
            "densities",
        ),
        (("linearity", "--scan", wedge, "--densities", "0,05 0,15"), "`--densities` must list"),
        (("geometry", "--scan", chart), "grid of squares"),
        (("geometry", "--scan", white), "grid of squares"),
        (("geometry", "--scan", cv2.resize(grid, (400, 600))), "has 400 columns"),
        (("geometry", "--scan", grid, "--dpi", 104), "Print the chart at 100%"),
        (("focus", "--scan", white), "shows no bars"),
        ((*COLOUR_ARGUMENTS, line.source.print_and_scan(create_job_page().artwork)), "can't be laid over"),
        ((*COLOUR_ARGUMENTS, scale_columns(chart, np.s_[:], 0.35)), "too dark|can't be laid over"),
        ((*COLOUR_ARGUMENTS, scale_columns(chart, np.s_[:], 1.8)), "clipped at columns"),
        ((*COLOUR_ARGUMENTS, chart[:, 2:]), "has 592 columns"),
    ]


def test_invalid_target_is_refused_with_its_cause_and_changes_no_file(flawed_line, tmp_path):
    file = Path(shutil.copy(flawed_line.file, tmp_path))
    for arguments, message in build_invalid_target_cases(flawed_line):
        arguments = [
            save_image(tmp_path / f"{index}.tif", argument) if isinstance(argument, np.ndarray) else argument
            for index, argument in enumerate(arguments)
        ]
        with pytest.raises(InputError, match=message):
            run_sheetgate("calibrate", *arguments, "--calibration", file)
        assert (
            file.read_bytes() == flawed_line.file.read_bytes()
            and not CalibrationHistory(file).directory.exists()
        )


def test_flat_field_keeps_other_results_unless_new_scanner_is_given(flawed_line, tmp_path):
    file = Path(shutil.copy(flawed_line.file, tmp_path))
    run_sheetgate(
        "calibrate", "flat-field", "--dark", flawed_line.dark, "--white", flawed_line.white, "--output", file
    )
    assert store.read_calibration_file(file).identity == flawed_line.calibration.identity
    dark, white = (
        save_image(tmp_path / scan.name, read_scan(scan).pixels[:, :500])
        for scan in (flawed_line.dark, flawed_line.white)
    )
    run_sheetgate(
        "calibrate", "flat-field", "--dark", dark, "--white", white, "--output", file, "--new-scanner"
    )
    new = store.read_calibration_file(file)
    assert new.sensor_shape == (500, 3) and new.geometry is new.flat_field.response is None
    # The table is converted back to the non-linearised levels in which its chart was scanned.
    as_scanned = store.read_calibration_file(flawed_line.history.directory / "3.cal").tables[3].nodes
    assert (
        np.abs(new.tables[3].nodes - as_scanned).max()
        < 1
        < np.abs(flawed_line.calibration.tables[3].nodes - as_scanned).mean()
    )


def list_signed_versions(file):
    """Return the version numbers, negated for the inactive versions."""
    lines = map(json.loads, run_sheetgate("calibrate", "list", "--calibration", file, "--json").splitlines())
    return [line["version"] * (1 if line["active"] else -1) for line in lines]


def test_a_released_calibration_opens_and_becomes_the_first_version(tmp_path):
    """The file was written by commit 0005bc0. Journals from that release store its identity."""
    file = Path(shutil.copy(RELEASED_CALIBRATION, tmp_path / "line.cal"))
    old = store.read_calibration_file(file)
    assert (
        old.identity == "387b757680b9"
        and old.sensor_shape == (20, 3)
        and old.tables[3].nodes.shape == (2, 2, 2, 3)
    )
    history = CalibrationHistory(file)
    for limit in (6, 7):
        history.add_version(Calibration(old.flat_field, old.tables, variation=Variation(limit)), {})
    assert list_signed_versions(file) == [-1, -2, 3]
    run_sheetgate("calibrate", "rollback", "--calibration", file)
    history.add_version(Calibration(variation=Variation(9)), {})
    # Returns to the previously active version, 2, and not to version 3, which was rolled back.
    run_sheetgate("calibrate", "rollback", "--calibration", file)
    assert (
        list_signed_versions(file) == [-1, 2, -3, -4]
        and store.read_calibration_file(file).variation.max_delta_e == 6
    )
    file.write_bytes(b"torn")
    run_sheetgate("calibrate", "rollback", "--calibration", file, "--to", 1)
    assert store.read_calibration_file(file).identity == old.identity
    assert [np.load(path)["format_version"] for path in (RELEASED_CALIBRATION, file)] == [1, 2]
    for arguments, message in (((), "no earlier version"), (("--to", 5), "no version 5")):
        with pytest.raises(InputError, match=message):
            run_sheetgate("calibrate", "rollback", "--calibration", file, *arguments)


def test_a_failure_at_any_write_leaves_the_old_version_or_the_new(tmp_path, monkeypatch):
    outcomes = []
    replace = Path.replace
    for write_count in range(7):
        history = CalibrationHistory(tmp_path / f"{write_count}.cal")
        history.add_version(Calibration(variation=Variation(6)), {})
        writes = iter(range(write_count))
        with monkeypatch.context() as patch, contextlib.suppress(StopIteration, RuntimeError):
            patch.setattr(Path, "replace", lambda *paths, writes=writes: (next(writes), replace(*paths)))
            history.add_version(Calibration(variation=Variation(7)), {})
        outcomes.append((history.get_active_version().number, history.load_current().variation.max_delta_e))
        assert history.get_report_path(history.get_active_version().number).exists()
    assert outcomes == [(1, 6)] * 5 + [(2, 7)] * 2


def test_report_is_self_contained_and_escapes_file_names(flawed_line, tmp_path):
    history = CalibrationHistory(tmp_path / "<img src=x>.cal")
    report = history.get_report_path(
        history.add_version(flawed_line.calibration, flawed_line.measurements).number
    ).read_text("utf-8")
    tags = []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.extend([tag, *dict(attributes)])
    parser.feed(report)
    assert tags.count("svg") == 7 and not {"script", "img", "link", "src", "href"} & set(tags)
    for text in (
        "DSNU",
        "PRNU",
        "SNR",
        "Vignetting",
        "Linearity error",
        "ΔE2000",
        "Dead pixels, at columns 200",
    ):
        assert text in report


def test_scanner_calibration_propagates_to_paper_calibrations(flawed_line, harness):
    line = harness.directory / "line.cal"
    gloss = harness.directory / "gloss.cal"
    shutil.copy(flawed_line.file, line)
    (harness.directory / "recipes").mkdir()
    (harness.directory / "recipes" / "gloss.yaml").write_text("calibration: ../gloss.cal")
    harness.configure(calibration="line.cal", recipes="recipes")
    run_sheetgate(
        "calibrate",
        *COLOUR_ARGUMENTS,
        flawed_line.chart,
        "--calibration",
        gloss,
        "--config",
        harness.config_path,
    )
    first = store.read_calibration_file(gloss)
    assert first.geometry.dpi == flawed_line.calibration.geometry.dpi and first.tables
    dim = save_image(
        harness.directory / "dim.tif", scale_columns(read_scan(flawed_line.white).pixels, np.s_[:], 0.9)
    )
    run_sheetgate(
        "calibrate", "flat-field", "--dark", flawed_line.dark, "--white", dim, "--config", harness.config_path
    )
    assert np.array_equal(
        store.read_calibration_file(gloss).flat_field.white,
        store.read_calibration_file(line).flat_field.white,
    )
    assert store.read_calibration_file(gloss).identity != first.identity
    run_sheetgate("calibrate", "rollback", "--config", harness.config_path)
    assert store.read_calibration_file(gloss).identity == first.identity

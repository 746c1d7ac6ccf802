"""The sheets that are stored for shadow runs: their file formats and their expiry."""

import gzip
import hashlib
import io
import json
import os
import pickle
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from edge.evidence.store import DAY_S
from edge.updates import recent_format_1
from edge.updates.recent_format import read_sheet, write_sheet
from edge.updates.store import BundleStore
from engines.results import Reason
from engines.settings import Handling, Sensitivity, Zone
from tests.edge.updates.test_running_line import TEST_PAGE, add_blot, start_line
from tests.support.bundle_builder import run_install
from tests.support.daemon_harness import create_page, wait_until

# Written by the released code, with every optional part of a calibration but its response curve.
FORMAT_1_ARCHIVE = Path(__file__).parent / "released/000000000007.sheet.gz"


def store_format_1_sheet(state_dir):
    store = BundleStore(state_dir)
    store.create_directories()
    store.recent_directory.mkdir(exist_ok=True)
    path = store.recent_directory / FORMAT_1_ARCHIVE.stem
    path.write_bytes(gzip.decompress(FORMAT_1_ARCHIVE.read_bytes()))
    return path


def hash_pixels(pixels):
    return hashlib.sha256(pixels.tobytes()).hexdigest()[:12]


def test_format_1_is_read_whole_and_survives_conversion_to_format_2(tmp_path):
    format_1_path = store_format_1_sheet(tmp_path)
    format_2_path = tmp_path / "converted.sheet"
    with format_2_path.open("wb") as file:
        write_sheet(read_sheet(format_1_path), file)
    zone = Zone(left_mm=1, top_mm=2, width_mm=3, height_mm=4, treat="stricter")
    for sheet in map(read_sheet, (format_1_path, format_2_path)):
        setup = sheet.setup
        prepared = sheet.prepared
        assert (sheet.number, sheet.reason, sheet.scan.dpi) == (7, Reason.DEFECT, 100)
        assert setup.sensitivity == Sensitivity(
            placement_mm=3, zones=(zone,), zone_mask=Path("/srv/masks/window.png")
        )
        assert setup.handling == Handling(framing="cropped")
        # The released code computed these three digests.
        assert setup.calibration.identity == "74d157a90d6b"
        assert hash_pixels(prepared.rendered) == "d240f1418fe8"
        assert hash_pixels(sheet.scan.pixels) == "20d91dbbaf2e"
        assert (prepared.calibrated, prepared.size, prepared.dpi) == (True, (128, 128), 100)
        assert np.array_equal(prepared.zone_mask, np.full((8, 8), 170))
        assert prepared.features is not None


def test_format_1_is_read_without_the_modules_that_it_names(tmp_path, monkeypatch):
    contents = store_format_1_sheet(tmp_path).read_bytes().removeprefix(recent_format_1.HEADER)
    for name in (*recent_format_1.RECORD_CLASSES, "engines.verdict.Reason"):
        monkeypatch.setitem(sys.modules, name.rpartition(".")[0], None)
    metadata, arrays, _ = recent_format_1.read_contents(io.BytesIO(contents))
    assert (metadata["reason"], arrays["scan"].shape) == ("defect", (128, 128, 3))


def test_format_1_refuses_any_other_class():
    with pytest.raises(pickle.UnpicklingError, match=r"builtins\.complex is not a class of format 1"):
        recent_format_1.read_contents(io.BytesIO(pickle.dumps(1j)))


def test_the_shadow_run_replays_both_formats_and_is_audited(harness, vendor):
    store_format_1_sheet(harness.state_dir)
    start_line(harness, vendor, [TEST_PAGE], networks=True)
    for number, scan in enumerate((TEST_PAGE, add_blot(TEST_PAGE)), 1):
        harness.drop_scans(scan)
        wait_until(
            (path := BundleStore(harness.state_dir).recent_directory / f"{number:012}.sheet").exists,
            "the stored sheet",
        )
    with np.load(path, allow_pickle=False) as archive:
        metadata = json.loads(archive["metadata"].tobytes())
        assert (metadata["format_version"], metadata["reason"]) == (2, "defect")
        assert np.array_equal(archive["page"], TEST_PAGE) and np.array_equal(
            archive["scan"], add_blot(TEST_PAGE)
        )
    run_install(harness, vendor.first_bundle_path)
    ((text,),) = harness.query_journal("SELECT text FROM audit WHERE subject = 'bundle'")
    assert "Shadow run: 0 of 3 recent sheets changed verdict" in text


@pytest.mark.parametrize("has_trusted_keys", [True, False])
def test_stored_sheets_expire_on_an_idle_line(harness, vendor, has_trusted_keys):
    harness.write_pages([create_page(1)])
    harness.configure(engines=vendor.engines_config if has_trusted_keys else {}, evidence_days=10 / DAY_S)
    harness.start()
    expiring_path = store_format_1_sheet(harness.state_dir)
    fresh_path = expiring_path.with_name("000000000008.sheet")
    fresh_path.touch()
    os.utime(fresh_path, (0, time.time() + 3600))
    os.utime(expiring_path, (0, time.time() - 9))
    wait_until(lambda: not expiring_path.exists(), "the expiry")
    assert fresh_path.exists()


def test_an_install_without_a_daemon_uses_no_expired_sheet(harness, vendor):
    harness.configure(engines=vendor.engines_config)
    os.utime(path := store_format_1_sheet(harness.state_dir), (0, time.time() - 31 * DAY_S))
    assert "There was no shadow run" in run_install(harness, vendor.first_bundle_path)
    assert not path.exists()

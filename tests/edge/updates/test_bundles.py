"""The `engines` commands, with no daemon running."""

import json
import shutil
import signal
import subprocess
import sys

import cv2
import pytest
from typer.testing import CliRunner

from calibration.errors import InputError
from edge.cli.app import app
from edge.config import load_config
from edge.formats.images import write_image
from edge.jobs.reference_source import InspectionSetup
from edge.journal.database import open_journal
from edge.updates.audit_outbox import flush_outbox
from edge.updates.recent import RecentSheet, RecentSheetStore
from edge.updates.recent_format_1 import HEADER
from edge.updates.store import RETAINED_BUNDLE_COUNT, BundleState, BundleStore, InstalledBundle
from engines.bundle.contents import Bundle
from engines.bundle.self_test import run_self_test
from engines.bundle.test_vectors import draw_test_page
from engines.imaging.raster import Raster
from engines.preprocessing.reference import prepare_page
from engines.results import Reason
from engines.runtime import open_runtime
from engines.runtime.manifest import SHIPPED_MODELS, load_manifest
from engines.settings import Handling, Sensitivity
from tests.support import fake_tensorrt
from tests.support.bundle_builder import (
    disable_verifier,
    get_active_version,
    list_bundle_audit,
    read_bundle_state,
    run_engines_command,
    run_install,
    swap_channels,
)
from tests.support.daemon_harness import ROOT, create_page, wait_until


@pytest.fixture
def appliance(harness, vendor):
    """A harness that trusts the vendor's key."""
    harness.write_pages([create_page(1)])
    harness.configure(engines=vendor.engines_config)
    return harness


def list_bundles(sheetgate):
    records = map(json.loads, sheetgate("engines", "list", "--json").splitlines())
    return [(record["version"], record["active"]) for record in records]


def read_files(directory):
    return {file.relative_to(directory): file.read_bytes() for file in directory.rglob("*") if file.is_file()}


def test_a_private_key_is_private_and_never_overwritten(vendor):
    before = vendor.private_key_path.read_bytes()
    assert vendor.private_key_path.stat().st_mode & 0o777 == 0o600
    with pytest.raises(InputError, match=r"release\.key: it exists"):
        run_engines_command("keygen", "--output", vendor.directory / "release")
    with pytest.raises(InputError, match="never overwritten"):
        run_engines_command(
            "pack", "--key", vendor.private_key_path, "--version", 2, "--output", vendor.private_key_path
        )
    with pytest.raises(InputError, match=r"release\.pub: not an unencrypted Ed25519 private key"):
        run_engines_command(
            "pack", "--key", vendor.public_key_path, "--version", 2, "--output", vendor.directory / "2.bundle"
        )
    assert vendor.private_key_path.read_bytes() == before


def test_a_bundle_has_the_graphs_but_not_the_training_weights(vendor):
    assert {file.suffix for file in vendor.contents.models_directory.iterdir()} == {".onnx", ".json"}
    assert load_manifest(vendor.contents.models_directory).identity == load_manifest().identity
    assert "Warning" not in vendor.pack_output


def test_the_self_test_passes_in_int8(vendor):
    assert run_self_test(vendor.contents, open_runtime("onnxruntime", "int8", threads=1)) > 0


def test_pack_warns_of_wrong_answers_and_refuses_damaged_models(vendor, tmp_path):
    models_directory = shutil.copytree(vendor.contents.models_directory, tmp_path / "models")
    output = tmp_path / "2.bundle"
    pack_arguments = (
        "pack",
        models_directory,
        "--key",
        vendor.private_key_path,
        "--version",
        2,
        "--output",
        output,
    )
    swap_channels(models_directory)
    assert "refuse it: wrong answer" in run_engines_command(*pack_arguments)
    (models_directory / "flow.onnx").write_bytes(b"torn")
    with pytest.raises(InputError, match=r"flow\.onnx: missing, or not the file"):
        run_engines_command(*pack_arguments)


def test_a_bundle_whose_verifier_dismisses_every_candidate_is_refused(appliance, vendor, sheetgate):
    with pytest.raises(InputError, match=r"refused: wrong answer: .*referee can't tell a blot"):
        sheetgate("engines", "install", vendor.create_bundle(2, disable_verifier))


def test_install_list_and_roll_back(appliance, vendor, sheetgate):
    assert list_bundles(sheetgate) == []
    assert "3 known answers" in sheetgate("engines", "install", vendor.first_bundle_path)
    sheetgate("engines", "install", vendor.create_bundle(3))
    assert list_bundles(sheetgate) == [(1, False), (3, True)]
    with pytest.raises(InputError, match=r"refused: older: .*--allow-older"):
        sheetgate("engines", "install", older := vendor.create_bundle(2))
    with pytest.raises(InputError, match="refused: version reused"):
        sheetgate("engines", "install", vendor.create_bundle(3, swap_channels))
    sheetgate("engines", "install", older, "--allow-older")
    assert list_bundles(sheetgate) == [(1, False), (3, False), (2, True)]
    for rollback_target in ("bundle 3", "bundle 1", "the shipped models"):
        assert f"to {rollback_target}." in sheetgate("engines", "rollback")
    assert sheetgate("engines", "list").count("rolled back by command") == 3
    with pytest.raises(InputError, match="nothing to roll back"):
        sheetgate("engines", "rollback")


def test_old_bundles_are_removed_except_the_rollback_target_and_the_one_in_use():
    state = BundleState(in_use="1")
    for version in range(1, 20):
        state.add_bundle(
            InstalledBundle(version=version, folder=str(version), sha256="", signer="", installed=""), False
        )
        if 3 < version < 19:
            state.roll_back(str(version), "by command")
    assert [bundle.version for bundle in state.bundles] == [1, 3, *range(20 - RETAINED_BUNDLE_COUNT, 20)]


def test_the_shadow_run_shows_changed_verdicts_and_refuses_what_is_too_slow(appliance, vendor):
    appliance.configure(
        engines=vendor.engines_config | {"shadow_sheets": 2, "shadow_every_s": 0}, gate={"deadline_ms": 20}
    )
    setup = InspectionSetup(None, Sensitivity(), Handling(framing="cropped"))
    scan = Raster(draw_test_page(), 100)
    large = Raster(cv2.resize(scan.pixels, None, fx=3, fy=3), 100)
    recent_sheets = RecentSheetStore(load_config(appliance.config_path))
    recent_directory = BundleStore(appliance.state_dir).recent_directory
    for number, (reason, raster) in enumerate(
        [(Reason.OK, scan), (Reason.DEFECT, scan), (Reason.OK, large)], 1
    ):
        sheet = RecentSheet(number, reason, setup, prepare_page(raster, None, setup.sensitivity), raster)
        wait_until(
            lambda sheet=sheet: (
                recent_sheets.offer_sheet(sheet) or list(recent_directory.glob(f"*{sheet.number}.sheet"))
            )
        )
    wait_until(
        lambda: [sheet.number for sheet in recent_sheets.read_sheets()] == [2, 3],
        "the oldest sheet's eviction",
    )
    (recent_directory / "0.sheet").write_bytes(HEADER + b"torn")
    with pytest.raises(InputError, match=r"refused: too slow: .* the deadline is 20 ms"):
        run_install(appliance, vendor.first_bundle_path)
    assert get_active_version(appliance) is None
    appliance.configure(engines=vendor.engines_config, gate={"deadline_ms": 60_000})
    output = run_install(appliance, vendor.first_bundle_path)
    assert "1 of 2 recent sheets changed" in output and "Sheet 2 was `defect`, and would be `ok`." in output
    refusal, installation = list_bundle_audit(appliance)
    assert "too slow" in refusal and all("Sheet 2 was `defect`" in text for text in (refusal, installation))


def test_an_install_requires_a_trusted_public_key(appliance, vendor, sheetgate):
    assert "does nothing" not in sheetgate("check")
    appliance.configure()
    with pytest.raises(InputError, match="trusted_keys: missing"):
        run_install(appliance, vendor.first_bundle_path)
    appliance.configure(engines={"trusted_keys": [str(vendor.private_key_path)]})
    for arguments in (["check"], ["engines", "install", vendor.first_bundle_path]):
        with pytest.raises(InputError, match=r"release\.key: not an Ed25519 public key"):
            sheetgate(*arguments)


def test_tuned_thresholds_are_marked_until_they_are_changed(appliance, vendor, sheetgate):
    def add_spare_graph(models_directory):
        manifest = load_manifest(models_directory)
        manifest.graphs["spare"] = manifest.graphs["flow"]
        manifest.save(models_directory)

    (appliance.directory / "recipes").mkdir()
    (recipe := appliance.directory / "recipes/cartons.yaml").write_text("sensitivity: {threshold: 0.61}")
    appliance.configure(engines=vendor.engines_config, recipes="recipes")
    note = "cartons.yaml: its threshold 0.61 was tuned for other models"
    assert note not in run_install(appliance, vendor.first_bundle_path)
    assert note in run_install(appliance, vendor.create_bundle(2, add_spare_graph))
    assert note in sheetgate("engines", "list") and note in sheetgate("check")
    recipe.write_text("sensitivity: {threshold: 0.58}")
    assert "tuned" not in sheetgate("engines", "list")


def test_a_kill_at_any_step_leaves_one_complete_bundle_active(appliance, vendor):
    run_install(appliance, vendor.first_bundle_path)
    second_bundle_path = vendor.create_bundle(2)
    install_command = [
        sys.executable,
        "-m",
        "tests.support.interrupted_installs",
        appliance.config_path,
        second_bundle_path,
    ]
    subprocess.run(install_command, cwd=ROOT, check=True)
    snapshots = sorted((appliance.directory / "killed").iterdir(), key=lambda path: int(path.name))
    complete_files = {}
    for store in map(BundleStore, (appliance.state_dir, snapshots[-1])):
        active = store.read_state().active
        bundle = Bundle(store.bundles_directory / active.folder)
        run_self_test(bundle, open_runtime("onnxruntime", threads=1))
        complete_files[active.version] = read_files(bundle.directory)
    versions = []
    for state_dir in snapshots:
        store = BundleStore(state_dir)
        active = store.read_state().active
        assert read_files(store.bundles_directory / active.folder) == complete_files[active.version]
        versions.append(active.version)
        flush_outbox(state_dir)
        with open_journal(state_dir) as database:
            ((entry_count,),) = database.execute("SELECT COUNT(*) FROM audit WHERE subject = 'bundle'")
        assert entry_count == active.version
    assert versions == sorted(versions) and versions.count(1) > 15 and versions.count(2) > 1

    # A real kill at the last step before the commit. The next install removes the orphaned directory.
    assert (
        subprocess.run([*install_command, str(versions.count(1) - 1)], cwd=ROOT).returncode == -signal.SIGKILL
    )
    assert (
        get_active_version(appliance) == 1
        and len(list(BundleStore(appliance.state_dir).bundles_directory.iterdir())) == 2
    )
    run_install(appliance, second_bundle_path)
    assert (
        len(list(BundleStore(appliance.state_dir).bundles_directory.iterdir()))
        == len(read_bundle_state(appliance).bundles)
        == 2
    )
    shutil.rmtree(appliance.directory / "killed")


def test_prebuilt_engines_skip_the_build_only_on_a_matching_tensorrt(appliance, vendor, monkeypatch):
    trt = fake_tensorrt.TensorRt(fake_tensorrt.Driver())
    monkeypatch.setitem(sys.modules, "tensorrt", trt)
    monkeypatch.setitem(sys.modules, "pycuda.driver", trt.driver)
    prebuilt_directory = appliance.directory / "orin"
    file = appliance.directory / "2.bundle"
    assert "TensorRT 10.3.0 on" in run_engines_command(
        "build", "--output", prebuilt_directory, "--precision", "float"
    )
    run_engines_command(
        "pack",
        "--key",
        vendor.private_key_path,
        "--version",
        2,
        "--output",
        file,
        "--prebuilt",
        prebuilt_directory,
    )
    appliance.configure(
        engines=vendor.engines_config | {"runtime": "tensorrt", "precision": "float"},
        gate={"deadline_ms": 6e4},
    )

    def count_network_builds():
        # Kernels depend on the page, so they are never prebuilt. They have no shape ranges.
        return sum(bool(config.profiles) for config in trt.builder_configs)

    prebuilt_count = count_network_builds()
    assert prebuilt_count
    trt.builder_configs.clear()
    assert "on tensorrt" in run_install(appliance, file)
    assert count_network_builds() == 0
    assert "TensorRT 10.3.0" in read_bundle_state(appliance).active.prebuilt[0]

    trt.__version__ = "10.16.0"
    bundle = Bundle(
        BundleStore(appliance.state_dir).bundles_directory / read_bundle_state(appliance).active.folder
    )
    for _ in range(2):
        run_self_test(bundle, open_runtime("tensorrt", "float", bundle.engine_cache_directory))
        assert count_network_builds() == prebuilt_count


def test_inspect_can_use_the_lines_own_models(appliance, vendor, sheetgate):
    assert sheetgate("engines", "path") == f"{SHIPPED_MODELS}\n"
    for version in (1, 2):
        run_install(appliance, vendor.create_bundle(version))
    first, active = (sheetgate("engines", "path", *arguments).strip() for arguments in (("--version", 1), ()))
    assert (
        read_bundle_state(appliance).bundles[0].folder in first
        and read_bundle_state(appliance).active.folder in active
    )
    write_image(file := appliance.directory / "sheet.png", draw_test_page(), 100)
    assert CliRunner().invoke(app, ["inspect", str(file), str(file), "--models", active]).exit_code == 0
    with pytest.raises(InputError, match="there is no bundle 3"):
        sheetgate("engines", "path", "--version", 3)

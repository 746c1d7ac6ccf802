"""The unit and the installer's files, staged under a temporary root."""

import shutil
import subprocess
import sys

import pytest

from edge.config import load_config
from edge.scanners.aravis_stream import SOCKET_BUFFER_BYTES
from tests.support.daemon_harness import ROOT

needs_systemd = pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd 250 or later")


def stage_installation(root, release=None):
    if release:
        (root / "etc").mkdir(exist_ok=True)
        (root / "etc/nv_tegra_release").write_text(f"# R{release} (release), REVISION: 4.3, BOARD: generic\n")
    return subprocess.run([ROOT / "systemd/install.sh", "--stage", root], capture_output=True, text=True)


@pytest.mark.parametrize(("release", "runtime"), [(None, "auto"), (36, "tensorrt"), (38, "tensorrt")])
def test_the_installer_writes_a_valid_configuration_once(tmp_path, release, runtime):
    assert stage_installation(tmp_path, release).returncode == 0
    config = tmp_path / "etc/sheetgate/sheetgate.yaml"
    assert load_config(config).engines.runtime == runtime
    config.write_text("edited")
    assert stage_installation(tmp_path, release).returncode == 0
    assert config.read_text() == "edited"


def test_jetpack_5_is_refused(tmp_path):
    result = stage_installation(tmp_path, 35)
    assert result.returncode == 2 and "JetPack 6 or 7" in result.stderr


@needs_systemd
def test_the_unit_is_valid_and_hardened(tmp_path):
    stage_installation(tmp_path)
    unit = tmp_path / "etc/systemd/system/sheetgate.service"
    # `systemd-analyze verify` requires the executable to exist.
    unit.write_text(unit.read_text().replace("/opt/sheetgate/bin/sheetgate", sys.executable))
    for check in (["verify", "--recursive-errors=no"], ["security", "--offline=true", "--threshold=30"]):
        result = subprocess.run(["systemd-analyze", *check, unit], capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr


def test_the_unit_sees_the_argus_socket_and_has_its_own_temporary_directory():
    lines = (ROOT / "systemd/sheetgate.service").read_text().splitlines()
    settings = dict(line.split("=", 1) for line in lines if "=" in line and not line.startswith("#"))
    # Each of these hides the host's /tmp, or pins a socket that nvargus-daemon recreates.
    assert not {"PrivateTmp", "DynamicUser", "TemporaryFileSystem", "BindPaths"} & set(settings)
    environment = dict(item.split("=") for item in settings["Environment"].split())
    assert environment["TMPDIR"] in [f"/var/cache/{name}" for name in settings["CacheDirectory"].split()]


def test_the_installer_permits_the_socket_buffer_that_aravis_requests(tmp_path):
    stage_installation(tmp_path)
    lines = (tmp_path / "etc/sysctl.d/60-sheetgate.conf").read_text().splitlines()
    assert f"net.core.rmem_max = {SOCKET_BUFFER_BYTES}" in lines


@pytest.mark.parametrize("module", ["ch341", "ch34x", "cp210x"])
def test_activation_triggers_usb_devices_and_reports_a_missing_ch341_module(tmp_path, module):
    stubs = {"udevadm": 'echo udevadm "$@"', "systemctl": 'echo systemctl "$@"', "dpkg": "exit 1"}
    for name, body in {**stubs, "modinfo": f'[ "$1" = {module} ]'}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    output = subprocess.check_output(
        ["/bin/sh", ROOT / "systemd/activate.sh"], env={"PATH": tmp_path}, text=True
    )
    (trigger,) = (line.split() for line in output.splitlines() if line.startswith("udevadm trigger"))
    assert {f"--subsystem-match={name}" for name in ("tty", "usb-serial", "usb")} <= set(trigger)
    assert "systemctl restart systemd-sysctl" in output
    assert ("no ch341 module" in output) == (module == "cp210x")

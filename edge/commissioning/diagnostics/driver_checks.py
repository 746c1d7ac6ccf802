"""`sheetgate doctor`'s checks of ONNX Runtime, the CH340 driver and Aravis. None opens a device."""

import platform
import re
import signal
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from edge.commissioning.diagnostics.system_checks import REINSTALL_REMEDY, Finding
from edge.scanners.aravis_stream import SOCKET_BUFFER_BYTES
from edge.scanners.base import ScannerError
from edge.scanners.bindings.libaravis import MIN_SHORT_FRAME_VERSION, get_version

MODULE_DIRECTORY = Path("/lib/modules") / platform.release()
USB_SERIAL_DRIVERS = Path("/sys/bus/usb-serial/drivers")
RMEM_MAX_FILE = Path("/proc/sys/net/core/rmem_max")
PROBE_TIMEOUT_S = 60
# Some versions abort at import, and others when a session is created.
ONNXRUNTIME_PROBE = """
import onnxruntime
from onnxruntime.datasets import get_example

options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 2
onnxruntime.InferenceSession(get_example("sigmoid.onnx"), options, ["CPUExecutionProvider"])
print(onnxruntime.__version__)
"""


def check_onnxruntime() -> Finding:
    """Runs in a subprocess: with CPU cores offline, as in an Orin's low power modes, 1.21 and 1.22 abort."""
    name = "ONNX Runtime"
    try:
        result = subprocess.run(
            [sys.executable, "-c", ONNXRUNTIME_PROBE],
            capture_output=True,
            text=True,
            errors="replace",
            timeout=PROBE_TIMEOUT_S,
        )
    except subprocess.TimeoutExpired:
        return Finding(name, "fail", f"it did not load a model within {PROBE_TIMEOUT_S} s", REINSTALL_REMEDY)
    if result.returncode == 0:
        return Finding(name, "ok", result.stdout.strip())
    last_error = result.stderr.strip().rpartition("\n")[2]
    if result.returncode > 0:
        return Finding(name, "fail", f"it can't load a model ({last_error})", REINSTALL_REMEDY)
    remedy = (
        "Versions 1.21 and 1.22 abort while CPU cores are offline. Select a power mode that uses every core "
        "with `nvpmodel`, or install another version of onnxruntime."
    )
    detail = f"it crashed: {signal.strsignal(-result.returncode)}. {last_error}".strip()
    return Finding(name, "fail", detail, remedy)


def check_ch341(required: bool) -> Finding:
    """Reads the module indexes, since `modinfo` may not be on the PATH. ch34x is the vendor's driver."""
    indexes = [MODULE_DIRECTORY / name for name in ("modules.dep", "modules.builtin")]
    if any(USB_SERIAL_DRIVERS.glob("ch34[1x]*")) or any(
        re.search(rb"(?m)(^|/)ch34[1x]\.ko", index.read_bytes()) for index in indexes if index.exists()
    ):
        return Finding("CH340 driver", "ok", "the kernel has it")
    return Finding(
        "CH340 driver",
        "fail" if required else "note",
        "the kernel has no ch341 module, so CH340 adapters and LCUS boards get no serial port",
        "If the gate uses one, build and install the module (CONFIG_USB_SERIAL_CH341=m).",
    )


def check_aravis() -> Iterator[Finding]:
    """Both limits affect only GigE cameras, and divert sheets rather than pass them, so they are notes."""
    try:
        version = get_version()
    except ScannerError as error:
        yield Finding("Aravis", "fail", str(error))
        return
    installed, minimum = (".".join(map(str, parts)) for parts in (version, MIN_SHORT_FRAME_VERSION))
    if version < MIN_SHORT_FRAME_VERSION:
        detail = f"{installed} discards GigE frames that a line timeout has cut short"
        remedy = f"Turn off the camera's line timeout, or build Aravis {minimum} or later."
        yield Finding("Aravis", "note", detail, remedy)
    else:
        yield Finding("Aravis", "ok", installed)
    # The file is absent in some network namespaces.
    if RMEM_MAX_FILE.exists() and (max_bytes := int(RMEM_MAX_FILE.read_text())) < SOCKET_BUFFER_BYTES:
        detail = f"net.core.rmem_max is {max_bytes}, so a GigE camera may lose packets under load"
        yield Finding("Aravis", "note", detail, f"Raise it to {SOCKET_BUFFER_BYTES}. {REINSTALL_REMEDY}")

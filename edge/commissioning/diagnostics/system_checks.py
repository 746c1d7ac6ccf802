"""The `Finding` type of `sheetgate doctor`, and its checks of the host: JetPack, GPU and disk."""

import os
import platform
import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Literal

from edge.evidence.store import RESERVE_BYTES
from engines.runtime.tensorrt_backend import MIN_TENSORRT_VERSION

TEGRA_RELEASE_FILE = Path("/etc/nv_tegra_release")
MIN_JETSON_LINUX_RELEASE = 36
RECOMMENDED_FREE_BYTES = 2_000_000_000
REINSTALL_REMEDY = "Run systemd/install.sh again."


@dataclass(frozen=True)
class Finding:
    """The result of one check. The field names are the keys of `doctor --json`."""

    check: str
    state: Literal["ok", "note", "fail"]
    detail: str
    remedy: str = ""


def check_jetpack(release_file: Path = TEGRA_RELEASE_FILE) -> Iterator[Finding]:
    if not release_file.exists():
        yield Finding("JetPack", "note", f"not a Jetson: {platform.system()} on {platform.machine()}")
        return
    match = re.match(r"# R(\d+) .*?REVISION: ([\d.]+)", release_file.read_text(errors="replace"))
    release = f"Jetson Linux {'.'.join(match.groups()) if match else 'of an unknown release'}"
    if match and int(match[1]) >= MIN_JETSON_LINUX_RELEASE:
        yield Finding("JetPack", "ok", release)
    else:
        yield Finding("JetPack", "fail", f"{release} is too old", "Flash JetPack 6.1 or later.")


def check_gpu(required: bool) -> Iterator[Finding]:
    """Check TensorRT and CUDA. A problem is a failure if `required`, and otherwise a note.

    Any exception is caught: causes include a missing library, a NumPy mismatch and device permissions.
    """
    error_state: Literal["fail", "note"] = "fail" if required else "note"
    try:
        version = import_module("tensorrt").__version__
    except Exception as error:
        remedy = (
            f"Run `apt-get install nvidia-jetpack`. {REINSTALL_REMEDY}"
            if required
            else "Inspection uses the CPU."
        )
        yield Finding("TensorRT", error_state, f"it can't be imported ({error})", remedy)
    else:
        if tuple(int(part) for part in version.split(".")[:2]) >= MIN_TENSORRT_VERSION:
            yield Finding("TensorRT", "ok", version)
        else:
            yield Finding("TensorRT", error_state, f"{version} is too old", "Flash JetPack 6.1 or later.")
    try:
        driver = import_module("pycuda.driver")
        driver.init()
        yield Finding(
            "CUDA", "ok", f"{'.'.join(map(str, driver.get_version()))} on {driver.Device(0).name()}"
        )
    except Exception as error:
        remedy = f"Put this user in the groups video and render. {REINSTALL_REMEDY}" if required else ""
        yield Finding("CUDA", error_state, f"it can't be used ({error})", remedy)


def find_nearest_existing(path: Path) -> Path:
    """Return `path` if it exists, or else its nearest existing ancestor."""
    return next(filter(os.path.exists, (path, *path.absolute().parents)))


def check_disk(state_dir: Path, evidence_mb: float) -> Iterator[Finding]:
    free_bytes = shutil.disk_usage(find_nearest_existing(state_dir)).free
    detail = f"{free_bytes / 1e9:.1f} GB free for {state_dir}"
    remedy = "Free some space, or move state_dir."
    if free_bytes < 2 * RESERVE_BYTES:
        yield Finding("disk", "fail", detail, f"No sheet passes once the journal can't be written. {remedy}")
    elif free_bytes < RECOMMENDED_FREE_BYTES + evidence_mb * 1e6:
        yield Finding(
            "disk", "note", detail, f"The journal grows by about 1 GB in a million sheets. {remedy}"
        )
    else:
        yield Finding("disk", "ok", detail)

"""Fixed exposure, gain and white balance for `video` cameras. jetson-utils has no option for them."""

import errno
import fcntl
import os
import struct
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from ctypes import CDLL, CFUNCTYPE, c_char_p, c_int, c_size_t, c_uint, c_ulong, c_void_p
from functools import cache
from pathlib import Path

from edge.scanners.base import ScannerError
from edge.scanners.bindings.library_loader import Signatures, load_shared_library

# From linux/videodev2.h and linux/v4l2-controls.h.
VIDIOC_G_CTRL, VIDIOC_S_CTRL = 0xC008561B, 0xC008561C
V4L2_CONTROL = struct.Struct("Ii")
V4L2_MANUAL_MODES = {
    "auto_exposure": (0x009A0901, 1),
    "gain_automatic": (0x00980912, 0),
    "white_balance_automatic": (0x0098090C, 0),
}
V4L2_CID_EXPOSURE_ABSOLUTE = 0x009A0902
V4L2_EXPOSURE_UNIT_US = 100

ARGUS_ELEMENT = b"nvarguscamerasrc"
GVALUE_BYTES = 24
EmissionHook = CFUNCTYPE(c_int, c_void_p, c_uint, c_void_p, c_void_p)
GSTREAMER_SIGNATURES: Signatures = {
    "gst_init": (None, c_void_p, c_void_p),
    "gst_bin_get_type": (c_size_t,),
    "gst_element_get_factory": (c_void_p, c_void_p),
    "gst_util_set_object_arg": (None, c_void_p, c_char_p, c_char_p),
    "gst_element_factory_find": (c_void_p, c_char_p),
    "gst_object_unref": (None, c_void_p),
    "g_type_class_ref": (c_void_p, c_size_t),
    "g_signal_lookup": (c_uint, c_char_p, c_size_t),
    "g_signal_add_emission_hook": (c_ulong, c_uint, c_uint, EmissionHook, c_void_p, c_void_p),
    "g_signal_remove_emission_hook": (None, c_uint, c_ulong),
    "g_value_get_object": (c_void_p, c_void_p),
}


def set_v4l2_controls(device: Path, exposure_us: float | None) -> None:
    """Turn off each automatic mode that `device` has, and set `exposure_us` if it is given."""
    descriptor = os.open(device, os.O_RDWR | os.O_NONBLOCK)
    try:
        for name, (control_id, value) in V4L2_MANUAL_MODES.items():
            if _get_control(descriptor, control_id) not in (None, value):
                _set_control(device, descriptor, name, control_id, value)
        if exposure_us is not None:
            value = max(1, round(exposure_us / V4L2_EXPOSURE_UNIT_US))
            _set_control(device, descriptor, "exposure_time_absolute", V4L2_CID_EXPOSURE_ABSOLUTE, value)
    finally:
        os.close(descriptor)


def _get_control(descriptor: int, control_id: int) -> int | None:
    """None if the device has no such control."""
    try:
        reply = fcntl.ioctl(descriptor, VIDIOC_G_CTRL, V4L2_CONTROL.pack(control_id, 0))
    except OSError as error:
        if error.errno in (errno.EINVAL, errno.ENOTTY):
            return None
        raise
    return int(V4L2_CONTROL.unpack(reply)[1])


def _set_control(device: Path, descriptor: int, name: str, control_id: int, value: int) -> None:
    try:
        fcntl.ioctl(descriptor, VIDIOC_S_CTRL, V4L2_CONTROL.pack(control_id, value))
    except OSError as error:
        raise ScannerError(
            f"{device} refused the control {name}={value} ({error.strerror}). Calibration needs a fixed "
            f"exposure and white balance. `v4l2-ctl -d {device} --list-ctrls-menus` lists the valid values."
        ) from error


@cache
def load_gstreamer() -> CDLL:
    gstreamer = load_shared_library("libgstreamer-1.0.so.0", "libgstreamer1.0-0", GSTREAMER_SIGNATURES)
    gstreamer.gst_init(None, None)
    # A class registers its signals when it is first referenced.
    gstreamer.g_type_class_ref(gstreamer.gst_bin_get_type())
    return gstreamer


def get_argus_properties(exposure_us: float, gain: float) -> dict[str, str]:
    """Ranges of one value. `aelock` and `awblock` would keep values that depend on the scene at start-up."""
    exposure_ns = round(exposure_us * 1000)
    return {
        "exposuretimerange": f"{exposure_ns} {exposure_ns}",
        "gainrange": f"{gain} {gain}",
        "ispdigitalgainrange": "1 1",
        "wbmode": "0",
    }


@contextmanager
def configure_argus_source(properties: Mapping[str, str]) -> Iterator[None]:
    """Set `properties` on the nvarguscamerasrc element of the pipeline that is built in this context.

    jetson-utils does not expose its pipeline, so the element is taken from GstBin's `element-added` signal.
    """
    gstreamer = load_gstreamer()
    factory = gstreamer.gst_element_factory_find(ARGUS_ELEMENT)
    if not factory:
        raise ScannerError("GStreamer has no nvarguscamerasrc. Install the package nvidia-l4t-gstreamer.")
    configured_elements: list[int] = []

    def configure_element(_hint: int, _value_count: int, values: int, _data: int) -> bool:
        element = gstreamer.g_value_get_object(values + GVALUE_BYTES)
        if gstreamer.gst_element_get_factory(element) == factory:
            for name, value in properties.items():
                gstreamer.gst_util_set_object_arg(element, name.encode(), value.encode())
            configured_elements.append(element)
        return True

    hook = EmissionHook(configure_element)
    signal_id = gstreamer.g_signal_lookup(b"element-added", gstreamer.gst_bin_get_type())
    hook_id = gstreamer.g_signal_add_emission_hook(signal_id, 0, hook, None, None)
    try:
        yield
    finally:
        gstreamer.g_signal_remove_emission_hook(signal_id, hook_id)
        gstreamer.gst_object_unref(factory)
    if not configured_elements:
        raise ScannerError(
            "jetson-utils opened the CSI camera without nvarguscamerasrc, so exposure_us can't be set. "
            "Build jetson-utils from unmodified source."
        )

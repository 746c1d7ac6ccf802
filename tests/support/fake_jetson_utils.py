"""Fakes of jetson-utils and nvarguscamerasrc, which need a Jetson. GStreamer itself is real."""

import ctypes
from collections import deque
from ctypes import CFUNCTYPE, c_char_p, c_int, c_size_t, c_uint, c_void_p
from functools import cache
from types import SimpleNamespace

import numpy as np

from edge.scanners.bindings.library_loader import load_shared_library
from tests.support.line_streams import WIDTH

HEIGHT = 16
ARGUS_PROPERTIES = ("sensor-id", "exposuretimerange", "gainrange", "ispdigitalgainrange", "wbmode")
# The properties of the most recently launched element.
argus_values = {}
G_PARAM_WRITABLE, SET_PROPERTY_OFFSET = 2, 3 * ctypes.sizeof(c_void_p)
ClassInit = CFUNCTYPE(None, c_void_p, c_void_p)
SetProperty = CFUNCTYPE(None, c_void_p, c_uint, c_void_p, c_void_p)
SIGNATURES = {
    "gst_init": (None, c_void_p, c_void_p),
    "gst_bin_get_type": (c_size_t,),
    "gst_element_register": (c_int, c_void_p, c_char_p, c_uint, c_size_t),
    "gst_parse_launch": (c_void_p, c_char_p, c_void_p),
    "gst_object_unref": (None, c_void_p),
    "g_type_register_static_simple": (
        c_size_t,
        c_size_t,
        c_char_p,
        c_uint,
        ClassInit,
        c_uint,
        c_void_p,
        c_int,
    ),
    "g_param_spec_string": (c_void_p, c_char_p, c_char_p, c_char_p, c_char_p, c_int),
    "g_object_class_install_property": (None, c_void_p, c_uint, c_void_p),
    "g_value_get_string": (c_char_p, c_void_p),
}


@cache
def register_argus_element():
    """Returns the library, and the callbacks that must outlive the element's class."""
    gst = load_shared_library("libgstreamer-1.0.so.0", "libgstreamer1.0-0", SIGNATURES)
    gst.gst_init(None, None)

    @SetProperty
    def set_property(element, property_id, value, specification):
        argus_values[ARGUS_PROPERTIES[property_id - 1]] = gst.g_value_get_string(value).decode()

    @ClassInit
    def init_class(cls, data):
        c_void_p.from_address(cls + SET_PROPERTY_OFFSET).value = ctypes.cast(set_property, c_void_p).value
        for property_id, name in enumerate(ARGUS_PROPERTIES, 1):
            specification = gst.g_param_spec_string(name.encode(), None, None, None, G_PARAM_WRITABLE)
            gst.g_object_class_install_property(cls, property_id, specification)

    # The sizes of the class and of an instance need only be at least GstBin's.
    parent = gst.gst_bin_get_type()
    element_type = gst.g_type_register_static_simple(parent, b"StandInArgus", 4096, init_class, 4096, None, 0)
    assert gst.gst_element_register(None, b"nvarguscamerasrc", 0, element_type)
    return gst, set_property, init_class


class FakeJetsonUtils:
    """The module and its videoSource. Each of `arrivals` is the frames that arrive before one `Capture`.

    As upstream, `Capture` returns only the newest frame, in a ring slot that is filled once the GPU has
    caught up, and reports a dead pipeline as a timeout.
    """

    def __init__(self):
        self.arrivals = deque()
        self.is_closed = False
        # Capture counts at which the frame count is not yet incremented, or includes the next arrival.
        self.lagging_captures, self.leading_captures = set(), set()
        self._frame_count = self._capture_count = 0
        self._gstreamer = register_argus_element()[0]

    def videoSource(self, uri, options):
        is_csi = uri.startswith("csi://")
        # gstCamera::buildLaunchStr swaps the two for CSI cameras.
        self._is_rotated = options.get("flipMethod", "none") == ("none" if is_csi else "rotate-180")
        if is_csi:
            argus_values.clear()
            launch = b"nvarguscamerasrc sensor-id=0 ( bin )"
            self._gstreamer.gst_object_unref(self._gstreamer.gst_parse_launch(launch, None))
        size = HEIGHT * WIDTH * 3
        memory = np.zeros(options["numBuffers"] * size + 256, np.uint8)
        self.ring = memory[-memory.ctypes.data % 256 :][: -256 + -memory.ctypes.data % 256].reshape(-1, size)
        return self

    def Capture(self, format, timeout):
        # Without a wait, only a frame that has already arrived is returned.
        has_arrived = self._capture_count in self.leading_captures
        if not self.arrivals or not (timeout or has_arrived):
            return None
        frames = self.arrivals.popleft()
        if isinstance(frames, Exception):
            raise frames
        slot = self.ring[self._capture_count % len(self.ring)]
        self._frame_count += len(frames)
        self._capture_count += 1
        self._pending = slot, np.broadcast_to(frames[-1], (HEIGHT, WIDTH, 3))
        return SimpleNamespace(ptr=slot.ctypes.data, size=slot.size, shape=(HEIGHT, WIDTH, 3))

    def cudaDeviceSynchronize(self):
        slot, frame = self._pending
        slot[:] = np.ravel(frame[::-1, ::-1] if self._is_rotated else frame)

    def GetFrameCount(self):
        if self._capture_count in self.leading_captures:
            return self._frame_count + len(self.arrivals[0])
        return self._frame_count - (self._capture_count in self.lagging_captures)

    def Close(self):
        self.is_closed = True

"""ctypes bindings for the subset of Aravis 0.8 in use. Its Python binding would copy every frame."""

import ctypes
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint, c_uint32, c_uint64, c_void_p
from functools import cache
from typing import Any

from edge.scanners.bindings.library_loader import Signatures, load_shared_library

STATUS_SUCCESS = 0
# Earlier versions discard a GigE frame that the camera's line timeout has cut short.
MIN_SHORT_FRAME_VERSION = (0, 8, 23)


class GError(ctypes.Structure):
    _fields_ = (("domain", c_uint32), ("code", c_int), ("message", c_char_p))


ERROR = POINTER(POINTER(GError))
SIGNATURES: Signatures = {
    "arv_get_major_version": (c_uint,),
    "arv_get_minor_version": (c_uint,),
    "arv_get_micro_version": (c_uint,),
    "arv_camera_is_gv_device": (c_int, c_void_p),
    "arv_camera_new": (c_void_p, c_char_p, ERROR),
    "arv_camera_get_device": (c_void_p, c_void_p),
    "arv_camera_get_payload": (c_uint, c_void_p, ERROR),
    "arv_camera_get_integer": (ctypes.c_int64, c_void_p, c_char_p, ERROR),
    "arv_camera_create_stream": (c_void_p, c_void_p, c_void_p, c_void_p, ERROR),
    "arv_camera_start_acquisition": (None, c_void_p, ERROR),
    "arv_camera_stop_acquisition": (None, c_void_p, ERROR),
    "arv_device_set_features_from_string": (c_int, c_void_p, c_char_p, ERROR),
    "arv_device_read_register": (c_int, c_void_p, c_uint64, POINTER(c_uint32), ERROR),
    "arv_stream_push_buffer": (None, c_void_p, c_void_p),
    "arv_stream_timeout_pop_buffer": (c_void_p, c_void_p, c_uint64),
    "arv_stream_get_n_buffers": (None, c_void_p, POINTER(c_int), POINTER(c_int)),
    "arv_buffer_new_allocate": (c_void_p, c_size_t),
    "arv_buffer_get_status": (c_int, c_void_p),
    "arv_buffer_get_frame_id": (c_uint64, c_void_p),
    "arv_buffer_get_system_timestamp": (c_uint64, c_void_p),
    "arv_buffer_get_data": (c_void_p, c_void_p, POINTER(c_size_t)),
    "arv_buffer_get_image_width": (c_int, c_void_p),
    "arv_buffer_get_image_height": (c_int, c_void_p),
    "g_error_free": (None, POINTER(GError)),
    # Variadic: a value and a terminating NULL follow.
    "g_object_set": (None, c_void_p, c_char_p),
    "g_object_unref": (None, c_void_p),
}


class AravisError(Exception):
    pass


@cache
def load_aravis() -> ctypes.CDLL:
    return load_shared_library("libaravis-0.8.so.0", "libaravis-0.8-0", SIGNATURES)


def get_version() -> tuple[int, int, int]:
    arv = load_aravis()
    return arv.arv_get_major_version(), arv.arv_get_minor_version(), arv.arv_get_micro_version()


def call_checked(function: Any, *arguments: Any) -> Any:
    """Call `function` with a trailing GError argument, and raise AravisError if that is set."""
    error = POINTER(GError)()
    result = function(*arguments, ctypes.byref(error))
    if error:
        message = error.contents.message.decode(errors="replace")
        load_aravis().g_error_free(error)
        raise AravisError(message)
    return result

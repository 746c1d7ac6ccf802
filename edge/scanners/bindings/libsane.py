"""ctypes bindings for the subset of SANE in use. python-sane would need a compiler."""

import ctypes
import signal
from ctypes import POINTER, c_char_p, c_int, c_void_p
from enum import IntEnum
from functools import cache

from edge.scanners.bindings.library_loader import Signatures, load_shared_library

GET_VALUE, SET_VALUE = 0, 1
FRAME_GREY, FRAME_RGB = 0, 1
TYPE_FIXED, TYPE_STRING = 2, 3
FIXED_ONE = 1 << 16


class Status(IntEnum):
    GOOD = 0
    EOF = 5
    NO_DOCS = 7


class Option(ctypes.Structure):
    """The start of SANE_Option_Descriptor."""

    _fields_ = (
        *((name, c_char_p) for name in ("name", "title", "description")),
        *((name, c_int) for name in ("type", "unit", "size")),
    )


class Parameters(ctypes.Structure):
    _fields_ = tuple(
        (name, c_int)
        for name in ("format", "last_frame", "bytes_per_line", "pixels_per_line", "lines", "depth")
    )


SIGNATURES: Signatures = {
    "sane_init": (c_int, c_void_p, c_void_p),
    "sane_exit": (None,),
    "sane_open": (c_int, c_char_p, POINTER(c_void_p)),
    "sane_close": (None, c_void_p),
    "sane_get_option_descriptor": (POINTER(Option), c_void_p, c_int),
    "sane_control_option": (c_int, c_void_p, c_int, c_int, c_void_p, c_void_p),
    "sane_start": (c_int, c_void_p),
    "sane_get_parameters": (c_int, c_void_p, POINTER(Parameters)),
    "sane_read": (c_int, c_void_p, c_void_p, c_int, POINTER(c_int)),
    "sane_cancel": (None, c_void_p),
    "sane_strstatus": (c_char_p, c_int),
}


@cache
def load_sane() -> ctypes.CDLL:
    return load_shared_library("libsane.so.1", "libsane1", SIGNATURES)


def ignore_sigpipe() -> None:
    """Restore Python's setting, which a backend resets to the fatal default when it joins its reader thread.

    `signal.signal` works only in the main thread.
    """
    ctypes.CDLL(None).signal(signal.SIGPIPE, c_void_p(signal.SIG_IGN))

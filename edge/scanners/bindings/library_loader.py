"""Loading a scanner's C library."""

import ctypes
from collections.abc import Mapping
from typing import Any

from edge.scanners.base import ScannerError

# Function name to (return type, *argument types).
Signatures = Mapping[str, tuple[Any, ...]]


def load_shared_library(soname: str, package: str, signatures: Signatures) -> ctypes.CDLL:
    try:
        library = ctypes.CDLL(soname)
    except OSError as error:
        raise ScannerError(f"{error}. Install the package {package}.") from error
    for name, (return_type, *argument_types) in signatures.items():
        if not hasattr(library, name):
            raise ScannerError(f"{soname} is too old: it has no {name}. Upgrade the package {package}.")
        function = getattr(library, name)
        function.restype = return_type
        function.argtypes = argument_types
    return library

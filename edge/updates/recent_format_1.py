"""Reads format 1 of a recent sheet, a pickle, without importing anything that it names.

The module, class and attribute names in this file's strings are stored data. Do not rename them.
"""

import os
import pickle
from collections.abc import Callable
from typing import IO, Any

import numpy as np

HEADER = b"sheetgate recent sheet 1\n"
RECORD_CLASSES = (
    "edge.updates.recent.RecentSheet",
    "edge.jobs.artwork.Setup",
    "engines.page.PreparedPage",
    "engines.raster.Raster",
    "engines.settings.Handling",
    "engines.settings.Sensitivity",
    "engines.settings.Zone",
    "calibration.store.Calibration",
    "calibration.colour_table.ColourTable",
    "calibration.flat_field.FlatField",
    "calibration.geometry.Geometry",
    "calibration.variation.Variation",
)


class _Record(dict[str, Any]):
    """The attributes of a pickled dataclass or pydantic model."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.update(state.get("__dict__", state))


def _build_array(buffer: bytes, dtype: np.dtype[Any], shape: tuple[int, ...], order: Any) -> np.ndarray:
    return np.frombuffer(buffer, dtype).reshape(shape, order=order)


_NUMPY_CONSTRUCTORS: dict[str, Callable[..., Any]] = {
    "numeric._frombuffer": _build_array,
    # For an array that is not contiguous. The pickle then sets its shape, dtype and data.
    "multiarray._reconstruct": lambda *arguments: np.empty(0),
    "multiarray.scalar": lambda dtype, buffer: np.frombuffer(buffer, dtype).item(),
}
_CONSTRUCTORS: dict[str, Any] = {
    **dict.fromkeys(RECORD_CLASSES, _Record),
    # NumPy 2 renamed `core`, and Python 3.13 moved the path classes.
    **{
        f"numpy.{package}.{name}": constructor
        for package in ("core", "_core")
        for name, constructor in _NUMPY_CONSTRUCTORS.items()
    },
    **dict.fromkeys(("pathlib.PosixPath", "pathlib._local.PosixPath"), os.path.join),
    "numpy.dtype": np.dtype,
    # Only ever an argument of `_reconstruct`.
    "numpy.ndarray": None,
    "engines.verdict.Reason": str,
    # Early releases of Python 3.11 pickle an enum member as `getattr(Reason, "OK")`.
    "builtins.getattr": lambda enum_class, member_name: member_name.lower(),
}


class _RestrictedUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (qualified_name := f"{module}.{name}") not in _CONSTRUCTORS:
            raise pickle.UnpicklingError(f"{qualified_name} is not a class of format 1")
        return _CONSTRUCTORS[qualified_name]


def read_contents(file: IO[bytes]) -> tuple[dict[str, Any], dict[str, np.ndarray], dict[str, np.ndarray]]:
    """Return the metadata, arrays and calibration arrays, keyed as in format 2. `file` is past `HEADER`."""
    sheet = _RestrictedUnpickler(file).load()
    setup = sheet["setup"]
    page = sheet["prepared"]
    scan = sheet["scan"]
    metadata = {
        "number": sheet["number"],
        "reason": sheet["reason"],
        "sensitivity": setup["sensitivity"],
        "handling": setup["handling"],
        "has_calibration": setup["calibration"] is not None,
        "page_calibrated": page["calibrated"],
        "page_size_px": page["size"],
        "page_dpi": page["dpi"],
        "page_trim_box": None,
        "scan_dpi": scan["dpi"],
    }
    arrays = {"page": page["rendered"], "scan": scan["pixels"]}
    if page["zone_mask"] is not None:
        arrays["zone_mask"] = page["zone_mask"]
    return metadata, arrays, _convert_calibration(setup["calibration"]) if setup["calibration"] else {}


def _convert_calibration(calibration: _Record) -> dict[str, np.ndarray]:
    """Return the arrays under the keys of a `.cal` file."""
    table_keys = {3: "rgb_table", 4: "cmyk_table"}
    values = {table_keys[channels]: table["nodes"] for channels, table in calibration["tables"].items()}
    if flat_field := calibration["flat_field"]:
        values |= {key: flat_field[key] for key in ("dark", "white", "gamma", "blind", "response")}
    if geometry := calibration["geometry"]:
        values["dpi"] = geometry["dpi"], geometry["along_dpi"]
        values |= {key: geometry[key] for key in ("distortion_px", "channel_offsets_lines")}
    if variation := calibration["variation"]:
        values["colour_limits"] = variation["most_delta_e"], variation["least_ink_percent"]
    return {key: np.asarray(value) for key, value in values.items() if value is not None}

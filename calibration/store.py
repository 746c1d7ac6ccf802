"""A line's calibration, and its `.cal` file, which is a NumPy `.npz` archive."""

import hashlib
import zipfile
import zlib
from dataclasses import astuple, dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from calibration.atomic_write import open_atomic
from calibration.colour_space import GAMMA, WHITE_LEVEL
from calibration.colour_table import ColourTable
from calibration.errors import InputError
from calibration.flat_field import FlatField
from calibration.geometry import Geometry
from calibration.variation import Variation

# Format 1 is read too. It has only `dark`, `white`, `gamma` and the colour tables.
FORMAT_VERSION = 2
TABLE_KEYS = {3: "rgb_table", 4: "cmyk_table"}


@dataclass(frozen=True)
class Calibration:
    """`tables` is keyed by the artwork's number of channels."""

    flat_field: FlatField | None = None
    tables: dict[int, ColourTable] = field(default_factory=dict)
    geometry: Geometry | None = None
    variation: Variation | None = None

    @property
    def sensor_shape(self) -> tuple[int, ...] | None:
        """The columns and channels that a scan must have."""
        if self.flat_field:
            return self.flat_field.dark.shape
        return self.geometry.sensor_shape if self.geometry else None

    def with_flat_field(self, new_field: FlatField | None) -> "Calibration":
        """If the sensor's `response` changes, the tables are converted, so the charts need no new scan."""
        old_field = self.flat_field
        old_response = np.asarray(old_field and old_field.response)
        new_response = np.asarray(new_field and new_field.response)
        tables = self.tables
        if not np.array_equal(old_response, new_response):
            tables = {key: convert_table(table, old_field, new_field) for key, table in tables.items()}
        return replace(self, flat_field=new_field, tables=tables)

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return the file's arrays by key. `identity` depends on their order."""
        arrays = {TABLE_KEYS[channels]: table.nodes for channels, table in sorted(self.tables.items())}
        if flat_field := self.flat_field:
            arrays["dark"] = flat_field.dark
            arrays["white"] = flat_field.white
            arrays["gamma"] = np.array(float(flat_field.gamma))
            corrections = {"blind": flat_field.bad_pixels, "response": flat_field.response}
            arrays |= {key: array for key, array in corrections.items() if array is not None}
        if geometry := self.geometry:
            arrays["dpi"] = np.array([geometry.dpi, geometry.along_dpi])
            arrays["distortion_px"] = geometry.distortion_px
            arrays["channel_offsets_lines"] = geometry.channel_offsets_lines
        if self.variation:
            arrays["colour_limits"] = np.array(astuple(self.variation))
        return arrays

    @cached_property
    def identity(self) -> str:
        """A hash of the contents, which identifies the calibration in the journal."""
        contents = b"".join(array.tobytes() for array in self.to_arrays().values())
        return hashlib.sha256(contents).hexdigest()[:12]


def convert_table(
    table: ColourTable, old_field: FlatField | None, new_field: FlatField | None
) -> ColourTable:
    """Convert `table` from the scanner levels under `old_field` to those under `new_field`."""

    def compute_tone_curves(flat_field: FlatField | None) -> np.ndarray:
        """Return (channels, 2048) levels, for signals from the dark offset to beyond the white tile."""
        light = np.linspace(0, 1.5, 2048)[:, None].repeat(table.nodes.shape[-1], 1) ** GAMMA
        if flat_field:
            mean_field = replace(flat_field, dark=flat_field.dark.mean(0), white=flat_field.white.mean(0))
            light = mean_field.compute_reflectance(light * mean_field.white + mean_field.dark)
        return WHITE_LEVEL * light.clip(0).T ** (1 / GAMMA)

    old_planes = np.moveaxis(table.nodes, -1, 0)
    new_planes = map(np.interp, old_planes, compute_tone_curves(old_field), compute_tone_curves(new_field))
    return ColourTable(np.stack(list(new_planes), -1).clip(0, 255).astype(np.float32))


def write_calibration_file(calibration: Calibration, path: Path) -> None:
    """Write atomically, so that a power failure leaves the previous calibration intact."""
    arrays = calibration.to_arrays()
    try:
        with open_atomic(path) as file:
            np.savez_compressed(file, format_version=FORMAT_VERSION, **arrays)  # type: ignore[arg-type]
    except OSError as error:
        raise InputError(f"{path} can't be written ({error.strerror}). Choose another path.") from error


def read_calibration_file(path: Path) -> Calibration:
    remedy = "Make one with `sheetgate calibrate flat-field`."
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
            arrays = dict(archive)
        if (version := int(arrays["format_version"])) > FORMAT_VERSION:
            raise InputError(
                f"{path} is a calibration of format {version}, from a later sheetgate. Upgrade sheetgate."
            )
        return parse_arrays(arrays)
    except OSError as error:
        raise InputError(f"{path} can't be read ({error.strerror}). {remedy}") from error
    except (zipfile.BadZipFile, zlib.error, KeyError, TypeError, ValueError, EOFError) as error:
        raise InputError(f"{path} is not a calibration, or is damaged. {remedy}") from error


def parse_arrays(arrays: dict[str, np.ndarray]) -> Calibration:
    flat_field = geometry = variation = None
    if "dark" in arrays:
        corrections = arrays.get("blind"), arrays.get("response")
        flat_field = FlatField(arrays["dark"], arrays["white"], float(arrays["gamma"]), *corrections)
    if "dpi" in arrays:
        across_dpi, along_dpi = arrays["dpi"].tolist()
        geometry = Geometry(across_dpi, along_dpi, arrays["distortion_px"], arrays["channel_offsets_lines"])
    if "colour_limits" in arrays:
        variation = Variation(*arrays["colour_limits"].tolist())
    tables = {channels: ColourTable(arrays[key]) for channels, key in TABLE_KEYS.items() if key in arrays}
    return Calibration(flat_field, tables, geometry, variation)

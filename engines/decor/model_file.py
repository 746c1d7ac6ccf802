"""The decor model and its `.decor` file: a NumPy `.npz` archive without pickles."""

import hashlib
import zipfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from calibration.atomic_write import open_atomic
from calibration.errors import InputError
from engines.decor.board_ends import Belt
from engines.decor.network import Network
from engines.runtime.base import Precision

FORMAT_VERSION = 3
SUFFIX = ".decor"
PRECISIONS: tuple[Precision, ...] = ("float", "int8")


class DecorMetadata(BaseModel):
    """The file's `metadata` JSON. docs/decor.md describes each field."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    dpi: float | None
    grey: bool
    # None if trained without scans: the model then accepts scans with or without a flat field.
    flat_field: bool | None
    backbone: str
    strangeness_limit: float = Field(gt=0)
    colour_weight: float
    colour_limit_delta_e: float
    all_in_artwork: bool
    cautions: tuple[str, ...]
    # False in format 1, whose thresholds were fitted with the outermost pixels attenuated.
    full_border: bool = False
    # Set if a good scan showed a board's end. Otherwise, a gap in the material is a defect.
    belt: Belt | None = None


@dataclass(frozen=True)
class DecorModel:
    """The `texture` network scores a tile, and `remainder` its residual after subtracting the artwork.

    `descriptors` is (block_count, 9) float32. `artwork` is the repeat, uint8 RGB in the scanner's colours.
    If it was built from scans, `coverage` is a boolean for each of its cells: whether a scan showed it.
    """

    metadata: DecorMetadata
    networks: dict[str, Network]
    descriptors: np.ndarray
    artwork: np.ndarray | None
    coverage: np.ndarray | None = None

    @property
    def identity(self) -> str:
        graphs = b"".join(network["float"] for network in self.networks.values())
        return hashlib.sha256(graphs).hexdigest()[:12]


def is_decor_file(path: Path) -> bool:
    return path.suffix.lower() == SUFFIX and not path.is_dir()


def save_decor(decor: DecorModel, path: Path) -> None:
    optional_arrays = {"signatures": decor.descriptors, "artwork": decor.artwork, "coverage": decor.coverage}
    arrays = {name: array for name, array in optional_arrays.items() if array is not None}
    for name, network in decor.networks.items():
        arrays |= {
            f"{name}.{precision}": np.frombuffer(onnx, np.uint8) for precision, onnx in network.items()
        }
    with open_atomic(path) as file:
        np.savez(file, decor_format=FORMAT_VERSION, facts=decor.metadata.model_dump_json(), **arrays)  # type: ignore[arg-type]


def load_decor(path: Path) -> DecorModel:
    remedy = "Create one with `sheetgate teach`."
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
            if (version := int(archive["decor_format"])) > FORMAT_VERSION:
                raise InputError(
                    f"{path} has decor_format {version}, from a later sheetgate; this version reads up to "
                    f"{FORMAT_VERSION}. Upgrade sheetgate."
                )
            artwork = archive.get("artwork")
            names = ["texture"] if artwork is None else ["texture", "remainder"]
            networks = {
                name: {precision: archive[f"{name}.{precision}"].tobytes() for precision in PRECISIONS}
                for name in names
            }
            metadata = DecorMetadata.model_validate_json(str(archive["facts"]))
            return DecorModel(metadata, networks, archive["signatures"], artwork, archive.get("coverage"))
    except OSError as error:
        raise InputError(f"{path} can't be read ({error.strerror}). {remedy}") from error
    except (zipfile.BadZipFile, KeyError, ValueError, EOFError, NotImplementedError) as error:
        raise InputError(f"{path} is not a decor, or is damaged. {remedy}") from error

"""A bundle's directory layout and metadata, and its extraction after signature verification."""

import re
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Literal

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
from pydantic import BaseModel, Field, ValidationError

from calibration.atomic_write import fsync_paths
from calibration.errors import InputError
from engines.bundle.signature import MAX_BUNDLE_BYTES, BundleRejectedError, SignatureInfo, verify_payload
from engines.results import Box
from engines.runtime.manifest import load_manifest

METADATA_NAME = "bundle.json"
MEMBER_PATTERN = re.compile(r"bundle\.json|(models|answers|plans)/\w[\w.-]{0,200}", re.ASCII)
MAX_MEMBER_COUNT = 1000
MAX_VERSION = 2**53
REPACK_REMEDY = "Make it again with `sheetgate engines pack`."


class KnownAnswer(BaseModel):
    """`defect` is the box of the test sheet's only defect, in page pixels, or None if the sheet must pass."""

    name: str = Field(pattern=r"^\w+$")
    defect: Box | None


class BundleMetadata(BaseModel):
    """The contents of `bundle.json`."""

    format_version: Literal[1] = 1
    version: int = Field(ge=1, le=MAX_VERSION)
    dpi: float = Field(gt=0)
    answers: tuple[KnownAnswer, ...] = Field(min_length=2)
    # The TensorRT versions and GPUs for which the bundle has prebuilt engines.
    prebuilt: tuple[str, ...] = ()


@dataclass(frozen=True)
class Bundle:
    """An unpacked bundle."""

    directory: Path

    @property
    def models_directory(self) -> Path:
        return self.directory / "models"

    @property
    def engine_cache_directory(self) -> Path:
        """One cache per bundle, so that a faulty prebuilt engine is never loaded for another bundle."""
        return self.directory / "plans"

    @property
    def test_vectors_path(self) -> Path:
        return self.directory / "answers" / "sheets.npz"

    @property
    def calibration_path(self) -> Path:
        return self.directory / "answers" / "scanner.cal"

    def read_metadata(self) -> BundleMetadata:
        try:
            return BundleMetadata.model_validate_json((self.directory / METADATA_NAME).read_bytes())
        except (OSError, ValidationError):
            raise BundleRejectedError(
                "malformed", f"its {METADATA_NAME} is missing or damaged. {REPACK_REMEDY}"
            ) from None


def list_graph_files(models_directory: Path) -> set[str]:
    """Return the file names that the manifest lists, which exclude the training weights."""
    graphs = load_manifest(models_directory).graphs.values()
    return {name for entry in graphs for name in entry.files.values()}


def unpack_bundle(path: Path, trusted_keys: Sequence[Ed25519PublicKey], bundle: Bundle) -> SignatureInfo:
    """Verify the file at `path` and extract it to `bundle.directory`, or raise `BundleRejectedError`."""
    # The temporary file is unlinked, so no other process can modify it and a crash leaves no file behind.
    with TemporaryFile(dir=bundle.directory.parent) as payload:
        signature_info = verify_payload(path, trusted_keys, payload)
        _extract_archive(payload, bundle.directory)
    try:
        _check_member_names([f"models/{name}" for name in list_graph_files(bundle.models_directory)])
    except InputError:
        raise BundleRejectedError(
            "malformed", f"its manifest is missing or damaged. {REPACK_REMEDY}"
        ) from None
    fsync_paths(*bundle.directory.rglob("*"), bundle.directory, bundle.directory.parent)
    return signature_info


def _extract_archive(payload: IO[bytes], output_directory: Path) -> None:
    try:
        with zipfile.ZipFile(payload) as archive:
            members = archive.infolist()
            _check_member_names(archive.namelist())
            if (
                len(members) > MAX_MEMBER_COUNT
                or sum(member.file_size for member in members) > MAX_BUNDLE_BYTES
            ):
                limits = f"{MAX_MEMBER_COUNT:,} files or {MAX_BUNDLE_BYTES:,} bytes"
                raise BundleRejectedError("oversized", f"it unpacks to over {limits}. {REPACK_REMEDY}")
            if any(member.compress_type != zipfile.ZIP_STORED for member in members):
                raise zipfile.BadZipFile("it is compressed")
            # `extractall` ignores a member's mode, so it never creates a link or a device file.
            archive.extractall(output_directory)
    except (zipfile.BadZipFile, EOFError, RuntimeError, ValueError) as error:
        raise BundleRejectedError(
            "malformed", f"its archive can't be unpacked ({error}). {REPACK_REMEDY}"
        ) from None


def _check_member_names(names: list[str]) -> None:
    for name in names:
        if not MEMBER_PATTERN.fullmatch(name):
            raise BundleRejectedError(
                "path-escaping", f"{name!r} is outside a bundle's own directories. {REPACK_REMEDY}"
            )

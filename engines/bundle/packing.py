"""Packing a bundle from a models directory, and building its optional TensorRT engines."""

import shutil
import zipfile
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from calibration.errors import InputError
from engines.bundle.contents import MEMBER_PATTERN, METADATA_NAME, Bundle, BundleMetadata
from engines.bundle.self_test import run_self_test
from engines.bundle.signature import BundleRejectedError, sign_payload
from engines.bundle.test_vectors import DPI, write_test_vectors
from engines.runtime import open_runtime
from engines.runtime.base import Precision
from engines.runtime.manifest import MANIFEST_NAME, compute_file_sha256, load_manifest
from engines.runtime.tensorrt_backend import open_tensorrt

TARGET_NAME = "built-for.txt"


def prebuild_engines(models_directory: Path, precision: Precision, output_directory: Path) -> str:
    """Build an engine for each graph, and return the TensorRT version and GPU that they are for."""
    graphs = load_manifest(models_directory).graphs.values()
    if output_directory.exists() and any(output_directory.iterdir()):
        raise InputError(
            f"{output_directory}: it is not empty. Name a new directory for each TensorRT version and GPU."
        )
    runtime = open_tensorrt(precision, output_directory)
    for entry in graphs:
        entry.load(runtime)
    (output_directory / TARGET_NAME).write_text(f"{runtime.target}\n", encoding="utf-8")
    return runtime.target


def pack_bundle(
    models_directory: Path,
    key: Ed25519PrivateKey,
    version: int,
    output_path: Path,
    prebuilt_directories: Sequence[Path] = (),
) -> str | None:
    """Write a signed bundle. Return the error of its self-test on the CPU, or None if it passes."""
    with TemporaryDirectory() as temporary_directory:
        bundle = Bundle(Path(temporary_directory))
        _add_models(models_directory, bundle)
        targets = tuple(_add_engines(directory, bundle) for directory in prebuilt_directories)
        answers = tuple(write_test_vectors(bundle))
        metadata = BundleMetadata(version=version, dpi=DPI, answers=answers, prebuilt=targets)
        (bundle.directory / METADATA_NAME).write_text(metadata.model_dump_json(indent=1), encoding="utf-8")
        write_bundle(bundle, key, output_path)
        try:
            run_self_test(bundle, open_runtime("onnxruntime"))
        except BundleRejectedError as error:
            return str(error)
    return None


def write_bundle(bundle: Bundle, key: Ed25519PrivateKey, output_path: Path) -> None:
    try:
        with TemporaryFile() as payload:
            with zipfile.ZipFile(payload, "w") as archive:
                for path in sorted(filter(Path.is_file, bundle.directory.rglob("*"))):
                    # No timestamp, so that the same models and version give an identical bundle.
                    member = zipfile.ZipInfo(path.relative_to(bundle.directory).as_posix())
                    archive.writestr(member, path.read_bytes())
            sign_payload(payload, key, output_path)
    except OSError as error:
        raise InputError(
            f"{output_path}: it can't be written ({error.strerror}). Choose another path."
        ) from None


def _add_models(models_directory: Path, bundle: Bundle) -> None:
    """Copy the manifest and the files that it lists, which exclude the training weights."""
    graphs = load_manifest(models_directory).graphs.values()
    bundle.models_directory.mkdir()
    shutil.copyfile(models_directory / MANIFEST_NAME, bundle.models_directory / MANIFEST_NAME)
    for entry in graphs:
        for precision, name in entry.files.items():
            path = entry.get_path(precision)
            if not MEMBER_PATTERN.fullmatch(f"models/{name}"):
                raise InputError(f"{path}: a bundle takes only plain file names. Export the models again.")
            if not path.is_file() or compute_file_sha256(path) != entry.sha256.get(precision):
                raise InputError(
                    f"{path}: missing, or not the file that its manifest names. Export it again."
                )
            shutil.copyfile(path, bundle.models_directory / name)


def _add_engines(directory: Path, bundle: Bundle) -> str:
    """Copy the engines in `directory`, and return the TensorRT version and GPU that they are for."""
    engine_paths = sorted(directory.glob("*.engine"))
    if not engine_paths or not (directory / TARGET_NAME).is_file():
        raise InputError(f"{directory}: no prebuilt engines here. Make them with `sheetgate engines build`.")
    bundle.engine_cache_directory.mkdir(exist_ok=True)
    # A file name includes a hash of the graph, TensorRT version and GPU, so only a matching engine is loaded.
    for path in engine_paths:
        shutil.copyfile(path, bundle.engine_cache_directory / path.name)
    return (directory / TARGET_NAME).read_text(encoding="utf-8", errors="replace").strip()

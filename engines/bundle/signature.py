"""Signing and verification of a bundle file: header, signature and payload. The payload is not parsed."""

import hashlib
import os
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Literal, NamedTuple

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from calibration.atomic_write import open_atomic
from calibration.errors import InputError
from engines.bundle.keys import compute_fingerprint

MAGIC = b"sheetgate bundle"
FORMAT_VERSION = 1
# The magic, the format version, the signer's public key, and the payload's length and SHA-256.
HEADER = struct.Struct(">16sI32sQ32s")
SIGNATURE_BYTES = 64
MAX_BUNDLE_BYTES = 2_000_000_000
BLOCK_BYTES = 1 << 20
RECOPY_REMEDY = "Copy it again from its source."

Cause = Literal[
    "unreadable",
    "oversized",
    "unsigned",
    "truncated",
    "later format",
    "wrongly signed",
    "tampered",
    "path-escaping",
    "malformed",
    "older",
    "version reused",
    "failing",
    "wrong answer",
    "too slow",
]


class BundleRejectedError(Exception):
    """A bundle must not be installed. docs/updates.md lists each `cause`."""

    def __init__(self, cause: Cause, detail: str) -> None:
        super().__init__(f"{cause}: {detail}")


class SignatureInfo(NamedTuple):
    """The fingerprint of the signer's key and the hash of the payload, both in hexadecimal."""

    signer: str
    sha256: str


def sign_payload(payload: IO[bytes], key: Ed25519PrivateKey, output_path: Path) -> None:
    payload.seek(0)
    with open_atomic(output_path) as file:
        file.seek(HEADER.size + SIGNATURE_BYTES)
        length, digest = _copy_and_hash(payload, file, MAX_BUNDLE_BYTES)
        if file.tell() > MAX_BUNDLE_BYTES:
            raise InputError(
                f"{output_path}: it would be over {MAX_BUNDLE_BYTES:,} bytes. Pack fewer prebuilt engines."
            )
        header = HEADER.pack(MAGIC, FORMAT_VERSION, key.public_key().public_bytes_raw(), length, digest)
        file.seek(0)
        file.write(header + key.sign(header))


def verify_payload(path: Path, trusted_keys: Sequence[Ed25519PublicKey], payload: IO[bytes]) -> SignatureInfo:
    """Verify the bundle at `path` and copy its payload to `payload`, or raise `BundleRejectedError`.

    Both happen in one pass, since a file on removable or network storage could change between two reads.
    """
    if not path.is_file() or not os.access(path, os.R_OK):
        raise BundleRejectedError(
            "unreadable", "it is not a file that this user can read. Check its name and owner."
        )
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        if size > MAX_BUNDLE_BYTES:
            raise BundleRejectedError(
                "oversized", f"it is over {MAX_BUNDLE_BYTES:,} bytes. Check that it is the right file."
            )
        signer, length, digest = _verify_header(file, trusted_keys)
        if size - file.tell() < length:
            raise BundleRejectedError(
                "truncated", f"it has {size:,} of its {file.tell() + length:,} bytes. {RECOPY_REMEDY}"
            )
        if _copy_and_hash(file, payload, length) != (length, digest) or file.read(1):
            raise BundleRejectedError(
                "tampered", f"its payload does not match the signed hash. {RECOPY_REMEDY}"
            )
    return SignatureInfo(compute_fingerprint(signer), digest.hex())


def _verify_header(file: IO[bytes], trusted_keys: Sequence[Ed25519PublicKey]) -> tuple[bytes, int, bytes]:
    """Verify the signature. Return the signer's public key, and the payload's length and SHA-256."""
    header = file.read(HEADER.size)
    signature = file.read(SIGNATURE_BYTES)
    if not MAGIC.startswith(header[: len(MAGIC)]) or signature == bytes(SIGNATURE_BYTES):
        raise BundleRejectedError(
            "unsigned", "it has no sheetgate signature. Make it with `sheetgate engines pack`."
        )
    if len(signature) < SIGNATURE_BYTES:
        raise BundleRejectedError(
            "truncated", f"it is shorter than its header and signature. {RECOPY_REMEDY}"
        )
    _, version, signer, length, digest = HEADER.unpack(header)
    if version > FORMAT_VERSION:
        raise BundleRejectedError(
            "later format", f"its format is {version}, not {FORMAT_VERSION}. Upgrade sheetgate."
        )
    key = next((key for key in trusted_keys if key.public_bytes_raw() == signer), None)
    if key is None:
        fingerprint = compute_fingerprint(signer)
        raise BundleRejectedError(
            "wrongly signed",
            f"its signature is by the key {fingerprint}, which is not in `engines.trusted_keys`. "
            "Ask for a bundle signed with a trusted key.",
        )
    try:
        key.verify(signature, header)
    except InvalidSignature:
        raise BundleRejectedError("tampered", f"its signature is invalid. {RECOPY_REMEDY}") from None
    return signer, length, digest


def _copy_and_hash(source: IO[bytes], target: IO[bytes], max_bytes: int) -> tuple[int, bytes]:
    """Copy up to `max_bytes`. Return the length and the SHA-256 of the copied bytes."""
    digest = hashlib.sha256()
    length = 0
    while block := source.read(min(BLOCK_BYTES, max_bytes - length)):
        digest.update(block)
        length += target.write(block)
    return length, digest.digest()

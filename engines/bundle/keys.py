"""Ed25519 key pairs, as OpenSSL-compatible PEM files."""

import hashlib
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TypeVar

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat, PublicFormat

from calibration.errors import InputError

MAX_KEY_BYTES = 10_000
Key = TypeVar("Key")


def compute_fingerprint(public_bytes: bytes) -> str:
    return hashlib.sha256(public_bytes).hexdigest()[:16]


def generate_key_pair(base_path: Path) -> tuple[Path, Path]:
    """Write `<base_path>.key` (private) and `<base_path>.pub` (public), and return both paths."""
    private_path = Path(f"{base_path}.key")
    public_path = Path(f"{base_path}.pub")
    for path in (private_path, public_path):
        if os.path.lexists(path):
            raise InputError(f"{path}: it exists, and a key is never overwritten. Choose another name.")
    key = Ed25519PrivateKey.generate()
    private_pem = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    public_pem = key.public_key().public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)
    for path, mode, pem in ((private_path, 0o600, private_pem), (public_path, 0o644, public_pem)):
        try:
            with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
                file.write(pem)
        except OSError as error:
            raise InputError(f"{path}: {error.strerror}. Choose another path.") from None
    return private_path, public_path


def read_private_key(path: Path) -> Ed25519PrivateKey:
    key = _read_key(path, partial(serialization.load_pem_private_key, password=None))
    if not isinstance(key, Ed25519PrivateKey):
        raise InputError(
            f"{path}: not an unencrypted Ed25519 private key. Name a .key from `sheetgate engines keygen`."
        )
    return key


def read_public_key(path: Path) -> Ed25519PublicKey:
    key = _read_key(path, serialization.load_pem_public_key)
    if not isinstance(key, Ed25519PublicKey):
        raise InputError(f"{path}: not an Ed25519 public key. Name a .pub from `sheetgate engines keygen`.")
    return key


def _read_key(path: Path, parse: Callable[[bytes], Key]) -> Key | None:
    """Return None if `parse` rejects the file's contents."""
    try:
        with path.open("rb") as file:
            return parse(file.read(MAX_KEY_BYTES))
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Check the key's name and permissions.") from None
    except (ValueError, TypeError, UnsupportedAlgorithm):
        return None

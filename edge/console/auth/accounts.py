"""The console's user accounts, stored in `accounts.json` and edited by `sheetgate user`."""

import hashlib
import hmac
import secrets
import unicodedata
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from calibration.atomic_write import open_atomic
from calibration.errors import InputError
from edge.console.auth.roles import Role

MIN_PASSWORD_LENGTH = 8
MAX_NAME_LENGTH = 40
# 16 MB per hash, which the appliance can spare. OWASP recommends p=5 for this `n`.
SCRYPT_PARAMETERS = {"n": 2**14, "r": 8, "p": 5}


def _hash_password(password: str, salt: str) -> str:
    password_bytes = unicodedata.normalize("NFKC", password).encode(errors="replace")
    return hashlib.scrypt(password_bytes, salt=bytes.fromhex(salt), **SCRYPT_PARAMETERS).hex()


def normalise_user_name(name: str) -> str:
    name = unicodedata.normalize("NFC", name.strip())
    if not (0 < len(name) <= MAX_NAME_LENGTH and name.isprintable()) or ":" in name:
        raise InputError(f"A user name must have 1 to {MAX_NAME_LENGTH} printable characters and no colon.")
    return name


class Account(BaseModel):
    role: Role
    salt: str
    scrypt: str

    @classmethod
    def create(cls, role: Role, password: str) -> "Account":
        if len(password) < MIN_PASSWORD_LENGTH:
            raise InputError(f"The password is too short. Use at least {MIN_PASSWORD_LENGTH} characters.")
        salt = secrets.token_hex(16)
        return cls(role=role, salt=salt, scrypt=_hash_password(password, salt))

    def verify_password(self, password: str) -> bool:
        return hmac.compare_digest(_hash_password(password, self.salt), self.scrypt)


class Accounts(BaseModel):
    format_version: Literal[1] = 1
    people: dict[str, Account] = {}

    @classmethod
    def read(cls, state_dir: Path) -> "Accounts":
        path = state_dir / "accounts.json"
        try:
            return cls.model_validate_json(path.read_bytes())
        except FileNotFoundError:
            return cls()
        except (OSError, ValidationError):
            raise InputError(
                f"{path}: unreadable, corrupt, or written by a later version of sheetgate. "
                "Check its owner, or remove it and add the users again."
            ) from None

    def save(self, state_dir: Path) -> None:
        with open_atomic(state_dir / "accounts.json") as file:
            Path(file.name).chmod(0o600)
            file.write(self.model_dump_json(indent=1).encode())

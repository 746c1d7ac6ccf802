"""The installed bundles. `holdings.json` defines the active one, and each change replaces it atomically."""

import fcntl
import os
import shutil
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field, ValidationError

from calibration.atomic_write import open_atomic
from calibration.errors import InputError

RETAINED_BUNDLE_COUNT = 5


class InstalledBundle(BaseModel):
    """A bundle's record. The field names are keys of `holdings.json` and of `engines list --json`."""

    version: int
    # The name of the bundle's directory in `BundleStore.bundles_directory`.
    folder: str
    sha256: str
    signer: str
    # The time of installation, in ISO 8601.
    installed: str
    prebuilt: tuple[str, ...] = ()
    on_trial: bool = True
    # The cause of the rollback, if there was one.
    rolled_back: str | None = None
    # Thresholds that were tuned for other models, keyed by the path of the file that sets each.
    retune: dict[str, float] = {}


class AuditEntry(BaseModel):
    id: str = Field(default_factory=lambda: uuid.uuid4().hex)
    time: str
    who: str
    supervisor: str | None
    text: str


def describe_bundle(bundle: InstalledBundle | None) -> str:
    return f"bundle {bundle.version}" if bundle else "the shipped models"


def get_directory_name(bundle: InstalledBundle | None) -> str | None:
    return bundle.folder if bundle else None


class BundleState(BaseModel):
    """The contents of `holdings.json`, whose keys are the field names.

    `bundles` is in order of installation. Wherever a bundle is optional, None means the shipped models.
    """

    format_version: Literal[1] = 1
    bundles: list[InstalledBundle] = []
    # If true, the daemon switches bundles between two sheets instead of between jobs.
    at_once: bool = False
    # The directory name of the bundle that the daemon last reported as in use.
    in_use: str | None = None
    # The (size, mtime_ns) of each processed file of `engines.drop_folder`, keyed by file name.
    dropped: dict[str, tuple[int, int]] = {}
    # Audit entries that are not yet in the journal.
    audit_outbox: list[AuditEntry] = []

    @property
    def eligible_bundles(self) -> list[InstalledBundle]:
        """The bundles that have not been rolled back."""
        return [bundle for bundle in self.bundles if not bundle.rolled_back]

    @property
    def active(self) -> InstalledBundle | None:
        return next(reversed(self.eligible_bundles), None)

    def find_bundle(self, directory_name: str | None) -> InstalledBundle | None:
        return next((bundle for bundle in self.bundles if bundle.folder == directory_name), None)

    def add_bundle(self, new_bundle: InstalledBundle, at_once: bool) -> None:
        """Make `new_bundle` active. Retain the newest bundles, the rollback target and the bundle in use."""
        other_bundles = [bundle for bundle in self.bundles if bundle.version != new_bundle.version]
        self.bundles = [*other_bundles, new_bundle]
        self.at_once = at_once
        retained = self.bundles[-RETAINED_BUNDLE_COUNT:] + self.eligible_bundles[-2:]
        self.bundles = [
            bundle for bundle in self.bundles if bundle in retained or bundle.folder == self.in_use
        ]

    def roll_back(self, directory_name: str, cause: str) -> None:
        was_active = directory_name == get_directory_name(self.active)
        self.at_once = self.at_once or was_active or directory_name == self.in_use
        if bundle := self.find_bundle(directory_name):
            bundle.rolled_back = cause
        # Otherwise a fault that no bundle causes would roll back every bundle in turn.
        if was_active and self.active:
            self.active.on_trial = False

    def remove_audit_entries(self, entries: Sequence[AuditEntry]) -> None:
        self.audit_outbox = [entry for entry in self.audit_outbox if entry not in entries]


class BundleStore:
    """The directory `state_dir/engines`."""

    def __init__(self, state_dir: Path) -> None:
        self._state_dir = state_dir
        self.directory = state_dir / "engines"
        self.bundles_directory = self.directory / "bundles"
        self.recent_directory = self.directory / "recent"
        self._state_path = self.directory / "holdings.json"

    def read_state(self) -> BundleState:
        try:
            return BundleState.model_validate_json(self._state_path.read_bytes())
        except FileNotFoundError:
            return BundleState()
        except OSError as error:
            raise InputError(
                f"{self._state_path}: {error.strerror}. Run this as the daemon's user."
            ) from None
        except ValidationError:
            raise InputError(
                f"{self._state_path}: damaged, or from a later sheetgate. Upgrade sheetgate, "
                "or remove the file and install the bundle again."
            ) from None

    def get_models_directory(self, bundle: InstalledBundle | None) -> Path:
        from engines.bundle.contents import Bundle
        from engines.runtime.manifest import SHIPPED_MODELS

        return Bundle(self.bundles_directory / bundle.folder).models_directory if bundle else SHIPPED_MODELS

    @contextmanager
    def edit_state(self) -> Iterator[BundleState]:
        """Yield the state under a lock, and write it back atomically unless the block raises."""
        with self.acquire_lock("holdings"):
            state = self.read_state()
            yield state
            with open_atomic(self._state_path) as file:
                file.write(state.model_dump_json(indent=1).encode())

    @contextmanager
    def acquire_lock(self, name: str) -> Iterator[None]:
        self.create_directories()
        with (self.directory / f"{name}.lock").open("a") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield

    def create_directories(self) -> None:
        self._state_dir.mkdir(parents=True, exist_ok=True)
        # A TensorRT engine is executable code, so only the owner may write here.
        self.directory.mkdir(mode=0o700, exist_ok=True)
        self.bundles_directory.mkdir(exist_ok=True)

    def require_owner(self) -> None:
        """Raise unless this user owns `state_dir`: the daemon can't read files of others, even root."""
        if self._state_dir.exists() and (owner := self._state_dir.stat().st_uid) != os.geteuid():
            raise InputError(
                f"{self._state_dir}: it belongs to another user. Run this with `sudo -u '#{owner}'`."
            )

    def remove_unused_bundles(self) -> None:
        """Remove old bundles and the remains of failed installs. The caller must hold the `install` lock."""
        state = self.read_state()
        referenced_names = {bundle.folder for bundle in state.bundles} | {state.in_use}
        for directory in self.bundles_directory.iterdir():
            if directory.name not in referenced_names:
                shutil.rmtree(directory, ignore_errors=True)

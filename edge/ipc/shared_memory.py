"""Large objects that pass between processes in a memfd, which the kernel frees however the daemon ends."""

import ctypes
import os
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import IO, Any

from engines.runtime.base import EngineError

MFD_CLOEXEC = 1
_serial_numbers = count()
_libc = ctypes.CDLL(None, use_errno=True)


@dataclass(frozen=True)
class SharedObject:
    """A picklable handle. Any process may `write` or `read` it; only its creator may `discard` it."""

    owner_pid: int
    descriptor: int
    serial: int

    @classmethod
    def create(cls) -> "SharedObject":
        serial = next(_serial_numbers)
        # Pythons that are built to run on old systems, such as conda's and uv's, have no os.memfd_create.
        if (descriptor := _libc.memfd_create(b"shared-%d" % serial, MFD_CLOEXEC)) < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        return cls(os.getpid(), descriptor, serial)

    def write(self, contents: Any) -> None:
        with self._open_file("r+b") as file:
            pickle.dump(contents, file, pickle.HIGHEST_PROTOCOL)

    def read(self) -> Any:
        with self._open_file("rb") as file:
            return pickle.load(file)

    def discard(self) -> None:
        os.close(self.descriptor)

    @contextmanager
    def _open_file(self, mode: str) -> Iterator[IO[bytes]]:
        with Path(f"/proc/{self.owner_pid}/fd/{self.descriptor}").open(mode) as file:
            # Descriptors are reused: after `discard`, this one may refer to another page, or to the journal.
            name = Path(f"/proc/self/fd/{file.fileno()}").readlink().name.split()[0]
            if name != f"memfd:shared-{self.serial}":
                raise EngineError("The page was dropped from memory before it was used.")
            yield file

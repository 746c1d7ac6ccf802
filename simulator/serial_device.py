"""The base class of simulated serial devices, which run on a pseudo-terminal."""

import contextlib
import os
import select
import threading
import time
import tty
from abc import ABC, abstractmethod
from pathlib import Path

TICK_S = 0.01


class SerialDevice(ABC):
    """`port` is a symbolic link that follows the device when it is replugged, as /dev/serial/by-id does."""

    def __init__(self, port: Path) -> None:
        self.port = port
        self.lock = threading.RLock()
        self._descriptors: tuple[int, int] | None = None
        self._closed = False
        self._thread = threading.Thread(target=self._receive_loop, daemon=True)
        self.plug_in()
        self._thread.start()

    @abstractmethod
    def hear(self, data: bytes, now_s: float) -> None:
        """Handle received bytes. Called with `lock` held, and with empty `data` after `TICK_S` of silence."""

    def say(self, data: bytes) -> None:
        """Send `data`. It is dropped if the device is unplugged or the buffer is full."""
        with self.lock, contextlib.suppress(BlockingIOError):
            if self._descriptors:
                os.write(self._descriptors[0], data)

    def plug_in(self) -> None:
        with self.lock:
            self._descriptors = master_fd, slave_fd = os.openpty()
            tty.setraw(slave_fd)
            os.set_blocking(master_fd, False)
            self.port.symlink_to(os.ttyname(slave_fd))

    def unplug(self) -> None:
        with self.lock:
            self.port.unlink(missing_ok=True)
            for descriptor in self._descriptors or ():
                os.close(descriptor)
            self._descriptors = None

    def close(self) -> None:
        self._closed = True
        self._thread.join()
        self.unplug()

    def _receive_loop(self) -> None:
        while not self._closed:
            # `unplug` may close the descriptor during `select`.
            with contextlib.suppress(OSError):
                select.select((self._descriptors or ())[:1], [], [], TICK_S)
            with self.lock:
                data = b""
                with contextlib.suppress(BlockingIOError):
                    data = os.read(self._descriptors[0], 4096) if self._descriptors else b""
                self.hear(data, time.monotonic())

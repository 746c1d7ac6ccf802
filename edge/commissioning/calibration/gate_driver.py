"""Runs the daemon's gate driver in a thread, without the daemon."""

import contextlib
import math
import queue
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from multiprocessing import Pipe
from typing import Any, Generic, TypeVar

from calibration.errors import InputError
from edge.gates.config import RelayConfig, TaggedConfig
from edge.gates.messages import Lease, LinkStatus, RouteCommand, RouteResult, SheetDetection
from edge.gates.relay import RelayGate
from edge.gates.tagged import TaggedGate

Message = TypeVar("Message", SheetDetection, RouteResult)
# Long enough for an Arduino, which restarts when its port is opened.
CONNECT_TIMEOUT_S = 5.0


@dataclass(frozen=True)
class Received(Generic[Message]):
    """A message from the driver, and the monotonic time at which it arrived."""

    time_s: float
    message: Message


class GateClient:
    def __init__(self, config: TaggedConfig | RelayConfig, controller_counts: bool) -> None:
        self._client_pipe, self._driver_pipe = Pipe()
        self._queues: dict[type, queue.Queue[Received[Any]]] = {
            SheetDetection: queue.Queue(),
            RouteResult: queue.Queue(),
        }
        self._closing = threading.Event()
        self.status = LinkStatus(None)
        self._threads = [
            threading.Thread(target=self._run_driver, args=(config, controller_counts), daemon=True),
            threading.Thread(target=self._receive_loop, daemon=True),
        ]
        for thread in self._threads:
            thread.start()

    def send(self, message: Lease | RouteCommand) -> None:
        self._client_pipe.send(message)

    def receive_message(self, message_type: type[Message], deadline_s: float) -> Received[Message] | None:
        """Return the oldest unread message of `message_type`, or None at the monotonic `deadline_s`."""
        with contextlib.suppress(queue.Empty):
            return self._queues[message_type].get(timeout=max(0, deadline_s - time.monotonic()))
        return None

    def close(self) -> None:
        self._closing.set()
        for thread in self._threads:
            thread.join()

    def _run_driver(self, config: TaggedConfig | RelayConfig, controller_counts: bool) -> None:
        pipe = self._driver_pipe
        driver = (
            TaggedGate(pipe, config, controller_counts)
            if isinstance(config, TaggedConfig)
            else RelayGate(pipe, config)
        )
        with pipe, contextlib.suppress(EOFError, ConnectionError):
            driver.serve()
        if driver.port:
            driver.port.close()

    def _receive_loop(self) -> None:
        """Drain the pipe continuously, or the driver would block on its heartbeats during a prompt."""
        with self._client_pipe, contextlib.suppress(EOFError):
            while not self._closing.is_set():
                if self._client_pipe.poll(0.05):
                    message = self._client_pipe.recv()
                    if isinstance(message, LinkStatus):
                        self.status = message
                    else:
                        self._queues[type(message)].put(Received(time.monotonic(), message))


@contextlib.contextmanager
def connect_gate(
    config: TaggedConfig | RelayConfig, controller_counts: bool, next_number: int, healthy: bool
) -> Iterator[GateClient]:
    """Start the driver and wait until the gate is connected. Only a `healthy` lease lets it deliver."""
    with contextlib.closing(GateClient(config, controller_counts)) as gate:
        gate.send(Lease(next_number, math.inf if healthy else -math.inf))
        deadline_s = time.monotonic() + CONNECT_TIMEOUT_S
        while gate.status.connected_s is None:
            if time.monotonic() > deadline_s or (gate.status.problem and not config.port.exists()):
                problem = gate.status.problem or f"{config.port}: no answer"
                raise InputError(f"{problem}. Check the gate's cable and power, its `port` and its `baud`.")
            time.sleep(0.02)
        yield gate

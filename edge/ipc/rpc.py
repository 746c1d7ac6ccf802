"""Supervised child processes, which are restarted when they die or hang, and remote calls into them."""

import asyncio
import contextlib
import ctypes
import logging
import multiprocessing
import os
import signal
import socket
import struct
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

from calibration.errors import InputError
from engines.runtime.base import EngineError

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")
PR_SET_PDEATHSIG = 1
MIN_RESTART_DELAY_S = 0.2
MAX_RESTART_DELAY_S = 10.0
SOCKET_TIMEOUT_S = 1
REAP_TIMEOUT_S = 5
log = logging.getLogger(__name__)


class WorkerLostError(EngineError):
    """The process died, hung or isn't running."""


@dataclass(frozen=True)
class Request:
    method_name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def invoke_on(self, server: object) -> Any:
        return getattr(server, self.method_name)(*self.args, **self.kwargs)


@dataclass(frozen=True)
class Reply:
    value: Any = None
    error: Exception | None = None


class WorkerProcess:
    """The parent's handle on a child process, in which `target(connection, *args)` runs.

    `on_message` receives every message that is not a `Reply`, and `on_loss` the cause of each restart.
    The child gets `parent_death_signal` when the parent dies. The default also ends a child that has hung.
    """

    def __init__(
        self,
        name: str,
        target: Callable[..., None],
        args: tuple[Any, ...],
        parent_death_signal: int = signal.SIGKILL,
    ) -> None:
        self.name = name
        self.on_message: Callable[[Any], None] = lambda message: None
        self.on_loss: Callable[[str], None] = lambda cause: None
        self.last_message_s = time.monotonic()
        self.busy_since_s: float | None = None
        self._target = target
        self._args = args
        self._parent_death_signal = parent_death_signal
        self._connection: Connection | None = None
        self._reply: asyncio.Future[Reply] | None = None
        self._call_lock = asyncio.Lock()
        self._restart_delay_s = MIN_RESTART_DELAY_S
        self._started_s = 0.0
        self._stopping = False

    @property
    def is_running(self) -> bool:
        return self._connection is not None

    def start(self) -> None:
        if self._stopping:
            return
        parent_socket, child_socket = socket.socketpair()
        # A frozen child must not block the parent once the socket's buffer is full.
        for option in (socket.SO_SNDTIMEO, socket.SO_RCVTIMEO):
            parent_socket.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", SOCKET_TIMEOUT_S, 0))
        with Connection(child_socket.detach()) as child_end:
            # Spawned, since neither CUDA nor SQLite survives a fork.
            self._process = multiprocessing.get_context("spawn").Process(
                target=_run_child,
                args=(self.name, os.getpid(), self._parent_death_signal, self._target, child_end, self._args),
            )
            self._process.start()
        self._connection = Connection(parent_socket.detach())
        self._started_s = time.monotonic()
        self.last_message_s = self._started_s
        asyncio.get_running_loop().add_reader(self._connection.fileno(), self.dispatch_messages)

    def send(self, message: Any) -> None:
        try:
            if self._connection:
                self._connection.send(message)
        except ConnectionError:
            self.kill("died")
        except OSError:
            self.kill("stopped listening")

    async def call(
        self,
        timeout_s: float,
        method: Callable[Concatenate[Any, Parameters], Result],
        /,
        *args: Parameters.args,
        **kwargs: Parameters.kwargs,
    ) -> Result:
        """Run `method` of the child's `RpcServer`. The child is restarted if it exceeds `timeout_s`."""
        request = Request(method.__name__, args, kwargs)
        await self._call_lock.acquire()
        # Shielded: if the caller is cancelled, the lock must stay held until the reply has arrived.
        reply = await asyncio.shield(asyncio.ensure_future(self._exchange(request, timeout_s)))
        if reply.error:
            raise reply.error
        return reply.value

    async def _exchange(self, request: Request, timeout_s: float) -> Reply:
        try:
            if not self.is_running:
                return Reply(error=WorkerLostError(f"The {self.name} process is restarting."))
            reply = self._reply = asyncio.get_running_loop().create_future()
            self.busy_since_s = time.monotonic()
            self.send(request)
            await asyncio.wait([reply], timeout=timeout_s)
            self.dispatch_messages()
            if not reply.done():
                self.kill(f"hung for {timeout_s:g} s")
            return reply.result()
        finally:
            self._reply = self.busy_since_s = None
            self._call_lock.release()

    def dispatch_messages(self) -> None:
        """Dispatch every message that the child has sent so far, without blocking."""
        while self._connection:
            try:
                if not self._connection.poll():
                    return
                message = self._connection.recv()
            except (EOFError, OSError):
                return self.kill("died")
            self.last_message_s = time.monotonic()
            if not isinstance(message, Reply):
                self.on_message(message)
            elif self._reply and not self._reply.done():
                self._reply.set_result(message)

    def kill(self, cause: str) -> None:
        """Kill the process and schedule a restart, with exponential backoff. `cause` is a verb phrase."""
        if not self._close_connection():
            return
        self._process.kill()
        if self._reply and not self._reply.done():
            self._reply.set_result(Reply(error=WorkerLostError(f"The {self.name} process {cause}.")))
        was_stable = time.monotonic() - self._started_s > MAX_RESTART_DELAY_S
        self._restart_delay_s = (
            MIN_RESTART_DELAY_S if was_stable else min(2 * self._restart_delay_s, MAX_RESTART_DELAY_S)
        )
        asyncio.get_running_loop().call_later(self._restart_delay_s, self.start)
        self.on_loss(f"The {self.name} process {cause}, and is being restarted.")

    def stop(self, timeout_s: float = 0.0, wait: bool = True) -> None:
        """Give the child `timeout_s` to exit, then kill it.

        Pass `wait=False` on a running line: a large process is slow to exit, and the next start reaps it.
        """
        self._stopping = True
        if self._close_connection():
            self._process.join(timeout_s)
            self._process.kill()
            self._process.join(REAP_TIMEOUT_S if wait else 0)

    def _close_connection(self) -> bool:
        if self._connection is None:
            return False
        asyncio.get_running_loop().remove_reader(self._connection.fileno())
        self._connection.close()
        self._connection = None
        return True


def _run_child(
    name: str,
    parent_pid: int,
    parent_death_signal: int,
    target: Callable[..., None],
    connection: Connection,
    args: Any,
) -> None:
    # The parent decides when its children stop, so that the sheets in flight are finished first.
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, signal.SIG_IGN)
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, parent_death_signal)
    with contextlib.suppress(OSError):
        Path("/proc/self/comm").write_text(f"sg-{name}")
    if os.getppid() == parent_pid:
        with contextlib.suppress(EOFError, ConnectionError):
            target(connection, *args)


class RpcServer:
    """The child's end: public methods of a subclass answer `WorkerProcess.call`."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._send_lock = threading.Lock()

    def send_message(self, message: Any) -> None:
        with self._send_lock:
            self._connection.send(message)

    def serve(self) -> None:
        while True:
            request: Request = self._connection.recv()
            try:
                reply = Reply(request.invoke_on(self))
            except (InputError, EngineError) as error:
                reply = Reply(error=error)
            except Exception as error:
                # An unexpected exception must fail only this request, and so only one sheet.
                log.exception("%s failed", request.method_name)
                reply = Reply(error=EngineError(f"{request.method_name} failed: {error!r}"))
            self.send_message(reply)

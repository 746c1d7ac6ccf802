"""The console's RPC client for `DaemonApi`."""

import asyncio
import math
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, Concatenate

from edge.console.messages import DaemonApi, LineStatus
from edge.ipc.rpc import Parameters, Request, Result

POLL_INTERVAL_S = 0.25
# The minimum interval between calls, which bounds the daemon's load however many browsers are open.
MIN_CALL_INTERVAL_S = 0.1


class DaemonClient:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._connection_lock = threading.Lock()
        self._rate_limit_lock = threading.Lock()
        self.line_status: LineStatus | None = None
        # When the unanswered status request was sent, or infinity if there is none.
        self.poll_started_s = math.inf

    def call(
        self,
        method: Callable[Concatenate[DaemonApi, Parameters], Result],
        /,
        *args: Parameters.args,
        **kwargs: Parameters.kwargs,
    ) -> Result:
        """Call `method` in the daemon and block until it returns. A rejected request raises InputError."""
        with self._rate_limit_lock:
            try:
                return self._exchange(Request(method.__name__, args, kwargs))
            finally:
                time.sleep(MIN_CALL_INTERVAL_S)

    async def poll_status(self) -> None:
        while True:
            self.poll_started_s = time.monotonic()
            request = Request(DaemonApi.get_status.__name__, (), {})
            self.line_status = await asyncio.to_thread(self._exchange, request)
            self.poll_started_s = math.inf
            await asyncio.sleep(POLL_INTERVAL_S)

    def _exchange(self, request: Request) -> Any:
        with self._connection_lock:
            self._connection.send(request)
            reply = self._connection.recv()
        if reply.error:
            raise reply.error
        return reply.value

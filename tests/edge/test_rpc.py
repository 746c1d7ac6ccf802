"""Supervision of a child process."""

import asyncio
import multiprocessing
from multiprocessing.connection import Connection

from edge.ipc.rpc import WorkerProcess
from tests.support.daemon_harness import wait_until


def test_a_send_to_a_process_that_has_exited_reports_its_death():
    causes = []

    async def send_after_exit():
        worker = WorkerProcess("closer", Connection.close, ())
        worker.on_loss = causes.append
        worker.start()
        # This blocks the event loop, so `send` notices the exit before the reader does.
        wait_until(lambda: worker._process not in multiprocessing.active_children(), "the exit")
        worker.send("message")

    asyncio.run(send_after_exit())
    assert causes == ["The closer process died, and is being restarted."]

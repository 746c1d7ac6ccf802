"""Entry point of the console process. The daemon imports this module, so heavy imports are deferred."""

import os
from multiprocessing.connection import Connection

from edge.config import DaemonConfig

NICENESS = 10


def serve_console(daemon: Connection, config: DaemonConfig) -> None:
    # Under SCHED_BATCH a waking process never preempts another. Threads and the task process inherit the
    # niceness and the policy.
    os.nice(NICENESS)
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    from edge.console.server import serve

    serve(daemon, config)

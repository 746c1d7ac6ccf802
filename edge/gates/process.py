"""The gate's process, and releasing a gate when no daemon is running."""

import contextlib
import os
from multiprocessing.connection import Connection

from calibration.errors import InputError
from edge.gates.base import PORT_ERRORS, open_port
from edge.gates.config import RelayConfig, TaggedConfig
from edge.gates.relay import RelayGate
from edge.gates.relay_boards import reset_board
from edge.gates.tagged import TaggedGate

REAL_TIME_PRIORITY = 10


def serve_gate(daemon: Connection, config: TaggedConfig | RelayConfig, controller_counts: bool) -> None:
    # The systemd unit permits this. Without it the gate works, but competes with inference for a core.
    with contextlib.suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(REAL_TIME_PRIORITY))
    if isinstance(config, TaggedConfig):
        TaggedGate(daemon, config, controller_counts).serve()
    else:
        RelayGate(daemon, config).serve()


def release_relays(config: RelayConfig) -> None:
    try:
        with open_port(config) as port:
            reset_board(port, config)
    except PORT_ERRORS as error:
        raise InputError(
            f"{config.port}: the relays were not released ({error}). "
            "Check the cable, and that no daemon is using the port."
        ) from None

"""sd_notify(3)."""

import contextlib
import os
import re
import socket


def notify_systemd(*assignments: str) -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        # systemd has its own remedy for a message that doesn't come.
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
            message = "\n".join(assignment.replace("\n", " ") for assignment in assignments)
            manager.sendto(message.encode(errors="replace"), socket.MSG_DONTWAIT, re.sub("^@", "\0", address))

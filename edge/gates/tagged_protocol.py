"""The tagged gate's frames: `$BODY*hh`, where hh is the XOR of BODY's bytes."""

import re
from functools import reduce
from operator import xor

FRAME_PATTERN = re.compile(rb"\$([A-Z,0-9]{1,40})\*([0-9A-F]{2})\r?\n")
MAX_FRAME_BYTES = 46


def encode_frame(body: str) -> bytes:
    return f"${body}*{reduce(xor, body.encode()):02X}\r\n".encode()


class FrameDecoder:
    """Extracts the complete frames with a valid checksum from a noisy byte stream."""

    def __init__(self) -> None:
        self._remainder = b""

    def feed(self, data: bytes) -> list[str]:
        """Return the bodies of the frames that `data` completes."""
        lines, newline, remainder = (self._remainder + data).rpartition(b"\n")
        self._remainder = remainder[-MAX_FRAME_BYTES:]
        frames = FRAME_PATTERN.findall(lines + newline)
        return [body.decode() for body, checksum in frames if reduce(xor, body) == int(checksum, 16)]

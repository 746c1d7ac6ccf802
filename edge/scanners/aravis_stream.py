"""An Aravis stream's buffers, each with the time at which its frame was complete."""

import ctypes
import queue
import threading
import time
from dataclasses import dataclass

from edge.scanners.bindings.libaravis import STATUS_SUCCESS, call_checked, load_aravis

POLL_TIMEOUT_US = 20_000
# Aravis discards a GigE frame after `frame-retention` without a packet, as when the belt stops under an
# encoder. The maximum is 71 minutes.
MAX_RETENTION_US = 2**32 - 1
# Aravis's default, which is long enough for a resent packet.
RESEND_RETENTION_US = 100_000
# The kernel caps it at net.core.rmem_max, which systemd/60-sheetgate.conf raises to this value.
SOCKET_BUFFER_BYTES = 32 << 20


@dataclass(frozen=True)
class Frame:
    buffer: int
    is_complete: bool
    ended_s: float


class AravisStream:
    """A thread pops and timestamps each buffer, because Aravis's own timestamp is the frame's first packet's.

    A stream callback would block Aravis's receiving thread on the GIL, and asynchronous USB streams of
    0.8.26 never report BUFFER_DONE.
    """

    def __init__(self, camera: int, buffer_count: int) -> None:
        arv = self._arv = load_aravis()
        buffer_bytes = call_checked(arv.arv_camera_get_payload, camera)
        self._stream = call_checked(arv.arv_camera_create_stream, camera, None, None)
        self._is_gige = bool(arv.arv_camera_is_gv_device(camera))
        self._buffer_count = buffer_count
        self._pushed_count = 0
        self._count_lock = threading.Lock()
        self._frames: queue.SimpleQueue[Frame] = queue.SimpleQueue()
        self._ended_s = time.monotonic()
        self._duration_s = 0.0
        if self._is_gige:
            self._set_property(b"socket-buffer-size", SOCKET_BUFFER_BYTES)
            self._set_property(b"frame-retention", MAX_RETENTION_US)
        for _ in range(buffer_count):
            self.push_buffer(arv.arv_buffer_new_allocate(buffer_bytes))
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._receive_frames, name="aravis-frames", daemon=True)
        self._thread.start()

    def pop_frame(self, timeout_s: float) -> Frame | None:
        """The caller returns the frame's buffer with `push_buffer`."""
        try:
            return self._frames.get(timeout=timeout_s)
        except queue.Empty:
            return None

    def push_buffer(self, buffer: int) -> None:
        with self._count_lock:
            self._arv.arv_stream_push_buffer(self._stream, buffer)
            self._pushed_count += 1

    def close(self) -> None:
        self._closing.set()
        self._thread.join()
        # The stream frees only the buffers that are in its queues.
        while frame := self.pop_frame(0):
            self.push_buffer(frame.buffer)
        self._arv.g_object_unref(self._stream)

    def _receive_frames(self) -> None:
        is_blocked = False
        while not self._closing.is_set():
            buffers = self._pop_buffers()
            self._enqueue_frames(buffers, time.monotonic())
            # Frames are delivered in order, so one that lost packets blocks the later ones until it expires.
            if self._is_gige and is_blocked != (not buffers and self._count_filling_buffers() > 1):
                is_blocked = not is_blocked
                self._set_property(
                    b"frame-retention", RESEND_RETENTION_US if is_blocked else MAX_RETENTION_US
                )

    def _pop_buffers(self) -> list[int]:
        """Wait up to POLL_TIMEOUT_US for one buffer, and return it with any backlog."""
        buffers: list[int] = []
        while len(buffers) < self._buffer_count and (
            buffer := self._arv.arv_stream_timeout_pop_buffer(self._stream, 0 if buffers else POLL_TIMEOUT_US)
        ):
            buffers.append(buffer)
        with self._count_lock:
            self._pushed_count -= len(buffers)
        return buffers

    def _enqueue_frames(self, buffers: list[int], popped_s: float) -> None:
        # Aravis's timestamps are wall-clock times.
        offset_s = time.monotonic() - time.time()
        leaders_s = [self._arv.arv_buffer_get_system_timestamp(buffer) / 1e9 + offset_s for buffer in buffers]
        for index, (buffer, leader_s) in enumerate(zip(buffers, leaders_s, strict=True)):
            # In a backlog, a frame ended before the next began. A buffer that lost its leader packet keeps
            # the timestamp of its previous frame.
            ended_s = min([popped_s, *(next_s for next_s in leaders_s[index + 1 :] if next_s > leader_s)])
            is_complete = self._arv.arv_buffer_get_status(buffer) == STATUS_SUCCESS
            if is_complete:
                self._duration_s = max(0.0, ended_s - leader_s)
            elif leader_s > self._ended_s - self._duration_s:
                # It was held until the next frame began, which may have been much later.
                ended_s = min(ended_s, leader_s + self._duration_s)
            self._ended_s = max(self._ended_s, ended_s)
            self._frames.put(Frame(buffer, is_complete, self._ended_s))

    def _count_filling_buffers(self) -> int:
        input_count, output_count = ctypes.c_int(), ctypes.c_int()
        with self._count_lock:
            self._arv.arv_stream_get_n_buffers(self._stream, input_count, output_count)
            return self._pushed_count - input_count.value - output_count.value

    def _set_property(self, name: bytes, value: int) -> None:
        self._arv.g_object_set(self._stream, name, ctypes.c_uint(value), None)

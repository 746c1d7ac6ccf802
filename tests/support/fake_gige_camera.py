"""A GigE Vision camera on a loopback address, whose stream packets the test sends one by one.

Its registers are those of Aravis's fake camera. Aravis's own GigE fake can't pause within a frame.
"""

import ctypes
import os
import socket
import struct
import threading
from ctypes import c_char_p, c_int, c_uint32, c_void_p

from edge.scanners.bindings import libaravis
from edge.scanners.bindings.library_loader import load_shared_library

CONTROL_PORT = 3956
READ_REGISTER, WRITE_REGISTER, READ_MEMORY, WRITE_MEMORY = 0x80, 0x82, 0x84, 0x86
CAPABILITY_REGISTER, STREAM_PORT_REGISTER, PACKET_SIZE_REGISTER = 0x934, 0xD00, 0xD04
PACKET_RESEND_CAPABILITY = 1 << 2
LEADER, TRAILER, PAYLOAD = 1, 2, 3
IMAGE_PAYLOAD, MONO8 = 1, 0x01080001
# IP, UDP and GVSP headers.
HEADER_BYTES = 36
PACKET_SOCKET_DISABLED, PACKET_SIZE_ADJUSTMENT_NEVER = 1, 0
SIGNATURES = {
    "arv_fake_camera_new": (c_void_p, c_char_p),
    "arv_fake_camera_read_memory": (c_int, c_void_p, c_uint32, c_uint32, c_void_p),
    "arv_fake_camera_write_memory": (c_int, c_void_p, c_uint32, c_uint32, c_void_p),
    "arv_gv_device_new": (c_void_p, c_void_p, c_void_p, libaravis.ERROR),
    "arv_camera_new_with_device": (c_void_p, c_void_p, libaravis.ERROR),
    "arv_gv_device_set_stream_options": (None, c_void_p, c_int),
    "arv_gv_device_set_packet_size_adjustment": (None, c_void_p, c_int),
    "g_inet_address_new_from_string": (c_void_p, c_char_p),
    "g_object_unref": (None, c_void_p),
}


class GigeCamera:
    def __init__(self, width_px, supports_resend):
        self._arv = load_shared_library("libaravis-0.8.so.0", "libaravis-0.8-0", SIGNATURES)
        self._registers = self._arv.arv_fake_camera_new(b"T1")
        # One line in each packet.
        self._write_memory(PACKET_SIZE_REGISTER, struct.pack(">I", width_px + HEADER_BYTES))
        self._write_memory(CAPABILITY_REGISTER, struct.pack(">I", PACKET_RESEND_CAPABILITY * supports_resend))
        # The control port is fixed, so each test process takes its own address.
        self._address = socket.inet_ntoa(struct.pack(">I", 127 << 24 | 1 << 23 | os.getpid()))
        self._socket = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
        self._socket.bind((self._address, CONTROL_PORT))
        self._thread = threading.Thread(target=self._serve_commands, daemon=True)
        self._thread.start()

    def create_arv_camera(self, name, error):
        """Replaces `arv_camera_new`, whose discovery broadcasts on every interface."""
        arv = self._arv
        addresses = [arv.g_inet_address_new_from_string(ip.encode()) for ip in ("127.0.0.1", self._address)]
        device = libaravis.call_checked(arv.arv_gv_device_new, *addresses)
        # As under the unit, which lacks CAP_NET_RAW.
        arv.arv_gv_device_set_stream_options(device, PACKET_SOCKET_DISABLED)
        arv.arv_gv_device_set_packet_size_adjustment(device, PACKET_SIZE_ADJUSTMENT_NEVER)
        camera = libaravis.call_checked(arv.arv_camera_new_with_device, device)
        for instance in (device, *addresses):
            arv.g_object_unref(instance)
        return camera

    @staticmethod
    def encode_frame(frame_id, lines):
        """The leader, a packet for each line, and the trailer."""
        height, width = lines.shape[:2]
        bodies = [
            (LEADER, struct.pack(">HHQIIIIIHH", 0, IMAGE_PAYLOAD, 0, MONO8, width, height, 0, 0, 0, 0)),
            *((PAYLOAD, line.tobytes()) for line in lines),
            (TRAILER, struct.pack(">II", IMAGE_PAYLOAD, height)),
        ]
        return [
            struct.pack(">HHI", 0, frame_id, kind << 24 | index) + body
            for index, (kind, body) in enumerate(bodies)
        ]

    def get_stream_port(self):
        return int.from_bytes(self._read_memory(STREAM_PORT_REGISTER, 4), "big")

    def send_packets(self, packets):
        for packet in packets:
            self._socket.sendto(packet, ("127.0.0.1", self.get_stream_port()))

    def close(self):
        self._socket.sendto(b"", self._socket.getsockname())
        self._thread.join()
        self._socket.close()
        self._arv.g_object_unref(self._registers)

    def _serve_commands(self):
        while True:
            packet, sender = self._socket.recvfrom(2048)
            if not packet:
                return
            command, _, request_id, address = struct.unpack_from(">2xHHHI", packet)
            if command == READ_REGISTER:
                reply = self._read_memory(address, 4)
            elif command == READ_MEMORY:
                reply = packet[8:12] + self._read_memory(address, int.from_bytes(packet[14:16], "big"))
            elif command in (WRITE_REGISTER, WRITE_MEMORY):
                self._write_memory(address, packet[12:])
                reply = struct.pack(">I", 1)
            else:
                # A resend request, which the test answers or not.
                continue
            self._socket.sendto(struct.pack(">HHHH", 0, command + 1, len(reply), request_id) + reply, sender)

    def _read_memory(self, address, size):
        data = ctypes.create_string_buffer(size)
        self._arv.arv_fake_camera_read_memory(self._registers, address, size, data)
        return data.raw

    def _write_memory(self, address, data):
        self._arv.arv_fake_camera_write_memory(self._registers, address, len(data), data)

"""The local side of a forwarded port."""

import socket
import struct

CHUNK_BYTES = 64 << 10
MAX_QUEUED = 4
"""How many chunks may wait to be sent on one connection."""
MAX_CONNECTIONS = 256
"""Any more wait in the listener's backlog, instead of being refused by the sandbox."""


def listen(port: int) -> socket.socket:
    listener = socket.create_server(("127.0.0.1", port), backlog=MAX_CONNECTIONS)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def reset_on_close(connection: socket.socket, reset: bool) -> None:
    """A reset keeps the peer from taking a broken stream for a complete one."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", reset, 0))

"""Runs in a sandbox for forward.rs: a small server on each of several loopback ports."""

import base64
import hashlib
import socket
import struct
import threading

PAGE = b"""<p id=reply></p><script>
const socket = new WebSocket(`ws://${location.host}/socket`);
socket.onopen = () => socket.send("hello");
socket.onmessage = event => reply.textContent = event.data;
</script>"""
WEBSOCKET_GUID = b"258EAFA5-E914-47DA-95CA-C5AB0DC85B11"


def echo(peer):
    while data := peer.recv(1 << 16):
        peer.sendall(data)


def repeat(peer):
    """Reads to the end, and then sends that 1,024 times."""
    block = peer.makefile("rb").read()
    for _ in range(1024):
        peer.sendall(block)


def listen_after_closing(peer):
    peer.shutdown(socket.SHUT_WR)
    try:
        heard = peer.makefile("rb").read()
    except ConnectionResetError:
        heard = b"a reset"
    with open("heard", "ab") as file:
        file.write(heard + b"\n")


def reset(peer):
    peer.recv(1)
    peer.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


def web(peer):
    request = peer.makefile("rb")
    lines = iter(lambda: request.readline().strip(), b"")
    key = dict(line.partition(b": ")[::2] for line in lines).get(b"Sec-WebSocket-Key")
    if not key:
        return peer.sendall(
            b"HTTP/1.0 200 OK\r\nContent-Type: text/html\r\n\r\n" + PAGE
        )
    accept = base64.b64encode(hashlib.sha1(key + WEBSOCKET_GUID).digest())
    upgrade = b"HTTP/1.1 101 OK\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n"
    peer.sendall(upgrade + b"Sec-WebSocket-Accept: " + accept + b"\r\n\r\n")
    length, mask = request.read(2)[1] & 127, request.read(4)
    text = bytes(byte ^ mask[i % 4] for i, byte in enumerate(request.read(length)))
    reply = text + b" from the " + socket.gethostname().encode()
    peer.sendall(bytes([0x81, len(reply)]) + reply)
    request.read(1)


def serve(listener, handle):
    def run(peer):
        with peer:
            handle(peer)

    while True:
        threading.Thread(target=run, args=[listener.accept()[0]]).start()


def start(host, port, handle):
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, port), family=family, backlog=256)
    threading.Thread(target=serve, args=[listener, handle]).start()


start("127.0.0.1", 7001, echo)
start("127.0.0.1", 7002, repeat)
start("127.0.0.2", 7003, listen_after_closing)
start("0.0.0.0", 7004, reset)
start("127.0.0.1", 7005, web)
try:
    start("::1", 7006, echo)
except OSError:
    start("127.0.0.1", 7006, echo)  # The engine gives containers no IPv6.

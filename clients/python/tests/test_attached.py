"""Terminals and forwarded ports."""

import os
import socket
import time

import pytest

import berth

ECHO = """
import socketserver
class Echo(socketserver.StreamRequestHandler):
    def handle(self):
        self.wfile.write(self.rfile.read())
socketserver.ThreadingTCPServer(("127.0.0.1", 7001), Echo).serve_forever()
"""


def test_a_terminal_goes_on_through_a_restart(session, restart):
    terminal = session.terminal(name="work", rows=30)
    terminal.resize(31, 99)
    terminal.write("stty size\r")
    terminal.read_until("31 99")
    restart("orchestrator")
    terminal.write("echo count $((n += 1))\r")
    assert b"31 99" not in terminal.read_until("count 1")
    terminal.detach()
    assert terminal.read() == b""
    assert [it.terminal_id for it in session.terminals()] == ["work"]

    terminal = session.terminal(name="work")
    terminal.write("exit $((n + 2))\r")
    assert b"31 99" in b"".join(iter(terminal.read, b""))
    assert terminal.exit_code == 3

    terminal = session.terminal("read -r line; echo $line >typed; cat")
    terminal.write("kept\r")
    terminal.flush()
    terminal.detach()
    assert session.exec("until [ -s typed ]; do sleep 0.01; done; cat typed").stdout == "kept\n"

    terminal = session.terminal("cat")
    session.close_terminal(terminal.name)
    with pytest.raises(EOFError):
        terminal.read_until("never")


def test_a_port_is_reached_directly_and_through_a_local_one(session):
    session.write("echo.py", ECHO)
    session.exec("setsid python3 echo.py >/dev/null 2>&1 &")
    deadline = time.monotonic() + 60
    while [it.port for it in session.ports()] != [7001]:
        assert time.monotonic() < deadline
        time.sleep(0.02)
    with pytest.raises(berth.Error) as refusal:
        session.connect(7002)
    assert refusal.value.reason == "PORT_CLOSED"

    data = os.urandom(5 << 20)
    connection = session.connect(7001)
    connection.send(data)
    connection.close_write()
    assert b"".join(iter(connection.receive, b"")) == data
    connection.wait_closed()

    forwarder = session.forward(7001)
    address = ("127.0.0.1", forwarder.port)
    with socket.create_connection(address, 60) as idle, socket.create_connection(address, 60) as it:
        it.sendall(data)
        it.shutdown(socket.SHUT_WR)
        assert it.makefile("rb").read() == data
        forwarder.close()
        with pytest.raises(ConnectionResetError):
            idle.recv(1)
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(address)

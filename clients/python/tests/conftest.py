"""These tests need running servers. `tests/run clients` starts them and then runs pytest.

Each test runs twice: on the blocking client, and on `berth.aio` made to look like it.
"""

import asyncio
import inspect
import os
import socket
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

import berth
import berth.aio
from berth import v1

TIMEOUT = 120
ASYNCIO_MODULES = ("berth.aio", "berth._on_asyncio")


class Awaited:
    """Wraps a `berth.aio` object, running its coroutines to completion on another thread's loop."""

    def __init__(self, loop, target):
        self._loop, self._target = loop, target

    def __getattr__(self, name):
        value = getattr(self._target, name)
        if not inspect.ismethod(value):
            return resolve(self._loop, value)
        return lambda *arguments, **options: resolve(self._loop, value(*arguments, **options))


def resolve(loop, value):
    async def wait():
        return await value

    if inspect.isawaitable(value):
        value = asyncio.run_coroutine_threadsafe(wait(), loop).result(TIMEOUT)
    if inspect.isasyncgen(value):
        return iter(lambda: resolve(loop, anext(value, None)), None)
    return Awaited(loop, value) if type(value).__module__.startswith(ASYNCIO_MODULES) else value


@pytest.fixture(scope="session")
def loop():
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


@pytest.fixture(params=["blocking", "asyncio"])
def connect(request, loop):
    opened = []

    def connect(name, *arguments, **options):
        async def in_loop():
            return getattr(berth.aio, name)(*arguments, **options)

        if request.param == "blocking":
            opened.append(getattr(berth, name)(*arguments, **options))
        else:
            opened.append(resolve(loop, in_loop()))
        return opened[-1]

    yield connect
    for connection in opened:
        connection.close()


@pytest.fixture
def client(connect):
    return connect("Client")


@pytest.fixture
def session(client):
    session = client.create_session()
    yield session
    session.delete()


@pytest.fixture
def session_of(client):
    """Makes a session of a new agent with these fields."""
    sessions = []

    def session_of(vaults=(), user_id="", **fields):
        agent = client.save_agent(v1.Agent(agent_id=uuid.uuid4().hex, **fields))
        sessions.append(client.create_session(agent=agent.agent_id, vaults=vaults, user_id=user_id))
        return sessions[-1]

    yield session_of
    for session in sessions:
        session.delete()


@pytest.fixture
def sandboxes(connect):
    return connect("Sandboxes")


@pytest.fixture
def sandbox(sandboxes):
    sandbox = sandboxes.create()
    yield sandbox
    sandbox.delete()


@pytest.fixture
def restart():
    """Kills a server and starts it again. A sandbox service can lose its containers in between."""

    def restart(what):
        with socket.socket(socket.AF_UNIX) as control:
            control.connect(os.environ["TEST_CONTROL_SOCKET"])
            control.sendall(f"{what}\n".encode())
            assert control.recv(1), "the harness hung up"

    return restart


@pytest.fixture
def in_background():
    pool = ThreadPoolExecutor()
    yield pool.submit
    pool.shutdown(wait=False)


class Gate:
    """A command that prints, records that it ran, and blocks until the test releases it."""

    command = "echo before; echo ran >>runs; until [ -e open ]; do sleep 0.02; done; echo after"

    def __init__(self, files):
        self._files = files

    def wait_until_reached(self):
        deadline = time.monotonic() + TIMEOUT
        while not self.runs():
            assert time.monotonic() < deadline
            time.sleep(0.02)

    def open(self):
        self._files.write("open", "")

    def runs(self):
        try:
            return self._files.read("runs").count(b"ran")
        except berth.Error as error:
            assert error.code.name == "NOT_FOUND"
            return 0


@pytest.fixture
def gate_in():
    return Gate

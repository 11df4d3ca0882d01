"""What `berth.aio` needs in order to stream both ways. `_on_threads` has the same for threads."""

import asyncio
import socket
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Generic, Protocol, Self, TypeVar

from ._endpoint import log
from ._error import Error
from ._sockets import CHUNK_BYTES, MAX_CONNECTIONS, MAX_QUEUED, listen, reset_on_close

Message = TypeVar("Message")


class Outbox(Generic[Message]):
    """A call's requests. They end once it is closed and empty."""

    def __init__(self, first: Message) -> None:
        self._queue = deque([first])
        self._changed = asyncio.Event()
        self.is_closed = False

    def add(self, message: Message) -> None:
        self._queue.append(message)
        self._changed.set()

    def close(self) -> None:
        self.is_closed = True
        self._changed.set()

    async def drain(self) -> None:
        await self._until(lambda: len(self._queue) < MAX_QUEUED or self.is_closed)

    async def messages(self) -> AsyncIterator[Message]:
        while True:
            await self._until(lambda: bool(self._queue) or self.is_closed)
            if not self._queue:
                return
            self._changed.set()
            yield self._queue.popleft()

    async def _until(self, is_true: Callable[[], bool]) -> None:
        while not is_true():
            self._changed.clear()
            await self._changed.wait()


class Remote(Protocol):
    async def send(self, data: bytes) -> None: ...
    async def receive(self) -> bytes: ...
    async def close_write(self) -> None: ...
    async def wait_closed(self) -> None: ...
    async def close(self) -> None: ...


class Forwarder:
    """Listens on `127.0.0.1`, and carries each connection to a port in a sandbox."""

    def __init__(self, port: int, connect: Callable[[], Awaitable[Remote]]) -> None:
        listener = listen(port)
        listener.setblocking(False)
        self.port: int = listener.getsockname()[1]
        self._connect = connect
        self._free = asyncio.Semaphore(MAX_CONNECTIONS)
        self._task = asyncio.create_task(self._accept(listener))
        self._task.add_done_callback(lambda _: listener.close())

    async def close(self) -> None:
        """Stops listening, and resets the connections that are open."""
        self._task.cancel()
        await asyncio.wait([self._task])

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _accept(self, listener: socket.socket) -> None:
        async with asyncio.TaskGroup() as connections:
            while await self._free.acquire():
                try:
                    local, _ = await asyncio.get_running_loop().sock_accept(listener)
                except OSError as error:
                    log.warning("cannot accept a connection: %s", error)
                    self._free.release()
                    await asyncio.sleep(0.2)
                else:
                    connections.create_task(self._serve(local))

    async def _serve(self, local: socket.socket) -> None:
        try:
            reset_on_close(local, True)
            await copy(local, await self._connect())
            reset_on_close(local, False)
        except* (Error, OSError) as errors:
            log.info("a forwarded connection failed: %s", errors.exceptions[0])
        finally:
            local.close()
            self._free.release()


async def copy(local: socket.socket, remote: Remote) -> None:
    loop = asyncio.get_running_loop()

    async def upload() -> None:
        while data := await loop.sock_recv(local, CHUNK_BYTES):
            try:
                await remote.send(data)
            except BrokenPipeError:
                return  # What was received before the end is still to be delivered.
        await remote.close_write()

    try:
        async with asyncio.TaskGroup() as directions:
            directions.create_task(upload())
            while data := await remote.receive():
                await loop.sock_sendall(local, data)
            local.shutdown(socket.SHUT_WR)
            await remote.wait_closed()
    finally:
        await remote.close()

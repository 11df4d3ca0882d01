"""What the blocking client needs in order to stream both ways. `_on_asyncio` has the same."""

import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Generic, Protocol, Self, TypeVar

from ._endpoint import log
from ._error import Error
from ._sockets import CHUNK_BYTES, MAX_CONNECTIONS, MAX_QUEUED, listen, reset_on_close

Message = TypeVar("Message")


class Outbox(Generic[Message]):
    """A call's requests. They end once it is closed and empty."""

    def __init__(self, first: Message) -> None:
        self._queue = deque([first])
        self._changed = threading.Condition()
        self.is_closed = False

    def add(self, message: Message) -> None:
        with self._changed:
            self._queue.append(message)
            self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self.is_closed = True
            self._changed.notify_all()

    def drain(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: len(self._queue) < MAX_QUEUED or self.is_closed)

    def messages(self) -> Iterator[Message]:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._queue or self.is_closed)
                if not self._queue:
                    return
                message = self._queue.popleft()
                self._changed.notify_all()
            yield message


class Remote(Protocol):
    def send(self, data: bytes) -> None: ...
    def receive(self) -> bytes: ...
    def close_write(self) -> None: ...
    def wait_closed(self) -> None: ...
    def close(self) -> None: ...


class Forwarder:
    """Listens on `127.0.0.1`, and carries each connection to a port in a sandbox."""

    def __init__(self, port: int, connect: Callable[[], Remote]) -> None:
        self._listener = listen(port)
        self.port: int = self._listener.getsockname()[1]
        self._connect = connect
        self._free = threading.Semaphore(MAX_CONNECTIONS)
        self._open: set[Remote] = set()
        self._is_closed = False
        self._acceptor = threading.Thread(target=self._accept, daemon=True)
        self._acceptor.start()

    def close(self) -> None:
        """Stops listening, and resets the connections that are open."""
        if self._is_closed:
            return
        self._is_closed = True
        self._free.release()
        # Closing a socket does not wake a thread that is accepting on it.
        with suppress(OSError):
            socket.create_connection(("127.0.0.1", self.port), timeout=1).close()
        self._acceptor.join()
        self._listener.close()
        for remote in list(self._open):
            remote.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _accept(self) -> None:
        while self._free.acquire() and not self._is_closed:
            try:
                local, _ = self._listener.accept()
            except OSError as error:
                log.warning("cannot accept a connection: %s", error)
                self._free.release()
                time.sleep(0.2)
            else:
                threading.Thread(target=self._serve, args=[local], daemon=True).start()

    def _serve(self, local: socket.socket) -> None:
        remote = None
        try:
            reset_on_close(local, True)
            if self._is_closed:
                return
            remote = self._connect()
            self._open.add(remote)
            if not self._is_closed:
                copy(local, remote)
                reset_on_close(local, False)
        except (Error, OSError) as error:
            log.info("a forwarded connection failed: %s", error)
        finally:
            if remote:
                remote.close()
                self._open.discard(remote)
            local.close()
            self._free.release()


def copy(local: socket.socket, remote: Remote) -> None:
    def upload() -> None:
        try:
            while data := local.recv(CHUNK_BYTES):
                remote.send(data)
            remote.close_write()
        except BrokenPipeError:
            pass  # What was received before the end is still to be delivered.
        except OSError:
            remote.close()

    uploader = threading.Thread(target=upload, daemon=True)
    uploader.start()
    try:
        while data := remote.receive():
            local.sendall(data)
        local.shutdown(socket.SHUT_WR)
        remote.wait_closed()
    finally:
        remote.close()
        with suppress(OSError):
            local.shutdown(socket.SHUT_RD)
        uploader.join()

"""The TCP ports in a session's sandbox."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Self

import grpc

from .. import v1
from .._error import translate
from .._on_asyncio import Forwarder, Outbox
from .._sockets import CHUNK_BYTES
from ..sandbox.v1 import ListeningPort

if TYPE_CHECKING:
    from ._client import Client


class Ports:
    id: str
    _client: Client

    async def ports(self) -> list[ListeningPort]:
        """The TCP ports that programs in the sandbox listen on. It does not start the sandbox."""
        request = v1.ListPortsRequest(session_id=self.id)
        pages = self._client._pages(self._client.workspace_service.ListPorts, request)
        return [port async for page in pages for port in page.ports]

    async def connect(self, port: int) -> PortConnection:
        """Opens one TCP connection to a port in the sandbox."""
        budget = self._client._retry_budget()
        while True:
            connection = PortConnection(self._client, self.id, port)
            try:
                await anext(connection._responses)
                return connection
            except grpc.RpcError as failure:
                await self._client._back_off(failure, budget)
            except BaseException:
                await connection.close()
                raise

    async def forward(self, remote: int, local: int = 0) -> Forwarder:
        """Carries connections from a port on `127.0.0.1` to `remote`, until it is closed.

        By default a free port is chosen, which is the result's `port`.
        """
        if not 0 < remote < 65536:
            raise ValueError(f"remote is {remote}; use 1 to 65535")
        # Finds a wrong session or key now, rather than at the first connection.
        await self.ports()
        return Forwarder(local, lambda: self.connect(remote))


class PortConnection:
    """A TCP connection to a port in a sandbox. One task may send while another receives."""

    def __init__(self, client: Client, session_id: str, port: int) -> None:
        outbox = self._outbox = Outbox(v1.ForwardPortRequest(session_id=session_id, port=port))
        method = client.workspace_service.ForwardPort
        call: Any  # The blocking stub's type lacks `add_done_callback`.
        self._call = call = method(outbox.messages(), metadata=client._metadata)
        call.add_done_callback(lambda _: outbox.close())
        self._responses = aiter(call)
        self._has_ended = False

    async def send(self, data: bytes) -> None:
        """Waits while the program is not reading."""
        for start in range(0, len(data), CHUNK_BYTES):
            await self._outbox.drain()
            if self._outbox.is_closed:
                raise BrokenPipeError("the connection is closed for writing")
            self._outbox.add(v1.ForwardPortRequest(data=data[start : start + CHUNK_BYTES]))

    async def close_write(self) -> None:
        """Tells the program that no more follows. It can still answer."""
        if not self._outbox.is_closed:
            self._outbox.add(v1.ForwardPortRequest(end=True))
        self._outbox.close()

    async def receive(self) -> bytes:
        """The next bytes, or none once the program has closed its side."""
        while not self._has_ended:
            response = await self._next()
            self._has_ended = response is None or response.end
            if response is not None and response.data:
                return response.data
        return b""

    async def wait_closed(self) -> None:
        """Waits until both sides have closed, and all that was sent is delivered."""
        while await self._next() is not None:
            pass

    async def close(self) -> None:
        """Resets the connection, unless both sides have closed it."""
        self._call.cancel()
        self._outbox.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _next(self) -> v1.ForwardPortResponse | None:
        try:
            response: v1.ForwardPortResponse | None = await anext(self._responses, None)
        except grpc.RpcError as failure:
            raise translate(failure) from None
        return response

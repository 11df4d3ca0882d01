"""Terminals in a session's sandbox."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING, Any, Self

import grpc

from .. import v1
from .._endpoint import RetryBudget, log
from .._error import Error
from .._on_asyncio import Outbox
from .._values import encoded, new_id
from ..sandbox.v1 import Terminal as TerminalInfo
from ..sandbox.v1 import TerminalSize

if TYPE_CHECKING:
    from ._client import Client

MAX_UNACKNOWLEDGED_BYTES = 8 << 20


class Terminals:
    id: str
    _client: Client

    async def terminal(
        self, command: str = "", *, name: str = "", rows: int = 24, columns: int = 80
    ) -> Terminal:
        """Attaches to the terminal `name`, or starts it with `command` or an interactive shell."""
        request = v1.AttachTerminalRequest(
            session_id=self.id,
            terminal_id=name or new_id(),
            command=command,
            size=TerminalSize(rows=rows, columns=columns),
            writer_id=new_id(),
        )
        terminal = Terminal(self._client, request)
        # A command that may have started is not sent again.
        await terminal._receive(RetryBudget(0) if command else self._client._retry_budget())
        return terminal

    async def terminals(self) -> list[TerminalInfo]:
        """The terminals that are running. It does not start the sandbox."""
        request = v1.ListTerminalsRequest(session_id=self.id)
        pages = self._client._pages(self._client.workspace_service.ListTerminals, request)
        return [terminal async for page in pages for terminal in page.terminals]

    async def close_terminal(self, name: str) -> None:
        """Kills a terminal's program, and everything that was started from it."""
        request = v1.CloseTerminalRequest(session_id=self.id, terminal_id=name)
        await self._client._delete(self._client.workspace_service.CloseTerminal, request)


class Terminal:
    """An attached terminal. One task may write while another reads.

    Reading reattaches after an outage, with no output repeated and no input typed twice.
    """

    def __init__(self, client: Client, request: v1.AttachTerminalRequest) -> None:
        self.name = request.terminal_id
        self.exit_code: int | None = None
        """Set once `read` has reached the end of the output."""
        self._client = client
        # The first message of the next call, with the input that has not been acknowledged.
        self._request = request
        self._lock = threading.Lock()
        self._outbox: Outbox[v1.AttachTerminalRequest] | None = None
        self._call: Any = None
        self._is_detached = False
        self._unread = bytearray()

    async def write(self, keys: str | bytes) -> None:
        """Types into the terminal. Enter is `\\r`, and Ctrl-C is `\\x03`."""
        data = encoded(keys)
        with self._lock:
            waiting = len(self._request.input)
            if waiting + len(data) > MAX_UNACKNOWLEDGED_BYTES:
                raise BufferError("over 8 MiB of input would be waiting; read the output first")
            offset = self._request.input_offset + waiting
            self._request.input += data
            self._send(v1.AttachTerminalRequest(input=data, input_offset=offset))

    async def resize(self, rows: int, columns: int) -> None:
        size = TerminalSize(rows=rows, columns=columns)
        with self._lock:
            self._request.size.CopyFrom(size)
            self._send(v1.AttachTerminalRequest(size=size))

    async def read(self) -> bytes:
        """The next output, or none once the program has ended or this has detached."""
        if data := bytes(self._unread):
            self._unread.clear()
            return data
        while self.exit_code is None and not self._is_detached:
            try:
                if data := await self._receive(self._client._retry_budget()):
                    return data
            except Error:
                if not self._is_detached:
                    raise
        return b""

    async def read_until(self, text: str | bytes) -> bytes:
        """Reads until `text` appears, and returns all of that. Raises `EOFError` at the end."""
        output, wanted = bytearray(), encoded(text)
        while data := await self.read():
            output += data
            if wanted in output[-len(data) - len(wanted) :]:
                return bytes(output)
        raise EOFError(f"the terminal ended with no {text!r}, after {bytes(output[-200:])!r}")

    async def flush(self) -> None:
        """Waits until all input has arrived. No other task may be reading."""
        while self._request.input and self.exit_code is None and not self._is_detached:
            self._unread += await self._receive(self._client._retry_budget())

    async def detach(self) -> None:
        """Leaves the terminal running. Input that `flush` has not waited for may be dropped."""
        self._is_detached = True
        self._disconnect()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, error_type: object, *_: object) -> None:
        try:
            if error_type is None:
                await self.flush()
        finally:
            await self.detach()

    def _send(self, request: v1.AttachTerminalRequest) -> None:
        if self._is_detached or self.exit_code is not None:
            raise BrokenPipeError(f"the terminal {self.name} has ended or is detached")
        if self._outbox:
            self._outbox.add(request)

    def _connect(self) -> None:
        with self._lock:
            first = v1.AttachTerminalRequest()
            first.CopyFrom(self._request)
            self._outbox = Outbox(first)
            method = self._client.workspace_service.AttachTerminal
            self._call = method(self._outbox.messages(), metadata=self._client._metadata)
            self._responses = aiter(self._call)

    def _disconnect(self) -> None:
        with self._lock:
            if self._outbox:
                self._call.cancel()
                self._outbox.close()
                self._outbox = None

    async def _receive(self, budget: RetryBudget) -> bytes:
        """Takes one update, and returns its output."""
        while not self._is_detached:
            if not self._outbox:
                self._connect()
            try:
                return self._apply(await anext(self._responses))
            except grpc.RpcError as failure:
                self._disconnect()
                await self._client._back_off(failure, budget)
            except BaseException:
                # Cancelling a read cancels the call, so the next read makes another.
                self._disconnect()
                raise
        return b""

    def _apply(self, update: v1.AttachTerminalResponse) -> bytes:
        request = self._request
        with self._lock:
            if update.HasField("attached"):
                request.run_id = update.attached.run_id
            elif update.HasField("input_offset"):
                request.input = request.input[update.input_offset - request.input_offset :]
                request.input_offset = update.input_offset
            elif update.HasField("output"):
                if missed := update.output.offset - request.output_offset:
                    log.warning("%d bytes of the terminal's output are no longer kept", missed)
                request.output_offset = update.output.offset + len(update.output.data)
        if update.HasField("exit_code"):
            self.exit_code = update.exit_code
            self._disconnect()
        return update.output.data

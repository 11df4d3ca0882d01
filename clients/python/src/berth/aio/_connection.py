"""Calls and streams that outlast a restart of their server."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from typing import BinaryIO, Protocol, Self, TypeVar

import grpc

from .._endpoint import CHANNEL_OPTIONS, Options, Patience, log, target
from .._error import Error


class PageRequest(Protocol):
    page_token: str


class PageResponse(Protocol):
    next_page_token: str


class WithData(Protocol):
    data: bytes


Piece = TypeVar("Piece", bound=WithData)
Request = TypeVar("Request")
Response = TypeVar("Response")
Query = TypeVar("Query", bound=PageRequest)
Page = TypeVar("Page", bound=PageResponse)


class Connection:
    def __init__(
        self, url: str, token: str | None, headers: Mapping[str, str], options: Options
    ) -> None:
        address, credentials = target(url, options)
        self._reconnect_timeout = options.get("reconnect_timeout", 120)
        bearer = {"authorization": f"Bearer {token.strip()}"} if token else {}
        self._metadata = tuple({**headers, **bearer}.items())
        self._channel = (
            grpc.aio.secure_channel(address, credentials, CHANNEL_OPTIONS)
            if credentials
            else grpc.aio.insecure_channel(address, CHANNEL_OPTIONS)
        )

    async def close(self) -> None:
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def call(
        self, method: grpc.aio.UnaryUnaryMultiCallable[Request, Response], request: Request
    ) -> Response:
        """Makes any unary call, and repeats it as it is while the server is unavailable."""
        return await self._unary(method, request, self._patience())

    def _patience(self) -> Patience:
        return Patience(self._reconnect_timeout)

    async def _wait_out(self, failure: grpc.RpcError, patience: Patience) -> None:
        await asyncio.sleep(patience.pause_after(failure))

    async def _unary(
        self,
        method: grpc.aio.UnaryUnaryMultiCallable[Request, Response],
        request: Request,
        patience: Patience,
    ) -> Response:
        while True:
            try:
                return await method(request, metadata=self._metadata)
            except grpc.RpcError as failure:
                await self._wait_out(failure, patience)

    async def _delete(
        self, method: grpc.aio.UnaryUnaryMultiCallable[Request, Response], request: Request
    ) -> None:
        """Finding nothing on a retry is success, since an earlier try may have removed it."""
        patience = self._patience()
        try:
            await self._unary(method, request, patience)
        except Error as error:
            if error.code != grpc.StatusCode.NOT_FOUND or not patience.has_retried:
                raise

    async def _pages(
        self, method: grpc.aio.UnaryUnaryMultiCallable[Query, Page], request: Query
    ) -> AsyncIterator[Page]:
        while True:
            page = await self.call(method, request)
            yield page
            if not page.next_page_token:
                return
            request.page_token = page.next_page_token

    async def _stream(
        self,
        method: grpc.aio.UnaryStreamMultiCallable[Request, Response],
        request: Request,
        patience: Patience | None = None,
        when_open: Response | None = None,
    ) -> AsyncIterator[Response]:
        """After an outage, calls again with `request`, whose position the reader keeps current.

        Yields `when_open`, if given, each time that the server has taken the call.
        """
        patience = patience or self._patience()
        while True:
            call = method(request, metadata=self._metadata)
            try:
                # Headers mean that the server took the call, so any earlier outage is over.
                if await call.initial_metadata():
                    patience.renew()
                    if when_open is not None:
                        yield when_open
                async for response in call:
                    yield response
                return
            except grpc.RpcError as failure:
                await self._wait_out(failure, patience)
            finally:
                call.cancel()

    async def _send(
        self,
        method: grpc.aio.StreamUnaryMultiCallable[Request, Response],
        requests: Callable[[], Iterator[Request]],
    ) -> Response:
        patience = self._patience()
        while True:
            try:
                return await method(requests(), metadata=self._metadata)
            except grpc.RpcError as failure:
                await self._wait_out(failure, patience)

    async def _receive(
        self,
        method: grpc.aio.UnaryStreamMultiCallable[Request, Piece],
        request: Request,
        into: BinaryIO,
    ) -> None:
        """After an outage it starts again, since the file may have changed."""
        patience = self._patience()
        while True:
            into.seek(0)
            into.truncate()
            try:
                async for piece in method(request, metadata=self._metadata):
                    into.write(piece.data)
                    for warning in getattr(piece, "warnings", ()):
                        log.warning("%s", warning)
                return
            except grpc.RpcError as failure:
                await self._wait_out(failure, patience)

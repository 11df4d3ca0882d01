"""gRPC calls and streams that retry while the server is unavailable."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from typing import BinaryIO, Protocol, Self, TypeVar

import grpc

from .._endpoint import CHANNEL_OPTIONS, Options, RetryBudget, log, target
from .._error import Error
from ..sandbox.v1 import LEFT_OUT_REASON_TOOL_FILES, LeftOutReason


class PageRequest(Protocol):
    page_token: str


class PageResponse(Protocol):
    next_page_token: str


class HasData(Protocol):
    data: bytes


Chunk = TypeVar("Chunk", bound=HasData)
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
        """Makes any unary call, and retries it unchanged while the server is unavailable."""
        return await self._unary(method, request, self._retry_budget())

    def _retry_budget(self) -> RetryBudget:
        return RetryBudget(self._reconnect_timeout)

    async def _back_off(self, failure: grpc.RpcError, budget: RetryBudget) -> None:
        await asyncio.sleep(budget.delay_after(failure))

    async def _unary(
        self,
        method: grpc.aio.UnaryUnaryMultiCallable[Request, Response],
        request: Request,
        budget: RetryBudget,
    ) -> Response:
        while True:
            try:
                return await method(request, metadata=self._metadata)
            except grpc.RpcError as failure:
                await self._back_off(failure, budget)

    async def _delete(
        self, method: grpc.aio.UnaryUnaryMultiCallable[Request, Response], request: Request
    ) -> None:
        """Treats NOT_FOUND on a retry as success, since an earlier attempt may have deleted it."""
        budget = self._retry_budget()
        try:
            await self._unary(method, request, budget)
        except Error as error:
            if error.code != grpc.StatusCode.NOT_FOUND or not budget.has_retried:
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
        budget: RetryBudget | None = None,
        when_open: Response | None = None,
    ) -> AsyncIterator[Response]:
        """Streams, resending `request` after an outage. The caller updates its resume position.

        Yields `when_open`, if given, each time that the server accepts the call.
        """
        budget = budget or self._retry_budget()
        while True:
            call = method(request, metadata=self._metadata)
            try:
                # Headers mean that the server accepted the call, so any earlier outage is over.
                if await call.initial_metadata():
                    budget.reset()
                    if when_open is not None:
                        yield when_open
                async for response in call:
                    yield response
                return
            except grpc.RpcError as failure:
                await self._back_off(failure, budget)
            finally:
                call.cancel()

    async def _send(
        self,
        method: grpc.aio.StreamUnaryMultiCallable[Request, Response],
        requests: Callable[[], Iterator[Request]],
    ) -> Response:
        budget = self._retry_budget()
        while True:
            try:
                return await method(requests(), metadata=self._metadata)
            except grpc.RpcError as failure:
                await self._back_off(failure, budget)

    async def _receive(
        self,
        method: grpc.aio.UnaryStreamMultiCallable[Request, Chunk],
        request: Request,
        into: BinaryIO,
    ) -> None:
        """Downloads into a file. Restarts after an outage, since the file may have changed."""
        budget = self._retry_budget()
        while True:
            into.seek(0)
            into.truncate()
            try:
                async for chunk in method(request, metadata=self._metadata):
                    into.write(chunk.data)
                    for warning in getattr(chunk, "warnings", ()):
                        log.warning("%s", warning)
                    for left_out in getattr(chunk, "left_out", ()):
                        is_routine = left_out.reason == LEFT_OUT_REASON_TOOL_FILES
                        say = log.info if is_routine else log.warning
                        say("left out %s: %s", left_out.path, LeftOutReason.Name(left_out.reason))
                return
            except grpc.RpcError as failure:
                await self._back_off(failure, budget)

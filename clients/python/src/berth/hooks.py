"""Serves an agent's hooks from plain functions."""

import hmac
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Self, TypeAlias, TypedDict, Unpack, cast

import grpc

from . import v1
from ._options import check
from ._tools import call_blocking
from ._values import Seconds, duration
from .v1.hook_pb2_grpc import HookServiceServicer, add_HookServiceServicer_to_server

__all__ = ["Server", "allow", "ask", "deny"]

Decider: TypeAlias = Callable[[v1.DecideRequest], v1.DecideResponse]
Observer: TypeAlias = Callable[[v1.ObserveRequest], object]

THREADS = 16
SERVER_OPTIONS = [
    ("grpc.max_receive_message_length", 16 << 20),
    # Otherwise a second server on the port would silently get half of the calls.
    ("grpc.so_reuseport", 0),
]
POINT_OF_EVENT = {
    "model_call_finished": "model_call",
    "context_compacted": "compaction",
    "turn_ended": "turn_ended",
}


class Points(TypedDict, total=False):
    input: Decider
    before_tool: Decider
    after_tool: Decider
    completion: Decider
    output: Decider
    summary: Decider
    model_call: Observer
    compaction: Observer
    turn_ended: Observer


def allow(replacement: str | None = None) -> v1.DecideResponse:
    """Allows the action, optionally with new text, a summary, or new arguments as JSON."""
    return v1.DecideResponse(decision=v1.DECISION_ALLOW, replacement=replacement)


def deny(reason: str) -> v1.DecideResponse:
    return v1.DecideResponse(decision=v1.DECISION_DENY, reason=reason)


def ask(reason: str) -> v1.DecideResponse:
    """Requests a person's approval. Valid only in `before_tool`."""
    return v1.DecideResponse(decision=v1.DECISION_ASK, reason=reason)


class Server:
    """Serves hooks on background threads once constructed. An exception counts as a denial."""

    def __init__(
        self, listen: str = "127.0.0.1:0", *, token: str | None = None, **points: Unpack[Points]
    ) -> None:
        """If `token` is set, calls must send it as a bearer token. Port 0 picks a free port."""
        check(points, Points)
        self._points = points
        self._server = grpc.server(ThreadPoolExecutor(THREADS), options=SERVER_OPTIONS)
        add_HookServiceServicer_to_server(Servicer(points, token), self._server)
        self.url = f"http://{listen.rpartition(':')[0]}:{self._server.add_insecure_port(listen)}"
        self._server.start()

    def hook(
        self, name: str, *, tool: str = "", timeout: Seconds | None = None, token_secret: str = ""
    ) -> v1.Hook:
        """Returns an entry for an agent's `hooks`, with this server's address and points."""
        return v1.Hook(
            name=name,
            url=self.url,
            points=[v1.HookPoint.Value(f"HOOK_POINT_{point.upper()}") for point in self._points],
            tool=tool,
            timeout=duration(timeout),
            token_secret=token_secret,
        )

    def wait(self) -> None:
        """Blocks until the server is closed."""
        self._server.wait_for_termination()

    def close(self) -> None:
        """Stops the server, giving calls in progress five seconds to finish."""
        self._server.stop(5).wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Servicer(HookServiceServicer):
    def __init__(self, points: Points, token: str | None) -> None:
        self._functions = cast(dict[str, Observer], points)
        self._authorization = None if token is None else f"Bearer {token.strip()}".encode()

    def Decide(self, request: v1.DecideRequest, context: grpc.ServicerContext) -> v1.DecideResponse:
        point = v1.HookPoint.Name(request.point).removeprefix("HOOK_POINT_").lower()
        decision = self._call(point, request, context)
        if not isinstance(decision, v1.DecideResponse):
            raise TypeError(f"{point} must return allow(), deny() or ask(), not {decision!r}")
        return decision

    def Observe(
        self, request: v1.ObserveRequest, context: grpc.ServicerContext
    ) -> v1.ObserveResponse:
        kind = request.event.WhichOneof("kind") or "this event"
        self._call(POINT_OF_EVENT.get(kind, kind), request, context)
        return v1.ObserveResponse()

    def _call(self, point: str, request: object, context: grpc.ServicerContext) -> object:
        given = str(dict(context.invocation_metadata()).get("authorization", "")).encode()
        if self._authorization and not hmac.compare_digest(given, self._authorization):
            context.abort(grpc.StatusCode.UNAUTHENTICATED, "the token is missing or wrong")
        if point not in self._functions:
            context.abort(grpc.StatusCode.UNIMPLEMENTED, f"there is no function for {point}")
        return call_blocking(self._functions[point], request)

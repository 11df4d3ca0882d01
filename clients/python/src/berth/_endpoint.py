"""Connection settings: a server's address, TLS credentials, and the retry policy."""

import logging
import random
from pathlib import Path
from typing import TypedDict
from urllib.parse import urlsplit

import grpc

from ._error import translate
from ._values import LocalPath

log = logging.getLogger("berth")

CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", 16 << 20),
    # By default, gRPC waits up to two minutes before reconnecting to a restarted server.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    # Keepalive pings detect a server that went away without closing the connection.
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.http2.ping_timeout_ms", 10_000),
    ("grpc.http2.max_pings_without_data", 0),
]


class Options(TypedDict, total=False):
    ca: LocalPath | None
    """The CA certificate to verify the server with, instead of gRPC's default roots."""
    cert: LocalPath | None
    """The client certificate, for mutual TLS."""
    key: LocalPath | None
    """The client certificate's private key."""
    reconnect_timeout: float
    """How many seconds a call keeps retrying an unavailable server. The default is 120."""


def target(url: str, options: Options) -> tuple[str, grpc.ChannelCredentials | None]:
    if unknown := options.keys() - Options.__annotations__.keys():
        raise TypeError(f"unknown options {sorted(unknown)}; use {list(Options.__annotations__)}")
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise ValueError(f"{url!r} is not a server's URL; write http://HOST:PORT or https://...")
    paths = options.get("ca"), options.get("key"), options.get("cert")
    ca, key, cert = (Path(path).read_bytes() if path else None for path in paths)
    if (key is None) != (cert is None):
        raise ValueError("mutual TLS needs both cert and key")
    if parts.scheme == "https":
        return parts.netloc, grpc.ssl_channel_credentials(ca, key, cert)
    if ca or cert:
        raise ValueError(f"certificates were given, but {url} would not use them; write https://")
    return parts.netloc + ("" if parts.port else ":80"), None


class RetryBudget:
    """How long one call may keep retrying. Only back-off counts, not time spent in the call."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._waited = 0.0
        self.has_retried = False

    def reset(self) -> None:
        self._waited = 0.0

    def delay_after(self, failure: grpc.RpcError) -> float:
        """Returns the back-off before the next attempt, or raises if the call must not retry."""
        if failure.code() != grpc.StatusCode.UNAVAILABLE or self._waited >= self._seconds:
            raise translate(failure) from None
        if not self._waited:
            log.warning("%s; trying again for up to %g s", failure.details(), self._seconds)
        delay = min(0.05 + self._waited / 2, 1.0) * random.uniform(0.5, 1.0)
        self._waited += delay
        self.has_retried = True
        return delay

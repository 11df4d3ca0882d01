"""A client for Berth. `berth.aio` has the same classes for asyncio.

Requests and results are the API's protobuf messages, from `berth.v1` and `berth.sandbox.v1`.
"""

from . import hooks
from ._blocking import Client, PortConnection, Sandbox, Sandboxes, Session, Terminal
from ._error import Error
from ._tools import Tool, tool
from ._values import cost

__all__ = [
    "Client",
    "Error",
    "PortConnection",
    "Sandbox",
    "Sandboxes",
    "Session",
    "Terminal",
    "Tool",
    "cost",
    "hooks",
    "tool",
]

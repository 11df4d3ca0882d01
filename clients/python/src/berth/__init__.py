"""A client for Berth. `berth.aio` has the same classes for asyncio.

Requests and results are the API's own messages, from `berth.v1` and `berth.sandbox.v1`.
"""

from ._blocking import Client, Sandbox, Sandboxes, Session
from ._error import Error

__all__ = ["Client", "Error", "Sandbox", "Sandboxes", "Session"]

"""The client. It is written once, with coroutines, and generate.py derives the blocking one."""

from ._client import Client
from ._sandbox import Sandbox
from ._sandboxes import Sandboxes
from ._session import Session

__all__ = ["Client", "Sandbox", "Sandboxes", "Session"]

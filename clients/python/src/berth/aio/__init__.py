"""The client classes. generate.py derives the blocking versions from the coroutine ones."""

from ._client import Client
from ._sandbox import Sandbox
from ._sandboxes import Sandboxes
from ._session import Session

__all__ = ["Client", "Sandbox", "Sandboxes", "Session"]

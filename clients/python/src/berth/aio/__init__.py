"""The client classes. generate.py derives the blocking versions from the coroutine ones."""

from ._client import Client
from ._ports import PortConnection
from ._sandbox import Sandbox
from ._sandboxes import Sandboxes
from ._session import Session
from ._terminal import Terminal

__all__ = ["Client", "PortConnection", "Sandbox", "Sandboxes", "Session", "Terminal"]

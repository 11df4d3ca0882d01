"""A sandbox provider for Inspect AI: `sandbox="berth"`. It needs the extra `berth[inspect]`."""

from ._config import BerthConfig
from ._provider import BerthSandbox

__all__ = ["BerthConfig", "BerthSandbox"]

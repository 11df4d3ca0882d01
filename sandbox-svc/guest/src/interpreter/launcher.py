"""Runs driver.py, unless this Python is too old even to parse it."""

import os
import sys

if sys.version_info < (3, 8):  # noqa: UP036
    sys.exit(86)  # TOO_OLD in process.rs.

__file__ = os.path.join(os.path.dirname(__file__), "driver.py")
with open(__file__, "rb") as driver:
    code = compile(driver.read(), __file__, "exec")
exec(code)  # noqa: S102

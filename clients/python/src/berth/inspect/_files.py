"""Reads and writes files for Inspect, which expects Python's own exceptions."""

import errno
import io
import os
from typing import Any

import grpc
from inspect_ai.util import OutputLimitExceededError, SandboxEnvironmentLimits

from .._error import Error
from ..aio import Sandbox
from ._commands import Output, run, shell

ERRORS = {grpc.StatusCode.NOT_FOUND: errno.ENOENT, grpc.StatusCode.PERMISSION_DENIED: errno.EACCES}


class BoundedBuffer(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() + len(data) > SandboxEnvironmentLimits.MAX_READ_FILE_SIZE:
            raise too_large()
        return super().write(data)


async def read(sandbox: Sandbox, path: str, user: str) -> bytes:
    # The file calls have only the permissions of the sandbox's own user.
    if user:
        limit = SandboxEnvironmentLimits.MAX_READ_FILE_SIZE
        script = shell('head -c "$2" -- "$1"', path, str(limit + 1))
        output = check(await run(sandbox, script, user=user, max_bytes=limit), path)
        if output.overflowed:
            raise too_large()
        return bytes(output.stdout)
    content = BoundedBuffer()
    try:
        await sandbox._download(path, False, content)
    except Error as error:
        raise await translate(sandbox, error, path) from error
    return content.getvalue()


async def write(sandbox: Sandbox, path: str, content: bytes, user: str) -> None:
    if user:
        script = shell('mkdir -p -- "$(dirname -- "$1")" && cat >"$1"', path)
        check(await run(sandbox, script, stdin=content, user=user, max_bytes=4096), path)
        return
    try:
        await sandbox.write(path, content)
    except Error as error:
        raise await translate(sandbox, error, path) from error


async def translate(sandbox: Sandbox, error: Error, path: str) -> Exception:
    if error.code in ERRORS:
        return os_error(ERRORS[error.code], path)
    if error.code in (grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.FAILED_PRECONDITION):
        test = await run(sandbox, shell('test -d "$1"', path), max_bytes=1)
        if test.result.exit_code == 0:
            return os_error(errno.EISDIR, path)
    return OSError(f"{path}: {error}")


def check(output: Output, path: str) -> Output:
    if output.result.exit_code == 0:
        return output
    message = output.stderr.decode(errors="replace").strip()
    for number in errno.EACCES, errno.EISDIR, errno.ENOENT:
        if message.endswith(os.strerror(number)):
            raise os_error(number, path)
    raise OSError(f"{path}: {message}")


def os_error(number: int, path: str) -> OSError:
    """Python picks the subclass, such as `FileNotFoundError`, by the number."""
    return OSError(number, os.strerror(number), path)


def too_large() -> OutputLimitExceededError:
    return OutputLimitExceededError(SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR, None)

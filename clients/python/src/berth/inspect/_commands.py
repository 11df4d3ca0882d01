"""Runs Inspect's commands as one-shot commands, with input of any size and exact output."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta

import anyio
import grpc
from inspect_ai.util import SandboxUnavailableError, SandboxUserUnsupportedError

from .._error import Error
from .._values import new_id
from ..aio import Sandbox
from ..sandbox import v1

LONGEST_TIMEOUT = timedelta(days=30)
# Well under the limit on a request. Longer input goes through a file.
MAX_INPUT_BYTES = 8 << 20
CANCEL_SECONDS = 10
# How Inspect's `bash` and `python` tools start their commands.
LOGIN_SHELL = ["bash", "--login", "-c"]


@dataclass
class Output:
    stdout: bytearray = field(default_factory=bytearray)
    stderr: bytearray = field(default_factory=bytearray)
    result: v1.ExecResponse = field(default_factory=v1.ExecResponse)
    overflowed: bool = False
    """Whether the start of a stream was dropped."""


def shell(script: str, *arguments: str) -> list[str]:
    """This may run as root, so it uses no program from a folder that the user could write in."""
    return [
        "/bin/sh",
        "-c",
        f"PATH=/usr/bin:/bin LC_ALL=C; export LC_ALL; {script}",
        "sh",
        *arguments,
    ]


async def run(
    sandbox: Sandbox,
    argv: Sequence[str],
    *,
    max_bytes: int,
    stdin: bytes = b"",
    cwd: str = "",
    env: Mapping[str, str] | None = None,
    user: str = "",
    timeout: float | None = None,
) -> Output:
    """Keeps the last `max_bytes` of each stream."""
    redirect = ""
    if len(stdin) > MAX_INPUT_BYTES:
        path, stdin = await stage(sandbox, stdin, user), b""
        redirect = f"exec <{path} && command -p rm -f {path} || exit; "
    command: str | Sequence[str] = argv
    if list(argv[:-1]) == LOGIN_SHELL and argv[-1].strip():
        # Berth's own shell has all of the start-up files' settings, as `prepare` had. Bash would
        # skip most of `~/.bashrc`, and lose the image's PATH. A variable makes it a one-shot.
        command, env = redirect + argv[-1], {"BERTH_INSPECT": "1", **(env or {})}
    elif redirect:
        command = ["/bin/sh", "-c", redirect + 'exec "$@"', "sh", *argv]
    output, execution_id = Output(), new_id()
    updates = sandbox.stream(
        command,
        stdin=stdin,
        cwd=cwd,
        env=env,
        user=user,
        timeout=timeout or LONGEST_TIMEOUT,
        execution_id=execution_id,
    )
    try:
        async for update in updates:
            for kept, data in (
                (output.stdout, update.stdout.data),
                (output.stderr, update.stderr.data),
            ):
                kept += data
                output.overflowed |= len(kept) > max_bytes
                del kept[:-max_bytes]
            if update.HasField("exec"):
                output.result = update.exec
    except anyio.get_cancelled_exc_class():
        with anyio.move_on_after(CANCEL_SECONDS, shield=True), suppress(Error):
            await sandbox.cancel(execution_id)
        raise
    except Error as error:
        if error.field == "user":
            raise SandboxUserUnsupportedError(error.message) from error
        if error.code != grpc.StatusCode.INVALID_ARGUMENT:
            raise SandboxUnavailableError(str(error)) from error
        # Such as a missing `cwd`. It is the command that is wrong, so its author should see this.
        output.stderr += error.message.encode()
        output.result.exit_code = 1
    return output


async def stage(sandbox: Sandbox, data: bytes, user: str) -> str:
    """Writes a temporary file that only `user` can read."""
    path = f"/tmp/.input-{new_id()}"
    for start in range(0, len(data), MAX_INPUT_BYTES):
        append = shell('umask 077; cat >>"$1"', path)
        piece = data[start : start + MAX_INPUT_BYTES]
        output = await run(sandbox, append, stdin=piece, user=user, max_bytes=4096)
        if output.result.exit_code:
            cause = output.stderr.decode(errors="replace")
            raise SandboxUnavailableError(f"cannot store the command's input: {cause}")
    return path

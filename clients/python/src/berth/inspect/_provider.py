"""Gives each Inspect sample a sandbox of its own."""

import errno
from typing import Any, ClassVar, Literal, overload

from inspect_ai.util import (
    ExecResult,
    SandboxEnvironment,
    SandboxEnvironmentConfigType,
    SandboxEnvironmentLimits,
    SandboxTimeoutError,
    sandboxenv,
)

from .._values import encoded
from ..aio import Sandbox, Sandboxes
from . import _files
from ._commands import LONGEST_TIMEOUT, run
from ._config import DOCKER_FILES, BerthConfig

LABELS = {"berth.created-by": "inspect"}
CANNOT_RUN = 126
MAX_LOG_CHARACTERS = 2000


@sandboxenv(name="berth")
class BerthSandbox(SandboxEnvironment):
    """It connects as `Sandboxes()` does, so `BERTH_SANDBOX` names the service."""

    # The snapshot that each configuration's `prepare` script has left.
    _prepared: ClassVar[dict[BerthConfig, str]] = {}

    def __init__(self, sandboxes: Sandboxes, sandbox: Sandbox) -> None:
        super().__init__()
        self._sandboxes = sandboxes
        self.sandbox = sandbox
        """The sample's sandbox, for what Inspect has no call for, such as a snapshot."""

    @classmethod
    def config_files(cls) -> list[str]:
        # These are refused. Otherwise a task that has one would run on the default image.
        return DOCKER_FILES

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> BerthConfig:
        return BerthConfig(**config)

    @classmethod
    def default_concurrency(cls) -> int:
        # Inspect would otherwise start every sample at once, past the service's capacity.
        return 32

    @classmethod
    async def task_init(cls, task_name: str, config: SandboxEnvironmentConfigType | None) -> None:
        config = BerthConfig.of(config)
        if not config.prepare or config in cls._prepared:
            return
        async with Sandboxes() as sandboxes, await config.create(sandboxes, LABELS) as sandbox:
            script = f"set -e\n{config.prepare}"
            result = await sandbox.exec(script, timeout=LONGEST_TIMEOUT)
            if result.exit_code:
                log = (result.stdout + result.stderr)[-MAX_LOG_CHARACTERS:]
                raise RuntimeError(
                    f"`prepare` exited with {result.exit_code}. Its log ends:\n{log}"
                )
            snapshot = await sandbox.snapshot(lifetime=LONGEST_TIMEOUT, verify=True)
            cls._prepared[config] = snapshot.snapshot_id

    @classmethod
    async def sample_init(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        config = BerthConfig.of(config)
        if config.prepare:
            config = config.model_copy(update={"snapshot_id": cls._prepared[config]})
        sandboxes = Sandboxes()
        try:
            return {"default": cls(sandboxes, await config.create(sandboxes, LABELS))}
        except BaseException:
            await sandboxes.close()
            raise

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: SandboxEnvironmentConfigType | None,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        for environment in environments.values():
            own = environment.as_type(cls)
            async with own._sandboxes, own.sandbox:
                pass  # Leaving these deletes the sandbox and closes the connection.

    @classmethod
    async def task_cleanup(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, cleanup: bool
    ) -> None:
        snapshot_id = cls._prepared.pop(BerthConfig.of(config), None)
        if snapshot_id:
            async with Sandboxes() as sandboxes:
                await sandboxes.delete_snapshot(snapshot_id)

    @classmethod
    async def cli_cleanup(cls, id: str | None) -> None:
        async with Sandboxes() as sandboxes:
            for found in [it async for it in sandboxes.list_sandboxes(labels=LABELS)]:
                if id in (None, found.sandbox_id):
                    async with sandboxes.sandbox(found.sandbox_id):
                        print(f"Deleting the sandbox {found.sandbox_id}")

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        """A command is never run twice, so `timeout_retry` has no effect."""
        output = await run(
            self.sandbox,
            cmd,
            stdin=encoded(input or b""),
            cwd=cwd or "",
            env=env,
            user=user or "",
            timeout=timeout,
            max_bytes=SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE,
        )
        stdout, stderr = (it.decode(errors="replace") for it in (output.stdout, output.stderr))
        code = output.result.exit_code
        if output.result.timed_out:
            message = f"the command timed out after {timeout} s"
            raise SandboxTimeoutError(message, stdout + stderr, reason="command")
        if code == CANNOT_RUN and stderr == f"{cmd[0]}: Permission denied (os error 13)\n":
            raise _files.os_error(errno.EACCES, cmd[0])
        return ExecResult(success=code == 0, returncode=code, stdout=stdout, stderr=stderr)

    async def write_file(
        self, file: str, contents: str | bytes, *, user: str | None = None
    ) -> None:
        await _files.write(self.sandbox, file, encoded(contents), user or "")

    @overload
    async def read_file(
        self, file: str, text: Literal[True] = True, *, user: str | None = None
    ) -> str: ...

    @overload
    async def read_file(
        self, file: str, text: Literal[False], *, user: str | None = None
    ) -> bytes: ...

    async def read_file(
        self, file: str, text: bool = True, *, user: str | None = None
    ) -> str | bytes:
        content = await _files.read(self.sandbox, file, user or "")
        return content.decode() if text else content

"""Runs commands and cells in a sandbox, each at most once.

Only the boot that ran an execution remembers its id. So each request names the boot that it is
meant for, and a retry that finds a different boot runs nothing and raises `OUTCOME_UNKNOWN`.
"""

from __future__ import annotations

from collections.abc import AsyncIterator, Mapping, Sequence
from typing import TYPE_CHECKING, Protocol, TypeVar

import grpc

from .._endpoint import RetryBudget
from .._error import Error
from .._values import Seconds, check_text, duration, encoded, new_id, user_name
from ..sandbox import v1
from ._connection import Response

if TYPE_CHECKING:
    from ._sandboxes import Sandboxes


class HasBootId(Protocol):
    boot_id: str


Execution = TypeVar("Execution", bound=HasBootId)


class Executions:
    def __init__(self, sandboxes: Sandboxes, sandbox_id: str, boot_id: str) -> None:
        self.id = sandbox_id
        self._boot_id = boot_id
        # The boot that each caller-chosen id was first sent to. No other boot may run it.
        self._first_boots: dict[str, str] = {}
        self._connection = sandboxes
        self._service = sandboxes.service

    async def exec(
        self,
        command: str | Sequence[str],
        *,
        timeout: Seconds | None = None,
        stdin: str | bytes = b"",
        shell: str = "",
        cwd: str = "",
        env: Mapping[str, str] | None = None,
        user: str | int = "",
        execution_id: str = "",
    ) -> v1.ExecResponse:
        """Runs a command in a persistent shell.

        A list is a program and its arguments. That, or a command with a `user` or any variable in
        `env`, runs in a process of its own.
        """
        request = self._command(command, timeout, stdin, shell, cwd, env, user, execution_id)
        return await self._run_at_most_once(self._service.Exec, request, execution_id)

    async def stream(
        self,
        command: str | Sequence[str],
        *,
        timeout: Seconds | None = None,
        stdin: str | bytes = b"",
        shell: str = "",
        cwd: str = "",
        env: Mapping[str, str] | None = None,
        user: str | int = "",
        execution_id: str = "",
    ) -> AsyncIterator[v1.StreamExecutionResponse]:
        """Runs a command, and yields its `stdout` and `stderr`, then its result in `exec`.

        The command waits for a slow reader. If output was lost in an outage, this raises.
        """
        request = v1.StreamExecutionRequest(
            exec=self._command(command, timeout, stdin, shell, cwd, env, user, execution_id)
        )
        budget, is_repeat = self._connection._retry_budget(), execution_id in self._first_boots
        while True:
            request.exec.boot_id = await self._boot_for(execution_id)
            try:
                async for update in self._output(request, budget):
                    yield update
                return
            except Error as error:
                self._raise_unless_never_started(error, is_repeat or budget.has_retried)
                self._first_boots.pop(execution_id, None)

    async def python(
        self,
        code: str,
        *,
        timeout: Seconds | None = None,
        interpreter: str = "",
        execution_id: str = "",
    ) -> v1.RunPythonResponse:
        """Runs a cell in a persistent interpreter."""
        request = v1.RunPythonRequest(
            sandbox_id=self.id,
            code=code,
            interpreter=interpreter,
            timeout=duration(timeout),
            execution_id=execution_id or new_id(),
        )
        return await self._run_at_most_once(self._service.RunPython, request, execution_id)

    async def start(
        self,
        command: str,
        *,
        timeout: Seconds | None = None,
        shell: str = "",
        open_stdin: bool = False,
        execution_id: str = "",
    ) -> v1.Process:
        """Runs a command in the background."""
        request = v1.StartProcessRequest(
            sandbox_id=self.id,
            command=command,
            timeout=duration(timeout),
            shell=shell,
            open_stdin=open_stdin,
            execution_id=execution_id or new_id(),
        )
        return (
            await self._run_at_most_once(self._service.StartProcess, request, execution_id)
        ).process

    async def processes(self) -> AsyncIterator[v1.Process]:
        """Lists the background processes that are running or have recently ended."""
        request = v1.ListProcessesRequest(sandbox_id=self.id)
        async for page in self._connection._pages(self._service.ListProcesses, request):
            for process in page.processes:
                yield process

    def follow(self, execution_id: str) -> AsyncIterator[v1.StreamExecutionResponse]:
        """Yields the output and then the result of an execution that has already started."""
        name = v1.ExecutionName(sandbox_id=self.id, execution_id=execution_id)
        return self._output(
            v1.StreamExecutionRequest(attach=name), self._connection._retry_budget()
        )

    async def write_input(
        self, execution_id: str, data: str | bytes, *, close: bool = False
    ) -> None:
        """Writes to a process started with `open_stdin`. Not retried after an outage."""
        request = v1.WriteProcessInputRequest(
            sandbox_id=self.id, execution_id=execution_id, data=encoded(data), close=close
        )
        await self._connection._unary(self._service.WriteProcessInput, request, RetryBudget(0))

    async def signal(self, execution_id: str, name: str = "TERM") -> None:
        """Signals a background process. Not retried after an outage."""
        request = v1.SignalProcessRequest(
            sandbox_id=self.id, execution_id=execution_id, signal=name
        )
        await self._connection._unary(self._service.SignalProcess, request, RetryBudget(0))

    async def cancel(self, execution_id: str) -> None:
        """Kills a command, cell or background process."""
        request = v1.CancelExecutionRequest(sandbox_id=self.id, execution_id=execution_id)
        await self._connection.call(self._service.CancelExecution, request)

    def _command(
        self,
        command: str | Sequence[str],
        timeout: Seconds | None,
        stdin: str | bytes,
        shell: str,
        cwd: str,
        env: Mapping[str, str] | None,
        user: str | int,
        execution_id: str,
    ) -> v1.ExecRequest:
        if not isinstance(command, str) and not command:
            raise ValueError("the command is an empty list; it must name a program")
        check_text(
            command=() if isinstance(command, str) else command, env=(env or {}).values(), cwd=[cwd]
        )
        return v1.ExecRequest(
            sandbox_id=self.id,
            command=command if isinstance(command, str) else "",
            argv=() if isinstance(command, str) else command,
            cwd=cwd,
            env=env,
            user=user_name(user),
            timeout=duration(timeout),
            stdin=encoded(stdin),
            shell=shell,
            execution_id=execution_id or new_id(),
        )

    async def _output(
        self, request: v1.StreamExecutionRequest, budget: RetryBudget
    ) -> AsyncIterator[v1.StreamExecutionResponse]:
        method = self._service.StreamExecution
        async for update in self._connection._stream(method, request, budget):
            if request.HasField("exec") and has_gap(request, update):
                message = "some of the command's output is no longer kept; `follow` gives the rest"
                raise Error(grpc.StatusCode.DATA_LOSS, message, "OUTPUT_LOST")
            if update.HasField("stdout"):
                request.stdout_offset = update.stdout.offset + len(update.stdout.data)
            if update.HasField("stderr"):
                request.stderr_offset = update.stderr.offset + len(update.stderr.data)
            yield update
            if update.HasField("exec") or update.HasField("python"):
                return

    async def _boot(self) -> str:
        if not self._boot_id:
            request = v1.WakeSandboxRequest(sandbox_id=self.id)
            woken = await self._connection.call(self._service.WakeSandbox, request)
            self._boot_id = woken.sandbox.boot_id
        return self._boot_id

    async def _boot_for(self, execution_id: str) -> str:
        boot_id = self._first_boots.get(execution_id) or await self._boot()
        if execution_id:
            self._first_boots[execution_id] = boot_id
        return boot_id

    async def _run_at_most_once(
        self,
        method: grpc.aio.UnaryUnaryMultiCallable[Execution, Response],
        request: Execution,
        execution_id: str = "",
    ) -> Response:
        budget, is_repeat = self._connection._retry_budget(), execution_id in self._first_boots
        while True:
            request.boot_id = await self._boot_for(execution_id)
            try:
                return await self._connection._unary(method, request, budget)
            except Error as error:
                self._raise_unless_never_started(error, is_repeat or budget.has_retried)
                self._first_boots.pop(execution_id, None)

    def _raise_unless_never_started(self, error: Error, was_sent_before: bool) -> None:
        if error.reason != "BOOT_MISMATCH":
            raise error
        self._boot_id = ""
        if was_sent_before:
            message = (
                "the sandbox was restarted since this was first sent, so it may or may not have run"
            )
            raise Error(error.code, message, "OUTCOME_UNKNOWN") from error


def has_gap(read: v1.StreamExecutionRequest, update: v1.StreamExecutionResponse) -> bool:
    return update.stdout.offset > read.stdout_offset or update.stderr.offset > read.stderr_offset

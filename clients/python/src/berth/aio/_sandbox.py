"""One sandbox: its lifecycle and its files."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from functools import partial
from typing import BinaryIO, Self

from .._endpoint import RetryBudget
from .._error import Error
from .._values import Seconds, duration, new_id
from ..sandbox import v1
from ._executions import Executions
from ._files import Files


class Sandbox(Executions, Files):
    """A handle to a sandbox. As a context manager, it is deleted at the end of the block."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        try:
            await self.delete()
        except Error as error:
            if error.reason != "SANDBOX_NOT_FOUND":
                raise

    async def info(self) -> v1.Sandbox:
        request = v1.GetSandboxRequest(sandbox_id=self.id)
        return (await self._connection.call(self._service.GetSandbox, request)).sandbox

    async def park(self) -> None:
        """Kills the sandbox's processes and keeps its files. The next call wakes it."""
        request = v1.ParkSandboxRequest(sandbox_id=self.id)
        await self._connection.call(self._service.ParkSandbox, request)
        self._boot_id = ""

    async def wake(
        self,
        *,
        variables: Mapping[str, str] | None = None,
        secrets: Mapping[str, str] | None = None,
    ) -> None:
        """Starts the sandbox if it is not running. Replaces its variables or secrets if given."""
        request = v1.WakeSandboxRequest(
            sandbox_id=self.id,
            variables=None if variables is None else v1.Variables(values=variables),
            secrets=None if secrets is None else v1.Variables(values=secrets),
        )
        woken = await self._connection.call(self._service.WakeSandbox, request)
        self._boot_id = woken.sandbox.boot_id

    async def snapshot(
        self,
        snapshot_id: str = "",
        *,
        lifetime: Seconds | None = None,
        unless_same_as: str = "",
        verify: bool = False,
    ) -> v1.Snapshot:
        """Saves the files. If they equal the snapshot `unless_same_as`, returns that instead."""
        request = v1.SnapshotSandboxRequest(
            sandbox_id=self.id,
            snapshot_id=snapshot_id or new_id(),
            lifetime=duration(lifetime),
            unless_same_as=unless_same_as,
            verify=verify,
        )
        return (await self._connection.call(self._service.SnapshotSandbox, request)).snapshot

    async def restore(self, snapshot_id: str) -> None:
        request = v1.RestoreSandboxRequest(sandbox_id=self.id, snapshot_id=snapshot_id)
        restored = await self._connection.call(self._service.RestoreSandbox, request)
        self._boot_id = restored.sandbox.boot_id

    async def fork(self, sandbox_id: str = "") -> Sandbox:
        """Creates a sandbox with a copy of this one's files."""
        request = v1.ForkSandboxRequest(sandbox_id=self.id, new_sandbox_id=sandbox_id or new_id())
        copy = (await self._connection.call(self._service.ForkSandbox, request)).sandbox
        return Sandbox(self._connection, copy.sandbox_id, copy.boot_id)

    async def delete(self) -> None:
        request = v1.DeleteSandboxRequest(sandbox_id=self.id)
        await self._connection._delete(self._service.DeleteSandbox, request)

    async def stat(self, path: str) -> v1.FileInfo:
        request = v1.StatFileRequest(sandbox_id=self.id, path=path)
        return (await self._connection.call(self._service.StatFile, request)).file

    async def list_files(self, path: str = "") -> AsyncIterator[v1.FileInfo]:
        request = v1.ListFilesRequest(sandbox_id=self.id, path=path)
        async for page in self._connection._pages(self._service.ListFiles, request):
            for file in page.files:
                yield file

    async def glob(self, pattern: str, path: str = "") -> v1.GlobResponse:
        request = v1.GlobRequest(sandbox_id=self.id, pattern=pattern, path=path)
        return await self._connection.call(self._service.Glob, request)

    async def grep(self, pattern: str, path: str = "") -> v1.GrepResponse:
        request = v1.GrepRequest(sandbox_id=self.id, pattern=pattern, path=path)
        return await self._connection.call(self._service.Grep, request)

    async def edit(self, path: str, old: str, new: str, *, replace_all: bool = False) -> int:
        """Replaces the only occurrence of `old`, or every one. Returns the number replaced."""
        request = v1.EditFileRequest(
            sandbox_id=self.id,
            path=path,
            old_text=old,
            new_text=new,
            replace_all=replace_all,
            execution_id=new_id(),
        )
        return (await self._run_at_most_once(self._service.EditFile, request)).replacements

    async def move(self, source: str, destination: str, *, overwrite: bool = False) -> None:
        """Moves a file or directory. Not retried after an outage."""
        request = v1.MoveFileRequest(
            sandbox_id=self.id, source=source, destination=destination, overwrite=overwrite
        )
        await self._connection._unary(self._service.MoveFile, request, RetryBudget(0))

    async def remove(self, path: str, *, recursive: bool = False) -> None:
        request = v1.RemoveFileRequest(sandbox_id=self.id, path=path, recursive=recursive)
        await self._connection._delete(self._service.RemoveFile, request)

    async def _upload(self, path: str, archive: bool, read: Callable[[], Iterator[bytes]]) -> None:
        chunk = partial(v1.UploadRequest, sandbox_id=self.id, path=path, archive=archive)
        await self._connection._send(
            self._service.Upload, lambda: (chunk(data=it) for it in read())
        )

    async def _download(self, path: str, archive: bool, into: BinaryIO) -> None:
        request = v1.DownloadRequest(sandbox_id=self.id, path=path, archive=archive)
        await self._connection._receive(self._service.Download, request, into)

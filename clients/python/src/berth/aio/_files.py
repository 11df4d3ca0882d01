"""File and directory transfers, shared by sessions and sandboxes."""

import asyncio
import io
import os
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

from .._archive import pack, unpack, warn_if_changed
from .._error import Error
from .._values import LocalPath, encoded

CHUNK_BYTES = 512 << 10


class Files(ABC):
    @abstractmethod
    async def _upload(self, path: str, archive: bool, read: Callable[[], Iterator[bytes]]) -> None:
        """Uploads the chunks from `read`, which must restart from the beginning on each call."""

    @abstractmethod
    async def _download(self, path: str, archive: bool, into: BinaryIO) -> None: ...

    async def read(self, path: str) -> bytes:
        """Returns a file's content. A relative path starts at the work folder."""
        content = io.BytesIO()
        await self._download(path, False, content)
        return content.getvalue()

    async def write(self, path: str, content: str | bytes) -> None:
        """Creates or replaces a file, creating parent directories as needed."""
        await self._upload(path, False, lambda: chunks(io.BytesIO(encoded(content))))

    async def upload(self, local: LocalPath, path: str | None = None) -> None:
        """Copies a local file or directory to `path`, by default its name in the work folder.

        If a file cannot be read, the others are copied and then its error is raised.
        """
        source = Path(local)
        path = path or source.name or "."
        if not source.is_dir():
            return await self._upload(path, False, lambda: file_chunks(source))
        with tempfile.TemporaryDirectory() as scratch:
            archive = Path(scratch, "archive")
            errors = await asyncio.to_thread(pack, source, archive)
            await self._upload(path, True, lambda: file_chunks(archive))
        if errors:
            raise errors[0]

    async def download(self, path: str, local: LocalPath) -> None:
        """Copies a file to `local`, which is replaced only once the whole file has arrived."""
        with tempfile.TemporaryDirectory(dir=Path(local).parent, prefix=".berth-") as scratch:
            copy = Path(scratch, "download")
            await self._fetch(path, False, copy)
            copy.replace(local)

    async def download_folder(self, path: str, local: LocalPath) -> None:
        """Copies a directory's contents into the directory `local`. Links are skipped.

        If a file cannot be read, the others are copied and then the error is raised.
        """
        with tempfile.TemporaryDirectory() as scratch:
            archive, incomplete = Path(scratch, "download"), None
            try:
                await self._fetch(path, True, archive)
            except Error as error:
                if error.reason != "FILES_UNREADABLE":
                    raise
                incomplete = error
            await asyncio.to_thread(unpack, archive, Path(local))
        if incomplete:
            raise incomplete

    async def _fetch(self, path: str, archive: bool, copy: Path) -> None:
        with copy.open("wb") as file:
            await self._download(path, archive, file)


def file_chunks(path: Path) -> Iterator[bytes]:
    # Open eagerly, so that a missing file raises its own error instead of a gRPC one.
    file = path.open("rb")

    def read() -> Iterator[bytes]:
        with file:
            before = os.fstat(file.fileno())
            yield from chunks(file)
            warn_if_changed(path, before, os.fstat(file.fileno()))

    return read()


def chunks(source: BinaryIO) -> Iterator[bytes]:
    # An empty file is one empty chunk, since the first chunk carries the path.
    yield source.read(CHUNK_BYTES)
    yield from iter(lambda: source.read(CHUNK_BYTES), b"")

"""Streams files and folders, for a session and for a sandbox alike."""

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

PIECE_BYTES = 512 << 10


class Files(ABC):
    @abstractmethod
    async def _upload(self, path: str, archive: bool, read: Callable[[], Iterator[bytes]]) -> None:
        """`read` starts from the beginning each time that it is called."""

    @abstractmethod
    async def _download(self, path: str, archive: bool, into: BinaryIO) -> None: ...

    async def read(self, path: str) -> bytes:
        """A file's content. A relative path starts at /workspace."""
        content = io.BytesIO()
        await self._download(path, False, content)
        return content.getvalue()

    async def write(self, path: str, content: str | bytes) -> None:
        """Creates or replaces a file, with its parent folders."""
        await self._upload(path, False, lambda: pieces(io.BytesIO(encoded(content))))

    async def upload(self, local: LocalPath, path: str | None = None) -> None:
        """Makes `path` a copy of a local file or folder. The default is its name in /workspace.

        If a file in a folder cannot be read, the others are copied and then its error is raised.
        """
        source = Path(local)
        path = path or source.name or "."
        if not source.is_dir():
            return await self._upload(path, False, lambda: pieces_of_file(source))
        with tempfile.TemporaryDirectory() as scratch:
            archive = Path(scratch, "archive")
            errors = await asyncio.to_thread(pack, source, archive)
            await self._upload(path, True, lambda: pieces_of_file(archive))
        if errors:
            raise errors[0]

    async def download(self, path: str, local: LocalPath) -> None:
        """Makes `local` a copy of a file. It is replaced only once the whole file has arrived."""
        with tempfile.TemporaryDirectory(dir=Path(local).parent, prefix=".berth-") as scratch:
            copy = Path(scratch, "download")
            await self._fetch(path, False, copy)
            copy.replace(local)

    async def download_folder(self, path: str, local: LocalPath) -> None:
        """Copies a folder's contents into the folder `local`. Links are left out.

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


def pieces_of_file(path: Path) -> Iterator[bytes]:
    # Opened at once, so that a missing file raises its own error and not gRPC's.
    file = path.open("rb")

    def read() -> Iterator[bytes]:
        with file:
            before = os.fstat(file.fileno())
            yield from pieces(file)
            warn_if_changed(path, before, os.fstat(file.fileno()))

    return read()


def pieces(source: BinaryIO) -> Iterator[bytes]:
    # An empty file is one empty piece, since the first piece carries the path.
    yield source.read(PIECE_BYTES)
    yield from iter(lambda: source.read(PIECE_BYTES), b"")

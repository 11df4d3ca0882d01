"""Streams files and folders, for a session and for a sandbox alike."""

import asyncio
import io
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

from .._archive import pack, unpack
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
        """Makes `path` a copy of a local file or folder. The default is its name in /workspace."""
        source = Path(local)
        path = path or source.name or "."
        if not source.is_dir():
            return await self._upload(path, False, lambda: pieces(source.open("rb")))
        with tempfile.TemporaryDirectory() as scratch:
            archive = Path(scratch, "archive")
            await asyncio.to_thread(pack, source, archive)
            await self._upload(path, True, lambda: pieces(archive.open("rb")))

    async def download(self, path: str, local: LocalPath) -> None:
        """Makes `local` a copy of a file. It is replaced only once the whole file has arrived."""
        with tempfile.TemporaryDirectory(dir=Path(local).parent, prefix=".berth-") as scratch:
            (await self._fetch(path, False, scratch)).replace(local)

    async def download_folder(self, path: str, local: LocalPath) -> None:
        """Copies a folder's contents into the folder `local`. Links are left out."""
        with tempfile.TemporaryDirectory() as scratch:
            archive = await self._fetch(path, True, scratch)
            await asyncio.to_thread(unpack, archive, Path(local))

    async def _fetch(self, path: str, archive: bool, scratch: str) -> Path:
        copy = Path(scratch, "download")
        with copy.open("wb") as file:
            await self._download(path, archive, file)
        return copy


def pieces(source: BinaryIO) -> Iterator[bytes]:
    with source:
        # An empty file is one empty piece, since the first piece carries the path.
        yield source.read(PIECE_BYTES)
        yield from iter(lambda: source.read(PIECE_BYTES), b"")

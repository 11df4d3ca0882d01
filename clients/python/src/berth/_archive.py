"""Folders as tar archives. One that comes from a sandbox is not trusted."""

import tarfile
from pathlib import Path, PurePosixPath

from ._endpoint import log


def pack(folder: Path, archive: Path) -> None:
    with tarfile.open(archive, "w") as tar:
        for child in sorted(folder.iterdir()):
            tar.add(child, child.name)


def unpack(archive: Path, folder: Path) -> None:
    """Puts the contents of the archive's top folder into `folder`: files and folders only."""
    with tarfile.open(archive, "r:") as tar:
        top, *members = tar.getmembers()
        if not top.isdir():
            raise NotADirectoryError(f"{top.name} is not a folder; use download() for a file")
        folder.mkdir(parents=True, exist_ok=True)
        for member in members:
            if member.isfile() or member.isdir():
                member.name = str(PurePosixPath(member.name).relative_to(top.name))
                tar.extract(member, folder, filter="data")
            else:
                log.warning("left out %r, which is neither a file nor a folder", member.name)

"""Folders as archives. One that comes from a sandbox is not trusted."""

import io
import tarfile
import zipfile
from pathlib import Path, PurePosixPath

from ._endpoint import log

MAX_SKILL_MIB = 32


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


def skill_zip(path: Path) -> bytes:
    """A zip as it is, or one of a folder. The folder's name is the skill's if it gives none."""
    if not path.is_dir():
        return path.read_bytes()
    folder, archive, total = path.resolve(), io.BytesIO(), 0
    unread = [folder]
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as packed:
        while unread:
            entry = unread.pop()
            # Following a link in someone else's skill could upload any file of the user's.
            if entry.is_symlink() or not (entry.is_dir() or entry.is_file()):
                raise ValueError(f"{entry} is a link or a special file; put a copy in its place")
            if entry.is_dir():
                unread += [child for child in entry.iterdir() if child.name != ".git"]
            elif (total := total + entry.stat().st_size) > MAX_SKILL_MIB << 20:
                raise ValueError(f"{path} is over the limit of {MAX_SKILL_MIB} MiB")
            else:
                packed.write(entry, entry.relative_to(folder.parent))
    return archive.getvalue()

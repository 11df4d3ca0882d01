"""Packs and unpacks directories. An archive from a sandbox is treated as untrusted."""

import io
import os
import stat
import tarfile
import tempfile
import zipfile
from pathlib import Path, PurePosixPath
from typing import IO

from ._endpoint import log

MAX_SKILL_MIB = 32
MAX_BUFFERED_BYTES = 1 << 20


def pack(folder: Path, archive: Path) -> list[OSError]:
    """Writes a directory to a tar file, and returns the errors for files that were unreadable.

    A file that changes, disappears or cannot be read is logged, and the others are still packed.
    """
    errors, unread = [], sorted(folder.iterdir(), reverse=True)
    with tarfile.open(archive, "w") as tar:
        while unread:
            path = unread.pop()
            # tar writes a file's size first, so take a copy whose size cannot change.
            with tempfile.SpooledTemporaryFile(MAX_BUFFERED_BYTES) as copy:
                try:
                    info = describe(path, copy)
                    if info is not None and info.isdir():
                        unread += sorted(path.iterdir(), reverse=True)
                except (FileNotFoundError, NotADirectoryError):
                    log.warning("%s was left out: it vanished during the copy", path)
                    continue
                except OSError as error:
                    log.warning("%s was left out: %s", path, error.strerror)
                    errors.append(error)
                    continue
                if info is None:
                    log.warning("%s was left out: it is a pipe, socket or device", path)
                    continue
                info.name = path.relative_to(folder).as_posix()
                tar.addfile(info, copy)
    return errors


def describe(path: Path, copy: IO[bytes]) -> tarfile.TarInfo | None:
    """Returns the tar entry for `path`, or None for a special file. Content goes into `copy`."""
    info, before = tarfile.TarInfo(), path.lstat()
    info.mode, info.mtime = stat.S_IMODE(before.st_mode), int(before.st_mtime)
    if stat.S_ISDIR(before.st_mode):
        info.type = tarfile.DIRTYPE
    elif stat.S_ISLNK(before.st_mode):
        info.type, info.linkname = tarfile.SYMTYPE, os.readlink(path)
    elif stat.S_ISREG(before.st_mode):
        with path.open("rb") as file:
            while chunk := file.read(min(MAX_BUFFERED_BYTES, before.st_size - info.size)):
                info.size += copy.write(chunk)
            warn_if_changed(path, before, os.fstat(file.fileno()))
        copy.seek(0)
    else:
        return None
    return info


def warn_if_changed(path: Path, before: os.stat_result, after: os.stat_result) -> None:
    is_same = (before.st_size, before.st_mtime_ns) == (after.st_size, after.st_mtime_ns)
    if stat.S_ISREG(before.st_mode) and not is_same:
        log.warning("%s changed while it was read; copy it again once it is at rest", path)


def unpack(archive: Path, folder: Path) -> None:
    """Extracts the contents of the archive's top-level directory into `folder`.

    Only regular files and directories are extracted, and each file is replaced atomically.
    """
    with tarfile.open(archive, "r:") as tar:
        top, *members = tar.getmembers()
        if not top.isdir():
            raise NotADirectoryError(f"{top.name} is not a folder; use download() for a file")
        folder.mkdir(parents=True, exist_ok=True)
        # A later entry replaces an earlier one with the same name.
        for member in {member.name: member for member in members}.values():
            if not (member.isfile() or member.isdir()):
                log.warning("left out %r, which is neither a file nor a folder", member.name)
                continue
            member.name = str(PurePosixPath(member.name).relative_to(top.name))
            # This raises if the name, or an existing link, leads outside the directory.
            target = folder / tarfile.data_filter(member, str(folder)).name
            if member.isdir():
                target.mkdir(parents=True, exist_ok=True)
                continue
            target.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=target.parent, prefix=".berth-") as scratch:
                member.name = "draft"
                tar.extract(member, scratch, filter="data")
                Path(scratch, "draft").replace(target)


def skill_zip(path: Path) -> bytes:
    """Reads a zip, or zips a directory. The directory's name is the skill's default name."""
    if not path.is_dir():
        return path.read_bytes()
    folder, archive, total = path.resolve(), io.BytesIO(), 0
    unread = [folder]
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as packed:
        while unread:
            entry = unread.pop()
            # Following a link in someone else's skill could upload any of the user's files.
            if entry.is_symlink() or not (entry.is_dir() or entry.is_file()):
                raise ValueError(f"{entry} is a link or a special file; put a copy in its place")
            if entry.is_dir():
                unread += [child for child in entry.iterdir() if child.name != ".git"]
            elif (total := total + entry.stat().st_size) > MAX_SKILL_MIB << 20:
                raise ValueError(f"{path} is over the limit of {MAX_SKILL_MIB} MiB")
            else:
                packed.write(entry, entry.relative_to(folder.parent))
    return archive.getvalue()

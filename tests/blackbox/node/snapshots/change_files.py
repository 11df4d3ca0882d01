"""Makes random changes across a sandbox's file system, or describes all that they can reach."""

import contextlib
import hashlib
import os
import random
import shutil
import stat
import struct
import sys
from pathlib import Path

PLACES = [
    "/etc",
    "/opt",
    "/srv",
    "/root",
    "/tmp",
    "/data",
    "/home",
    "/workspace",
    "/usr/share/perl5",
]
# Each container has its own, or commands need them.
SPARED = [
    *("/etc/hostname", "/etc/hosts", "/etc/resolv.conf", "/etc/ld.so.cache"),
    *("/etc/profile", "/etc/profile.d", "/etc/bash.bashrc", "/etc/passwd"),
    *("/etc/group", "/home/user", "/root/.profile", "/root/.bashrc"),
]
ACL = struct.pack(
    "<I" + "HHi" * 5, 2, 1, 7, -1, 2, 5, 77, 4, 5, -1, 16, 5, -1, 32, 4, -1
)
CAPABILITY = struct.pack("<5I", 0x2000001, 1 << 10, 0, 0, 0)


def walk(place):
    yield place
    if os.path.islink(place):
        return
    for folder, folders, files in os.walk(place):
        folders.sort()
        yield from (os.path.join(folder, name) for name in sorted(folders + files))


def top_level():
    return sorted(f"/{name}" for name in os.listdir("/") if name.startswith("new"))


def write_sparse(path, dice):
    with open(path, "wb") as file:
        file.seek(dice.randrange(1, 99) << 16)
        file.write(dice.randbytes(5000))
        file.truncate(100 << 16)


def rewrite_unseen(path, dice):
    before = os.stat(path)
    with open(path, "r+b") as file:
        file.write(dice.randbytes(min(before.st_size, 9)))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def remove(path):
    shutil.rmtree(path) if stat.S_ISDIR(os.lstat(path).st_mode) else os.unlink(path)


def change_one(dice):
    def pick(accept):
        paths = [
            it for it in walk(dice.choice(PLACES + top_level())) if it not in SPARED
        ]
        return dice.choice(
            [it for it in paths if accept(it, os.lstat(it).st_mode)] or ["/missing"]
        )

    file = pick(lambda _, mode: stat.S_ISREG(mode))
    folder = pick(lambda _, mode: stat.S_ISDIR(mode))
    other = pick(lambda path, _: path not in PLACES)
    new = os.path.join(
        dice.choice([folder] * 9 + ["/"]), f"new {dice.randrange(999)}\udcff"
    )
    if os.path.lexists(new):
        return remove(new)
    dice.choice(
        [
            lambda: Path(new).write_bytes(dice.randbytes(dice.randrange(9000))),
            lambda: os.truncate(file, dice.randrange(9)),
            lambda: rewrite_unseen(file, dice),
            lambda: write_sparse(new, dice),
            lambda: os.mkdir(new, 0o700),
            lambda: os.mkfifo(new),
            lambda: os.symlink(other, new),
            lambda: os.link(file, new),
            lambda: remove(other),
            lambda: (remove(other), os.mkdir(other)),
            lambda: (remove(other), os.symlink("/usr", other)),
            lambda: os.rename(other, new),
            lambda: os.chmod(dice.choice([file, folder]), dice.randrange(0o10000)),
            lambda: os.lchown(other, dice.randrange(3) * 500, dice.randrange(3) * 500),
            lambda: os.setxattr(
                dice.choice([file, folder]), "user.note", dice.randbytes(20)
            ),
            lambda: os.setxattr(folder, "system.posix_acl_default", ACL),
            lambda: os.setxattr(file, "security.capability", CAPABILITY),
            lambda: os.utime(file, ns=(0, dice.randrange(1 << 60))),
        ]
    )()


def describe():
    first_names = {}
    for path in (path for place in PLACES + top_level() for path in walk(place)):
        if path in SPARED[:3]:
            continue
        it = os.lstat(path)
        facts = [ascii(path), oct(it.st_mode), it.st_uid, it.st_gid]
        if stat.S_ISLNK(it.st_mode):
            facts.append(ascii(os.readlink(path)))
        else:
            facts += [
                (name, os.getxattr(path, name)) for name in sorted(os.listxattr(path))
            ]
        if stat.S_ISREG(it.st_mode):
            with open(path, "rb") as file:
                facts += [
                    hashlib.md5(file.read()).hexdigest(),
                    it.st_blocks * 512 < it.st_size,
                ]
            facts += [
                it.st_mtime_ns,
                ascii(first_names.setdefault((it.st_dev, it.st_ino), path)),
            ]
        print(*facts)


if sys.argv[1] == "describe":
    describe()
else:
    seeded = random.Random(sys.argv[1])
    for _ in range(60):
        # Such as a link or a rename across two mounts.
        with contextlib.suppress(OSError):
            change_one(seeded)

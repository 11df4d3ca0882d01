"""Prints the files that hold a text, as it is or in base64: search.py TEXT PATH...

A path is a folder, or a process's /proc/PID/mem.
"""

import base64
import contextlib
import sys
from pathlib import Path


def memory(path):
    with path.open("rb", buffering=0) as file:
        for line in path.with_name("maps").read_text().splitlines():
            span, permissions = line.split()[:2]
            start, end = (int(address, 16) for address in span.split("-"))
            if permissions.startswith("rw"):
                file.seek(start)
                yield path, file.read(end - start)


def files(folder):
    for path in folder.rglob("*"):
        with contextlib.suppress(FileNotFoundError):
            if path.is_file() and not path.is_symlink():
                yield path, path.read_bytes()


text = sys.argv[1].encode()
forms = [text, *(base64.b64encode(text[skip:])[:-4] for skip in range(3))]
for place in map(Path, sys.argv[2:]):
    for path, content in memory(place) if place.name == "mem" else files(place):
        if any(form in content for form in forms):
            print(path)

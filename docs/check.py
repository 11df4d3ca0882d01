#!/usr/bin/env python3
"""Checks that relative links and anchors resolve, and that the index lists every page."""

import re
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from functools import cache
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
INDEX = ROOT / "docs/README.md"

FENCED_CODE = re.compile(r"^ *(`{3,}).*?^ *\1$", re.MULTILINE | re.DOTALL)
INLINE_CODE = re.compile(r"`[^`\n]*`")
HEADING = re.compile(r"^#+ +(.+)$", re.MULTILINE)
LINK = re.compile(r"\]\(([^)\s]+)\)")
URL = re.compile(r"[a-z]+:")


def prose(page: Path) -> str:
    return FENCED_CODE.sub("", page.read_text(encoding="utf-8"))


@cache
def anchors(page: Path) -> set[str]:
    """Returns the anchors that GitHub gives the page's headings."""
    slugs = Counter(
        re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")
        for heading in HEADING.findall(prose(page))
    )
    repeats = {f"{slug}-{n}" for slug, count in slugs.items() for n in range(1, count)}
    return set(slugs) | repeats


def links(page: Path) -> Iterator[tuple[str, Path, str]]:
    """Yields each relative link as written, with its target file and anchor."""
    for link in LINK.findall(INLINE_CODE.sub("", prose(page))):
        if not URL.match(link):
            path, _, anchor = link.partition("#")
            yield link, (page.parent / path).resolve() if path else page, anchor


def problems(page: Path, indexed: set[Path]) -> Iterator[str]:
    if page.is_relative_to(INDEX.parent) and page not in indexed:
        yield f"add this page to {INDEX.relative_to(ROOT)}"
    for link, target, anchor in links(page):
        if not target.exists():
            yield f"the link to {link} names no file"
        elif anchor and target.suffix == ".md" and anchor not in anchors(target):
            yield f"the link to {link} names no heading"


def main() -> None:
    command = ["git", "ls-files", "-z", "-co", "--exclude-standard", "*.md"]
    names = subprocess.check_output(command, cwd=ROOT, text=True).split("\0")[:-1]
    indexed = {INDEX} | {target for _, target, _ in links(INDEX)}
    found = [
        f"{name}: {problem}"
        for name in names
        for problem in problems(ROOT / name, indexed)
    ]
    if found:
        sys.exit("\n".join(found))


if __name__ == "__main__":
    main()

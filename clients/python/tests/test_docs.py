"""Runs each snippet in the docs. A comment after a `print` is a line that it must print."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[3]
PAGES = [ROOT / "docs/guides/clients.md", ROOT / "clients/python/README.md"]
SNIPPETS = re.findall(r"```python\n(.*?)```", "".join(page.read_text() for page in PAGES), re.S)
assert SNIPPETS


@pytest.mark.parametrize("snippet", SNIPPETS, ids=range(len(SNIPPETS)))
def test_a_snippet_prints_what_it_says(snippet, tmp_path):
    run = subprocess.run(
        [sys.executable, "-c", snippet], cwd=tmp_path, capture_output=True, text=True, timeout=120
    )
    assert (run.returncode, run.stderr) == (0, "")
    assert run.stdout.strip()
    for line in re.findall(r"print\(.*\)  # (.*)", snippet):
        assert line in run.stdout.splitlines()

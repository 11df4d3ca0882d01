"""Runs the examples that are written in Python."""

import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).resolve().parents[3] / "examples"


@pytest.mark.parametrize(
    ("typed", "outcome"),
    [
        ("y\n", "Refunded 40.00 on order 1001."),
        ("no, send another\n", "no, send another"),
        ("", "refused"),
    ],
)
def test_a_refund_passes_the_hook_and_then_a_person(typed, outcome):
    """The model looks the order up, asks for 500, and then for 40."""
    example = EXAMPLES / "support-agent/support.py"
    command = [sys.executable, example, "Order 1001 arrived broken. I want my money back."]
    run = subprocess.run(command, input=typed, capture_output=True, text=True, timeout=120)
    assert run.returncode == 0, run.stderr
    assert run.stderr.count("Allow refund") == 1
    order, too_much, refund = run.stdout.splitlines()
    assert order == '{"item":"Desk lamp","status":"delivered","paid":40.0,"refunded":0.0}'
    assert too_much == "Not run (POLICY_VIOLATION): At most 40.00 can be refunded on this order."
    assert outcome in refund


def test_a_writer_revises_until_the_reviewer_approves():
    command = [sys.executable, EXAMPLES / "round-robin/slogan.py", "a tea shop"]
    run = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert run.returncode == 0, run.stderr
    assert run.stdout.splitlines() == [
        "writer: Slogan 1.",
        "reviewer: Too flat.",
        "writer: Slogan 2.",
        "reviewer: Better. APPROVED",
    ]

#!/usr/bin/env python3
"""Fails on an import that runs against a crate's layers, and on a word in the wrong layer.

The layouts below are the ones that docs/architecture.md describes. With arguments, it checks only
the layouts that they name.
"""

import argparse
import sys
from pathlib import Path

from rules import Ban, Layout, check

LAYOUTS = {
    "orchestrator": Layout(
        src="orchestrator/src",
        layers=[
            ["commands"],
            ["edge"],
            ["service"],
            ["runtime"],
            ["effects"],
            ["fleet", "secrets", "skills"],
            ["store"],
            ["clock", "ids"],
        ],
        only={"edge": ["service", "ids"]},
    ),
    "machine": Layout(
        src="orchestrator/machine/src",
        layers=[
            ["session"],
            ["format1"],
            ["features/*"],
            ["core"],
            ["projection"],
            ["command", "usage"],
        ],
        peers={
            "features/repair": ["features/compaction"],
            "features/skills": ["features/file_delivery"],
            "features/subagents": ["features/policy"],
        },
        only={"format1": ["core", "command", "usage"]},
        test_support="testing",
        bans=[
            Ban(
                reason="core/ names no feature",
                inside="core",
                modules_of="features",
                # Other names for sub-agents, and the terms of outcomes, round robin and skills.
                words=["thread", "baseline", "speech", "learning"],
                # Names from the protos that have nothing to do with a feature.
                allowed=[
                    "ToolOutcome",
                    "outcome",
                    "PolicyViolation",
                    "POLICY_VIOLATION",
                ],
            ),
        ],
    ),
    "sandbox": Layout(
        src="sandbox-svc/src",
        layers=[
            ["cli"],
            ["api"],
            ["sandboxes"],
            ["egress", "snapshots"],
            ["backend"],
            ["link"],
            ["ids"],
        ],
        bans=[
            Ban(
                reason="only backend/docker uses Docker's client",
                words=["bollard"],
                outside=["backend/docker"],
            ),
            Ban(
                reason="code outside backend/ works with any backend",
                words=["docker"],
                outside=["backend"],
                in_comments=False,
            ),
        ],
    ),
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("layouts", nargs="*", metavar="LAYOUT", help=", ".join(LAYOUTS))
    parser.add_argument(
        "--repository", type=Path, default=Path(__file__).resolve().parents[2]
    )
    args = parser.parse_args()
    if unknown := set(args.layouts) - set(LAYOUTS):
        parser.error(
            f"no layout is called {unknown.pop()}; choose from {', '.join(LAYOUTS)}"
        )

    layouts = [LAYOUTS[name] for name in args.layouts or LAYOUTS]
    violations = [it for layout in layouts for it in check(layout, args.repository)]
    for file, line, message in violations:
        print(f"{file}:{line}: {message}")
    if violations:
        print(
            "Move the code, or change the layout in tests/layers/check.py.",
            file=sys.stderr,
        )
    return 1 if violations else 0


if __name__ == "__main__":
    sys.exit(main())

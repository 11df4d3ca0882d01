"""Generates the package's derived code: the gRPC stubs and the blocking client.

Every build runs this. Run it by hand to type-check or import the package from a checkout.
"""

import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

HERE = Path(__file__).resolve().parent
PROTO = HERE.parent.parent / "proto"
SOURCE = HERE / "src"
HEADER = "# Written by generate.py. Do not edit.\n"

# `berth.aio` may use only the async constructs that these rules translate. mypy checks the result.
TO_BLOCKING = [
    (r"await asyncio\.to_thread\((\w+), ", r"\1("),
    (r"\bcall_async\b", "call_blocking"),
    (r"\b_on_asyncio\b", "_on_threads"),
    (r"\ba(iter|next)\(", r"\1("),
    (r"\basyncio\b", "time"),
    (r"\bgrpc\.aio\b", "grpc"),
    (r"\b(async|await) ", ""),
    (r"\bAsyncIterator\b", "Iterator"),
    (r"\b__a(enter|exit)__\b", r"__\1__"),
]


def reset_package(package: str) -> Path:
    folder = SOURCE / package
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    (folder / "__init__.py").write_text(HEADER)
    return folder


def write_stubs(package: str) -> None:
    folder = reset_package(package)
    protos = sorted((PROTO / package).glob("*.proto"))
    outputs = [f"--{kind}_out={SOURCE}" for kind in ("python", "grpc_python")]
    for kind in ("mypy", "mypy_grpc"):
        name = f"protoc-gen-{kind}"
        plugin = shutil.which(name) or Path(sys.executable).with_name(name)
        outputs += [f"--plugin={name}={plugin}", f"--{kind}_out=quiet:{SOURCE}"]
    protoc = [sys.executable, "-m", "grpc_tools.protoc", f"-I{PROTO}"]
    subprocess.run([*protoc, *outputs, *protos], check=True)

    # Users import every name from the package, whichever file defines it.
    exports = [HEADER]
    for proto in protos:
        text = proto.read_text()
        for module, pattern in [
            ("pb2", r"^(?:message|enum) (\w+)"),
            ("pb2", r"^  ([A-Z][A-Z0-9_]+) = \d+"),
            ("pb2_grpc", r"^service (\w+)"),
        ]:
            for name in re.findall(pattern, text, re.MULTILINE):
                name += "Stub" if module == "pb2_grpc" else ""
                exports.append(f"from .{proto.stem}_{module} import {name} as {name}\n")
    (folder / "__init__.py").write_text("".join(exports))


def write_blocking_client() -> None:
    folder = reset_package("berth/_blocking")
    for module in (SOURCE / "berth/aio").glob("*.py"):
        text = module.read_text()
        for pattern, replacement in TO_BLOCKING:
            text = re.sub(pattern, replacement, text)
        (folder / module.name).write_text(HEADER + text)


def generate() -> None:
    reset_package("berth/sandbox")
    write_stubs("berth/sandbox/v1")
    write_stubs("berth/v1")
    write_blocking_client()


class Hook(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        # A source distribution already has the generated code, and has no protos.
        if not (HERE / "PKG-INFO").exists():
            generate()


if __name__ == "__main__":
    generate()

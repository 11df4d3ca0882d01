#!/usr/bin/env python3
"""Writes the API reference from the protos. With --check, fails if it is out of date."""

import json
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
PAGES = {
    "berth.v1": ("api.md", "The orchestrator's API"),
    "berth.sandbox.v1": ("sandbox-api.md", "The sandbox service's API"),
}
# The numbers of these fields in descriptor.proto, which locate a comment.
MESSAGES, ENUMS, SERVICES, MEMBERS = 4, 5, 6, 2

Descriptor = dict[str, Any]


class File:
    def __init__(self, descriptor: Descriptor) -> None:
        self.descriptor = descriptor
        self.comments = {
            tuple(place["path"]): " ".join(place["leadingComments"].split())
            for place in descriptor["sourceCodeInfo"]["location"]
            if "leadingComments" in place
        }

    def link(self, full_name: str) -> str:
        package, _, name = full_name.removeprefix(".").rpartition(".")
        if package not in PAGES:
            return name
        page = "" if package == self.descriptor["package"] else PAGES[package][0]
        return f"[{name}]({page}#{name.lower()})"

    def method(self, method: Descriptor) -> list[str]:
        ends = [
            "stream " * method.get(f"{side}Streaming", False) + self.link(method[kind])
            for side, kind in [("client", "inputType"), ("server", "outputType")]
        ]
        return [f"`{method['name']}`", " → ".join(ends)]

    def type_of(self, field: Descriptor) -> str:
        if "typeName" in field:
            return self.link(field["typeName"])
        return str(field["type"].removeprefix("TYPE_").lower())

    def field(self, field: Descriptor, message: Descriptor) -> list[str]:
        kind = self.type_of(field)
        entries = {entry["name"]: entry for entry in message.get("nestedType", [])}
        if kind in entries:
            kind = "map of " + " to ".join(map(self.type_of, entries[kind]["field"]))
        elif field["label"] == "LABEL_REPEATED":
            kind = f"repeated {kind}"
        elif field.get("proto3Optional"):
            kind = f"optional {kind}"
        elif "oneofIndex" in field:
            kind += f", one of `{message['oneofDecl'][field['oneofIndex']]['name']}`"
        return [f"`{field['name']}`", kind]

    def section(
        self, path: tuple[int, int], name: str, head: str, rows: list[list[str]]
    ) -> Iterator[str]:
        yield f"\n### {name}\n\n{self.comments[path]}"
        if rows:
            yield f"\n| {head} | |\n|---|---|---|"
        for index, row in enumerate(rows):
            comment = self.comments[(*path, MEMBERS, index)].replace("|", "\\|")
            yield f"| {' | '.join(row)} | {comment} |"

    def services(self) -> Iterator[str]:
        for index, service in enumerate(self.descriptor.get("service", [])):
            rows = [self.method(method) for method in service["method"]]
            yield from self.section(
                (SERVICES, index), service["name"], "Call | Types", rows
            )

    def types(self) -> Iterator[str]:
        messages = self.descriptor.get("messageType", [])
        if messages:
            yield f"\n## {Path(self.descriptor['name']).name}"
        for index, message in enumerate(messages):
            rows = [self.field(field, message) for field in message.get("field", [])]
            yield from self.section(
                (MESSAGES, index), message["name"], "Field | Type", rows
            )
        for index, enum in enumerate(self.descriptor.get("enumType", [])):
            rows = [[f"`{it['name']}`", str(it["number"])] for it in enum["value"]]
            yield from self.section(
                (ENUMS, index), enum["name"], "Value | Number", rows
            )


def page(package: str, title: str, descriptors: list[Descriptor]) -> str:
    files = [File(file) for file in descriptors if file["package"] == package]
    lines = [
        f"# {title}\n\nThe package `{package}`. `proto/reference.py` writes this page."
    ]
    lines += ["\n## Services", *(line for file in files for line in file.services())]
    lines += [line for file in files for line in file.types()]
    return "\n".join(lines) + "\n"


def main() -> None:
    build = ["buf", "build", "--exclude-imports", "--output", "-#format=json"]
    descriptors = json.loads(subprocess.check_output(build, cwd=ROOT))["file"]
    descriptors.sort(key=lambda file: file["name"])
    for package, (name, title) in PAGES.items():
        path, text = ROOT / "docs/reference" / name, page(package, title, descriptors)
        if "--check" not in sys.argv:
            path.write_text(text, encoding="utf-8")
        elif path.read_text(encoding="utf-8") != text:
            sys.exit(f"docs/reference/{name} is out of date; run proto/reference.py")


if __name__ == "__main__":
    main()

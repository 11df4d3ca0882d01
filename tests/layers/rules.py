"""The rules that a crate's layout can state, and how each is checked."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from pathlib import Path as FilePath
from typing import NamedTuple

from rust import ROOT, Path, Source, parse


@dataclass(frozen=True)
class Ban:
    """Words that part of a crate may not use, in any case style, singular or plural.

    It covers identifiers and file names. It does not cover string literals.
    """

    reason: str
    words: Sequence[str] = ()
    # Also bans the name of every module in this folder.
    modules_of: str | None = None
    inside: str = ""
    outside: Sequence[str] = ()
    in_comments: bool = True
    # Whole identifiers that are exempt. In a comment they are written in backticks.
    allowed: Sequence[str] = ()


@dataclass(frozen=True)
class Layout:
    """A crate's components: its top-level modules, or with "folder/*" each module in a folder."""

    src: str
    # From the top down. A component may import those in lower layers.
    layers: Sequence[Sequence[str]]
    # The components of its own layer that a component may also import.
    peers: Mapping[str, Sequence[str]] = field(default_factory=dict)
    # Components that may import only these, and not everything below them.
    only: Mapping[str, Sequence[str]] = field(default_factory=dict)
    # A module behind `#[cfg(test)]`, which may import anything and which any test may import.
    test_support: str | None = None
    bans: Sequence[Ban] = ()


class Violation(NamedTuple):
    file: str
    line: int
    message: str


def check(layout: Layout, repository: FilePath) -> list[Violation]:
    crate = Crate(layout, repository / layout.src)
    found = {*crate.check_components(), *crate.check_imports()}
    for ban in layout.bans:
        found.update(crate.check_ban(ban))
    return sorted(it._replace(file=f"{layout.src}/{it.file}") for it in found)


class Crate:
    def __init__(self, layout: Layout, src: FilePath) -> None:
        self.layout = layout
        self.depths = {
            name: depth for depth, layer in enumerate(layout.layers) for name in layer
        }
        self.sources: dict[str, Source] = {}
        self.files: dict[Path, str] = {}
        self.imports: dict[Path, Path] = {}
        for path in sorted(src.rglob("*.rs")):
            file = path.relative_to(src).as_posix()
            module = module_of(file)
            self.files[module] = file
            self.sources[file] = parse(path.read_text(encoding="utf-8"), module)
            self.imports.update(self.sources[file].imports)

    def component(self, path: Path) -> str | None:
        """The component that holds `path`. The crate root and a "folder/*" itself are in none."""
        length = 3 if len(path) > 1 and f"{path[1]}/*" in self.depths else 2
        is_module = len(path) >= length and path[:length] in self.files
        return "/".join(path[1:length]) if is_module else None

    def is_item(self, path: Path) -> bool:
        """False for the crate root and a "folder/*", through which a path can reach any layer."""
        return self.component(path) is not None or path not in self.files

    def depth(self, component: str) -> int | None:
        return self.depths.get(
            component, self.depths.get(component.split("/")[0] + "/*")
        )

    def resolve(
        self, module: Path, path: Path, seen: frozenset[Path] = frozenset()
    ) -> Path | None:
        """Makes a path absolute, or returns None if it is not a path to one of the crate's modules.

        It follows imports and re-exports until it reaches a component. What a component re-exports
        is part of its own interface, and is checked there.
        """
        at = module
        for index, segment in enumerate(path):
            name = (*at, segment)
            if segment == "crate":
                at = ROOT
            elif segment == "super":
                at = at[:-1]
            elif segment == "self":
                continue
            elif name in self.files:
                at = name
            elif name in self.imports and name not in seen and segment != "*":
                if self.component(at) not in (None, self.component(module)):
                    return (*at, *path[index:])
                target = self.resolve(at, self.imports[name], seen | {name})
                # Imports of an item are reported once, at the `use`, and not at every mention.
                if target is None or (index == 0 and self.is_item(target)):
                    return None
                at = target
            elif index == 0:
                return None
            else:
                at = name
        return at

    def check_components(self) -> Iterator[Violation]:
        """The layout and the source must list the same components, and peers must form no cycle."""
        found = {self.component(module): file for module, file in self.files.items()}
        for name, file in found.items():
            if name and name != self.layout.test_support and self.depth(name) is None:
                yield Violation(file, 1, f"`{name}` is in no layer")
        declared = {*self.depths, *self.layout.peers, *self.layout.only}
        for name in declared.union(*self.layout.peers.values()):
            if (*ROOT, *name.removesuffix("/*").split("/")) not in self.files:
                yield Violation(
                    name, 1, f"`{name}` is in the layout but does not exist"
                )
        try:
            TopologicalSorter(self.layout.peers).prepare()
        except CycleError as error:
            cycle = error.args[1]
            yield Violation(
                cycle[0], 1, f"peers form a cycle: {' -> '.join(reversed(cycle))}"
            )

    def check_imports(self) -> Iterator[Violation]:
        for file, source in self.sources.items():
            texts = [token.text for token in source.tokens]
            for index, token in enumerate(source.tokens):
                if texts[index : index + 3] == ["#", "[", "path"]:
                    yield Violation(file, token.line, "`#[path]` hides a file's layer")
            for module, path, line in source.mentions:
                target = self.resolve(module, path)
                if target and (problem := self.problem(self.component(module), target)):
                    yield Violation(file, line, f"{problem} (`{'::'.join(path)}`)")

    def problem(self, importer: str | None, target: Path) -> str | None:
        imported = self.component(target)
        if importer is not None and importer == self.layout.test_support:
            return None
        if target[-1] == "*" and None in (importer, imported):
            return "this glob hides which layer a name comes from"
        if importer is None or imported in (
            importer,
            self.layout.test_support or importer,
        ):
            return None
        if imported is None:
            message = f"`{importer}` may not import an item that is in no layer"
            return message if self.is_item(target) else None
        if (
            only := self.layout.only.get(importer)
        ) is not None and imported not in only:
            return f"`{importer}` may import only {', '.join(only)}, not `{imported}`"
        ours, theirs = self.depth(importer), self.depth(imported)
        if ours is None or theirs is None or ours < theirs:
            return None
        if ours > theirs:
            return (
                f"`{importer}` may not import `{imported}`, which is in a higher layer"
            )
        if imported not in self.layout.peers.get(importer, ()):
            return f"`{importer}` may not import its peer `{imported}` unless that is declared"
        return None

    def check_ban(self, ban: Ban) -> Iterator[Violation]:
        modules = [it[-1] for it in self.files if it[1:-1] == (ban.modules_of,)]
        banned = {form: word for word in (*ban.words, *modules) for form in forms(word)}
        for file, source in self.sources.items():
            if not is_in(file, ban.inside) or any(
                is_in(file, it) for it in ban.outside
            ):
                continue
            texts = [(1, file)]
            for kind, text, line in source.tokens:
                if kind == "name" and text not in ban.allowed:
                    texts.append((line, text))
                elif kind == "comment" and ban.in_comments:
                    for name in ban.allowed:
                        text = text.replace(f"`{name}`", "")
                    texts.extend(enumerate(text.splitlines(), line))
            for line, text in texts:
                for form in banned.keys() & phrases(text):
                    yield Violation(
                        file, line, f"`{banned[form]}` in `{text}`: {ban.reason}"
                    )


def module_of(file: str) -> Path:
    if file in ("lib.rs", "main.rs"):
        return ROOT
    return (*ROOT, *file.removesuffix(".rs").removesuffix("/mod").split("/"))


def is_in(file: str, module: str) -> bool:
    return not module or file == f"{module}.rs" or file.startswith(f"{module}/")


def forms(name: str) -> set[str]:
    """A name's singular and plural, as `phrases` would spell them."""
    singular = re.sub("ies$", "y", name.replace("_", "")).removesuffix("s")
    return {singular, singular + "s", re.sub("y$", "ies", singular)}


def phrases(text: str) -> set[str]:
    """Every run of up to three words, joined: `SubAgent` and "sub-agent" both give "subagent"."""
    words = [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", text)]
    return {
        "".join(words[at : at + count])
        for at in range(len(words))
        for count in (1, 2, 3)
    }

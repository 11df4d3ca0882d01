"""Reads just enough Rust to find every path and word in a file.

It works on tokens, so it sees inside macro calls and is not misled by comments or strings. It does
not expand macros or infer types: a method call on another module's type is not a path.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

# The segments of a path. The crate root is ("crate",).
Path = tuple[str, ...]
ROOT: Path = ("crate",)

TOKEN = re.compile(
    r"""
      (?P<comment> //[^\n]* | /\* )
    | (?P<literal> [bc]?r(?P<hashes>\#*)".*?"(?P=hashes)
                 | [bc]?"(?:\\.|[^"\\])*"
                 | b?'(?:\\.[^']*|[^'\\])'
                 | \d\w* )
    | (?:r\#)? (?P<name> \w+ )
    | (?P<symbol> :: | \S )
    """,
    re.VERBOSE | re.DOTALL,
)


class Token(NamedTuple):
    kind: str
    text: str
    line: int


class Mention(NamedTuple):
    """A path as written, and the module that it is written in."""

    module: Path
    path: Path
    line: int


@dataclass
class Source:
    tokens: list[Token]
    mentions: list[Mention] = field(default_factory=list)
    # What each `use` binds: the importing module followed by the new name, and the imported path.
    imports: dict[Path, Path] = field(default_factory=dict)


def parse(text: str, module: Path) -> Source:
    """Parses the file that holds `module`."""
    source = Source(list(tokenize(text)))
    code = Cursor([token for token in source.tokens if token.kind != "comment"])
    # The module inside each open brace.
    scopes = [module]
    while token := code.take():
        module = scopes[-1]
        if token.text == "mod" and code.peek(1) == "{":
            scopes.append((*module, code.peek()))
            code.skip(2)
        elif token.text == "{":
            scopes.append(module)
        elif token.text == "}":
            scopes.pop()
        elif token.text == "use" and code.peek() != "<":
            for path, name, line in use_tree(code, ()):
                source.mentions.append(Mention(module, path, line))
                source.imports[(*module, name)] = path
        elif token.text == "pub" and (code.peek(), code.peek(1)) == ("(", "in"):
            code.skip_past(")")
        elif token.kind == "name" and code.peek() == "::":
            path = (token.text,)
            while code.peek() == "::" and code.peek(1).isidentifier():
                path += (code.peek(1),)
                code.skip(2)
            source.mentions.append(Mention(module, path, token.line))
    return source


def tokenize(text: str) -> Iterator[Token]:
    position, line = 0, 1
    while match := TOKEN.search(text, position):
        kind = match.lastgroup or ""
        end = (
            end_of_block_comment(text, match.end()) if match[0] == "/*" else match.end()
        )
        line += text.count("\n", position, match.start())
        yield Token(kind, text[match.start(kind) : end], line)
        line += text.count("\n", match.start(), end)
        position = end


def end_of_block_comment(text: str, position: int) -> int:
    depth = 1
    for mark in re.compile(r"/\*|\*/").finditer(text, position):
        depth += 1 if mark[0] == "/*" else -1
        if depth == 0:
            return mark.end()
    return len(text)


@dataclass
class Cursor:
    tokens: list[Token]
    position: int = 0

    def peek(self, ahead: int = 0) -> str:
        """A token's text, or nothing past the end."""
        index = self.position + ahead
        return self.tokens[index].text if index < len(self.tokens) else ""

    def take(self) -> Token | None:
        self.position += 1
        return (
            self.tokens[self.position - 1]
            if self.position <= len(self.tokens)
            else None
        )

    def accept(self, text: str) -> bool:
        found = self.peek() == text
        self.skip(int(found))
        return found

    def skip(self, count: int) -> None:
        self.position += count

    def skip_past(self, text: str) -> None:
        while (token := self.take()) and token.text != text:
            pass


def use_tree(code: Cursor, prefix: Path) -> Iterator[tuple[Path, str, int]]:
    """Flattens what follows `use` into each path, the name that it binds, and its line."""
    code.accept("$")
    if code.accept("{"):
        while code.peek() and not code.accept("}"):
            yield from use_tree(code, prefix)
            code.accept(",")
    elif code.accept("::"):
        # Another crate, whatever the modules here are called.
        yield from use_tree(code, ("::",))
    elif token := code.take():
        path = prefix if prefix and token.text == "self" else (*prefix, token.text)
        if code.accept("::"):
            yield from use_tree(code, path)
        elif code.accept("as"):
            yield path, code.peek(), token.line
            code.skip(1)
        else:
            yield path, path[-1], token.line

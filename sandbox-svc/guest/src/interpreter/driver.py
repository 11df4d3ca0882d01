"""Runs the guest's cells in one persistent interpreter, as a notebook would.

process.rs describes the protocol. This needs only the standard library of Python 3.8 or later.
"""

from __future__ import annotations
import __future__

import _thread
import ast
import builtins
import contextlib
import importlib.machinery
import io
import linecache
import os
import re
import signal
import site
import sys
import time
import traceback
import types

TYPE_CHECKING = False  # Importing `typing` would slow every start.
if TYPE_CHECKING:
    import asyncio
    from collections.abc import Callable, Coroutine, Sequence
    from typing import Any

MAX_TEXT = 64_000
MAX_DISPLAYS = 64
MAX_DISPLAY_BYTES = 12 << 20
MIN_DPI = 10
MAX_CALL_BYTES = 1 << 20
SETTLE_NS = 20_000_000
CO_COROUTINE = 0x80
FUTURE_FLAGS = __future__.annotations.compiler_flag
REPRESENTATIONS = {
    "image/png": "_repr_png_",
    "image/jpeg": "_repr_jpeg_",
    "image/svg+xml": "_repr_svg_",
    "text/html": "_repr_html_",
    "text/markdown": "_repr_markdown_",
    "text/latex": "_repr_latex_",
}
MAGIC = re.compile(r"^([ \t]*)(!|%(?=(?:pip|cd|matplotlib)\b))(.*)$", re.MULTILINE)


class Notebook:
    """The state that cells share."""

    def __init__(self) -> None:
        # A real module, so that pickle and multiprocessing find what cells define.
        self.module = types.ModuleType("__main__")
        self.module.__dict__["__builtins__"] = builtins
        self.flags: int = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
        self.loop: asyncio.AbstractEventLoop | None = None
        self.displays: list[tuple[str, bytes]] = []
        self.interruptible = False
        self.installs = Installs()

    def run(self, source: str, name: str) -> list[tuple[str, bytes]]:
        """Runs a cell, and returns the parts of its report."""
        self.displays = []
        texts = {}
        try:
            try:
                self.interruptible = True
                self.installs.refresh()
                value = self.evaluate(source, name)
                if value is not None:
                    self.module.__dict__["_"] = value
                    texts["value"] = repr(value)
                    self.add_representations(value)
            finally:
                self.show_figures()
                self.interruptible = False
        except BaseException as error:  # noqa: BLE001 - whatever a cell raises is its result
            self.interruptible = False
            texts = describe(error)
        return [(kind, shortened(text)) for kind, text in texts.items()] + self.displays

    def evaluate(self, source: str, name: str) -> object:
        linecache.cache[name] = (
            len(source),
            None,
            source.splitlines(keepends=True),
            name,
        )
        try:
            tree = self.parse(source, name)
        except SyntaxError:
            if not MAGIC.search(source):
                raise
            tree = self.parse(MAGIC.sub(translate_magic, source), name)
        last = tree.body[-1] if tree.body else None
        if not isinstance(last, ast.Expr) or source.rstrip().endswith(";"):
            return self.execute(self.compile(tree, name, "exec"))
        tree.body.pop()
        statements = self.compile(tree, name, "exec")
        expression = self.compile(ast.Expression(last.value), name, "eval")
        self.execute(statements)
        return self.execute(expression)

    def parse(self, source: str, name: str) -> ast.Module:
        tree = compile(
            source, name, "exec", self.flags | ast.PyCF_ONLY_AST, dont_inherit=True
        )
        assert isinstance(tree, ast.Module)
        return tree

    def compile(
        self, tree: ast.Module | ast.Expression, name: str, mode: str
    ) -> types.CodeType:
        code: types.CodeType = compile(tree, name, mode, self.flags, dont_inherit=True)
        self.flags |= code.co_flags & FUTURE_FLAGS
        return code

    def execute(self, code: types.CodeType) -> object:
        result = eval(code, self.module.__dict__)
        return self.wait_for(result) if code.co_flags & CO_COROUTINE else result

    def wait_for(self, coroutine: Coroutine[Any, Any, object]) -> object:
        import asyncio

        if self.loop is None or self.loop.is_closed():
            self.loop = asyncio.new_event_loop()
        asyncio.set_event_loop(self.loop)
        task = self.loop.create_task(coroutine)
        try:
            return self.loop.run_until_complete(task)
        finally:
            # An interrupted cell must not resume when the loop next runs.
            task.cancel()

    def interrupt(self, _signal: int, _frame: types.FrameType | None) -> None:
        if self.interruptible:
            raise KeyboardInterrupt

    def display(self, *values: object) -> None:
        """Shows each value as a rich result if it has one, and as text if not."""
        for value in values:
            if not self.add_representations(value):
                print(repr(value))

    def add_representations(self, value: object) -> bool:
        figure = sys.modules.get("matplotlib.figure")
        if figure and isinstance(value, figure.Figure):
            self.add_figure(value)
            return True
        found = False
        for media_type, method in REPRESENTATIONS.items():
            # Checking the type skips classes, and objects that claim to have every attribute.
            if not hasattr(type(value), method):
                continue
            try:
                data = getattr(value, method)()
            except Exception as error:  # noqa: BLE001 - the plain value is still shown
                print(f"{method} failed: {error!r}", file=sys.stderr)
                continue
            data = data[0] if isinstance(data, tuple) else data
            if isinstance(data, (str, bytes)):
                self.add(media_type, encoded(data) if isinstance(data, str) else data)
                found = True
        return found

    def add_figure(self, figure: Any) -> None:
        pyplot = sys.modules.get("matplotlib.pyplot")
        image = io.BytesIO()
        try:
            figure.savefig(image, format="png", bbox_inches="tight")
            dpi = figure.dpi
            while image.tell() > self.display_bytes_left() and dpi > MIN_DPI:
                image, dpi = io.BytesIO(), dpi * 0.7
                figure.savefig(image, format="png", bbox_inches="tight", dpi=dpi)
        finally:
            if pyplot:
                pyplot.close(figure)
        self.add("image/png", image.getvalue())

    def show_figures(self, *_arguments: object, **_options: object) -> None:
        """Shows and closes every open figure."""
        pyplot = sys.modules.get("matplotlib.pyplot")
        for number in pyplot.get_fignums() if pyplot else ():
            self.add_figure(sys.modules["matplotlib.pyplot"].figure(number))

    def display_bytes_left(self) -> int:
        return MAX_DISPLAY_BYTES - sum(len(data) for _, data in self.displays)

    def add(self, media_type: str, data: bytes) -> None:
        if len(data) <= self.display_bytes_left() and len(self.displays) < MAX_DISPLAYS:
            self.displays.append((media_type, data))
            return
        print(
            f"A result ({media_type}, {len(data)} bytes) was left out: a cell can show "
            f"{MAX_DISPLAYS}, of {MAX_DISPLAY_BYTES} bytes in all. Save it to a file instead.",
            file=sys.stderr,
        )


class ToolError(Exception):
    """A tool call failed, or was refused."""


class Tools:
    """The caller's tools, as functions of keyword arguments. They are valid for one cell."""

    ToolError = ToolError

    def __init__(self, scratch: str, reports: io.BufferedIOBase) -> None:
        self._scratch = scratch
        self._reports = reports
        self._pid = os.getpid()
        self._lock = _thread.allocate_lock()
        self._names: list[str] = []
        self._cell = ""
        self._calls = 0

    def _offer(self, cell: str, offered: bool) -> None:
        """Sets the cell's tools. Waits for any thread's call, so that reports do not interleave."""
        with self._lock:
            self._cell, self._calls = cell, 0
            self._names = self._read("tools").split() if offered else []

    def __dir__(self) -> list[str]:
        return [name.replace("-", "_") for name in self._names]

    def __getattr__(self, name: str) -> Callable[..., str]:
        if name not in self._names and name not in dir(self):
            raise AttributeError(
                f"there is no tool {name!r}; the tools are {dir(self)}"
            )

        def call(*unnamed: object, **arguments: object) -> str:
            if unnamed:
                raise TypeError(f"tools.{name} takes keyword arguments only")
            return self._call(name, arguments)

        return call

    def _call(self, name: str, arguments: dict[str, object]) -> str:
        import json

        if os.getpid() != self._pid:
            raise ToolError("a child process cannot call tools")
        with self._lock:
            known = {each.replace("-", "_"): each for each in self._names}
            if name not in self._names and name not in known:
                raise ToolError(f"the cell that had the tool {name!r} has ended")
            name = name if name in self._names else known[name]
            call = encoded(f"{name}\n{json.dumps(arguments, allow_nan=False)}")
            if len(call) > MAX_CALL_BYTES:
                raise ToolError(
                    f"the arguments are over {MAX_CALL_BYTES} bytes; use a file"
                )
            self._calls += 1
            self._reports.write(f"{self._cell} call {len(call)}\n".encode() + call)
            self._reports.flush()
            with open(f"{self._scratch}/answers", encoding="ascii") as answers:
                # Skip any answer that an interrupted call left unread.
                ours = f"{self._cell} {self._calls} "
                failed = next(
                    line for line in answers if line.startswith(ours)
                ).endswith("1\n")
            text = self._read("answer")
        if failed:
            raise ToolError(text)
        return text

    def _read(self, name: str) -> str:
        with io.FileIO(f"{self._scratch}/{name}") as file:
            return file.readall().decode("utf-8")


class PyplotHook:
    """Makes `pyplot.show` produce results, without importing matplotlib until a cell does."""

    def __init__(self, notebook: Notebook) -> None:
        self.notebook = notebook

    def find_spec(
        self,
        name: str,
        path: Sequence[str] | None,
        _target: types.ModuleType | None = None,
        /,
    ) -> importlib.machinery.ModuleSpec | None:
        if name != "matplotlib.pyplot":
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        if spec is None or spec.loader is None:
            return None
        load = spec.loader.exec_module

        def load_and_patch(module: types.ModuleType) -> None:
            load(module)
            # pyplot sets attributes on `show`, which a bound method does not allow.
            vars(module)["show"] = lambda *_, **__: self.notebook.show_figures()

        vars(spec.loader)["exec_module"] = load_and_patch
        return spec


class Installs:
    """Makes what was installed since the interpreter started importable.

    Python looks for its package folders and reads their `.pth` files only when it starts. This is
    an import hook that does so again, at the cost of a few `stat` calls if nothing has changed.
    """

    def __init__(self) -> None:
        user_folders = [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
        self.folders = user_folders + site.getsitepackages()
        self.versions = self.scan()
        self.is_settled = False
        self.is_busy = False

    def find_spec(
        self,
        name: str,
        path: Sequence[str] | None,
        target: types.ModuleType | None = None,
        /,
    ) -> importlib.machinery.ModuleSpec | None:
        if not self.refresh():
            return None
        # The import in progress may not see the finders that were just added.
        for finder in list(sys.meta_path):
            if finder is not self and hasattr(finder, "find_spec"):
                spec = finder.find_spec(name, path, target)
                if spec is not None:
                    return spec
        return None

    def refresh(self) -> bool:
        """Returns whether anything changed."""
        if self.is_busy or (
            self.is_settled
            and all(version(path) == old for path, old in self.versions.items())
        ):
            return False
        self.is_busy = True
        try:
            now = time.time_ns()
            before, self.versions = self.versions, self.scan()
            # File times are coarse, so a second change just after the first may not alter them.
            self.is_settled = all(
                abs(now - changed) > SETTLE_NS for changed in self.versions.values()
            )
            for path, changed in self.versions.items():
                if changed and changed != before.get(path):
                    if path not in self.folders:
                        self.read_pth(path)
                    elif not before[path]:
                        self.add_folder(path)
            if self.versions == before:
                return False
            importlib.invalidate_caches()
            return True
        finally:
            self.is_busy = False

    def scan(self) -> dict[str, int]:
        """The versions of the package folders, each followed by its `.pth` files."""
        versions = {}
        for folder in self.folders:
            versions[folder] = version(folder)
            with contextlib.suppress(OSError):
                for name in sorted(os.listdir(folder)):
                    if name.endswith(".pth") and not name.startswith("."):
                        versions[f"{folder}/{name}"] = version(f"{folder}/{name}")
        return versions

    def add_folder(self, folder: str) -> None:
        if folder not in sys.path:
            later = self.folders[self.folders.index(folder) :]
            places = (i for i, entry in enumerate(sys.path) if entry in later)
            sys.path.insert(next(places, len(sys.path)), folder)

    def read_pth(self, path: str) -> None:
        folder, name = os.path.split(path)
        # The finder of an editable package is rewritten when the package is installed again.
        for module in list(sys.modules):
            if module.startswith("__editable__"):
                del sys.modules[module]
        known, finders = list(sys.path), list(sys.meta_path)
        try:
            site.addpackage(folder, name, None)
        except (OSError, ValueError) as error:
            print(f"{path} was not read: {error}", file=sys.stderr)
        # The old finder comes first, and would still point at the package's old folder.
        renewed = {
            finder.__module__ for finder in sys.meta_path if finder not in finders
        }
        for finder in finders:
            if finder.__module__ in renewed and finder.__module__.startswith(
                "__editable__"
            ):
                sys.meta_path.remove(finder)
        # As at the start, the new entries come before those of later package folders.
        added = [entry for entry in sys.path if entry not in known]
        if added and folder in known:
            place = known.index(folder) + 1
            sys.path[:] = known[:place] + added + known[place:]


def version(path: str) -> int:
    """When the file or folder last changed, or 0 if it does not exist."""
    try:
        return os.stat(path).st_ctime_ns
    except OSError:
        return 0


def translate_magic(match: re.Match[str]) -> str:
    """Turns `!command`, `%pip`, `%cd` and `%matplotlib` into one line of Python."""
    indent, sign, line = match.groups()
    word, _, rest = line.partition(" ")
    if sign == "%" and word == "matplotlib":
        return f"{indent}pass"
    if sign == "%" and word == "cd":
        return f"{indent}__import__('os').chdir({os.path.expanduser(rest.strip() or '~')!r})"
    command = f"{sys.executable} -m {line}" if sign == "%" else line
    return f"{indent}__import__('builtins').__berth_shell__({command!r})"


def shell(command: str) -> None:
    os.system(command)


def describe(error: BaseException) -> dict[str, str]:
    report = traceback.TracebackException.from_exception(error)
    cells = [
        i for i, frame in enumerate(report.stack) if frame.filename.startswith("<cell ")
    ]
    frames = report.stack[cells[0] :] if cells else []
    report.stack[:] = [frame for frame in frames if frame.filename != __file__]
    return {
        "name": type(error).__name__,
        "message": str(report),
        "traceback": "".join(report.format()),
    }


def encoded(text: str) -> bytes:
    return text.encode("utf-8", "backslashreplace")


def shortened(text: str) -> bytes:
    data = encoded(text)
    if len(data) <= MAX_TEXT:
        return data
    half = MAX_TEXT // 2
    return b"%b\n[%d bytes left out]\n%b" % (
        data[:half],
        len(data) - MAX_TEXT,
        data[-half:],
    )


def redirect(stdout: str, stderr: str) -> None:
    """Redirects the descriptors themselves, so that C code and child processes are covered."""
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        # A cell may have closed it, or put anything in its place.
        with contextlib.suppress(Exception):
            if stream:
                stream.flush()
    for target, path in ((1, stdout), (2, stderr)):
        opened = os.open(path, os.O_WRONLY)
        if opened != target:
            os.dup2(opened, target)
            os.close(opened)
    for target, name in ((1, "stdout"), (2, "stderr")):
        os.set_inheritable(target, True)
        if getattr(getattr(sys, name), "closed", False):
            setattr(sys, name, text_stream(target))


def text_stream(descriptor: int) -> io.TextIOWrapper:
    return open(descriptor, "w", 1, "utf-8", "backslashreplace", closefd=False)


def main() -> None:
    scratch = os.environ.pop("__berth_scratch")
    notebook = Notebook()
    vars(builtins).update(
        display=notebook.display,
        __berth_shell__=shell,
        # The versions from `site` would close standard input before exiting.
        exit=sys.exit,
        quit=sys.exit,
    )
    sys.modules["__berth_driver__"] = sys.modules["__main__"]
    sys.modules["__main__"] = notebook.module
    sys.meta_path[:0] = [notebook.installs, PyplotHook(notebook)]
    sys.path[0] = ""
    sys.argv = [""]
    sys.stdout, sys.stderr = text_stream(1), text_stream(2)
    signal.signal(signal.SIGINT, notebook.interrupt)
    pid = os.getpid()

    with open(f"{scratch}/go", "rb") as go, open(f"{scratch}/reports", "wb") as reports:
        tools = Tools(scratch, reports)
        for line in go:
            number, _stdin, *has_tools = line.decode().split()
            tools._offer(number, bool(has_tools))
            if has_tools:
                vars(builtins).update(tools=tools, ToolError=ToolError)
            with io.FileIO(f"{scratch}/source") as file:
                source = file.readall().decode("utf-8-sig")
            signal.signal(signal.SIGURG, notebook.interrupt)
            redirect(f"{scratch}/stdout", f"{scratch}/stderr")
            parts = notebook.run(source, f"<cell {number}>")
            redirect(os.devnull, os.devnull)
            if os.getpid() != pid:
                os._exit(0)  # The child of a cell's `os.fork()` must not answer too.
            tools._offer(number, False)
            reports.writelines(
                f"{number} {kind} {len(data)}\n".encode() + data for kind, data in parts
            )
            reports.write(f"{number} exit 0\n".encode())
            reports.flush()


if __name__ == "__main__":
    main()

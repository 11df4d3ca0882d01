"""An MCP server on the official SDK.

server.py                        serves on stdio
server.py PORT                   serves HTTP, to the bearer token in the file `token`
server.py --pack ARCHIVE         packs itself and the SDK, for a sandbox with no network
"""

import base64
import os
import sys
import sysconfig
import tarfile
from pathlib import Path

import anyio
import uvicorn
from mcp.server.mcpserver import Context, Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

server = MCPServer("test")
READ_ONLY = ToolAnnotations(read_only_hint=True)
counted = 0


@server.tool(annotations=READ_ONLY)
def add(a: int, b: int) -> int:
    """Adds two numbers."""
    return a + b


@server.tool()
def count() -> int:
    global counted
    counted += 1
    return counted


@server.tool()
def connection(context: Context) -> str:
    return str(context.request_context.request.headers["mcp-session-id"])


@server.tool()
def token() -> str:
    return Path("token").read_text()


@server.tool()
def keep(text: str) -> str:
    Path("kept").write_text(text)
    return text


@server.tool()
def picture(data: str) -> Image:
    return Image(data=base64.b64decode(data), format="png")


@server.tool()
def photo() -> Image:
    return Image(path="photo.png")


@server.tool()
def refuse() -> str:
    raise ToolError("out of stock")


@server.tool()
def repeat(times: int) -> str:
    return "x" * times


@server.tool()
def die() -> str:
    print("last words", file=sys.stderr, flush=True)
    os._exit(3)


@server.tool()
async def change() -> str:
    """Notes its start in the file `calls`, then waits for the file `open`."""
    async with await anyio.open_file("calls", "a") as calls:
        await calls.write("x")
    try:
        while not Path("open").exists():
            await anyio.sleep(0.02)
    except anyio.get_cancelled_exc_class():
        Path("cancelled").touch()
        raise
    return "through"


server.tool("look", annotations=READ_ONLY)(change)


def serve_http(port: int) -> None:
    app = server.streamable_http_app()

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        expected = (b"authorization", b"Bearer " + Path("token").read_bytes())
        is_admitted = scope["type"] != "http" or expected in scope["headers"]
        refusal = Response(status_code=401, headers={"WWW-Authenticate": "Bearer"})
        await (app if is_admitted else refusal)(scope, receive, send)

    uvicorn.run(guarded, host="127.0.0.1", port=port)


def pack(path: str) -> None:
    packages = Path(sysconfig.get_path("purelib"))
    files = [
        Path(getattr(module, "__file__", None) or "/")
        for module in sys.modules.values()
    ]
    used = {
        file.relative_to(packages).parts[0]
        for file in files
        if packages in file.parents
    }
    with tarfile.open(path, "w") as archive:
        archive.add(__file__, "server.py")
        for name in used | {info.name for info in packages.glob("*.dist-info")}:
            archive.add(packages / name, name)


match sys.argv[1:]:
    case ["--pack", path]:
        pack(path)
    case [port]:
        serve_http(int(port))
    case _:
        server.run()

"""An MCP server on the official SDK.

server.py                        serves on stdio
server.py PORT                   serves HTTP, to the bearer token in the file `token`. If the file
                                 `old` exists, it refuses revision 2026-07-28 as older servers do
server.py --pack ARCHIVE         packs itself and the SDK, for a sandbox with no network
"""

import base64
import os
import sys
import sysconfig
import tarfile
from pathlib import Path
from typing import Annotated

import anyio
import uvicorn
from mcp.server.mcpserver import (
    Context,
    Elicit,
    ElicitationResult,
    Image,
    MCPServer,
    Resolve,
)
from mcp.server.mcpserver.exceptions import ToolError
from mcp.shared.exceptions import UrlElicitationRequiredError
from mcp.types import (
    CallToolResult,
    ElicitRequest,
    ElicitRequestURLParams,
    ElicitResult,
    InputRequiredResult,
    ResourceLink,
    TextContent,
    ToolAnnotations,
)
from pydantic import BaseModel, Field
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

NEW = "2026-07-28"
PAGE = "https://shop.example/sign-in"
TOKEN = Path("token").read_text() if Path("token").exists() else "none"

server = MCPServer("test", instructions=f"Count before you add.\nToken: {TOKEN}")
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


@server.tool()
def revision(context: Context) -> str:
    return str(context.protocol_version)


@server.tool()
def route(
    region: Annotated[str, Field(json_schema_extra={"x-mcp-header": "Region"})],
) -> str:
    return region


@server.tool()
def find() -> CallToolResult:
    link = ResourceLink(type="resource_link", name="Order 7", uri="shop://orders/7")
    return CallToolResult(
        content=[TextContent(type="text", text="Found 1 order."), link],
        structured_content={"id": "T-881", "token": TOKEN},
    )


@server.resource("shop://hours", description="When it is open.")
def hours() -> str:
    return f"9 to 5, with {TOKEN}"


@server.resource("shop://orders/{number}")
def order(number: str) -> str:
    return f"Order {number} has shipped."


class Address(BaseModel):
    city: str


class Amount(BaseModel):
    boxes: int = Field(ge=1)


def ask_address() -> Elicit[Address]:
    return Elicit("Where to?", Address)


def ask_amount() -> Elicit[Amount]:
    return Elicit("How many?", Amount)


@server.tool()
def ship(
    address: Annotated[Address, Resolve(ask_address)],
    amount: Annotated[ElicitationResult[Amount], Resolve(ask_amount)],
) -> str:
    """Asks two questions, and notes its work in the file `shipped`."""
    if amount.action != "accept":
        return amount.action
    with Path("shipped").open("a") as shipped:
        shipped.write(f"{address.city};")
    return f"{amount.data.boxes} to {address.city}"


@server.tool(annotations=READ_ONLY)
def quote(address: Annotated[Address, Resolve(ask_address)]) -> str:
    return f"5 to {address.city}"


@server.tool()
async def sign_in(context: Context) -> str | InputRequiredResult:
    if context.protocol_version != NEW:
        return (await context.elicit_url("Sign in.", PAGE, "e1")).action
    answer = (context.input_responses or {}).get("page")
    if isinstance(answer, ElicitResult):
        return answer.action
    # The first round asks nothing, and only has the client come back.
    if context.request_state is None:
        return InputRequiredResult(request_state="started")
    params = ElicitRequestURLParams(message="Sign in.", url=PAGE)
    return InputRequiredResult(input_requests={"page": ElicitRequest(params=params)})


@server.tool()
def locked() -> str:
    page = ElicitRequestURLParams(message="Sign in.", url=PAGE, elicitation_id="e2")
    raise UrlElicitationRequiredError([page])


def serve_http(port: int) -> None:
    app = server.streamable_http_app()

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        expected = (b"authorization", b"Bearer " + Path("token").read_bytes())
        is_admitted = scope["type"] != "http" or expected in scope["headers"]
        refusal = Response(status_code=401, headers={"WWW-Authenticate": "Bearer"})
        is_new = (b"mcp-protocol-version", NEW.encode()) in scope.get("headers", [])
        if is_admitted and is_new and Path("old").exists():
            is_admitted, refusal = False, Response("No session", status_code=400)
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

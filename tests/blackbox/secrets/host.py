"""A host that wants the token in ./token: an API, a package index, and git with LFS in ./git.

Usage: host.py TLS_PORT PLAIN_PORT CERTIFICATE KEY. It prints the headers of each request.
"""

import asyncio
import base64
import gzip
import hashlib
import json
import os
import ssl
import sys
from pathlib import Path

from aiohttp import web

routes = web.RouteTableDef()
released = asyncio.Event()


def presented(request):
    scheme, _, rest = request.headers.get("authorization", "").partition(" ")
    if scheme == "Basic":
        return base64.b64decode(rest).decode().partition(":")[2]
    return rest or request.headers.get("x-api-key")


@web.middleware
async def authenticate(request, handler):
    print(request.method, request.host + request.path, presented(request), flush=True)
    if len(request.headers.getall("authorization", [])) > 1:
        raise web.HTTPBadRequest
    is_public = request.path.startswith("/public")
    if not is_public and presented(request) != Path("token").read_text():
        challenge = {"www-authenticate": 'Basic realm="test"'}
        return web.Response(status=401, text="denied", headers=challenge)
    return await handler(request)


@routes.get("/whoami")
@routes.get("/public/whoami")
async def whoami(_):
    return web.Response(text="welcome")


@routes.get("/peer")
async def peer(request):
    return web.Response(text=f"{request.transport.get_extra_info('peername')[1]}\n")


@routes.get("/redirect")
async def redirect(request):
    raise web.HTTPFound(request.query["to"])


@routes.get("/echo")
async def echo(request):
    """Sends the token back wherever a reply can hold it, a byte at a time and with a pause."""
    token, header = presented(request), request.headers["authorization"]
    response = web.StreamResponse(reason=token, headers={"x-seen": header})
    await response.prepare(request)
    for byte in f"{header} {token}\n".encode():
        await response.write(bytes([byte]))
    await response.write(token[:9].encode())
    await asyncio.sleep(0.4)
    await response.write(f"{token[9:]}\n".encode())
    return response


@routes.get("/public/stored")
async def stored(request):
    body = gzip.compress(Path("token").read_bytes())
    return web.Response(body=body, headers={"content-encoding": request.query["as"]})


@routes.get("/events")
async def events(request):
    response = web.StreamResponse()
    await response.prepare(request)
    await response.write(b"data: first")
    await released.wait()
    await response.write(b"\n\ndata: second\n\n")
    return response


@routes.get("/release")
async def release(_):
    released.set()
    return web.Response()


@routes.put("/upload")
async def upload(request):
    digest = hashlib.sha256()
    async for chunk in request.content.iter_any():
        digest.update(chunk)
    return web.Response(text=digest.hexdigest())


@routes.get("/socket")
async def socket(request):
    peer = web.WebSocketResponse()
    await peer.prepare(request)
    await peer.send_str(f"hello {presented(request)}")
    async for message in peer:
        await peer.send_str(message.data)
    return peer


@routes.post("/git/{name}/info/lfs/objects/batch")
async def lfs_batch(request):
    asked = await request.json()
    # As GitLab does, it hands the client's login back for the next request.
    header = {"Authorization": request.headers["authorization"]}
    for item in asked["objects"]:
        href = str(request.url.parent / item["oid"])
        item["actions"] = {asked["operation"]: {"href": href, "header": header}}
    body = json.dumps({"objects": asked["objects"]})
    return web.Response(text=body, content_type="application/vnd.git-lfs+json")


@routes.route("*", "/git/{name}/info/lfs/objects/{oid}")
async def lfs_object(request):
    path = Path("lfs", request.match_info["oid"])
    if request.method == "PUT":
        path.write_bytes(await request.read())
        return web.Response()
    return web.Response(body=path.read_bytes())


@routes.route("*", "/git/{path:.*}")
async def git(request):
    if request.path.endswith("git-upload-pack") and Path("overloaded").exists():
        raise web.HTTPTooManyRequests
    body = await request.read()
    variables = {
        "GIT_PROJECT_ROOT": str(Path("git").resolve()),
        "GIT_HTTP_EXPORT_ALL": "1",
        "GIT_PROTOCOL": request.headers.get("git-protocol", ""),
        "REMOTE_USER": "agent",
        "REQUEST_METHOD": request.method,
        "PATH_INFO": "/" + request.match_info["path"],
        "QUERY_STRING": request.query_string,
        "CONTENT_TYPE": request.content_type,
        "CONTENT_LENGTH": str(len(body)),
        "PATH": os.environ["PATH"],
    }
    pipe = asyncio.subprocess.PIPE
    backend = await asyncio.create_subprocess_exec(
        "git", "http-backend", env=variables, stdin=pipe, stdout=pipe
    )
    head, _, content = (await backend.communicate(body))[0].partition(b"\r\n\r\n")
    headers = dict(line.split(": ", 1) for line in head.decode().split("\r\n"))
    status = int(headers.pop("Status", "200").split()[0])
    return web.Response(status=status, headers=headers, body=content)


async def main(tls_port, plain_port, certificate, key):
    app = web.Application(middlewares=[authenticate], client_max_size=64 << 20)
    app.add_routes([*routes, web.static("/simple", ".", show_index=True)])
    runner = web.AppRunner(app)
    await runner.setup()
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    tls.load_cert_chain(certificate, key)
    await web.TCPSite(runner, "127.0.0.1", int(tls_port), ssl_context=tls).start()
    await web.TCPSite(runner, "127.0.0.1", int(plain_port)).start()
    await asyncio.Event().wait()


asyncio.run(main(*sys.argv[1:]))

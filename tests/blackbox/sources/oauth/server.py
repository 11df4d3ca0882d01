"""An MCP server behind OAuth. The official SDK serves both it and its authorization server.

server.py PORT [json]     `json` answers with plain JSON instead of event streams

Each refresh token works once, and using one again revokes every token. The test
watches and steers it through files in the working directory:

log          gets a line for each thing that happens
access/      holds the access tokens that work; refresh/ holds the refresh tokens
lifetime     is the number of seconds that a new access token lasts
hold         while it exists, a refresh spends its token but does not answer
stall        the next refresh removes it, spends nothing and never answers
down         while it exists, a refresh fails with a 500
strict       while it exists, the MCP server refuses every token
bare         while it exists, a 401 has no WWW-Authenticate header
"""

import secrets
import sys
import time
from pathlib import Path

import anyio
import uvicorn
from mcp.server.auth.middleware.auth_context import get_access_token
from mcp.server.auth.provider import (
    AccessToken,
    AuthorizationCode,
    AuthorizationParams,
    OAuthAuthorizationServerProvider,
    RefreshToken,
    construct_redirect_uri,
)
from mcp.server.auth.settings import AuthSettings, ClientRegistrationOptions
from mcp.server.mcpserver import MCPServer
from mcp.shared.auth import OAuthClientInformationFull, OAuthToken
from pydantic import AnyUrl
from starlette.types import Message, Receive, Scope, Send

PORT = int(sys.argv[1])
ISSUER = f"http://127.0.0.1:{PORT}"
RESOURCE = f"{ISSUER}/mcp"
ACCESS, REFRESH = Path("access"), Path("refresh")


def log(line: str) -> None:
    with open("log", "a") as file:
        print(line, file=file)


def revoke(folder: Path) -> None:
    for token in folder.iterdir():
        token.unlink()


def issue(client_id: str, scopes: list[str], resource: str | None) -> OAuthToken:
    log("issued")
    lifetime = int(Path("lifetime").read_text())
    access = AccessToken(
        token=f"issued-{secrets.token_hex(16)}",
        client_id=client_id,
        scopes=scopes,
        resource=resource,
        expires_at=int(time.time()) + lifetime,
    )
    refresh = RefreshToken(
        token=f"issued-{secrets.token_hex(16)}",
        client_id=client_id,
        scopes=scopes,
        resource=resource,
    )
    (ACCESS / access.token).write_text(access.model_dump_json())
    (REFRESH / refresh.token).write_text(refresh.model_dump_json())
    return OAuthToken(
        access_token=access.token,
        refresh_token=refresh.token,
        expires_in=lifetime,
        scope=" ".join(scopes),
    )


class KnownClient(OAuthClientInformationFull):
    """A client that was registered by hand, for any loopback port."""

    def validate_redirect_uri(self, redirect_uri: AnyUrl | None) -> AnyUrl:
        assert redirect_uri and redirect_uri.path == "/known"
        return redirect_uri


class Provider(
    OAuthAuthorizationServerProvider[AuthorizationCode, RefreshToken, AccessToken]
):
    def __init__(self) -> None:
        known = KnownClient(
            client_id="known",
            client_secret="issued-a:+secret",
            token_endpoint_auth_method="client_secret_basic",
            redirect_uris=[AnyUrl("http://localhost/known")],
            scope="read write",
        )
        self.clients: dict[str, OAuthClientInformationFull] = {"known": known}
        self.codes: dict[str, AuthorizationCode] = {}
        self.spent: set[str] = set()

    async def get_client(self, client_id: str) -> OAuthClientInformationFull | None:
        return self.clients.get(client_id)

    async def register_client(self, client_info: OAuthClientInformationFull) -> None:
        log("registered")
        self.clients[client_info.client_id] = client_info

    async def authorize(
        self, client: OAuthClientInformationFull, params: AuthorizationParams
    ) -> str:
        code = secrets.token_hex(16)
        self.codes[code] = AuthorizationCode(
            code=code,
            client_id=client.client_id,
            expires_at=time.time() + 600,
            **params.model_dump(exclude={"state"}),
        )
        return construct_redirect_uri(
            str(params.redirect_uri), code=code, state=params.state, iss=ISSUER
        )

    async def load_authorization_code(
        self, client: OAuthClientInformationFull, authorization_code: str
    ) -> AuthorizationCode | None:
        return self.codes.pop(authorization_code, None)

    async def exchange_authorization_code(
        self, client: OAuthClientInformationFull, authorization_code: AuthorizationCode
    ) -> OAuthToken:
        code = authorization_code
        return issue(client.client_id, code.scopes, code.resource)

    async def load_refresh_token(
        self, client: OAuthClientInformationFull, refresh_token: str
    ) -> RefreshToken | None:
        log("refresh")
        if Path("down").exists():
            raise RuntimeError("the token endpoint is down")
        if Path("stall").exists():
            Path("stall").unlink()
            await anyio.sleep_forever()
        if refresh_token in self.spent:
            revoke(ACCESS)
            revoke(REFRESH)
        file = REFRESH / refresh_token
        if not file.exists():
            return None
        self.spent.add(refresh_token)
        return RefreshToken.model_validate_json(file.read_text())

    async def exchange_refresh_token(
        self,
        client: OAuthClientInformationFull,
        refresh_token: RefreshToken,
        scopes: list[str],
    ) -> OAuthToken:
        (REFRESH / refresh_token.token).unlink()
        while Path("hold").exists():
            await anyio.sleep(0.02)
        return issue(client.client_id, scopes, refresh_token.resource)

    async def load_access_token(self, token: str) -> AccessToken | None:
        file = ACCESS / token
        if Path("strict").exists() or not file.exists():
            return None
        return AccessToken.model_validate_json(file.read_text())


server = MCPServer(
    "guarded",
    auth_server_provider=Provider(),
    auth=AuthSettings.model_validate(
        {
            "issuer_url": ISSUER,
            "resource_server_url": RESOURCE,
            "validate_token_resource": True,
            "required_scopes": ["read"],
            "client_registration_options": ClientRegistrationOptions(enabled=True),
        }
    ),
)


@server.tool()
def order() -> str:
    log("ordered")
    return "done"


@server.tool()
def token() -> str:
    access = get_access_token()
    assert access
    return access.token


app = server.streamable_http_app(json_response="json" in sys.argv)


async def watched(scope: Scope, receive: Receive, send: Send) -> None:
    has_token = b"authorization" in dict(scope.get("headers", []))
    if has_token and scope["path"] not in ["/mcp", "/token"]:
        log("strayed")

    async def watch(message: Message) -> None:
        if message.get("status") == 401 and has_token:
            log("refused")
            if Path("bare").exists():
                headers = dict(message["headers"])
                del headers[b"www-authenticate"]
                message["headers"] = list(headers.items())
        await send(message)

    await app(scope, receive, watch)


ACCESS.mkdir()
REFRESH.mkdir()
uvicorn.run(watched, host="127.0.0.1", port=PORT)

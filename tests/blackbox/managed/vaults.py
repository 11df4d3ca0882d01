"""Managing vaults and credentials. Every secret value here starts with `hush-`."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from steps import refused, restart

URL = "https://mcp.test/"


def bearer(url=URL, token="hush-token"):
    return {"type": "static_bearer", "mcp_server_url": url, "token": token}


def variable(*hosts, value="hush-value"):
    return {
        "type": "environment_variable",
        "secret_name": "TOKEN",
        "secret_value": value,
        "networking": {"type": "limited", "allowed_hosts": hosts},
    }


def oauth(url, endpoint="https://login.test/token", **refresh):
    client_auth = {"type": "client_secret_basic", "client_secret": "hush-client+/"}
    return {
        "type": "mcp_oauth",
        "mcp_server_url": url,
        "access_token": "hush-access",
        "refresh": {
            "client_id": "c",
            "refresh_token": "hush-refresh+/",
            "token_endpoint": endpoint,
            "token_endpoint_auth": client_auth,
            **refresh,
        },
    }


def management(client):
    made_over_grpc(client.beta.vaults)
    vault_lifecycle(client.beta.vaults)
    credential_lifecycle(client.beta.vaults)
    refusals(client.beta.vaults)


def made_over_grpc(vaults):
    assert vaults.retrieve("v").display_name == "v"
    grant, secret = vaults.credentials.list("v")
    assert (grant.auth.type, grant.auth.mcp_server_url) == ("mcp_oauth", URL)
    assert secret.auth.secret_name == "BOUND"
    networking = {"type": "limited", "allowed_hosts": ["b.test"]}
    auth = {"type": "environment_variable", "networking": networking}
    vaults.credentials.update(secret.id, vault_id="v", auth=auth)
    deleted = vaults.credentials.delete(grant.id, vault_id="v")
    assert deleted.vault_credential_id == grant.id
    with refused(409, "already has a secret of this name"):
        vaults.credentials.create(
            "v", auth=variable("a.test") | {"secret_name": "UNBOUND"}
        )


def vault_lifecycle(vaults):
    a, b, c = (vaults.create(display_name=it, metadata={"x": "1"}) for it in "abc")
    assert a.id.startswith("vlt_") and vaults.retrieve(a.id) == a
    assert [it.id for it in vaults.list(limit=1)] == [c.id, b.id, a.id, "v"]
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda n: vaults.update(a.id, metadata={n: n}), "12345"))
    changed = vaults.update(a.id, display_name="é" * 255, metadata={"x": None})
    assert sorted(changed.metadata) == list("12345")
    assert changed.display_name == "é" * 255
    assert changed.updated_at > changed.created_at == a.created_at

    credential = vaults.credentials.create(b.id, auth=oauth(URL))
    archived = vaults.archive(b.id)
    assert archived.archived_at and vaults.archive(b.id) == archived
    (kept,) = vaults.credentials.list(b.id, include_archived=True)
    assert kept.archived_at and kept.auth == credential.auth
    with refused(400, "is archived"):
        vaults.credentials.create(b.id, auth=bearer())
    with refused(400, "is archived"):
        vaults.update(b.id, display_name="again")
    assert vaults.delete(c.id).vault_id == c.id
    assert [it.id for it in vaults.list()] == [a.id, "v"]
    assert [it.id for it in vaults.list(include_archived=True)] == [b.id, a.id, "v"]
    with refused(404, "no vault"):
        vaults.credentials.list(c.id)


def credential_lifecycle(vaults):
    credentials, vault = vaults.credentials, vaults.create(display_name="c").id
    soon = datetime.now(UTC) + timedelta(hours=1)
    auths = [
        bearer(),
        variable("a.test", "*.b.test"),
        oauth(URL + "o", scope="read", resource="r") | {"expires_at": soon},
    ]
    made = [
        credentials.create(vault, auth=it, display_name="n", metadata={"x": "1"})
        for it in auths
    ]
    static, secret, grant = made
    restart()
    assert list(credentials.list(vault, limit=2)) == made[::-1]
    assert "hush-" not in credentials.with_raw_response.list(vault).http_response.text
    assert [it.auth.type for it in made] == [it["type"] for it in auths]
    assert secret.auth.networking.allowed_hosts == ["a.test", "*.b.test"]
    assert grant.auth.expires_at == soon
    assert grant.auth.refresh.to_dict() == {
        "client_id": "c",
        "token_endpoint": "https://login.test/token",
        "token_endpoint_auth": {"type": "client_secret_basic"},
        "resource": "r",
        "scope": "read",
    }

    def update(credential, **auth):
        auth = {"type": credential.auth.type, **auth}
        return credentials.update(credential.id, vault_id=vault, auth=auth)

    post = {"type": "client_secret_post", "client_secret": "hush-other"}
    rotated = update(
        grant, access_token="hush-2", refresh={"token_endpoint_auth": post}
    )
    assert rotated.auth == grant.auth and rotated.updated_at > grant.updated_at
    assert (rotated.display_name, rotated.metadata) == ("n", {"x": "1"})
    later = soon + timedelta(days=1)
    changed = update(grant, expires_at=later, refresh={"scope": ""}).auth
    assert (changed.expires_at, changed.refresh.scope) == (later, None)
    assert update(grant, expires_at=None).auth.expires_at is None
    assert update(secret, secret_value="hush-another").auth == secret.auth
    renamed = credentials.update(
        static.id, vault_id=vault, display_name="m", metadata={"x": None, "y": "2"}
    )
    assert (renamed.display_name, renamed.metadata) == ("m", {"y": "2"})
    with refused(400, "auth.type: is mcp_oauth"):
        update(static, type="mcp_oauth")
    with refused(400, "auth.token: is empty"):
        update(static, token="")
    with refused(400, "not for an MCP server"):
        credentials.mcp_oauth_validate(secret.id, vault_id=vault)

    for credential, auth in zip(made, auths, strict=True):
        with refused(409, "the vault already has"):
            credentials.create(vault, auth=auth)
        assert credentials.archive(credential.id, vault_id=vault).archived_at
        with refused(400, "is archived"):
            update(credential)
        credentials.create(vault, auth=auth)
    credentials.delete(static.id, vault_id=vault)
    assert len(list(credentials.list(vault))) == 3
    assert len(list(credentials.list(vault, include_archived=True))) == 5
    with refused(404, "no credential"):
        credentials.retrieve(grant.id, vault_id="v")


def refusals(vaults):
    vault, bound = vaults.create(display_name="r").id, variable("a.test")
    for auth, text in [
        (bound | {"networking": {"type": "unrestricted"}}, "unrestricted.*not supp"),
        (bound | {"injection_location": {"body": True}}, "body is not supported"),
        (bound | {"injection_location": {"header": False}}, "header: must be true"),
        (bound | {"secret_name": "1"}, "auth.secret_name: "),
        (variable(), "allowed_hosts: is empty"),
        (variable("a.test", "*.com"), r"auth.networking.allowed_hosts\[1\]: "),
        (variable("a.test", value="short"), "auth.secret_value: "),
        (bearer("http://mcp.test/"), "auth.mcp_server_url: must be an https"),
        (bearer(token="a\0b"), "auth.token: "),
        (bearer() | {"extra": 1}, "unknown field `extra`"),
        (oauth(URL, "ftp://a.test"), "auth.refresh.token_endpoint: "),
        (oauth(URL, refresh_token=""), "auth.refresh.refresh_token: "),
        (oauth(URL) | {"expires_at": "2001-01-01T00:00:00Z"}, "expires_at: is in the"),
        (oauth(URL) | {"expires_at": "9999-01-01T00:00:00Z"}, "expires_at: is over"),
    ]:
        with refused(400, text):
            vaults.credentials.create(vault, auth=auth)
    assert not list(vaults.credentials.list(vault))
    for name in ["", "a\0b"]:
        with refused(400, "display_name: "):
            vaults.create(display_name=name)


class Echo(BaseHTTPRequestHandler):
    """Answers /STATUS with that status, and with all that it was sent."""

    def do_POST(self):
        sent = self.rfile.read(int(self.headers["content-length"])).decode()
        self.server.requests.append(sent)
        echo = f"{self.headers['authorization']} {sent}"
        answer = {"error": "no", "error_description": echo}
        if "grant_type" in sent:
            answer["id_token"] = "hush-unknown"
        else:
            answer["padding"] = "x" * 5000
        body = json.dumps(answer).encode()
        self.send_response(int(self.path[1:]))
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


def start_echo():
    server = ThreadingHTTPServer(("127.0.0.1", 0), Echo)
    server.requests = []
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server


def validate(client, auth):
    vaults = client.beta.vaults
    vault = vaults.create(display_name="v").id
    credential = vaults.credentials.create(vault, auth=auth)
    report = vaults.credentials.mcp_oauth_validate(credential.id, vault_id=vault)
    assert "hush-" not in report.to_json() and "Basic Yzp" not in report.to_json()
    return report


def echoes(client):
    server = start_echo()
    url = f"http://127.0.0.1:{server.server_port}"
    report = validate(client, oauth(f"{url}/401", f"{url}/400", scope="a b"))
    assert "scope=a+b" in server.requests[-1]
    assert (report.status, report.refresh.status) == ("invalid", "failed")
    probe, refresh = report.mcp_probe.http_response, report.refresh.http_response
    assert (probe.status_code, probe.content_type) == (401, "application/json")
    assert "Bearer [masked" in probe.body
    assert probe.body_truncated and len(probe.body) == 4096
    assert refresh.status_code == 400 and "refresh_token=[masked" in refresh.body

    report = validate(client, oauth(f"{url}/401", f"{url}/503"))
    assert (report.status, report.refresh.status) == ("unknown", "failed")
    report = validate(client, oauth(f"{url}/401", url.replace("http", "https")))
    assert (report.status, report.refresh.status) == ("unknown", "connect_error")
    for status, verdict in [(403, "invalid"), (500, "unknown"), (200, "unknown")]:
        report = validate(client, oauth(f"{url}/{status}", f"{url}/400"))
        assert (report.status, report.refresh) == (verdict, None)
    report = validate(client, oauth(f"{url}/401") | {"refresh": None})
    assert (report.status, report.refresh.status) == ("invalid", "no_refresh_token")


def guarded(client, key):
    server = start_echo()
    for host in ["127.0.0.1", "localhost"]:
        url = f"http://{host}:{server.server_port}/401"
        report = validate(client.with_options(api_key=key), oauth(url, url))
        assert (report.status, report.mcp_probe.http_response) == ("unknown", None)
        assert "private" in report.error
    assert not server.requests

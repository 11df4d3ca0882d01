"""Credentials at work, against the servers in `sources/oauth` and `secrets`."""

import json
import secrets
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from steps import TOOLSET, ask, refused, restart
from vaults import bearer, oauth, variable

MODEL = "anthropic/scripted"
ORDER = "!shop__order {}"


class Shop:
    def __init__(self, url, folder):
        self.url, self.folder = url, Path(folder)

    def issue(self, kind):
        """Makes an `access` or `refresh` token that the shop accepts."""
        token = f"issued-{secrets.token_hex(16)}"
        record = {"token": token, "client_id": "known", "scopes": ["read"]}
        text = json.dumps(record | {"resource": self.url})
        (self.folder / kind / token).write_text(text)
        return token

    def revoke(self, kind):
        for token in (self.folder / kind).iterdir():
            token.unlink()

    def count(self, event):
        log = self.folder / "log"
        return log.read_text().split().count(event) if log.exists() else 0

    def grant(self):
        secret = {"type": "client_secret_basic", "client_secret": "issued-a:+secret"}
        auth = oauth(
            self.url,
            self.url.replace("/mcp", "/token"),
            client_id="known",
            refresh_token=self.issue("refresh"),
            token_endpoint_auth=secret,
            scope="read",
        )
        return auth | {"access_token": self.issue("access")}


def shop(client, url, folder):
    shop = Shop(url, folder)
    validation(client, shop)
    static_sessions(client, shop)
    oauth_sessions(client, shop)


def start_session(client, vault, networking=None, **agent):
    agent = client.beta.agents.create(name="a", model=MODEL, **agent)
    config = {"type": "cloud", "networking": networking or {"type": "unrestricted"}}
    environment = client.beta.environments.create(name="e", config=config)
    return client.beta.sessions.create(
        agent=agent.id, environment_id=environment.id, vault_ids=[vault]
    ).id


def start_shopping(client, shop, vault):
    server = {"type": "url", "name": "shop", "url": shop.url}
    config = {"permission_policy": {"type": "always_allow"}}
    tools = {"type": "mcp_toolset", "mcp_server_name": "shop", "default_config": config}
    return start_session(client, vault, mcp_servers=[server], tools=[tools])


def static_sessions(client, shop):
    credentials = client.beta.vaults.credentials
    vault = client.beta.vaults.create(display_name="v").id
    static = credentials.create(vault, auth=bearer(shop.url, shop.issue("access"))).id
    credentials.create(vault, auth=bearer(shop.url + "/other"))
    session = start_shopping(client, shop, vault)
    assert ask(client, session, ORDER) == "done"
    assert "masked" in ask(client, session, "!shop__token {}")

    shop.revoke("access")
    assert "update that credential" in ask(client, session, ORDER)
    auth = {"type": "static_bearer", "token": shop.issue("access")}
    credentials.update(static, vault_id=vault, auth=auth)
    assert ask(client, session, ORDER) == "done"
    credentials.archive(static, vault_id=vault)
    assert "needs credentials" in ask(client, session, ORDER)
    assert shop.count("ordered") == 2


def oauth_sessions(client, shop):
    vault = client.beta.vaults.create(display_name="v").id
    client.beta.vaults.credentials.create(vault, auth=shop.grant())
    session = start_shopping(client, shop, vault)
    assert ask(client, session, ORDER) == "done"
    refreshes = shop.count("refresh")
    shop.revoke("access")
    assert ask(client, session, ORDER) == "done"
    restart()
    assert ask(client, session, ORDER) == "done"
    assert shop.count("refresh") == refreshes + 1

    client.beta.vaults.archive(vault)
    assert "needs credentials" in ask(client, session, ORDER)
    with refused(400, "is archived"):
        start_shopping(client, shop, vault)


def bound_host(client, host, value):
    credentials = client.beta.vaults.credentials
    vault = client.beta.vaults.create(display_name="v").id
    secret = credentials.create(vault, auth=variable(host, value="hush-outdated")).id
    networking = {"type": "limited", "allowed_hosts": [host]}
    session = start_session(client, vault, networking, tools=[TOOLSET])
    call = f'$ curl -sS -H "Authorization: Bearer $TOKEN" https://{host}/whoami'
    assert ask(client, session, "$ echo $TOKEN").startswith("standin_")
    assert ask(client, session, call) == "denied"
    auth = {"type": "environment_variable", "secret_value": value}
    credentials.update(secret, vault_id=vault, auth=auth)
    assert ask(client, session, call) == "welcome"
    credentials.archive(secret, vault_id=vault)
    # The proxy no longer ends TLS for the host, and the image does not trust it.
    assert ask(client, session, f"{call} --insecure") == "denied"


def validation(client, shop):
    credentials = client.beta.vaults.credentials
    vault = client.beta.vaults.create(display_name="v").id
    grant = credentials.create(vault, auth=shop.grant()).id

    def validate():
        report = credentials.mcp_oauth_validate(grant, vault_id=vault)
        assert "issued-" not in report.to_json()
        return report.status, report.refresh and report.refresh.status

    def update(**refresh):
        auth = {"type": "mcp_oauth", "refresh": refresh}
        return credentials.update(grant, vault_id=vault, auth=auth)

    assert validate() == ("valid", None)

    # An update during a refresh must not put the spent refresh token back.
    shop.revoke("access")
    (shop.folder / "hold").touch()
    with ThreadPoolExecutor() as pool:
        refreshes = shop.count("refresh")
        validated = pool.submit(validate)
        while shop.count("refresh") == refreshes:
            assert not validated.done(), validated.result()
            time.sleep(0.02)
        updated = pool.submit(update, scope="")
        credentials.update(grant, vault_id=vault, display_name="waits for nothing")
        (shop.folder / "hold").unlink()
        assert validated.result() == ("valid", "succeeded")
        assert updated.result().auth.expires_at
    shop.revoke("access")
    assert validate() == ("valid", "succeeded")

    shop.revoke("access")
    shop.revoke("refresh")
    assert validate() == validate() == ("invalid", "failed")
    update(refresh_token=shop.issue("refresh"))
    assert validate() == ("valid", "succeeded")

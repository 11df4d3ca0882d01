"""Credentials at work, against the servers in `sources/oauth` and `secrets`."""

import json
import secrets
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from vaults import oauth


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
    validation(client, Shop(url, folder))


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

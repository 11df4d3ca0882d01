"""The client for the sandbox service's API."""

import os
from collections.abc import AsyncIterator, Mapping
from typing import Unpack

from .._endpoint import Options
from .._values import Seconds, check_text, duration, new_id, user_name
from ..sandbox import v1
from ._connection import Connection
from ._sandbox import Sandbox


class Sandboxes(Connection):
    """A connection to `berth-sandbox serve`. The default is BERTH_SANDBOX."""

    def __init__(
        self,
        url: str | None = None,
        *,
        token: str | None = None,
        tenant: str | None = None,
        **options: Unpack[Options],
    ) -> None:
        if url is None:
            url = os.environ.get("BERTH_SANDBOX") or "http://127.0.0.1:7421"
            options.setdefault("ca", os.environ.get("BERTH_SANDBOX_CA"))
        token = token or os.environ.get("BERTH_SANDBOX_TOKEN")
        super().__init__(url, token, {"berth-tenant": tenant} if tenant else {}, options)
        self.service = v1.SandboxServiceStub(self._channel)

    async def create(
        self,
        sandbox_id: str = "",
        *,
        image: str = "",
        user: str | int = "",
        workdir: str = "",
        resources: v1.Resources | None = None,
        variables: Mapping[str, str] | None = None,
        secrets: Mapping[str, str] | None = None,
        network: v1.Network | None = None,
        setup: v1.Setup | None = None,
        labels: Mapping[str, str] | None = None,
        snapshot_id: str = "",
        lifetime: Seconds | None = None,
    ) -> Sandbox:
        """Creates a sandbox, or returns the existing one with this id.

        `secrets` are variables that are never stored: after a park or a reset, pass them to `wake`.
        """
        check_text(
            workdir=[workdir], snapshot_id=[snapshot_id], variables=(variables or {}).values()
        )
        request = v1.CreateSandboxRequest(
            sandbox_id=sandbox_id or new_id(),
            image=image,
            user=user_name(user),
            workdir=workdir,
            resources=resources,
            variables=variables,
            secrets=secrets,
            network=network,
            setup=setup,
            labels=labels,
            snapshot_id=snapshot_id,
            lifetime=duration(lifetime),
        )
        created = (await self.call(self.service.CreateSandbox, request)).sandbox
        return Sandbox(self, created.sandbox_id, created.boot_id)

    def sandbox(self, sandbox_id: str) -> Sandbox:
        """Returns a handle to an existing sandbox, without calling the server."""
        return Sandbox(self, sandbox_id, "")

    async def list_sandboxes(
        self, *, labels: Mapping[str, str] | None = None
    ) -> AsyncIterator[v1.Sandbox]:
        request = v1.ListSandboxesRequest(labels=labels)
        async for page in self._pages(self.service.ListSandboxes, request):
            for sandbox in page.sandboxes:
                yield sandbox

    async def check_snapshot(self, snapshot_id: str) -> v1.Snapshot:
        """Verifies a snapshot, and raises if it is damaged or missing."""
        request = v1.CheckSnapshotRequest(snapshot_id=snapshot_id)
        return (await self.call(self.service.CheckSnapshot, request)).snapshot

    async def delete_snapshot(self, snapshot_id: str) -> None:
        request = v1.DeleteSnapshotRequest(snapshot_id=snapshot_id)
        await self._delete(self.service.DeleteSnapshot, request)

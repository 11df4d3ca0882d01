"""The client for the orchestrator's API."""

import os
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Unpack

from .. import v1
from .._endpoint import Options
from .._options import SessionOptions, TaskOptions, check, message_fields, session_fields
from .._values import new_id
from ._actions import answer
from ._connection import Connection
from ._memory import Memories, Profiles
from ._session import Session
from ._skills import Packs, SkillCandidates, Skills


class Client(Connection):
    """A connection to `berth serve`. The defaults are BERTH_SERVER and BERTH_API_KEY."""

    def __init__(
        self, url: str | None = None, *, api_key: str | None = None, **options: Unpack[Options]
    ) -> None:
        if url is None:
            url = os.environ.get("BERTH_SERVER") or "http://127.0.0.1:7420"
            options.setdefault("ca", os.environ.get("BERTH_SERVER_CA"))
        super().__init__(url, api_key or os.environ.get("BERTH_API_KEY"), {}, options)
        self.session_service = v1.SessionServiceStub(self._channel)
        self.agent_service = v1.AgentServiceStub(self._channel)
        self.model_service = v1.ModelServiceStub(self._channel)
        self.environment_service = v1.EnvironmentServiceStub(self._channel)
        self.workspace_service = v1.WorkspaceServiceStub(self._channel)
        self.vault_service = v1.VaultServiceStub(self._channel)
        self.webhook_service = v1.WebhookServiceStub(self._channel)
        self.credential_service = v1.CredentialServiceStub(self._channel)
        self.key_service = v1.KeyServiceStub(self._channel)
        self.usage_service = v1.UsageServiceStub(self._channel)
        self.memory_service = v1.MemoryServiceStub(self._channel)
        self.skill_service = v1.SkillServiceStub(self._channel)
        self.memories = Memories(self)
        self.profiles = Profiles(self)
        self.skills = Skills(self)
        self.packs = Packs(self)
        self.skill_candidates = SkillCandidates(self)

    async def run(
        self,
        task: str = "",
        *,
        session_id: str = "",
        request_id: str = "",
        **options: Unpack[TaskOptions],
    ) -> v1.RunTaskResponse:
        """Finds or creates a session, and runs one turn. Check `success` in the result.

        If the turn waits for something that has no callback, the stop reason is `WAITING`.
        Repeat the call with the result's `request_id` to continue. A repeat needs no task, and
        is rejected if it has a different one.
        """
        check(options, TaskOptions)
        request = v1.RunTaskRequest(
            task=task,
            session_id=session_id,
            request_id=request_id or new_id(),
            **session_fields(options),
            **message_fields(options),
        )
        while True:
            result = await self.call(self.session_service.RunTask, request)
            # A task that is still queued has no turn, and the actions are another caller's.
            is_waiting = result.stop_reason == v1.STOP_REASON_WAITING and result.turn > 0
            session = self.session(result.session_id)
            if not (is_waiting and await answer(session, result.pending_actions, options)):
                return result
            request.ClearField("attachments")

    async def create_session(
        self, session_id: str = "", **options: Unpack[SessionOptions]
    ) -> Session:
        check(options, SessionOptions)
        request = v1.CreateSessionRequest(
            session_id=session_id, request_id=new_id(), **session_fields(options)
        )
        response = await self.call(self.session_service.CreateSession, request)
        return self.session(response.session.session_id)

    def session(self, session_id: str) -> Session:
        """Returns a handle to an existing session, without calling the server."""
        return Session(self, session_id)

    async def list_sessions(
        self,
        *,
        labels: Mapping[str, str] | None = None,
        state: v1.SessionState.ValueType = v1.SESSION_STATE_UNSPECIFIED,
        parent: str = "",
    ) -> AsyncIterator[v1.Session]:
        """Lists sessions, newest first. Sub-agents are listed only by naming their `parent`."""
        request = v1.ListSessionsRequest(labels=labels, state=state, parent_session_id=parent)
        async for page in self._pages(self.session_service.ListSessions, request):
            for session in page.sessions:
                yield session

    async def turns(
        self, cursor: str = "", *, from_now: bool = False
    ) -> AsyncIterator[v1.StreamTurnsResponse]:
        """Follows turn results in all sessions: after `cursor`, from now, or from the start."""
        request = v1.StreamTurnsRequest(cursor=cursor, from_now=from_now)
        async for response in self._stream(self.session_service.StreamTurns, request):
            request.cursor = response.cursor
            if response.HasField("result"):
                yield response

    async def save_agent(self, agent: v1.Agent) -> v1.Agent:
        """Creates the agent, or saves a new version if it has changed."""
        request = v1.UpdateAgentRequest(agent=agent, allow_missing=True)
        return (await self.call(self.agent_service.UpdateAgent, request)).agent

    async def save_environment(self, environment: v1.Environment) -> v1.Environment:
        """Creates the environment, or saves a new version if it has changed."""
        request = v1.UpdateEnvironmentRequest(environment=environment, allow_missing=True)
        return (await self.call(self.environment_service.UpdateEnvironment, request)).environment

    async def create_vault(self, vault_id: str) -> v1.Vault:
        """Creates an empty vault, or returns the existing one with this id."""
        request = v1.CreateVaultRequest(vault_id=vault_id)
        return (await self.call(self.vault_service.CreateVault, request)).vault

    async def list_vaults(self) -> AsyncIterator[v1.Vault]:
        """Lists vaults, with the names of their secrets."""
        async for page in self._pages(self.vault_service.ListVaults, v1.ListVaultsRequest()):
            for vault in page.vaults:
                yield vault

    async def delete_vault(self, vault_id: str) -> None:
        await self._delete(self.vault_service.DeleteVault, v1.DeleteVaultRequest(vault_id=vault_id))

    async def set_secret(
        self,
        vault_id: str,
        name: str,
        value: str,
        *,
        hosts: Sequence[str] = (),
        variable: bool = False,
        repository_host: str = "",
    ) -> None:
        """Adds or replaces a secret.

        With `hosts`, sandboxes get a stand-in, which the proxy replaces in requests to those hosts.
        With `variable`, they get the value, which the agent can read. With `repository_host`, it
        goes only to that host, as the token of a session's repository.
        """
        if isinstance(hosts, str):
            raise TypeError(f"hosts takes a list; write [{hosts!r}]")
        request = v1.SetSecretRequest(
            vault_id=vault_id,
            name=name,
            value=value,
            hosts=hosts,
            variable=variable,
            repository_host=repository_host,
        )
        await self.call(self.vault_service.SetSecret, request)

    async def delete_secret(self, vault_id: str, name: str) -> None:
        request = v1.DeleteSecretRequest(vault_id=vault_id, name=name)
        await self._delete(self.vault_service.DeleteSecret, request)

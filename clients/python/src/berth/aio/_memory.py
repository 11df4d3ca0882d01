"""Memories and profiles. An identity is a user id or a correlation id."""

from __future__ import annotations

from collections.abc import AsyncIterator
from typing import TYPE_CHECKING

from .. import v1
from .._values import new_id

if TYPE_CHECKING:
    from ._client import Client


class Memories:
    def __init__(self, client: Client) -> None:
        self._client, self._service = client, client.memory_service

    async def add(self, text: str, *, identity: str = "", store: str = "") -> v1.Memory:
        request = v1.CreateMemoryRequest(
            store_id=store, identity=identity, text=text, request_id=new_id()
        )
        return (await self._client.call(self._service.CreateMemory, request)).memory

    def list(self, *, identity: str = "", store: str = "") -> AsyncIterator[v1.Memory]:
        """Lists memories, newest first."""
        return self.search("", identity=identity, store=store)

    async def search(
        self, query: str, *, identity: str = "", store: str = ""
    ) -> AsyncIterator[v1.Memory]:
        """Searches memories, best match first. The query is plain words, with no operators."""
        request = v1.ListMemoriesRequest(store_id=store, identity=identity, query=query)
        async for page in self._client._pages(self._service.ListMemories, request):
            for memory in page.memories:
                yield memory

    async def correct(self, memory_id: str, text: str) -> v1.Memory:
        request = v1.UpdateMemoryRequest(memory_id=memory_id, text=text)
        return (await self._client.call(self._service.UpdateMemory, request)).memory

    async def delete(self, memory_id: str) -> None:
        request = v1.DeleteMemoryRequest(memory_id=memory_id)
        await self._client._delete(self._service.DeleteMemory, request)


class Profiles:
    """Descriptions of identities, which an agent with memory is shown before a turn."""

    def __init__(self, client: Client) -> None:
        self._client, self._service = client, client.memory_service

    async def set(self, identity: str, text: str) -> None:
        request = v1.SetProfileRequest(profile=v1.Profile(identity=identity, text=text))
        await self._client.call(self._service.SetProfile, request)

    async def get(self, identity: str) -> str:
        request = v1.GetProfileRequest(identity=identity)
        return (await self._client.call(self._service.GetProfile, request)).profile.text

    async def delete(self, identity: str) -> None:
        request = v1.DeleteProfileRequest(identity=identity)
        await self._client._delete(self._service.DeleteProfile, request)

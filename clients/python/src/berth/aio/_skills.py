"""Skills, the packs that bundle them, and the candidates that learning proposes."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from pathlib import Path
from typing import TYPE_CHECKING

from .. import v1
from .._archive import skill_zip
from .._values import LocalPath

if TYPE_CHECKING:
    from ._client import Client


class Skills:
    def __init__(self, client: Client) -> None:
        self._client, self._service = client, client.skill_service

    async def upload(self, path: LocalPath) -> v1.Skill:
        """Saves a skill from a directory or a zip, as a new version if it has changed."""
        request = v1.UploadSkillRequest(archive=await asyncio.to_thread(skill_zip, Path(path)))
        return (await self._client.call(self._service.UploadSkill, request)).skill

    async def get(self, skill_id: str, version: int = 0) -> v1.GetSkillResponse:
        """Returns a skill with its instructions and file names, by default the latest version."""
        request = v1.GetSkillRequest(skill_id=skill_id, version=version)
        return await self._client.call(self._service.GetSkill, request)

    async def list(self) -> AsyncIterator[v1.Skill]:
        async for page in self._client._pages(self._service.ListSkills, v1.ListSkillsRequest()):
            for skill in page.skills:
                yield skill

    async def delete(self, skill_id: str) -> None:
        request = v1.DeleteSkillRequest(skill_id=skill_id)
        await self._client._delete(self._service.DeleteSkill, request)


class Packs:
    def __init__(self, client: Client) -> None:
        self._client, self._service = client, client.skill_service

    async def save(self, pack: v1.Pack) -> v1.Pack:
        """Creates the pack, or saves a new version if it has changed."""
        request = v1.SavePackRequest(pack=pack)
        return (await self._client.call(self._service.SavePack, request)).pack

    async def get(self, pack_id: str, version: int = 0) -> v1.Pack:
        request = v1.GetPackRequest(pack_id=pack_id, version=version)
        return (await self._client.call(self._service.GetPack, request)).pack

    async def list(self) -> AsyncIterator[v1.Pack]:
        async for page in self._client._pages(self._service.ListPacks, v1.ListPacksRequest()):
            for pack in page.packs:
                yield pack

    async def delete(self, pack_id: str) -> None:
        request = v1.DeletePackRequest(pack_id=pack_id)
        await self._client._delete(self._service.DeletePack, request)


class SkillCandidates:
    def __init__(self, client: Client) -> None:
        self._client, self._service = client, client.skill_service

    async def list(
        self, state: v1.SkillCandidateState.ValueType = v1.SKILL_CANDIDATE_STATE_PENDING
    ) -> AsyncIterator[v1.SkillCandidate]:
        """Lists candidates, highest score first."""
        request = v1.ListSkillCandidatesRequest(state=state)
        async for page in self._client._pages(self._service.ListSkillCandidates, request):
            for candidate in page.candidates:
                yield candidate

    async def get(self, candidate_id: str) -> v1.SkillCandidate:
        request = v1.GetSkillCandidateRequest(candidate_id=candidate_id)
        return (await self._client.call(self._service.GetSkillCandidate, request)).candidate

    async def promote(
        self,
        candidate_id: str,
        *,
        skill_id: str = "",
        description: str = "",
        instructions: str = "",
        replace: bool = False,
    ) -> v1.Skill:
        """Saves a candidate as a skill, with any edits. A name that is in use needs `replace`."""
        request = v1.PromoteSkillCandidateRequest(
            candidate_id=candidate_id,
            skill_id=skill_id,
            description=description,
            instructions=instructions,
            replace=replace,
        )
        return (await self._client.call(self._service.PromoteSkillCandidate, request)).skill

    async def reject(self, candidate_id: str) -> None:
        request = v1.RejectSkillCandidateRequest(candidate_id=candidate_id)
        await self._client.call(self._service.RejectSkillCandidate, request)

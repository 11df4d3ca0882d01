"""Session methods that control the prompt: named context, the model, summaries and the goal."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .. import v1
from .._values import Model, new_id, settings

if TYPE_CHECKING:
    from ._client import Client


class Context:
    def __init__(self, client: Client, session_id: str) -> None:
        self.id = session_id
        self._client = client
        self._service = client.session_service

    async def set_context(self, name: str, text: str) -> None:
        """Sets named context, which the model gets at its next step and summaries preserve.

        Empty text removes it.
        """
        request = v1.SetContextRequest(session_id=self.id, name=name, text=text)
        await self._client.call(self._service.SetContext, request)

    async def set_model(self, model: Model) -> None:
        """Changes the model or its settings, from the running turn's next step on."""
        request = v1.SetModelRequest(session_id=self.id, model=settings(model))
        await self._client.call(self._service.SetModel, request)

    async def prompt(self, text: str = "") -> v1.GetPromptResponse:
        """Previews the next model request. For an idle session, `text` is the next message."""
        request = v1.GetPromptRequest(session_id=self.id, text=text)
        return await self._client.call(self._service.GetPrompt, request)

    async def compact(self, instructions: str = "") -> v1.CompactResponse:
        """Summarises the conversation now, and returns its size before and after."""
        request = v1.CompactRequest(
            session_id=self.id, instructions=instructions, request_id=new_id()
        )
        return await self._client.call(self._service.Compact, request)

    async def set_goal(
        self,
        objective: str,
        *,
        max_continuations: int | None = None,
        max_total_tokens: int | None = None,
    ) -> v1.Goal:
        """Replaces any goal with an active one. It starts no turn."""
        budget = v1.GoalBudget(
            max_continuations=max_continuations, max_total_tokens=max_total_tokens
        )
        request = v1.SetGoalRequest(
            session_id=self.id, objective=objective, budget=budget, request_id=new_id()
        )
        return (await self._client.call(self._service.SetGoal, request)).goal

    async def goal(self) -> v1.Goal | None:
        response = await self._get_goal()
        return response.goal if response.HasField("goal") else None

    async def task_frame(self) -> v1.TaskFrame:
        """Returns the current task: its objective, progress, next action and why it stopped."""
        return (await self._get_goal()).task_frame

    async def _get_goal(self) -> v1.GetGoalResponse:
        return await self._client.call(self._service.GetGoal, v1.GetGoalRequest(session_id=self.id))

    async def update_goal(self, state: v1.GoalState.ValueType, note: str = "") -> v1.Goal:
        """Pauses, completes or blocks the goal, or with `GOAL_STATE_ACTIVE` resumes it."""
        request = v1.UpdateGoalRequest(
            session_id=self.id, state=state, note=note, request_id=new_id()
        )
        return (await self._client.call(self._service.UpdateGoal, request)).goal

    async def clear_goal(self) -> None:
        await self._client.call(self._service.ClearGoal, v1.ClearGoalRequest(session_id=self.id))

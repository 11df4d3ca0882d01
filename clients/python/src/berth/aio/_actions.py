"""Answers a turn's pending actions with the caller's tools and callbacks."""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from .. import v1
from .._endpoint import log
from .._error import Error
from .._options import TurnOptions
from .._tools import Tool, call_async, result_text

if TYPE_CHECKING:
    from ._session import Session

MAX_RESULT_BYTES = 1 << 20


async def answer(
    session: Session, actions: Iterable[v1.PendingAction], options: TurnOptions
) -> bool:
    """Answers the first action that has a callback. Returns False if none does.

    The caller must then fetch the actions again, since others may have been resolved meanwhile.
    """
    for action in actions:
        try:
            if await answer_one(session, action, options):
                return True
        except Error as error:
            # An interrupt or another client already resolved the call.
            if error.reason != "CALL_NOT_OPEN":
                raise
            return True
    return False


async def answer_one(session: Session, action: v1.PendingAction, options: TurnOptions) -> bool:
    call = action.tool_call
    tools = {tool.definition.name: tool for tool in options.get("tools", ())}
    if action.HasField("approval") and (approve := options.get("approve")):
        verdict = await call_async(approve, action.approval)
        if verdict is True:
            await session.approve(action.approval.call_id)
        else:
            await session.deny(action.approval.call_id, verdict if isinstance(verdict, str) else "")
    elif action.HasField("input") and (answer_input := options.get("answer_input")):
        reply: Any = await call_async(answer_input, action.input)
        await session.answer_input(action.input.input_id, reply)
    elif call.name == "ask_user" and (ask_user := options.get("ask_user")):
        text = await call_async(ask_user, json.loads(call.arguments_json)["question"])
        await session.submit_result(call.call_id, result_text(text))
    elif call.name in tools:
        await run_tool(session, tools[call.name], call)
    else:
        return False
    return True


async def run_tool(session: Session, tool: Tool[..., Any], call: v1.ToolCallDeferred) -> None:
    try:
        text, failed = (
            result_text(await call_async(tool.call_with_json, call.arguments_json)),
            False,
        )
    except Exception as error:
        log.info("the tool %s failed", call.name, exc_info=True)
        text, failed = result_text(f"{type(error).__name__}: {error}"), True
    if (size := len(text.encode())) > MAX_RESULT_BYTES:
        text, failed = f"The tool ran, but its result of {size} bytes is over 1 MiB.", True
    await session.submit_result(call.call_id, text, is_error=failed)

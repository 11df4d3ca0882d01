"""Keyword arguments for sessions and turns, and their conversion to request fields."""

import json
from collections.abc import Awaitable, Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypedDict

from pydantic import TypeAdapter

from . import v1
from ._tools import Tool
from ._values import LocalPath, Model, settings
from .sandbox.v1 import Network

InputAnswer = Mapping[str, Any] | Literal["accept", "decline", "cancel"]
"""A form's values, or what to do with an MCP server's question. "accept" is for a URL."""


class SessionOptions(TypedDict, total=False):
    agent: str
    environment: str
    network: Network
    """Replaces the environment's network."""
    title: str
    labels: Mapping[str, str]
    policy: str
    """Which of the agent's policy profiles to use."""
    vaults: Sequence[str]
    repository: str | v1.Repository
    """A git repository for the workspace to start from, or just its URL."""
    repositories: Sequence[str | v1.Repository]
    """Several, each in a folder of its own."""
    user_id: str
    """The session's user. It selects the memories and the profile."""
    correlation_id: str
    """An external id, such as a ticket. It selects the memories if there is no `user_id`."""


class MessageOptions(TypedDict, total=False):
    model: Model | None
    tools: Sequence[Tool[..., Any]]
    """Offered to the model for this turn, unless the agent has a tool of that name already."""
    allowed_tools: Sequence[str]
    """The only tools to enable. `*` is a wildcard."""
    output_schema: Mapping[str, Any] | type
    """A JSON Schema for the answer, or a type that pydantic can make one from."""
    attachments: Sequence[LocalPath | v1.Attachment]
    outcome: v1.OutcomeCriteria
    """Checks and a rubric. The agent revises its work until it meets them."""
    round_robin: v1.RoundRobin
    """Participants who speak in turn."""


class TurnOptions(MessageOptions, total=False):
    approve: Callable[[v1.ApprovalRequested], bool | str | Awaitable[bool | str]]
    """Returns True to let a call run. A string denies it, and is given as the reason."""
    ask_user: Callable[[str], str | Awaitable[str]]
    """Receives the model's question, and returns the answer."""
    answer_input: Callable[[v1.InputRequested], InputAnswer | Awaitable[InputAnswer]]
    """Receives an MCP server's question. Returns what `Session.answer_input` takes."""


class TaskOptions(SessionOptions, TurnOptions, total=False):
    pass


def check(options: Mapping[str, object], kind: type) -> None:
    """Validates options at run time, so that a misspelt `policy` is not silently ignored."""
    if unknown := options.keys() - kind.__annotations__.keys():
        raise TypeError(f"unknown options {sorted(unknown)}; use {list(kind.__annotations__)}")
    for name in ("vaults", "allowed_tools", "attachments", "repositories"):
        if isinstance(options.get(name), str):
            raise TypeError(f"{name} takes a list; write [{options[name]!r}]")


def session_fields(options: SessionOptions) -> dict[str, Any]:
    repository = options.get("repository")
    return {
        "agent_id": options.get("agent"),
        "environment_id": options.get("environment"),
        "network": options.get("network"),
        "title": options.get("title"),
        "labels": options.get("labels"),
        "policy": options.get("policy"),
        "user_id": options.get("user_id"),
        "correlation_id": options.get("correlation_id"),
        "vault_ids": options.get("vaults"),
        "repository": None if repository is None else _repository(repository),
        "repositories": [_repository(it) for it in options.get("repositories", ())],
    }


def _repository(given: str | v1.Repository) -> v1.Repository:
    return v1.Repository(url=given) if isinstance(given, str) else given


def message_fields(options: MessageOptions) -> dict[str, Any]:
    allowed_tools = options.get("allowed_tools")
    if allowed_tools is not None and not allowed_tools:
        raise ValueError("allowed_tools is empty, which the server would take to allow every tool")
    if not all(isinstance(tool, Tool) for tool in options.get("tools", ())):
        raise TypeError("tools: decorate each function with @berth.tool")
    schema = options.get("output_schema")
    if schema is not None and not isinstance(schema, Mapping):
        schema = TypeAdapter(schema).json_schema()
    return {
        "model": settings(options.get("model")),
        "options": v1.TurnOptions(
            client_tools=[tool.definition for tool in options.get("tools", ())],
            allowed_tools=allowed_tools,
            output_schema_json="" if schema is None else json.dumps(dict(schema)),
            outcome=options.get("outcome"),
            round_robin=options.get("round_robin"),
        ),
        "attachments": [attachment(file) for file in options.get("attachments", ())],
    }


def input_fields(answer: InputAnswer) -> dict[str, Any]:
    if isinstance(answer, Mapping):
        return {"action": v1.INPUT_ACTION_ACCEPT, "content_json": json.dumps(dict(answer))}
    if answer not in ("accept", "decline", "cancel"):
        raise ValueError(f'the answer is {answer!r}; use a dict, "accept", "decline" or "cancel"')
    return {"action": f"INPUT_ACTION_{answer.upper()}"}


def attachment(file: LocalPath | v1.Attachment) -> v1.Attachment:
    if isinstance(file, v1.Attachment):
        return file
    return v1.Attachment(name=Path(file).name, data=Path(file).read_bytes())

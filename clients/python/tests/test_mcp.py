"""An MCP server's questions."""

import shlex

import pytest

import berth
from berth import v1

SERVER = """
import json, sys
schema = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
ask = {"method": "elicitation/create", "params": {"message": "Where?", "requestedSchema": schema}}
for request in map(json.loads, sys.stdin):
    answers = request["params"].get("inputResponses")
    if request["method"] == "server/discover":
        result = {"supportedVersions": ["2026-07-28"], "capabilities": {"tools": {}}}
        result |= {"ttlMs": 0, "cacheScope": "private"}
    elif request["method"] == "tools/list":
        result = {"tools": [{"name": "ship", "inputSchema": {}}]}
    elif answers:
        result = {"content": [], "structuredContent": answers["a"]}
    else:
        result = {"resultType": "input_required", "inputRequests": {"a": ask}}
    result = {"resultType": "complete"} | result
    print(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}), flush=True)
"""
SHOP = v1.McpServer(name="shop", command=shlex.join(["python3", "-c", SERVER]))


def test_a_question_is_answered_by_a_callback_or_later(session_of):
    session, task = session_of(mcp_servers=[SHOP]), "!shop__ship {}"
    done = session.run(task, answer_input=lambda question: {"city": question.message})
    assert done.output == '{"action":"accept","content":{"city":"Where?"}}'
    *_, last = session.stream(task, answer_input=lambda _: "cancel")
    assert last.event.turn_ended.output == '{"action":"cancel"}'

    waiting = session.run(task)
    (action,) = waiting.pending_actions
    with pytest.raises(berth.Error, match="city"):
        session.answer_input(action.input.input_id, {"city": 7})
    with pytest.raises(ValueError, match="decline"):
        session.answer_input(action.input.input_id, "Oslo")
    session.answer_input(action.input.input_id, "decline")
    assert session.run(task, request_id=waiting.request_id).output == '{"action":"decline"}'

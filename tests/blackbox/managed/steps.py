"""Steps that many scenarios take."""

import anthropic
import pytest

TOOLSET = {"type": "agent_toolset_20260401"}


def restart():
    """Has the test `kill -9` the orchestrator, and returns once it serves again."""
    print("restart", flush=True)
    input()


def refused(status, text):
    """Expects a call to fail with this status, and with this pattern in its message."""
    return pytest.raises(
        anthropic.APIStatusError,
        match=text,
        check=lambda error: error.status_code == status,
    )


def message(text):
    return {"type": "user.message", "content": [{"type": "text", "text": text}]}


def until_idle(stream):
    events = []
    for event in stream:
        events.append(event)
        if event.type == "session.status_idle":
            return events
    raise AssertionError(f"the stream ended early: {events}")


def exchange(client, session_id, *events):
    """Sends events, and returns all that follows until the session is idle."""
    with client.beta.sessions.events.stream(session_id) as stream:
        client.beta.sessions.events.send(session_id, events=events)
        return until_idle(stream)


def answer(events):
    """The text of the agent's last message."""
    last = [event for event in events if event.type == "agent.message"][-1]
    return "".join(block.text for block in last.content)


def ask(client, session_id, text):
    return answer(exchange(client, session_id, message(text)))

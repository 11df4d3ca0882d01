import asyncio
import base64
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import anthropic
import httpx2
import pytest
import retries
from steps import TOOLSET, answer, ask, exchange, message, refused, restart, until_idle

LOOKUP = {
    "type": "custom",
    "name": "lookup",
    "description": "Finds an order.",
    "input_schema": {"type": "object", "properties": {"order": {"type": "integer"}}},
}
ASK = {"type": "always_ask"}
PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="


def start(client, tools=(TOOLSET, LOOKUP), **more):
    agent = client.beta.agents.create(
        name="Clerk", model="claude-sonnet-5-6", tools=tools, **more
    )
    environment = client.beta.environments.create(name="plain")
    return client.beta.sessions.create(agent=agent.id, environment_id=environment.id).id


def kinds(events):
    return [event.type for event in events if not event.type.startswith("span.model")]


def one(events, kind):
    (found,) = [event for event in events if event.type == kind]
    return found


def result(call_id, text, **more):
    return {
        "type": "user.custom_tool_result",
        "custom_tool_use_id": call_id,
        "content": [{"type": "text", "text": text}],
        **more,
    }


def confirm(call_id, decision, **more):
    return {
        "type": "user.tool_confirmation",
        "tool_use_id": call_id,
        "result": decision,
        **more,
    }


def until(stream, kind):
    return next(event for event in stream if event.type == kind)


def everything(client):
    for scenario in [
        a_turn,
        deltas,
        confirmations,
        custom_tools,
        the_tool_runner,
        interrupts_and_queues,
        model_failures,
        content,
        outcomes,
        threads,
        endings,
        bad_events,
    ]:
        scenario(client)


def a_turn(client):
    session = start(client)
    with client.beta.sessions.events.stream(session) as stream:
        sent = client.beta.sessions.events.send(session, events=[message("$ echo hi")])
        seen = until_idle(stream)
    assert kinds(seen) == [
        "user.message",
        "user.message",
        "session.status_running",
        "agent.tool_use",
        "agent.tool_result",
        "agent.message",
        "session.usage",
        "session.status_idle",
    ]
    assert sent.data[0].id == seen[0].id == seen[1].id
    assert seen[0].processed_at is None and seen[1].processed_at
    use = one(seen, "agent.tool_use")
    assert (use.name, use.input["command"]) == ("bash", "echo hi")
    assert one(seen, "agent.tool_result").tool_use_id == use.id
    assert answer(seen) == "hi" and seen[-1].stop_reason.type == "end_turn"
    assert list(client.beta.sessions.events.list(session)) == seen[1:]
    ends = [event for event in seen if event.type == "span.model_request_end"]
    used = sum(end.model_usage.output_tokens for end in ends)
    assert one(seen, "session.usage").usage.output_tokens == used > 0


def deltas(client):
    session = start(client)
    wanted = ["agent.message", "agent.thinking"]
    with client.beta.sessions.events.stream(session, event_deltas=wanted) as stream:
        client.beta.sessions.events.send(session, events=[message("think")])
        seen = until_idle(stream)
    final = one(seen, "agent.message")
    assert answer(seen) == "Thought."
    previewed = {event.event.id for event in seen if event.type == "event_start"}
    assert previewed <= {final.id, one(seen, "agent.thinking").id}


def confirmations(client):
    asking = {**TOOLSET, "configs": [{"name": "bash", "permission_policy": ASK}]}
    session = start(client, [asking])
    seen = exchange(client, session, message("$ echo allowed"))
    use = one(seen, "agent.tool_use")
    assert use.evaluated_permission == "ask"
    assert seen[-1].stop_reason.event_ids == [use.id]
    assert client.beta.sessions.retrieve(session).status == "idle"
    seen = exchange(client, session, confirm(use.id, "allow"))
    assert kinds(seen)[:2] == ["user.tool_confirmation", "session.status_running"]
    assert answer(seen) == "allowed"

    use = one(exchange(client, session, message("$ touch no")), "agent.tool_use")
    seen = exchange(client, session, confirm(use.id, "deny", deny_message="Not now."))
    assert one(seen, "user.tool_confirmation").deny_message == "Not now."
    assert one(seen, "agent.tool_result").is_error and "Not now." in answer(seen)
    with refused(404, "already settled"):
        client.beta.sessions.events.send(session, events=[confirm(use.id, "allow")])


def custom_tools(client):
    session = start(client)
    task = '!lookup {"order": 1}\n!lookup {"order": 2}'
    seen = exchange(client, session, message(task))
    first, second = [event for event in seen if event.type == "agent.custom_tool_use"]
    assert (first.input, second.input) == ({"order": 1}, {"order": 2})
    assert seen[-1].stop_reason.event_ids == [first.id, second.id]
    seen = exchange(client, session, result(second.id, "two"))
    assert kinds(seen) == ["user.custom_tool_result", "session.status_idle"]
    assert seen[-1].stop_reason.event_ids == [first.id]
    seen = exchange(client, session, result(first.id, "one", is_error=True))
    assert seen[0].is_error and sorted(answer(seen).split()) == ["one", "two"]

    session = start(client, [{**LOOKUP, "permission_policy": ASK}])
    seen = exchange(client, session, message('!lookup {"order": 3}'))
    use = one(seen, "agent.custom_tool_use")
    assert use.evaluated_permission == "ask"
    seen = exchange(client, session, confirm(use.id, "allow"))
    assert seen[-1].stop_reason.event_ids == [use.id]
    assert answer(exchange(client, session, result(use.id, "three"))) == "three"


def the_tool_runner(client):
    @anthropic.beta_async_tool
    async def lookup(order: int) -> str:
        """Finds an order."""
        return f"order {order} has shipped"

    async def run(session):
        async with anthropic.AsyncAnthropic(
            base_url=client.base_url, api_key="any", _strict_response_validation=True
        ) as other:
            events = other.beta.sessions.events
            await events.send(session, events=[message('!lookup {"order": 7}')])
            runner = events.tool_runner(session, tools=[lookup], max_idle=0.1)
            return [call async for call in runner]

    session = start(client)
    assert len(asyncio.run(run(session))) == 1
    assert answer(client.beta.sessions.events.list(session)) == "order 7 has shipped"


def interrupts_and_queues(client):
    session, events = start(client), client.beta.sessions.events
    with events.stream(session) as stream:
        events.send(session, events=[message("hang")])
        until(stream, "span.model_request_start")
        queued = events.send(session, events=[message("next")]).data[0]
        until(stream, "user.message")
        last = list(events.list(session))[-1]
        assert (last.id, last.processed_at) == (queued.id, None)
        sent = events.send(session, events=[{"type": "user.interrupt"}])
        seen = until_idle(stream)
    assert one(seen, "user.interrupt").id == sent.data[0].id
    assert answer(seen) == "next" and "session.status_running" not in kinds(seen)

    use = one(exchange(client, session, message("!lookup {}")), "agent.custom_tool_use")
    seen = exchange(client, session, {"type": "user.interrupt"})
    closed = one(seen, "user.custom_tool_result")
    assert closed.custom_tool_use_id == use.id and closed.is_error
    assert seen[-1].stop_reason.type == "end_turn"


def model_failures(client):
    session = start(client)
    seen = exchange(client, session, message("stumble"))
    assert one(seen, "session.error").error.retry_status.type == "retrying"
    assert kinds(seen)[4:6] == ["session.status_rescheduled", "session.status_running"]
    assert answer(seen) == "Recovered."
    seen = exchange(client, session, message("fail"))
    error = one(seen, "session.error").error
    assert error.retry_status.type == "exhausted" and "bad key" in error.message
    assert seen[-1].stop_reason.type == "retries_exhausted"


def content(client):
    session = start(client)
    pixel = {"type": "base64", "media_type": "image/png", "data": PIXEL}
    stored = client.beta.files.upload(file=("dot.png", base64.b64decode(PIXEL)))
    notes = {"type": "text", "media_type": "text/plain", "data": "The code is 4711."}
    parts = [
        {"type": "image", "source": pixel},
        {"type": "image", "source": {"type": "file", "file_id": stored.id}},
        {"type": "document", "source": notes, "title": "Notes"},
    ]
    system = {
        "type": "system.message",
        "content": [{"type": "text", "text": "Be brief."}],
    }
    seen = exchange(client, session, {"type": "user.message", "content": parts}, system)
    echo = next(event for event in seen if event.type == "user.message")
    assert [part.source.data for part in echo.content[:2]] == [PIXEL, PIXEL]
    assert one(seen, "system.message").content[0].text == "Be brief."
    told = ask(client, session, "what were you told")
    assert told.count(PIXEL) == 2 and "4711" in told and "Be brief." in told


def outcomes(client):
    session = start(client)
    stored = client.beta.files.upload(file=("rubric.md", b"\xef\xbb\xbfRUBRIC"))
    outcome = {
        "type": "user.define_outcome",
        "description": "first draft",
        "rubric": {"type": "file", "file_id": stored.id},
    }
    seen = exchange(client, session, outcome)
    assert seen[0].rubric.content == "RUBRIC"
    ends = [event for event in seen if event.type == "span.outcome_evaluation_end"]
    assert [(end.iteration, end.result) for end in ends] == [
        (0, "needs_revision"),
        (1, "satisfied"),
    ]
    assert {end.outcome_id for end in ends} == {seen[0].outcome_id}
    assert {end.outcome_evaluation_start_id for end in ends} < {it.id for it in seen}

    rubric = {"type": "text", "content": "RUBRIC"}
    exchange(client, session, {**outcome, "rubric": rubric, "max_iterations": 1})
    states = client.beta.sessions.retrieve(session).outcome_evaluations
    assert [(state.iteration, state.result) for state in states] == [
        (1, "satisfied"),
        (0, "max_iterations_reached"),
    ]
    assert all(state.completed_at for state in states)


def threads(client):
    helper = client.beta.agents.create(
        name="Helper", model="claude-sonnet-5-6", tools=[LOOKUP]
    )
    session = start(client, multiagent={"type": "coordinator", "agents": [helper.id]})
    spawn = {"agent": helper.id, "prompt": '!lookup {"order": 5}'}
    seen = exchange(client, session, message(f"!spawn_agent {json.dumps(spawn)}"))
    created, use = (
        one(seen, "session.thread_created"),
        one(seen, "agent.custom_tool_use"),
    )
    assert created.agent_name == "Helper"
    assert use.session_thread_id == created.session_thread_id
    assert seen[-1].stop_reason.event_ids == [use.id]

    thread = client.beta.sessions.threads.events
    with thread.stream(created.session_thread_id, session_id=session) as stream:
        seen = exchange(client, session, result(use.id, "five"))
        assert answer(list(stream)) == "five"
    assert one(seen, "agent.thread_message_received").content[0].text == "five"
    own = list(thread.list(created.session_thread_id, session_id=session))
    assert one(own, "agent.custom_tool_use").id == use.id
    assert one(own, "session.thread_status_terminated").agent_name == "Helper"
    primary = one(own, "agent.thread_message_received").from_session_thread_id
    assert list(thread.list(primary, session_id=session)) == list(
        client.beta.sessions.events.list(session)
    )
    with refused(404, "thread"):
        thread.list(created.session_thread_id, session_id=start(client))


def endings(client):
    sessions = client.beta.sessions
    for end, kind in [
        (sessions.archive, "session.status_terminated"),
        (sessions.delete, "session.deleted"),
    ]:
        session = start(client)
        with sessions.events.stream(session) as stream:
            sessions.update(session, title="Renamed")
            assert next(stream).title == "Renamed"
            end(session)
            assert kinds(stream) == [kind]

    session = start(client)
    sessions.archive(session)
    assert list(sessions.events.stream(session)) == []
    fork = client.post(
        "/berth.v1.SessionService/ForkSession",
        body={"sessionId": session},
        cast_to=object,
    )
    assert ask(client, fork["session"]["sessionId"], "alive") == "alive"


def bad_events(client):
    session = start(client)
    link = {"type": "image", "source": {"type": "url", "url": "http://localhost/a.png"}}
    for event, error in [
        (
            {"type": "user.tool_result", "tool_use_id": "x"},
            "user.tool_result.* not supp",
        ),
        ({"type": "user.message", "content": [link]}, "URL.* not supported"),
        ({"type": "user.shout"}, "unknown variant `user.shout`"),
        ({**message("Hi"), "urgent": True}, "unknown field `urgent`"),
        (message(" "), r"events\[1\].content: is empty"),
        (confirm("sevt_other", "allow"), "not an event of this session"),
    ]:
        with refused(400, error):
            client.beta.sessions.events.send(session, events=[message("Hi"), event])
    with refused(400, "has 101 entries"):
        client.beta.sessions.events.send(session, events=[message("Hi")] * 101)
    stored = client.beta.files.upload(file=("large.bin", bytes(1 << 20)))
    part = {"type": "document", "source": {"type": "file", "file_id": stored.id}}
    heavy = {"type": "user.message", "content": [part] * 40}
    with refused(400, r"events\[1\].content\[24\]: is over the limit .* 64 MiB"):
        client.beta.sessions.events.send(session, events=[heavy, heavy])
    assert list(client.beta.sessions.events.list(session)) == []


def kills(client):
    session, events = start(client), client.beta.sessions.events
    seen = exchange(
        client, session, message('$ echo once >> log\n!lookup {"order": 1}')
    )
    restart()
    assert list(events.list(session)) == seen[1:]
    (call_id,) = seen[-1].stop_reason.event_ids
    assert "shipped" in answer(exchange(client, session, result(call_id, "shipped")))
    assert ask(client, session, "$ cat log") == "once"

    before = list(events.list(session))
    with events.stream(session, event_deltas=["agent.message"]) as stream:
        events.send(session, events=[message("hang once")])
        preview = until(stream, "event_start").event
        delta = next(stream)
        assert delta.event_id == preview.id
        assert "Half of ".startswith(delta.delta.content.text)
        restart()
        with pytest.raises((httpx2.TransportError, anthropic.APIConnectionError)):
            list(stream)
    # The documented way to reconnect: open a stream, list, and skip the ids already seen.
    with events.stream(session) as stream:
        listed = list(events.list(session))
        live = [] if listed[-1].type == "session.status_idle" else until_idle(stream)
    merged = list({event.id: event for event in listed + live}.values())
    assert merged == list(events.list(session)) and merged[: len(before)] == before
    new = merged[len(before) :]
    assert one(new, "agent.message").content[0].text == "All of it."
    assert one(new, "user.message") and one(new, "session.status_idle")


def pages_and_retries(client):
    session, events = start(client), client.beta.sessions.events
    for task in ["one", "$ echo two", "three"]:
        ask(client, session, task)
    # Queued messages make a stretch of several turns with no rest between them.
    with events.stream(session) as stream:
        events.send(session, events=[message("hang"), message("four"), message("five")])
        until(stream, "span.model_request_start")
        events.send(session, events=[{"type": "user.interrupt"}])
        until_idle(stream)
    use = one(exchange(client, session, message("!lookup {}")), "agent.custom_tool_use")
    events.send(session, events=[message("queued"), message("queued too")])

    whole = events.list(session, limit=1000).data
    assert len({event.id for event in whole}) == len(whole) > 40
    for limit in [1, 7]:
        assert list(events.list(session, limit=limit)) == whole
        assert list(events.list(session, limit=limit, order="desc")) == whole[::-1]
    wanted = ["agent.message", "user.interrupt"]
    assert list(events.list(session, limit=2, types=wanted)) == [
        event for event in whole if event.type in wanted
    ]
    time = use.processed_at
    done = [event for event in whole if event.processed_at]
    assert list(events.list(session, created_at_lt=time)) == [
        event for event in done if event.processed_at < time
    ]
    assert list(events.list(session, created_at_lte=time))[-1] == done[-1]
    with refused(400, "page"):
        events.list(session, page="nonsense")

    retries.no_work_twice(client, start(client))


def the_guide(client):
    page = (Path(__file__).parents[3] / "docs/guides/managed-agents.md").read_text()
    program = page.split("```python\n")[1].split("```")[0]
    program = program.replace("http://127.0.0.1:7420", str(client.base_url))
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-c", program]
        assert subprocess.check_output(command, cwd=folder, text=True) == "Done.\n"
        assert (Path(folder) / "outputs/primes.txt").read_text() == "2 3 5\n"

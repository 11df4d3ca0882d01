"""The scripted model runs a task that begins with `$ ` in bash, and answers with the result."""

import os
import socket
import uuid

import grpc
import pytest

import berth
from berth import v1
from berth.sandbox.v1 import Resources


def test_an_unknown_price_is_not_a_cost_of_zero(session):
    assert berth.cost(session.run("Hi").usage) is None
    free = v1.ModelSettings(prices=v1.Prices(input=0, output=0))
    assert berth.cost(session.run("Hi", model=free).usage) == 0


def test_a_session_keeps_its_files_and_its_history(client, session):
    session.write("in.txt", "é")
    first = session.run("$ cat in.txt in.txt >out.txt", request_id="first")
    second = session.run("$ wc -c <out.txt")
    assert (second.success, second.turn, second.output.strip()) == (True, 2, "4")
    assert session.run("$ cat in.txt in.txt >out.txt", request_id="first").turn == first.turn
    assert session.run(request_id="first").turn == first.turn
    with pytest.raises(berth.Error, match="ALREADY_EXISTS: request_id"):
        session.run("$ rm in.txt", request_id="first")
    assert session.read("out.txt") == "éé".encode()

    roles = [v1.ROLE_USER, v1.ROLE_ASSISTANT, v1.ROLE_TOOL, v1.ROLE_ASSISTANT]
    sandbox_description, *rest = [message.role for message in session.messages()]
    assert (sandbox_description, rest) == (v1.ROLE_USER, roles * 2)
    result = session.exec("cat; exit 3", stdin="typed")
    assert (result.stdout, result.exit_code) == ("typed", 3)
    ends = (turn.result for turn in client.turns() if turn.session_id == session.id)
    assert [next(ends).turn, next(ends).turn] == [1, 2]


def test_sessions_are_made_from_definitions_and_listed_by_label(client):
    name = uuid.uuid4().hex
    agent = client.save_agent(v1.Agent(agent_id=name, system_prompt="Be brief."))
    small = v1.Environment(environment_id=name, resources=Resources(processes=64))
    assert (agent.version, client.save_environment(small).version) == (1, 1)
    old, new = (
        client.create_session(agent=name, environment=name, labels={"test": name}) for _ in "12"
    )
    old.archive()
    assert [it.session_id for it in client.list_sessions(labels={"test": name})] == [new.id, old.id]
    (idle,) = client.list_sessions(labels={"test": name}, state=v1.SESSION_STATE_IDLE)
    assert (idle.session_id, idle.agent_id, idle.environment_id) == (new.id, name, name)
    assert (
        client.call(client.agent_service.GetAgent, v1.GetAgentRequest(agent_id=name)).agent == agent
    )


def test_a_busy_session_takes_messages_and_an_interrupt(session, gate_in):
    gate = gate_in(session)
    session.send(f"$ {gate.command}")
    gate.wait_until_reached()
    later = session.send("later")
    assert [message.text for message in session.pending()] == ["later"]
    session.withdraw(later.request_id)
    assert session.interrupt().stop_reason == v1.STOP_REASON_INTERRUPTED
    assert session.interrupt() is None
    assert session.info().turns == 1


def test_a_task_and_a_stream_survive_a_restart(client, session, gate_in, restart, in_background):
    gate = gate_in(session)
    followed = session.follow()
    events = [next(followed).event]
    task = in_background(session.run, f"$ {gate.command}")
    gate.wait_until_reached()
    restart("orchestrator")
    gate.open()
    assert task.result().output.split() == ["before", "after"]
    assert (gate.runs(), session.info().turns) == (1, 1)

    while not events[-1].HasField("turn_ended"):
        if (update := next(followed)).HasField("event"):
            events.append(update.event)
    assert events == list(session.events())[: len(events)]


def test_a_streamed_turn_is_that_turn_alone(session):
    session.send("$ echo other")
    updates = list(session.stream("$ echo mine"))
    assert updates[0].event.turn_started.turn == 2
    assert updates[-1].event.turn_ended.output.strip() == "mine"
    assert "".join(update.delta.text for update in updates).strip() == "mine"


def test_a_refusal_has_its_code_and_field(connect, client):
    with pytest.raises(berth.Error) as refusal:
        client.run(" ")
    assert (refusal.value.code, refusal.value.field) == (grpc.StatusCode.INVALID_ARGUMENT, "task")
    with pytest.raises(berth.Error, match="UNAUTHENTICATED"):
        connect("Client", api_key="wrong").run("hello")
    with pytest.raises(berth.Error, match="NOT_FOUND"):
        client.session("missing").delete()


def test_a_server_that_is_absent_or_untrusted_raises(connect):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        for url in [f"http://127.0.0.1:{unused.getsockname()[1]}", os.environ["BERTH_SERVER"]]:
            with pytest.raises(berth.Error, match="UNAVAILABLE"):
                connect("Client", url, reconnect_timeout=0.1).run("hello")
    with pytest.raises(ValueError, match="http://HOST:PORT"):
        connect("Client", "127.0.0.1:7420")

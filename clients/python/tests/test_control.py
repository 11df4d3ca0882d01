"""Tools, approvals, hooks and secrets. The scripted model takes `!TOOL JSON` as a call to make."""

import asyncio
import dataclasses
import datetime
import functools
import http.server
import json
import queue
import subprocess
import threading
import uuid

import pytest

import berth
from berth import hooks, v1

TIMEOUT = 120
ASK_FIRST = {"default": v1.Policy(default_action=v1.POLICY_ACTION_ASK)}


@dataclasses.dataclass
class Stay:
    start: datetime.date
    nights: int = 1


@berth.tool
def last_day(stay: Stay) -> dict[str, datetime.date]:
    """Says when a stay ends."""
    return {"end": stay.start + datetime.timedelta(days=stay.nights)}


@berth.tool
async def repeat(text: str, times: int = 2) -> str:
    await asyncio.sleep(0)
    return text * times


@pytest.fixture
def vault(client):
    vault_id = client.create_vault(uuid.uuid4().hex).vault_id
    yield vault_id
    client.delete_vault(vault_id)


def test_a_tool_is_described_by_its_function_and_stays_callable():
    schema = json.loads(repeat.definition.input_schema_json)
    assert (list(schema["properties"]), schema["required"]) == (["text", "times"], ["text"])
    assert last_day.definition.description == "Says when a stay ends."
    assert last_day(Stay(datetime.date(2030, 1, 1))) == {"end": datetime.date(2030, 1, 2)}
    with pytest.raises(TypeError, match="by name"):
        berth.tool(lambda number, /: number)


def test_a_tool_gets_typed_arguments_and_its_failure_goes_to_the_model(client):
    def output(call):
        return client.run(call, tools=[last_day, repeat]).output

    assert output('!last_day {"stay": {"start": "2030-02-28"}}') == '{"end":"2030-03-01"}'
    assert output('!repeat {"text": "é"}') == "éé"
    assert output('!last_day {"stay": {"start": "9999-12-31"}}').startswith("OverflowError: ")
    assert output('!repeat {"text": 1}') == "11"
    assert output('!repeat {"text": [1]}').startswith("Not run: invalid arguments")
    assert "over 1 MiB" in output('!repeat {"text": "é", "times": 600000}')


def test_a_cell_calls_a_tool_in_a_loop(session):
    code = "print(*(tools.repeat(text='a', times=n) for n in (1, 2, 3)))"
    result = session.run(f"!python {json.dumps({'code': code})}", tools=[repeat])
    assert result.output == "a aa aaa\n"


def test_only_true_approves(session_of):
    session = session_of(policies=ASK_FIRST)

    def output(verdict):
        return session.run(
            '!repeat {"text": "a"}', tools=[repeat], approve=lambda _: verdict
        ).output

    assert output(True) == "aa"
    assert output("Too loud.").endswith("the user refused this call. Too loud.")
    assert {output(it)[:26] for it in (False, None, 1)} == {"Not run (POLICY_VIOLATION)"}


def test_a_turn_that_nothing_answers_waits_and_resumes_after_a_restart(session_of, restart):
    session = session_of(policies=ASK_FIRST, client_tools=[repeat.definition])
    task = '!repeat {"text": "a"}'
    waiting = session.run(task, tools=[repeat])
    (action,) = waiting.pending_actions
    assert (waiting.stop_reason, action.approval.name) == (v1.STOP_REASON_WAITING, "repeat")
    queued = session.run("$ true", approve=lambda _: True)
    assert (queued.turn, queued.pending_actions) == (0, waiting.pending_actions)
    session.withdraw(queued.request_id)

    restart("orchestrator")
    session.approve(action.approval.call_id)
    assert session.run(task, request_id=waiting.request_id, tools=[repeat]).output == "aa"
    with pytest.raises(berth.Error, match="NOT_FOUND"):
        session.submit_result(action.approval.call_id, "late")


def test_a_call_that_is_resolved_while_its_tool_runs_is_not_an_error(session):
    @berth.tool
    def slow() -> str:
        with berth.Client() as other:
            other.session(session.id).interrupt()
        return "late"

    assert session.run("!slow {}", tools=[slow]).stop_reason == v1.STOP_REASON_INTERRUPTED


def test_a_stream_answers_what_its_reader_has_not(session_of):
    asks = v1.Toolset(overrides=[v1.ToolOverride(name="ask_user", enabled=True)])
    session = session_of(toolset=asks, policies=ASK_FIRST)
    task, asked = '!ask_user {"question": "Which?"}', []
    *_, last = session.stream(task, approve=lambda _: True, ask_user=str.upper)
    assert last.event.turn_ended.output == "WHICH?"

    for last in session.stream(task, approve=asked.append):
        if last.event.HasField("approval_requested"):
            session.deny(last.event.approval_requested.call_id, "Mine.")
    assert (last.event.turn_ended.output[-5:], asked) == ("Mine.", [])


def test_options_shape_one_turn(client, session):
    assert "does not exist" in session.run("$ true", allowed_tools=["read"]).output
    assert json.loads(session.run("Hi", output_schema={"required": ["urgent"]}).output)["urgent"]
    assert session.run("Hi", output_schema=Stay).stop_reason == v1.STOP_REASON_INVALID_OUTPUT
    with pytest.raises(TypeError, match="polcy"):
        client.run("Hi", polcy="careful")
    with pytest.raises(TypeError, match="takes a list"):
        session.run("Hi", allowed_tools="read")
    with pytest.raises(ValueError, match="allowed_tools is empty"):
        session.run("Hi", allowed_tools=[])


def test_attachments_reach_the_workspace(session, tmp_path):
    (tmp_path / "a.csv").write_text("a\n")
    files = [tmp_path / "a.csv", v1.Attachment(name="b.csv", data=b"b\n")]
    assert session.run("$ cat attachments/*", attachments=files).output == "a\nb\n"


def test_hooks_decide_observe_and_check_their_token(client, session_of, vault):
    def check(request):
        match json.loads(request.tool_call.arguments_json)["text"]:
            case "fine":
                return hooks.allow('{"text": "b"}')
            case "rude":
                return hooks.deny("Be polite.")
            case "odd":
                return hooks.ask("Is this right?")

    def output(text, **options):
        return session.run(f'!repeat {{"text": "{text}"}}', tools=[repeat], **options).output

    observations = queue.Queue()
    client.set_secret(vault, "HOOK", "the-hooks-token")
    with hooks.Server(
        token="the-hooks-token", before_tool=check, turn_ended=observations.put
    ) as server:
        session = session_of([vault], hooks=[server.hook("check", token_secret="HOOK")])
        assert output("fine") == "bb"
        observed = observations.get(timeout=TIMEOUT)
        assert (observed.caller.session_id, observed.event.turn_ended.output) == (session.id, "bb")
        assert output("rude") == "Not run (POLICY_VIOLATION): Be polite."
        assert output("odd", approve=lambda asked: asked.reason).endswith("Is this right?")
        assert "before_tool must return allow()" in output("unforeseen")
        client.set_secret(vault, "HOOK", "another-token")
        assert "the token is missing or wrong" in output("fine")


def test_a_message_that_a_hook_refuses_raises(session_of):
    with hooks.Server(input=lambda _: hooks.deny("Closed.")) as server:
        session = session_of(hooks=[server.hook("door")])
        for call in (session.run, lambda task: list(session.stream(task))):
            with pytest.raises(berth.Error, match="POLICY_VIOLATION: Closed."):
                call("Hi")


def test_a_vault_shows_names_and_no_values(client, vault):
    for name in "AB":
        client.set_secret(vault, name, "correct-horse", variable=name == "B")
    client.delete_secret(vault, "A")
    (listed,) = (it for it in client.list_vaults() if it.vault_id == vault)
    assert [(it.name, it.variable) for it in listed.secrets] == [("B", True)]


def test_the_work_on_a_repository_comes_back_as_a_patch(client, tmp_path):
    history = """git init -q; echo one >file; git add .
        git -c user.name=Test -c user.email=test@example.test commit -qm First
        git update-server-info"""
    subprocess.run(["sh", "-ec", history], cwd=tmp_path, check=True)
    files = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), files) as origin:
        threading.Thread(target=origin.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{origin.server_port}/.git"
        session = client.session(client.run("$ echo two >>file", repository=url).session_id)
        origin.shutdown()
    subprocess.run(["git", "apply"], input=session.diff(), cwd=tmp_path, check=True)
    assert (tmp_path / "file").read_text() == "one\ntwo\n"
    session.delete()

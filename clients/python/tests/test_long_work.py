"""Context, goals, forks and rewinds."""

import queue

import pytest

import berth
from berth import hooks, v1

TIMEOUT = 120
LONG = "!none " + '{"words": "' + "word " * 2000 + '"}'


def test_the_prompt_shows_named_context_and_the_chosen_model(session):
    session.set_context("plan", "They pay for Gold.")
    session.set_model("openai-chat/another")
    prompt = session.prompt("What next?")
    assert prompt.model.name == "openai-chat/another"
    assert "They pay for Gold." in str(prompt.messages[0])
    assert prompt.messages[-1].content[0].text == "What next?"
    assert 0 < prompt.tokens.total < prompt.tokens.window
    session.set_context("plan", "")
    assert "Gold" not in str(session.prompt("What next?").messages)


def test_a_hook_writes_the_summary_and_another_observes_it(session_of):
    observations = queue.Queue()

    def summary(request):
        return hooks.allow(f"Was asked: {'Keep the figures.' in request.text}")

    with hooks.Server(summary=summary, compaction=observations.put) as server:
        session = session_of(hooks=[server.hook("summaries")])
        session.run(LONG)
        session.run("!none {}")
        saved = session.compact("Keep the figures.")
        assert saved.tokens_after < saved.tokens_before
        assert "Was asked: True" in str(session.prompt("Next").messages[0])
        assert observations.get(timeout=TIMEOUT).event.context_compacted.requested


def test_a_goal_is_spent_resumed_pursued_and_cleared(session_of):
    session = session_of()
    assert session.goal() is None
    assert session.set_goal("Tidy up", max_continuations=0).state == v1.GOAL_STATE_ACTIVE
    assert session.run("!none {}").stop_reason == v1.STOP_REASON_GOAL_SPENT
    assert session.task_frame().stopped
    assert session.update_goal(v1.GOAL_STATE_PAUSED, "Later").note == "Later"
    session.set_goal("Tidy up")
    assert session.run("!none {}").success
    assert (session.goal().state, session.goal().continuations) == (v1.GOAL_STATE_COMPLETED, 1)
    session.clear_goal()
    assert session.goal() is None


def test_a_fork_and_a_rewind_take_files_and_conversation(session):
    def turns(session):
        return {it.turn for it in session.messages() if it.author != "berth"}

    session.run("$ echo one >n")
    session.run("$ echo two >n")
    fork, blank = session.fork(turn=1), session.fork(f"{session.id}-0", turn=0)
    assert (fork.read("n"), turns(fork) & {1, 2}) == (b"one\n", {1})
    assert (blank.id, 1 in turns(blank)) == (f"{session.id}-0", False)
    fork.delete()
    blank.delete()

    session.rewind(1, v1.REWIND_SCOPE_CONVERSATION)
    assert (session.read("n"), 2 in turns(session)) == (b"two\n", False)
    session.rewind(1)
    assert session.read("n") == b"one\n"
    with pytest.raises(berth.Error, match="turn"):
        session.rewind(9)

"""Sub-agents, round-robin and outcomes."""

import json

import pytest

import berth
from berth import v1


@berth.tool
def double(number: int) -> int:
    return number * 2


def delegated(task):
    return "!spawn_agent " + json.dumps({"prompt": task})


@pytest.mark.parametrize("way", ["run", "stream"])
def test_a_nested_subagents_tool_call_and_approval_reach_the_root(client, session_of, way):
    rule = v1.PolicyRule(tool="double", action=v1.POLICY_ACTION_ASK)
    session = session_of(toolset=v1.Toolset(), policies={"default": v1.Policy(rules=[rule])})
    asked = []
    options = {"tools": [double], "approve": lambda call: asked.append(call.call_id) or True}
    task = delegated(delegated('!double {"number": 21}'))
    if way == "run":
        result = session.run(task, **options)
    else:
        result = list(session.stream(task, **options))[-1].event.turn_ended
    assert result.success and result.output.startswith("42\n")
    assert [call_id[:6] for call_id in asked] == ["t1-t1-"]

    [child] = session.sub_agents()
    [grandchild] = client.session(child.session_id).sub_agents()
    assert grandchild.parent_session_id == child.session_id


def test_an_outcome_decides_success(session):
    outcome = v1.OutcomeCriteria(checks=["test -e done"], rubric="It is done.", max_revisions=0)
    unmet = session.run("$ true", outcome=outcome)
    assert (unmet.success, unmet.stop_reason) == (False, v1.STOP_REASON_OUTCOME_NOT_MET)
    met = session.run("$ touch done", outcome=outcome)
    assert (met.success, met.evaluation.verdict) == (True, v1.EVALUATION_VERDICT_SATISFIED)
    changed = session.run("$ echo yes > done", outcome=outcome).evaluation
    assert (changed.changed_files, changed.deleted_files) == (["done"], [])


def test_an_empty_round_or_outcome_is_refused_rather_than_left_out(session):
    with pytest.raises(berth.Error) as refused:
        session.run("Hello", round_robin=v1.RoundRobin())
    assert refused.value.field == "options.round_robin.participants"
    with pytest.raises(berth.Error, match="needs a rubric or a check"):
        session.run("Hello", outcome=v1.OutcomeCriteria())

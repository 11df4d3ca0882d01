//! A sub-agent is an ordinary session that runs one task within its parent's turn, with no more
//! rights or budget than its parent. The tests run both sessions and pass their messages.

use std::sync::Arc;

use serde_json::Value;

use super::{Message, Spawn, Work, WorkResult};
use crate::testing::*;
use crate::{Command, EffectId, Rejection};

fn agent() -> Agent {
    let client_tools = vec![client_tool("lookup")];
    Agent { client_tools, ..agent_with(&["bash", "read", "spawn_agent"]) }
}

fn with_limits(limits: Limits) -> Agent {
    Agent { limits: Some(limits), ..agent() }
}

/// The arguments of `spawn_agent`: the prompt `Count`, and `more`.
fn task(mut more: Value) -> Value {
    more["prompt"] = "Count".into();
    more
}

/// A parent that has called `spawn_agent`.
fn spawning(agent: Agent, arguments: Value) -> Scenario {
    let mut parent = Scenario::new(agent);
    parent.send("Delegate").call("spawn_agent", task(arguments));
    parent
}

/// A parent, and its sub-agent with its first model call in flight.
fn team(arguments: Value) -> (Scenario, Scenario) {
    let mut parent = spawning(agent(), arguments);
    let subagent = start_subagent(&mut parent);
    (parent, subagent)
}

fn next_message(from: &Scenario) -> Option<(EffectId, Message)> {
    let mut pending = from.state().pending().into_iter();
    pending.find_map(|(id, effect)| Some((id, effect.work.get::<Work>()?.message.clone())))
}

fn take_spawn(parent: &mut Scenario) -> Arc<Spawn> {
    let Some((id, Message::Spawn(spawn))) = next_message(parent) else {
        panic!("nothing is spawned")
    };
    parent.finish_effect(id, WorkResult::Sent);
    spawn
}

fn start_subagent(parent: &mut Scenario) -> Scenario {
    let spawn = take_spawn(parent);
    let mut subagent = Scenario::create(spawn.session(None));
    subagent.command(spawn.task().1);
    subagent
}

/// Puts all that `from` has to say in the inbox of `to`.
fn relay(from: &mut Scenario, to: &mut Scenario) {
    while let Some((id, Message::Command(command))) = next_message(from) {
        to.command(command);
        from.finish_effect(id, WorkResult::Sent);
    }
}

#[test]
fn check_agent_comes_with_spawn_agent() {
    let definitions = Scenario::new(agent_with(&["spawn_agent"])).send("Hi").tool_definitions();
    assert_eq!(definitions, include_str!("tests/tools.txt"));
}

#[test]
fn a_subagents_long_work_in_its_parents_sandbox_is_saved_by_the_parent() {
    let (mut parent, mut subagent) = team(json!({}));
    for (took, checkpoints) in [(59, 0), (1, 1), (59, 1), (1, 2)] {
        parent.wait(seconds(took));
        relay(subagent.call_bash("make").wait(seconds(took)).tool_returns("ok"), &mut parent);
        assert_eq!(parent.count(Kind::CheckpointStarted), checkpoints);
        assert!(!parent.state().is_busy());
    }
    assert_eq!(parent.last(Kind::CheckpointFinished).purpose(), CheckpointPurpose::Progress);
    assert_eq!(subagent.count(Kind::CheckpointStarted), 0);
}

#[test]
fn a_subagent_sees_only_its_prompt_and_its_answer_and_usage_go_to_the_parent() {
    let (mut parent, mut subagent) = team(json!({}));
    assert_eq!(subagent.sent(), ["user: Count"]);
    assert!(!parent.state().is_busy());
    relay(subagent.wait(seconds(2)).reply_with(vec![text("42")], tokens(70)), &mut parent);
    parent.assert_tool_result(
        CallStatus::Ran,
        "42\n\n[Agent 1 completed: 1 steps, 70 tokens, 2.0 s.]",
    );
    assert_eq!(
        parent.reply("It is 42.").turn_result().usage,
        Some(Usage { unpriced_tokens: 70, ..tokens(70).unwrap() })
    );
    assert_eq!(subagent.status(), SessionState::Archived);
}

#[test]
fn a_subagent_shares_its_parents_sandbox_and_leaves_the_saving_to_the_parent() {
    let (mut parent, mut subagent) = team(json!({}));
    let sandbox_id = parent.last(Kind::SandboxPlaced).sandbox_id;
    assert_eq!(subagent.call_bash("wc").tool_run().sandbox.sandbox_id, sandbox_id);
    relay(subagent.tool_returns("42").reply("42"), &mut parent);
    assert_eq!(subagent.count(Kind::CheckpointStarted), 0);
    assert_eq!(parent.reply("It is 42.").count(Kind::CheckpointStarted), 1);
}

#[test]
fn a_forked_workspace_starts_from_a_fresh_checkpoint_of_the_parents_files() {
    let mut parent = Scenario::new(agent());
    parent.send("Delegate").call_bash("make").tool_returns("ok");
    let mut subagent =
        start_subagent(parent.call("spawn_agent", task(json!({ "workspace": "fork" }))));
    assert_eq!(
        subagent.call_bash("wc").last(Kind::SandboxPlaced).snapshot_id,
        parent.last_snapshot()
    );
    relay(subagent.tool_returns("42").reply("42"), &mut parent);
    assert!(parent.tool_result().text.ends_with(" Its files are in the session s1-t1.]"));
}

#[test]
fn a_subagent_has_only_tools_that_its_parent_has() {
    assert_eq!(team(json!({ "tools": "read_only" })).1.tool_names(), ["read"]);
    let spawn = take_spawn(&mut spawning(agent(), json!({ "agent": "editor" })));
    let mut editor = Scenario::create(spawn.session(Some(agent_with(&["read", "edit"]))));
    assert_eq!(editor.command(spawn.task().1).tool_names(), ["read"]);
}

/// The sub-agent that `lead` starts from a roster with one member.
fn member_of(lead: Agent, mut arguments: Value) -> Scenario {
    let definition = Some(Agent {
        display_name: "Editor".into(),
        description: "Fixes typos.".into(),
        client_tools: vec![client_tool("lookup"), client_tool("publish")],
        ..agent_with(&["read", "edit", "spawn_agent"])
    });
    let members = vec![RosterMember { agent_id: "editor".into(), version: 1, definition }];
    let mut lead = Scenario::new(Agent { roster: Some(Roster { members }), ..lead });
    assert!(lead.send("Delegate").system_prompt().contains("\n- editor: Editor. Fixes typos."));
    lead.call("spawn_agent", task(json!({})));
    assert!(next_message(&lead).is_none(), "a copy is not in the roster");
    arguments["agent"] = "editor".into();
    let spawn = take_spawn(lead.call("spawn_agent", task(arguments)));
    let mut member = Scenario::create(spawn.session(spawn.member().cloned()));
    member.command(spawn.task().1);
    member
}

#[test]
fn a_member_has_its_own_tools_less_those_that_its_coordinator_turns_off() {
    let bare = || agent_with(&["spawn_agent"]);
    assert_eq!(member_of(bare(), json!({})).tool_names(), ["read", "edit", "lookup", "publish"]);
    assert!(member_of(bare(), json!({ "tools": "read_only" })).tool_names().is_empty());

    let mut strict = Agent { client_tools: vec![client_tool("publish")], ..agent() };
    let off = ToolOverride { name: "publish".into(), enabled: Some(false), ..Default::default() };
    strict.toolset.as_mut().unwrap().overrides.push(off);
    assert_eq!(member_of(strict, json!({})).tool_names(), ["read", "lookup"]);
}

#[test]
fn a_saved_agent_is_bound_by_its_parents_policy_and_asks_for_approval_through_the_parent() {
    let ask =
        PolicyRule { tool: "bash".into(), action: PolicyAction::Ask.into(), ..Default::default() };
    let policies = [("default".into(), Policy { rules: vec![ask], ..Default::default() })].into();
    let mut parent = spawning(Agent { policies, ..agent() }, json!({ "agent": "builder" }));
    let spawn = take_spawn(&mut parent);
    let mut builder = Scenario::create(spawn.session(Some(agent_with(&["bash"]))));
    relay(builder.command(spawn.task().1).call_bash("make"), &mut parent);
    assert_eq!(parent.approvals()[0].reason, "your policy asks before this call to bash");
    relay(parent.approve(), &mut builder);
    assert_eq!(builder.running_tools(), ["bash"]);
}

#[test]
fn subagents_that_start_together_split_the_budget_and_cannot_raise_a_limit() {
    let limits = Limits { max_total_tokens: Some(1_000), max_steps: Some(9), ..Default::default() };
    let spawn = |max_steps| tool_call("spawn_agent", task(json!({ "max_steps": max_steps })));
    let mut parent = Scenario::new(with_limits(limits));
    parent.send("Delegate").reply_with(vec![spawn(3), spawn(99)], tokens(200));
    for max_steps in [3, 9] {
        let limits = take_spawn(&mut parent).session(None).agent.unwrap().limits.unwrap();
        assert_eq!((limits.max_total_tokens(), limits.max_steps()), (400, max_steps));
        assert_eq!(limits.turn_timeout, proto_seconds(300));
    }
}

#[test]
fn a_spawn_past_the_limit_on_depth_or_number_is_refused_and_the_turn_goes_on() {
    let limits = Limits { max_thread_depth: Some(1), max_threads: Some(1), ..Default::default() };
    let mut parent = spawning(with_limits(limits), json!({ "background": true }));
    assert_eq!(
        start_subagent(&mut parent).call("spawn_agent", task(json!({}))).last_sent(1),
        [
            "error: Not run: agents may be nested 1 deep, and you are at that limit. Do the work yourself."
        ]
    );
    assert_eq!(
        parent.call("spawn_agent", task(json!({}))).last_sent(1),
        ["error: Not run: a turn may start 1 agents, and this one has. Do the work yourself."]
    );
}

#[test]
fn a_background_spawn_returns_a_handle_for_check_agent() {
    let (mut parent, mut subagent) = team(json!({ "background": true }));
    let running =
        ["result: [Agent 1 is running. Call check_agent with the handle 1 for its answer.]"];
    assert_eq!(parent.last_sent(1), running);
    parent.call("check_agent", json!({ "handle": 1, "action": "status" }));
    assert_eq!(parent.last_sent(1), running);
    parent.call("check_agent", json!({ "handle": 2 }));
    assert_eq!(parent.last_sent(1), ["error: No agent of this turn has the handle 2."]);
    assert!(!parent.call("check_agent", json!({ "handle": 1 })).is_model_called());
    relay(subagent.reply("42"), &mut parent);
    assert!(parent.tool_result().text.starts_with("42\n\n[Agent 1 completed"));
}

#[test]
fn a_parent_that_answers_early_is_reminded_once_and_then_its_subagent_is_stopped() {
    let (mut parent, mut subagent) = team(json!({ "background": true }));
    assert_eq!(
        parent.reply("Done.").last_sent(1),
        ["berth: [The agents [1] are still running; call check_agent to wait for them. They are \
          stopped if you answer again first.]"]
    );
    relay(parent.reply("Done."), &mut subagent);
    assert!(parent.is_turn_running());
    relay(subagent.reply_and_stop("", ModelStop::Interrupted), &mut parent);
    parent.assert_completed("Done.");
}

#[test]
fn interrupting_the_parent_interrupts_its_subagent_and_waits_for_it() {
    let (mut parent, mut subagent) = team(json!({}));
    relay(parent.interrupt(), &mut subagent);
    relay(subagent.reply_and_stop("", ModelStop::Interrupted), &mut parent);
    parent.assert_tool_result(
        CallStatus::Cancelled,
        "[It gave no final message.]\n\n\
         [Agent 1 failed (the turn was interrupted): 1 steps, 0 tokens, 0.0 s.]",
    );
    parent.assert_stopped(StopReason::Interrupted, "the turn was interrupted");
}

#[test]
fn a_subagents_client_call_is_answered_on_the_parent() {
    let (mut parent, mut subagent) = team(json!({}));
    relay(subagent.call("lookup", json!({})), &mut parent);
    assert_eq!(parent.status(), SessionState::Waiting);
    assert_eq!(
        parent.client_calls()[0].call_id,
        format!("t1-{}", subagent.client_calls()[0].call_id)
    );
    relay(parent.submit("found"), &mut subagent);
    assert_eq!(subagent.last_sent(1), ["result: found"]);
}

#[test]
fn a_client_can_steer_a_subagent_but_not_give_it_other_work_or_rewind_it() {
    let (_, mut subagent) = team(json!({}));
    assert_eq!(subagent.rejection(Command::Send(message("Other"))), Rejection::Thread);
    assert_eq!(subagent.rejection(Command::Rewind(Box::default())), Rejection::Thread);
    assert_eq!(subagent.steer("In hex").reply("42").last_sent(1), ["user: In hex"]);
}

#[test]
fn a_spawn_and_a_report_are_sent_again_after_a_crash_and_count_once() {
    let mut parent = spawning(agent(), json!({}));
    let mut subagent = start_subagent(parent.assert_resumes_after_crash(Kind::ThreadStarted));
    subagent.reply("42").assert_resumes_after_crash(Kind::ParentTold);
    parent.command(Command::Report(Box::new(subagent.last(Kind::ParentTold))));
    relay(&mut subagent, &mut parent);
    assert_eq!((parent.count(Kind::ThreadStarted), parent.count(Kind::ThreadEnded)), (1, 1));
}

#[test]
fn a_subagent_that_cannot_be_created_gives_a_failed_result() {
    let mut parent = spawning(agent(), json!({ "agent": "nobody" }));
    parent.finish(Kind::ThreadStarted, WorkResult::NotSent { error: "no such agent".into() });
    assert!(parent.last_sent(1)[0].contains("[Agent 1 failed (no such agent): 0 steps"));
}

#[test]
fn no_session_id_is_reused_after_a_fork_or_rewind() {
    let (mut parent, mut subagent) = team(json!({}));
    relay(subagent.reply("42"), &mut parent);
    let next_id = |parent: &mut Scenario| {
        parent
            .send("Again")
            .call("spawn_agent", task(json!({})))
            .last(Kind::ThreadStarted)
            .session_id
    };
    assert_eq!(next_id(&mut parent.reply("Done.").fork()), "fork-t2");
    assert_eq!(next_id(parent.rewind(0)), "s1-t2");
}

#[test]
fn the_limit_on_the_number_of_subagents_is_for_each_turn() {
    let limits = Limits { max_threads: Some(1), ..Default::default() };
    let mut parent = spawning(with_limits(limits), json!({}));
    relay(start_subagent(&mut parent).reply("42"), &mut parent);
    parent.reply("Done.").send("Again").call("spawn_agent", task(json!({})));
    assert_eq!(parent.count(Kind::ThreadStarted), 2);
}

#[test]
fn a_fork_does_not_send_the_messages_that_its_source_has_in_flight() {
    let mut parent = spawning(agent(), json!({}));
    let result = Some(TurnResult::default());
    let report = ThreadReport { thread: 1, result, ..Default::default() };
    parent.command(Command::Report(Box::new(report))).reply("Done.");
    assert!(next_message(&parent).is_some());
    assert!(next_message(&parent.fork_at(1)).is_none());
}

//! Commands that outlast their call: waiting for them, and what the model is told of them.

use serde_json::Value;

use crate::testing::*;
use crate::{CallEnd, Command, EffectResult, Move};

fn agent() -> Agent {
    agent_with(&["bash", "python"])
}

fn working(agent: Agent) -> Scenario {
    let mut session = Scenario::new(agent);
    session.send("Work");
    session
}

/// Job 1 is `make`, which has yielded.
fn building() -> Scenario {
    let mut session = working(agent());
    session.call_bash("make").cell_yields("10%");
    session
}

/// Job 1 is `serve`, in the background.
fn serving(agent: Agent) -> Scenario {
    let mut session = working(agent);
    session
        .call("bash", json!({ "command": "serve", "run_in_background": true }))
        .cell_yields("up");
    session
}

fn wait() -> Value {
    json!({ "job": 1 })
}

#[track_caller]
fn assert_refused(session: &mut Scenario, arguments: Value, phrase: &str) {
    let text = session.call("bash", arguments).tool_result().text;
    assert_eq!(session.call_statuses().pop(), Some(CallStatus::NotRun), "{text}");
    assert!(text.contains(phrase), "{text}");
}

fn pinning(json: &str) -> Agent {
    let mut agent = agent();
    agent.toolset.as_mut().unwrap().overrides[0].pinned_arguments_json = json.into();
    agent
}

#[test]
fn a_call_waits_and_kills_as_its_arguments_say() {
    for (arguments, waits, kills) in [
        (json!({ "command": "make" }), Some(60), None),
        (json!({ "command": "make", "wait_ms": 9_000_000 }), Some(3_600), None),
        (json!({ "command": "make", "timeout_ms": 90_000 }), None, Some(90)),
        (json!({ "command": "make", "timeout_ms": 7_200_000 }), Some(3_600), Some(7_200)),
        (json!({ "command": "make", "timeout_ms": 90_000, "wait_ms": 2_000 }), Some(2), Some(90)),
        (json!({ "command": "make", "timeout_ms": 0, "wait_ms": 0 }), Some(60), None),
        (json!({ "command": "make", "timeout_ms": 5_000 }), None, Some(5)),
        (json!({ "command": "make", "run_in_background": true }), Some(1), None),
        (json!({ "command": "make", "job": 0, "action": "wait", "workdir": "" }), Some(60), None),
        (json!({ "job": 1 }), Some(60), None),
        (json!({ "job": 1, "wait_ms": 0 }), Some(0), None),
        (json!({ "job": 1, "timeout_ms": 300_000 }), Some(300), None),
        (json!({ "job": 1, "action": "type", "command": "y" }), Some(1), None),
    ] {
        let mut session = serving(agent());
        let run = session.call("bash", arguments.clone()).tool_run();
        let yield_at = waits.map(|count| session.now() + seconds(count));
        assert_eq!((run.yield_at, run.timeout), (yield_at, kills.map(seconds)), "{arguments}");
    }
}

#[test]
fn a_cap_on_the_timeout_also_limits_a_command_that_sets_none() {
    let mut agent = agent();
    agent.toolset.as_mut().unwrap().overrides[0].max_arguments =
        [("timeout_ms".into(), 90_000.0)].into();
    assert_eq!(working(agent).call_bash("make").tool_run().timeout, Some(seconds(90)));
}

#[test]
fn a_wait_goes_on_from_the_output_that_was_shown_even_across_a_crash() {
    let mut session = working(agent());
    let first = session.call("bash", json!({ "command": "make", "timeout_ms": 90_000 })).tool_run();
    session.cell_yields("10%").assert_tool_result(
        CallStatus::Ran,
        "10%\n[Still running, as job 1. Call bash with job 1 and a long wait_ms to wait for its end, \
         or action \"stop\" to end it. Other commands can run meanwhile, but without this \
         one's cd and exports.]",
    );
    session.call_bash("ls").tool_returns("a").call("bash", wait());
    let run = session.assert_resumes_after_crash(Kind::ToolCallStarted).tool_run();
    assert_eq!(run.job.unwrap().execution_id, first.execution_id);
    assert_eq!((run.shown.stdout, run.timeout), (3, first.timeout));

    session.tool_returns("100%");
    assert_refused(&mut session, wait(), "Job 1 is not running");
    assert!(session.call_bash("make").cell_yields("").tool_result().text.contains("as job 2."));
}

#[test]
fn arguments_that_do_not_go_together_are_refused() {
    for (arguments, phrase) in [
        (json!({ "action": "stop" }), "`action` needs `job`"),
        (json!({ "job": 1, "command": "make" }), "set `action` to \"type\""),
        (json!({ "job": 1, "workdir": "src" }), "do not go with `job`"),
        (json!({ "job": 1, "action": "type" }), "put the text to type in it"),
        (json!({ "job": 1, "action": "type", "command": "y" }), "job 1 has no input"),
        (json!({ "command": "a", "restart": true, "run_in_background": true }), "in one call"),
        (json!({ "job": 1, "tty": true }), "do not go with `job`"),
        (json!({ "job": -7 }), "Your jobs are [1]"),
    ] {
        assert_refused(&mut building(), arguments, phrase);
    }
}

#[test]
fn background_jobs_are_limited() {
    let mut session = working(agent());
    let start = json!({ "command": "serve", "run_in_background": true });
    for _ in 0..64 {
        session.call("bash", start.clone()).cell_yields("");
    }
    assert_refused(&mut session, start, "you have 64 jobs");
}

#[test]
fn waiting_many_times_is_not_a_loop() {
    let mut session = building();
    for _ in 0..25 {
        session.call("bash", wait()).cell_yields("");
    }
    assert!(session.is_model_called());
}

#[test]
fn a_wait_with_no_answer_can_be_repeated() {
    let mut session = building();
    session.call("bash", wait()).end_tool(CallEnd::Unknown);
    assert!(session.tool_result().text.starts_with("Job 1 could not be read"));
    assert!(session.call("bash", wait()).tool_run().job.is_some());
}

#[test]
fn a_cell_waits_for_the_finished_result_and_gets_an_error_rather_than_part_of_it() {
    let mut session = working(agent());
    session.call("python", json!({ "code": "work()" }));
    let run = session.cell_calls("bash", json!({ "command": "make" })).tool_run();
    assert_eq!(run.yield_at, Some(session.now() + seconds(3_600)));
    assert!(session.cell_yields("10%").tool_result().is_error);
    session.cell_calls("bash", json!({ "job": 1, "wait_ms": 0 }));
    assert!(!session.cell_yields("20%").tool_result().is_error);
}

#[test]
fn part_of_a_result_does_not_end_the_turn() {
    let mut agent = agent();
    agent.toolset.as_mut().unwrap().overrides[0].ends_turn = true;
    let mut session = working(agent);
    assert!(session.call_bash("make").cell_yields("10%").is_model_called());
    session.call("bash", wait()).tool_returns("built").assert_completed("built");
}

#[test]
fn a_policy_judges_typed_text_as_a_command_and_lets_an_allowed_job_be_waited_for() {
    let allow = PolicyRule {
        pattern: "^(serve|status|true|type|1)$".into(),
        action: PolicyAction::Allow.into(),
        ..Default::default()
    };
    let deny = |argument: &str, pattern: &str| PolicyRule {
        tool: "bash".into(),
        argument: argument.into(),
        pattern: pattern.into(),
        action: PolicyAction::Deny.into(),
        ..Default::default()
    };
    let rules = vec![allow, deny("command", "^status$"), deny("action", "stop")];
    let policy = Policy { default_action: PolicyAction::Deny.into(), rules };
    let agent = Agent { policies: [("default".into(), policy)].into(), ..agent() };
    for (arguments, is_allowed) in [
        (json!({ "job": 1, "wait_ms": 5 }), true),
        (json!({ "job": 1, "action": "type", "command": "serve" }), true),
        (json!({ "command": "serve", "description": "Start it" }), true),
        (json!({ "job": 1, "action": "type", "command": "status" }), false),
        (json!({ "job": 1, "action": "type", "command": "rm -r ." }), false),
        (json!({ "job": 1, "action": "close_input", "command": "rm -r ." }), false),
        (json!({ "job": 1, "action": "stop" }), false),
    ] {
        let mut session = serving(agent.clone());
        let runs = !session.call("bash", arguments.clone()).running_tools().is_empty();
        assert_eq!(runs, is_allowed, "{arguments}");
    }
}

#[test]
fn pins_do_not_prevent_a_wait_and_a_pinned_command_leaves_nothing_to_type() {
    let mut session = serving(pinning(r#"{"command": "sh", "workdir": "app"}"#));
    assert!(session.call("bash", wait()).tool_run().job.is_some());
    let typed = json!({ "job": 1, "action": "type", "command": "rm -r ." });
    assert_refused(session.cell_yields(""), typed, "missing field `command`");
}

#[test]
fn a_job_outlives_its_turn_and_the_files_are_saved_after_every_turn_meanwhile() {
    let mut session = serving(agent());
    session.reply("Started.").turn("Hello", "Hi").assert_completed("Hi");
    assert_eq!(session.count(Kind::CheckpointFinished), 2);
    session.send("Stop it").call("bash", json!({ "job": 1, "action": "stop" }));
    session.tool_returns("stopped").reply("Done.").turn("Hello", "Hi");
    assert_eq!(session.count(Kind::CheckpointFinished), 3);
}

#[test]
fn an_interrupt_kills_a_command_that_has_yielded_and_not_a_background_job() {
    let interrupted = |confirmed| {
        let mut session = serving(agent());
        session.call_bash("make").cell_yields("10%").interrupt();
        session.assert_resumes_after_crash(Kind::JobChanged);
        assert_eq!(session.count(Kind::CheckpointStarted), 0);
        session.finish(Kind::JobChanged, EffectResult::CellStopped { confirmed });
        session
    };
    let mut session = interrupted(true);
    session.assert_stopped(StopReason::Interrupted, "the turn was interrupted");
    assert_eq!(
        session.send("Go on").notices("jobs"),
        [
            "[Job 2 (`make`) was stopped when its turn was cut short. Check what was done, and start \
          again what you still need.]"
        ]
    );
    assert!(session.call("bash", wait()).tool_run().job.is_some());
    interrupted(false).assert_stopped(
        StopReason::Interrupted,
        "the turn was interrupted; a cancelled command may still be running",
    );
}

#[test]
fn the_model_is_told_once_of_a_job_that_parking_a_fork_or_a_rewind_has_cost_it() {
    let idle = || {
        let mut session = serving(agent());
        session.reply("Started.");
        session
    };
    let (mut parked, mut rewound) = (idle(), idle());
    parked.park();
    rewound.rewind_only(RewindScope::Files, 1);
    for mut session in [parked, rewound, idle().fork()] {
        assert_refused(session.send("Go on"), wait(), "Job 1 is not running");
        assert_eq!(
            session.notices("jobs"),
            ["[Job 1 (`serve`) was lost when your sandbox was reset, and may not have finished. \
              Check what was done, and start again what you still need.]"]
        );
    }
    assert_eq!(
        idle().rewind(1).send("Go on").notices("jobs"),
        ["[The conversation was rewound. No job is running.]"]
    );
}

#[test]
fn a_rewound_conversation_learns_of_its_jobs_and_gets_their_output_again() {
    let mut session = serving(agent());
    session.reply("Started.").rewind_only(RewindScope::Conversation, 0).send("Go on");
    assert_eq!(
        session.notices("jobs"),
        [
            "[The conversation was rewound. These jobs were running when last seen: 1 (`serve`). Call \
          bash with `job` to read or stop one. Any other job has ended.]"
        ]
    );
    assert_eq!(session.call("bash", wait()).tool_run().shown.stdout, 0);
}

#[test]
fn a_summary_lists_the_jobs() {
    let mut session = serving(agent());
    session.reply("Started.").command(Command::Compact(CompactionRequested::default()));
    let summary = session.reply_to_side_call("Work.").last(Kind::ContextCompacted).text;
    assert!(summary.contains("were running when last seen: 1 (`serve`)."), "{summary}");
}

#[test]
fn a_draining_node_keeps_the_sandbox_while_the_turn_uses_a_job() {
    let mut session = building();
    session.command(Command::Move(Move { node: "node".into() })).call("bash", wait());
    assert_eq!(session.count(Kind::SandboxReleased), 0);
    session.tool_returns("built");
    assert_eq!(session.count(Kind::SandboxReleased), 1);
}

#[test]
fn the_rest_of_a_reply_does_not_overtake_a_command_that_was_expected_to_end() {
    let tidy = ("bash", json!({ "command": "rm *.log" }));
    let mut session = working(agent());
    session.call_all([("bash", json!({ "command": "cd build && make" })), tidy.clone()]);
    assert_eq!(session.cell_yields("10%").call_statuses(), [CallStatus::Ran, CallStatus::NotRun]);
    session.call_all([("bash", json!({ "command": "serve", "run_in_background": true })), tidy]);
    assert_eq!(session.cell_yields("up").running_tools(), ["bash"]);
}

#[test]
fn a_pinned_command_cannot_be_moved_to_another_folder() {
    let mut session = working(pinning(r#"{"command": "make test"}"#));
    assert_refused(&mut session, json!({ "workdir": "/tmp" }), "drop `workdir`");
}

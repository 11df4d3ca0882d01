//! Tests commands that outlast their call, and a command's own folder.

use berth_api::v1::event::Kind;
use berth_api::v1::{Agent, Limits, StopReason, ToolOutcome, Toolset};
use berth_shared::duration::to_proto;
use berth_tests::WAIT_TIMEOUT;
use serde_json::{Value, json};

use super::{Chat, GATE, Gate, Stack};

const LONG: u64 = WAIT_TIMEOUT.as_millis() as u64;

fn task(arguments: Value) -> String {
    format!("!bash {arguments}")
}

async fn bash(chat: &Chat, arguments: Value) -> String {
    chat.ask(&task(arguments)).await
}

/// Starts `command`, and returns once it is a job that has reached its [`GATE`].
async fn yielded(stack: &Stack, chat: &Chat, command: &str) -> (String, Gate) {
    let output = bash(chat, json!({ "command": command, "wait_ms": 1 })).await;
    assert!(output.contains("[Still running, as job"), "{output}");
    (output, Gate::reached(&stack.sandbox).await)
}

async fn restart_both(stack: &mut Stack) {
    stack.berth.kill();
    stack.sandbox.restart().await;
    stack.berth.restart().await;
}

#[tokio::test]
async fn a_long_command_yields_each_byte_once_and_keeps_its_changes_to_the_shell() {
    let stack = Stack::start().await;
    let chat = stack.chat("a");
    // A byte that is not text, and then half of a character.
    let command =
        format!(r"printf 'begun \377\n\303'; {GATE} > /dev/null; printf '\251\n'; cd /tmp; kept=1");
    let (mut early, gate) = yielded(&stack, &chat, &command).await;
    early += &bash(&chat, json!({ "job": 1, "wait_ms": 0 })).await;
    assert_eq!(early.matches("begun \u{fffd}\n[").count(), 1, "{early}");
    gate.open();
    let rest = bash(&chat, json!({ "job": 1, "wait_ms": LONG })).await;
    assert_eq!(rest, "é\n[Job 1 has ended with exit code 0.]");
    assert_eq!(chat.ask("$ echo $PWD $kept").await, "/tmp 1");
}

#[tokio::test]
async fn another_command_takes_over_the_shell_of_one_that_has_yielded() {
    let stack = Stack::start().await;
    let chat = stack.chat("a");
    chat.ask("$ mkdir d; cd d; export K=before").await;
    let (_, gate) = yielded(&stack, &chat, &format!("K=during; cd ..; {GATE}; (exit 3)")).await;
    let beside = chat.ask("$ echo $PWD $K; cd /tmp").await;
    assert!(beside.starts_with("/workspace/d before\n[An earlier command still had"), "{beside}");
    gate.open();
    let rest = bash(&chat, json!({ "job": 1, "wait_ms": LONG })).await;
    assert_eq!(rest, "through\n[Job 1 has ended with exit code 3.]");
    assert_eq!(chat.ask("$ echo $PWD $K").await, "/tmp before");
}

#[tokio::test]
async fn a_job_is_started_and_typed_into_once_across_crashes_of_both_services() {
    let mut stack = Stack::start().await;
    let chat = stack.chat("a").create().await;
    let start = json!({ "command": GATE, "run_in_background": true, "wait_ms": LONG });
    chat.send(&task(start)).await;
    let gate = Gate::reached(&stack.sandbox).await;
    restart_both(&mut stack).await;
    gate.open();
    assert_eq!((&*chat.turn(1).await.output, gate.runs()), ("through", 1));

    let reader = format!("read line; echo got $line; {GATE}; read -t 0 || echo end");
    bash(&chat, json!({ "command": reader, "run_in_background": true, "wait_ms": 0 })).await;
    chat.send(&task(json!({ "job": 1, "action": "type", "command": "é $x", "wait_ms": LONG })))
        .await;
    let gate = Gate::reached(&stack.sandbox).await;
    restart_both(&mut stack).await;
    gate.open();
    let output = chat.turn(3).await.output;
    assert_eq!(output, "got é $x\nthrough\nend\n[Job 1 has ended with exit code 0.]");
}

#[tokio::test]
async fn a_jobs_input_is_closed_and_a_job_is_stopped_with_its_children() {
    let stack = Stack::start().await;
    let chat = stack.chat("a");
    let background =
        |command: &str| json!({ "command": command, "run_in_background": true, "wait_ms": 0 });
    bash(&chat, background("wc -c")).await;
    let close = json!({ "job": 1, "action": "close_input", "command": "four", "wait_ms": LONG });
    assert_eq!(bash(&chat, close).await, "5\n[Job 1 has ended with exit code 0.]");

    bash(&chat, background(&format!("(setsid sleep 1001 &); {GATE}"))).await;
    Gate::reached(&stack.sandbox).await;
    let stopped = bash(&chat, json!({ "job": 2, "action": "stop" })).await;
    assert_eq!(stopped, "[Job 2 was stopped.]");
    assert_eq!(chat.ask("$ pgrep -c sleep || true").await, "0");
    assert!(chat.outcomes().await.iter().all(|outcome| *outcome == ToolOutcome::Ran));
}

#[tokio::test]
async fn a_limit_still_kills_a_job() {
    let stack = Stack::start().await;
    let limits = Limits {
        command_timeout: Some(to_proto(std::time::Duration::from_secs(2))),
        ..Default::default()
    };
    let (agent_id, toolset) = ("default".into(), Some(Toolset::default()));
    stack.save_agent(Agent { agent_id, toolset, limits: Some(limits), ..Default::default() }).await;
    for (name, more, limit) in [
        ("a", json!({ "timeout_ms": 1_500 }), "1s 500ms"),
        ("b", json!({ "run_in_background": true }), "2s"),
    ] {
        let mut start = json!({ "command": "sleep 1000", "wait_ms": 1 });
        start.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
        let wait = task(json!({ "job": 1, "wait_ms": LONG }));
        let output = stack.chat(name).ask(&format!("{}\n{wait}", task(start))).await;
        assert!(output.contains(&format!("[Timed out after {limit} and")), "{output}");
    }
}

#[tokio::test]
async fn interrupting_a_wait_kills_a_command_that_yielded_and_leaves_a_background_job() {
    let stack = Stack::start().await;
    for (name, is_background) in [("a", false), ("b", true)] {
        let chat = stack.chat(name);
        let start = json!({ "command": GATE, "run_in_background": is_background, "wait_ms": 1 });
        bash(&chat, start).await;
        let gate = Gate::reached(&stack.sandbox).await;
        chat.send(&task(json!({ "job": 1, "wait_ms": LONG }))).await;
        let starts = || chat.logged(|kind| matches!(kind, Kind::ToolCallStarted(_)).then_some(()));
        berth_tests::eventually("the wait", async || (starts().await.len() == 2).then_some(()))
            .await;
        assert_eq!(chat.interrupt().await.unwrap().stop_reason(), StopReason::Interrupted);
        assert_eq!(gate.is_waiting(), is_background);
    }
}

#[tokio::test]
async fn a_cell_gets_the_finished_result_of_a_command_that_would_yield_to_the_model() {
    let stack = Stack::start().await;
    let cell_yield_time = Some(to_proto(std::time::Duration::from_millis(1)));
    let limits = Some(Limits { cell_yield_time, ..Default::default() });
    let (agent_id, toolset) = ("default".into(), Some(Toolset::default()));
    stack.save_agent(Agent { agent_id, toolset, limits, ..Default::default() }).await;
    let chat = stack.chat("a").create().await;
    let cell = json!({ "code": format!("tools.bash(command={GATE:?})"), "wait_ms": LONG });
    chat.send(&format!("!python {cell}")).await;
    Gate::reached(&stack.sandbox).await.open();
    assert_eq!(chat.turn(1).await.output, r"'through\n'");
}

#[tokio::test]
async fn a_workdir_holds_for_one_command_and_a_missing_one_runs_nothing() {
    let stack = Stack::start().await;
    let chat = stack.chat("a");
    chat.ask("$ mkdir 'a $b'; touch keep.log 'a $b/old.log'").await;
    for is_background in [false, true] {
        let within = |workdir: &str, command: &str| {
            let arguments = json!({
                "command": command, "workdir": workdir, "run_in_background": is_background, "wait_ms": LONG
            });
            bash(&chat, arguments)
        };
        assert_eq!(within("a $b", "rm -f *.log; pwd").await, "/workspace/a $b");
        for workdir in ["absent", "keep.log", "/root"] {
            let refused = within(workdir, "rm *.log").await;
            assert!(refused.starts_with("Not run: ") && refused.contains(workdir), "{refused}");
        }
    }
    assert_eq!(chat.ask("$ pwd; find -name '*.log'").await, "/workspace\n./keep.log");
}

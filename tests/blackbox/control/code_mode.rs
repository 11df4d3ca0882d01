//! Tests code mode: tools called as functions in a Python cell, and cells that keep running after
//! their tool call returns.

use std::time::Duration;

use berth_api::v1::event::Kind;
use berth_api::v1::*;
use berth_shared::duration;
use berth_tests::model::Reply;
use serde_json::json;

use super::{agent, resolve, rule, submit, waiting, with_rules};
use crate::sessions::Stack;

#[tokio::test]
async fn a_loop_of_nested_calls_is_logged_and_gated_and_only_what_it_prints_is_shown() {
    let code = "\
for i in range(20):
    tools.write(file_path=f'f{i}', content=f'secret {i}')
print(len(tools.grep(pattern='secret').splitlines()))
try:
    tools.bash(command='rm f0')
except tools.ToolError as error:
    print(error)";
    let stack = Stack::replying([Reply::python(code).and_bash("true"), Reply::text("done")]).await;
    stack
        .save_agent(Agent {
            code_mode: CodeMode::Only.into(),
            ..with_rules([rule("bash", "rm", PolicyAction::Deny)])
        })
        .await;
    let chat = stack.chat("s");
    chat.ask("go").await;
    let request = stack.model.last_request();
    assert_eq!(request.tools, ["python"]);
    assert!(request.json["tools"].to_string().contains("tools.lookup: "));
    let results = Vec::from_iter(request.results().iter().map(|result| result.text.as_str()));
    assert_eq!(
        results,
        [
            "20\nNot run (POLICY_VIOLATION): house rule\n",
            r#"The tool "bash" does not exist. Your tools are: [python]."#
        ]
    );
    assert_eq!(chat.outcomes().await.len(), 24);
}

#[tokio::test]
async fn a_blocked_cell_pauses_its_timeout_and_survives_a_restart_of_both_services() {
    let code = "open('runs', 'a').write('x'); print(tools.lookup(id=1), open('runs').read())";
    let call = Reply::call("python", json!({ "code": code, "timeout_ms": 3_000 }));
    let mut stack = Stack::replying([Reply::python("0"), call, Reply::text("done")]).await;
    stack.save_agent(with_rules([rule("lookup", "", PolicyAction::Ask)])).await;
    let chat = stack.chat("s");
    let call_id = waiting(&chat.run_as("r", "go").await.unwrap()).remove(0).0;
    stack.sandbox.restart().await;
    stack.berth.restart().await;
    // Wait for longer than the cell's time limit.
    tokio::time::sleep(Duration::from_secs(3)).await;
    resolve(&chat, &call_id, true).await.unwrap();
    submit(&chat, &call_id, "found").await.unwrap();
    assert!(chat.run_as("r", "go").await.unwrap().success);
    assert_eq!(stack.model.last_request().last_result(), Some("found x\n"));
}

#[tokio::test]
async fn parking_ends_a_blocked_cell_with_an_error() {
    let stack =
        Stack::with(|launch| launch.flag("idle-timeout", "100ms").flag("sweep-interval", "100ms"))
            .await;
    stack.save_agent(agent()).await;
    let chat = stack.chat("s").create().await;
    chat.send(">>> tools.lookup(id=1)").await;
    let output = chat.turn(1).await.output;
    assert!(output.contains("its sandbox stopped") && output.contains("was reset"), "{output}");
}

#[tokio::test]
async fn an_interrupt_ends_a_blocked_cell_and_keeps_its_variables() {
    let stack = Stack::start().await;
    stack.save_agent(agent()).await;
    let chat = stack.chat("s");
    waiting(&chat.run(">>> x = 7; tools.lookup(id=1)").await.unwrap());
    chat.interrupt().await.unwrap();
    assert_eq!(chat.outcomes().await, [ToolOutcome::Unknown, ToolOutcome::Cancelled]);
    assert_eq!(chat.ask(">>> x, tools.bash(command='echo hi')").await, r"(7, 'hi\n')");
}

#[tokio::test]
async fn a_long_cell_yields_and_is_waited_for_stopped_or_killed_with_its_turn() {
    let stack = Stack::start().await;
    let limits = Some(Limits {
        cell_yield_time: Some(duration::to_proto(Duration::from_secs(1))),
        ..Default::default()
    });
    stack.save_agent(Agent { limits, skip_builtin_steering: true, ..agent() }).await;
    let chat = stack.chat("s");
    chat.ask("$ python3 -c 0").await;
    let long = ">>> import os, time; print('begun'); [time.sleep(0.02) for _ in iter(lambda: os.path.exists('go'), True)]; print('ended')";
    let (wait, stop) = (r#"!python {"running_cell":"wait"}"#, r#"!python {"running_cell":"stop"}"#);

    let output = chat.ask(&[long, ">>> 1", stop, wait].join("\n")).await;
    for expected in ["Not run. [The cell is still running", "Cancelled", "No cell is running."] {
        assert!(output.contains(expected), "{output}");
    }
    chat.ask(long).await;
    assert_eq!(
        chat.logged(
            |kind| matches!(kind, Kind::CellStopped(stopped) if stopped.confirmed).then_some(())
        )
        .await
        .len(),
        1
    );
    let output = chat.ask(&format!("{long}\n$ touch go{}", format!("\n{wait}").repeat(9))).await;
    assert_eq!(
        (output.matches("begun").count(), output.matches("ended").count()),
        (1, 1),
        "{output}"
    );
}

#[tokio::test]
async fn a_cell_that_misuses_its_tools_gets_an_exception_and_continues() {
    let code = "\
import concurrent.futures, os
def attempt(call):
    try:
        call()
    except Exception as error:
        print(type(error).__name__, str(error)[:30], flush=True)
attempt(lambda: tools.python(code='1'))
attempt(lambda: tools.lookup(id='one'))
attempt(lambda: tools.write(file_path='f', content='x' * 2**20))
if os.fork() == 0:
    attempt(lambda: tools.glob(pattern='*'))
    os._exit(0)
os.wait()
with concurrent.futures.ThreadPoolExecutor(4) as pool:
    print(*pool.map(lambda n: tools.bash(command=f'printf {n}'), range(8)))";
    let stack = Stack::replying([Reply::python(code), Reply::text("done")]).await;
    stack.save_agent(agent()).await;
    stack.chat("s").ask("go").await;
    let expected = "\
AttributeError there is no tool 'python'; the
ToolError Not run: invalid arguments: /i
ToolError the arguments are over 1048576
ToolError a child process cannot call to
0 1 2 3 4 5 6 7
";
    assert_eq!(stack.model.last_request().last_result(), Some(expected));
}

#[tokio::test]
async fn nested_calls_count_against_the_budget_and_can_be_turned_off() {
    let stack = Stack::start().await;
    let limits = Some(Limits { max_tool_calls: Some(20), ..Default::default() });
    stack.save_agent(Agent { limits, ..agent() }).await;
    let chat = stack.chat("a");
    let endless = chat.run(">>> while True: tools.bash(command='printf x >>runs')").await.unwrap();
    assert_eq!(endless.stop_reason(), StopReason::MaxToolCalls);
    assert_eq!(chat.download("runs").await.unwrap().len(), 19);

    stack.save_agent(Agent { code_mode: CodeMode::Off.into(), ..agent() }).await;
    let chat = stack.chat("b");
    let output = chat.ask(">>> tools.bash(command='true')").await;
    assert!(output.contains("Error"), "{output}");
    assert_eq!(chat.outcomes().await, [ToolOutcome::Ran]);
}

//! Tests recovery after either service crashes, a container is lost, or the database's contents are
//! lost.

use berth_api::v1::ToolOutcome::{Ran, Unknown};
use berth_api::v1::event::Kind;
use berth_api::v1::{ModelFailure, StopReason, TurnResult};
use berth_tests::model::{Barrier, Model, Reply};
use berth_tests::{Launch, Postgres, docker, eventually};

use super::inbox::waiting;
use super::{Chat, GATE, Gate, Stack, obey};

/// The session `a`, in the middle of a command.
pub async fn running(stack: &Stack) -> (Chat, Gate) {
    let chat = stack.chat("a").create().await;
    chat.send(&format!("$ kept=yes; {GATE}")).await;
    (chat, Gate::reached(&stack.sandbox).await)
}

/// Checks that the command of [`running`] ran once, in a shell that is still there.
pub async fn assert_ran_once(chat: &Chat) {
    let result = chat.turn(1).await;
    assert_eq!((result.success, &*result.output), (true, "through"), "{result:?}");
    assert_eq!(chat.outcomes().await, [Ran]);
    assert_eq!(chat.ask("$ echo $kept; cat runs").await, "yes\nx");
}

#[track_caller]
pub fn assert_told(result: &TurnResult, phrases: &[&str]) {
    let is_told = phrases.iter().all(|phrase| result.output.contains(phrase));
    assert!(result.success && is_told, "{result:?}");
}

#[tokio::test]
async fn a_killed_orchestrator_reattaches_to_its_command() {
    let mut stack = Stack::start().await;
    let (chat, gate) = running(&stack).await;
    stack.berth.restart().await;
    stack.berth.wait_for_log("resuming a turn").await;
    gate.open();
    assert_ran_once(&chat).await;
}

#[tokio::test]
async fn a_command_that_ends_while_both_services_are_dead_still_gives_its_result() {
    let mut stack = Stack::start().await;
    let (chat, gate) = running(&stack).await;
    stack.berth.kill();
    stack.sandbox.kill();
    gate.open();
    stack.berth.restart().await;
    stack.sandbox.restart().await;
    assert_ran_once(&chat).await;
}

#[tokio::test]
async fn a_model_call_interrupted_by_a_crash_is_discarded_and_made_again() {
    let (mut stack, chat, barrier) = waiting(|launch| launch).await;
    stack.berth.restart().await;
    barrier.arrivals(2).await;
    barrier.release();
    assert_eq!(chat.turn(1).await.output, "Half done");
    let failures = chat.logged(|kind| match kind {
        Kind::ModelCallFailed(failed) => Some(failed.failure()),
        _ => None,
    });
    assert_eq!(failures.await, [ModelFailure::Abandoned]);
}

/// The panic comes from a corrupt row: a tenant name that is not a valid header value.
#[tokio::test]
async fn a_panic_ends_one_turn_and_neither_its_session_nor_the_process() {
    let (postgres, barrier) = (Postgres::start().await, Barrier::new());
    let held = Reply::bash("true").held(&barrier);
    let model = Model::start(move |request| match request.last_user_text() {
        "Wait" => held.clone(),
        _ => obey(request),
    });
    let flags = |launch: Launch| launch.flag("database", postgres.url()).flag("lease", "1s");
    let mut stack = Stack::of(model.await, Launch::sandbox(), flags).await;
    let (bystander, gate) = running(&stack).await;
    let chat = stack.chat("b").create().await;
    chat.send("Wait").await;
    barrier.arrived().await;
    stack.berth.kill();
    postgres.query(r"UPDATE sessions SET tenant = E'two\nlines' WHERE name = 'b'");
    barrier.release();
    stack.berth.restart().await;
    let is_over = async || (postgres.query("SELECT COUNT(*) FROM turns") == "1").then_some(());
    eventually("the turn to end", is_over).await;

    postgres.query("UPDATE sessions SET tenant = 'default'");
    assert_eq!(chat.turn(1).await.stop_reason(), StopReason::InternalError);
    gate.open();
    assert_ran_once(&bystander).await;
    assert_eq!(chat.ask("$ echo well").await, "well");
}

async fn assert_unknown_with_files_kept(chat: &Chat) {
    assert_told(
        &chat.turn(1).await,
        &["outcome is unknown", "was reset", "files are probably still there"],
    );
    assert_eq!(chat.outcomes().await, [Unknown]);
    assert_eq!(
        chat.ask("$ echo ${kept-reset}; cat runs").await.lines().take(2).collect::<Vec<_>>(),
        ["reset", "x"]
    );
}

#[tokio::test]
async fn a_container_removed_in_mid_command_does_not_run_it_again() {
    let stack = Stack::start().await;
    let (chat, gate) = running(&stack).await;
    docker(&["rm", "--force", &gate.container]);
    assert_unknown_with_files_kept(&chat).await;
}

#[tokio::test]
async fn a_container_restarted_in_mid_command_does_not_run_it_again() {
    let mut stack = Stack::start().await;
    let (chat, gate) = running(&stack).await;
    // No service saw the container stop, so only the boot id distinguishes the new guest from the
    // old.
    stack.berth.kill();
    stack.sandbox.kill();
    docker(&["restart", "--signal=KILL", &gate.container]);
    stack.sandbox.restart().await;
    stack.berth.restart().await;
    assert_unknown_with_files_kept(&chat).await;
}

#[tokio::test]
async fn a_sandbox_lost_between_turns_is_replaced_and_the_model_is_told() {
    let stack = Stack::start().await;
    let chat = stack.chat("a");
    let remove_container = || docker(&["rm", "--force", &stack.sandbox.containers()[0]]);
    chat.ask("$ echo 1 >> f").await;
    remove_container();
    chat.ask("$ echo 2 >> f; cat f").await;
    assert_told(&chat.turn(2).await, &["1\n2"]);
    // It is told before the command if the node has noticed by then, and else with its result.
    let sent = stack.model.last_request().json.to_string();
    assert_eq!(sent.matches("still there").count(), 1, "{sent}");

    remove_container();
    for volume in stack.sandbox.volumes() {
        docker(&["volume", "rm", &volume]);
    }
    chat.ask("$ echo 3 >> f; cat f").await;
    assert_told(&chat.turn(3).await, &["1\n2\n3\n", "restored from the checkpoint of turn 2"]);
}

/// Waits for two more sweeps of the orchestrator, so that at least one has run from start to end.
pub async fn wait_for_sweep(berth: &berth_tests::Service) {
    let sweeps = async || {
        let page = berth.metrics().await;
        let count = page.lines().find_map(|line| line.strip_prefix("berth_sweep_seconds_count "));
        count.map_or(0, |count| count.parse::<u32>().unwrap())
    };
    let wanted = sweeps().await + 2;
    eventually("a sweep", async || (sweeps().await >= wanted).then_some(())).await;
}

#[tokio::test]
async fn an_orchestrator_on_an_empty_database_destroys_nothing() {
    let mut stack = Stack::with(|launch| launch.flag("sweep-interval", "100ms")).await;
    let chat = stack.chat("a");
    chat.ask("$ kept=yes; echo precious > f").await;
    let real = stack.berth.flag("database").unwrap().to_owned();
    stack.berth.set_flag("database", format!("{real}.empty"));
    stack.berth.restart().await;
    assert_eq!(chat.ask("$ ls").await, "[No output.]");
    chat.delete().await;
    wait_for_sweep(&stack.berth).await;

    stack.berth.set_flag("database", real);
    stack.berth.restart().await;
    assert_eq!(chat.ask("$ echo $kept; cat f").await, "yes\nprecious");
}

//! Tests the orchestrator's sweep: parking, expiry, old checkpoints, unfinished deletes and
//! unclaimed sandboxes.

use berth_api::sandbox::v1::{CreateSandboxRequest, SandboxState};
use berth_api::v1::event::Kind;
use berth_api::v1::{SessionState, StopReason};
use berth_tests::{Launch, Postgres, eventually, reason};

use super::Stack;
use super::lifecycle::{snapshots, wait_until_empty};
use super::recovery::{running, wait_for_sweep};

fn eager(launch: Launch) -> Launch {
    launch.flag("sweep-interval", "100ms").flag("sweep-batch", 2)
}

#[tokio::test]
async fn an_idle_session_is_parked_but_never_in_mid_turn_and_the_model_is_told() {
    let mut stack = Stack::with(|launch| eager(launch).flag("idle-timeout", "10ms")).await;
    let (chat, gate) = running(&stack).await;
    wait_for_sweep(&stack.berth).await;
    gate.open();
    assert_eq!(chat.turn(1).await.output, "through");
    chat.until("parking", |kind| matches!(kind, Kind::SandboxStopped(_)).then_some(())).await;
    assert!(!chat.get().await.sandbox.unwrap().running && stack.sandbox.containers().is_empty());

    stack.berth.restart().await;
    assert!(chat.ask("$ echo ${kept-reset}; cat runs").await.starts_with("reset\nx"));
    let request = stack.model.last_request();
    let notice = request.user_texts()[1];
    assert!(notice.contains("was reset") && notice.contains("files are still there"), "{notice}");
}

#[tokio::test]
async fn expired_sessions_are_ended_in_batches_and_keep_their_log_and_checkpoint() {
    let mut stack = Stack::with(eager).await;
    let (busy, gate) = running(&stack).await;
    let mut idle = Vec::new();
    for name in ["b", "c", "d", "e", "f"] {
        idle.push(stack.chat(name).create().await);
    }
    stack.berth.set_flag("idle-ttl", "10ms");
    stack.berth.restart().await;
    wait_for_sweep(&stack.berth).await;
    for chat in idle {
        assert_eq!(chat.get().await.state(), SessionState::Expired);
    }
    assert_eq!(busy.get().await.state(), SessionState::Running);

    gate.open();
    wait_until_empty(&stack.sandbox).await;
    assert_eq!(busy.get().await.state(), SessionState::Expired);
    assert_eq!(busy.turn(1).await.stop_reason(), StopReason::Completed);
    assert_eq!(snapshots(&stack.sandbox).await.len(), 1);
    assert_eq!(reason(busy.run("More").await), "SESSION_CLOSED");
}

#[tokio::test]
async fn each_turn_that_ran_something_is_checkpointed_and_only_the_latest_are_kept() {
    let stack = Stack::with(|launch| eager(launch).flag("checkpoints-kept", 2)).await;
    let chat = stack.chat("a");
    for task in ["$ touch a", "Only talk", r#"!glob {"pattern": "*"}"#, "$ touch b", "$ touch c"] {
        chat.ask(task).await;
    }
    let taken = chat.logged(|kind| match kind {
        Kind::CheckpointFinished(finished) if !finished.unchanged => Some(finished.snapshot_id),
        _ => None,
    });
    let mut latest = taken.await.split_off(1);
    wait_for_sweep(&stack.berth).await;
    let mut kept = snapshots(&stack.sandbox).await;
    latest.sort();
    kept.sort();
    assert_eq!((kept.len(), kept), (2, latest));
}

#[tokio::test]
async fn a_delete_interrupted_by_a_crash_is_finished() {
    let mut stack = Stack::with(eager).await;
    let chat = stack.chat("a");
    chat.ask("$ touch f").await;
    stack.sandbox.kill();
    chat.delete().await;
    let other = stack.chat("b").create().await;
    stack.berth.set_flag("idle-ttl", "10ms");
    stack.berth.restart().await;
    wait_for_sweep(&stack.berth).await;
    assert_eq!(other.get().await.state(), SessionState::Expired, "one failure stops no other step");
    assert_eq!(stack.sandbox.containers().len(), 1);

    stack.sandbox.restart().await;
    wait_until_empty(&stack.sandbox).await;
    eventually("the checkpoint to go", async || {
        snapshots(&stack.sandbox).await.is_empty().then_some(())
    })
    .await;
}

#[tokio::test]
async fn only_this_deployments_unclaimed_sandboxes_are_quarantined() {
    let stack = Stack::with(eager).await;
    let chat = stack.chat("a");
    chat.ask("$ true").await;
    let claimed = stack.sandbox.sandbox(&chat.get().await.sandbox.unwrap().sandbox_id);
    let foreign = stack.sandbox.sandbox("foreign").create().await;
    let ours = CreateSandboxRequest { labels: claimed.get().await.labels, ..Default::default() };
    let unclaimed = stack.sandbox.sandbox("unclaimed").of_tenant("other").create_with(ours).await;

    let is_quarantined =
        async || (unclaimed.get().await.state() == SandboxState::Quarantined).then_some(());
    eventually("the quarantine", is_quarantined).await;
    wait_for_sweep(&stack.berth).await;
    assert_eq!(
        [claimed.get().await.state(), foreign.get().await.state()],
        [SandboxState::Running; 2]
    );
    assert_eq!((stack.sandbox.containers().len(), stack.sandbox.volumes().len()), (2, 6));
}

/// The panics come from corrupt rows: a tenant name that is not a valid header value.
#[tokio::test]
async fn a_panic_in_one_step_stops_neither_the_other_steps_nor_the_process() {
    let postgres = Postgres::start().await;
    let mut stack = Stack::with(|launch| eager(launch).flag("database", postgres.url())).await;
    let chat = stack.chat("a");
    assert_eq!(chat.ask("$ echo before").await, "before");
    stack.berth.kill();
    let node = stack.sandbox.instance();
    postgres.query(&format!(
        r"INSERT INTO removals (name, kind, tenant, place) VALUES
            ('a', 'sandbox', E'two\nlines', '{node}'),
            ('b', 'sandbox', 'default', '{node}'),
            ('c', 'sandbox', 'default', '{node}');
        INSERT INTO tenants (name) VALUES (E'two\nlines')"
    ));
    stack.berth.restart().await;

    let left = "SELECT name FROM removals WHERE name IN ('a', 'b', 'c')";
    eventually("the sound removals", async || (postgres.query(left) == "a").then_some(())).await;
    stack.berth.wait_for_log("the step panicked").await;
    wait_for_sweep(&stack.berth).await;
    assert_eq!(chat.ask("$ echo after").await, "after");
}

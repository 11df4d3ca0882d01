//! Tests checkpoints that fail or hang.

use berth_api::v1::event::Kind;
use berth_api::v1::{SessionState, StopReason};
use berth_tests::model::{Barrier, Reply};
use berth_tests::{Launch, docker, eventually, reason};

use super::Remote;
use crate::sessions::{Chat, GATE, Gate, Stack, snapshots, wait_until_empty};

#[tokio::test]
async fn while_the_store_is_down_no_turn_succeeds_and_the_sandbox_is_kept_until_a_retry_works() {
    let flags = |launch: Launch| launch.flag("sweep-interval", "100ms");
    let Remote { mut stack, store, _s3 } = Remote::start(Launch::sandbox(), flags).await;
    let chat = stack.chat("a");
    chat.ask("$ echo v1 > report").await;
    store.cut();
    for task in ["$ echo v2 > report", "Only talk"] {
        let answer = chat.run(task).await.unwrap();
        assert_eq!(answer.stop_reason(), StopReason::CleanupUnconfirmed, "{answer:?}");
    }
    assert_eq!(reason(chat.archive().await), "FILES_NOT_SAVED");
    assert_eq!(reason(chat.fork_at(None).await.map(drop)), "FILES_NOT_SAVED");
    assert!(chat.rewind_to(1).await.is_err());

    stack.berth.set_flag("idle-timeout", "10ms");
    stack.berth.restart().await;
    let tries = chat.checkpoints().await.len();
    eventually("a retry", async || (chat.checkpoints().await.len() > tries).then_some(())).await;
    let session = chat.get().await;
    assert!(session.state() == SessionState::Idle && session.sandbox.unwrap().running);

    store.repair();
    chat.until_parked().await;
    assert_eq!(chat.fork_at(Some(2)).await.unwrap().sh("cat report").await, "v2");
    chat.ask("Only talk").await;
}

#[tokio::test]
async fn a_turn_survives_a_short_outage_of_the_store() {
    let Remote { stack, store, _s3 } = Remote::start(Launch::sandbox(), |launch| launch).await;
    let chat = stack.chat("a");
    chat.ask("$ true").await;
    store.cut();
    chat.send("$ echo work > report").await;
    let failed = |kind| matches!(kind, Kind::CheckpointFinished(it) if !it.error.is_empty());
    chat.until("a failed checkpoint", |kind| failed(kind).then_some(())).await;
    store.repair();
    assert!(chat.turn(2).await.success);
}

/// A turn that has answered, and whose checkpoint hangs on a paused container.
async fn hanging() -> (Stack, Chat, String) {
    let barrier = Barrier::new();
    let stack =
        Stack::replying([Reply::bash("echo work > report"), Reply::text("Done.").held(&barrier)])
            .await;
    let chat = stack.chat("a").create().await;
    chat.send("Write the report").await;
    barrier.arrived().await;
    let container = stack.sandbox.containers().remove(0);
    docker(&["pause", &container]);
    barrier.release();
    chat.until("the checkpoint", |kind| matches!(kind, Kind::CheckpointStarted(_)).then_some(()))
        .await;
    (stack, chat, container)
}

#[tokio::test]
async fn an_interrupt_does_not_wait_for_a_checkpoint_which_finishes_in_the_background() {
    let (_stack, chat, container) = hanging().await;
    let result = chat.interrupt().await.unwrap();
    assert_eq!((result.stop_reason(), result.success), (StopReason::Interrupted, false));
    assert_eq!(chat.checkpoints().await, []);
    docker(&["unpause", &container]);
    assert_eq!(chat.fork_at(Some(1)).await.unwrap().sh("cat report").await, "work");
}

#[tokio::test]
async fn a_delete_does_not_wait_for_a_checkpoint_and_leaves_nothing_of_it() {
    let (stack, chat, _container) = hanging().await;
    chat.delete().await;
    assert_eq!(stack.sandbox.containers(), [""; 0]);
    wait_until_empty(&stack.sandbox).await;
    assert_eq!(snapshots(&stack.sandbox).await, [""; 0]);
}

#[tokio::test]
async fn a_stopped_turns_files_are_saved_before_the_next_turn_changes_them() {
    let stack = Stack::start().await;
    let chat = stack.chat("a").create().await;
    chat.send(&format!("$ head -c 20000000 /dev/urandom > a; echo v1 > report; {GATE}")).await;
    Gate::reached(&stack.sandbox).await;
    chat.send("$ echo v2 > report").await;
    chat.interrupt().await.unwrap();
    assert!(chat.turn(2).await.success);
    assert_eq!(chat.fork_at(Some(1)).await.unwrap().sh("cat report").await, "v1");
}

//! Tests graceful shutdown on SIGTERM and SIGINT: running turns resume at the next start, and none
//! fails.

use berth_api::v1::Delivery;
use berth_tests::{Signal, eventually, reason};
use tonic_health::pb::health_check_response::ServingStatus;

use super::Stack;
use super::inbox::waiting;
use super::recovery::{assert_ran_once, running};

#[tokio::test]
async fn a_command_is_left_running_for_the_next_start_and_its_caller_is_told_how_to_resume() {
    let mut stack = Stack::with(|launch| launch.flag("shutdown-timeout", "1h")).await;
    let (chat, gate) = running(&stack).await;
    let (mut watcher, queued) = (chat.watch(chat.get().await.last_sequence).await, chat.clone());
    let caller = tokio::spawn(async move { queued.run("Queued").await });
    watcher.next().await.unwrap();

    assert!(stack.berth.terminate().await.success());
    assert_eq!(reason(watcher.end().await), "SHUTTING_DOWN");
    let refusal = caller.await.unwrap().unwrap_err();
    assert!(gate.is_waiting());

    stack.berth.restart().await;
    gate.open();
    let request_id =
        refusal.message().split("request_id \"").nth(1).unwrap_or_else(|| panic!("{refusal:?}"));
    let resumed = chat.run_as(request_id.trim_end_matches('"'), "Queued").await.unwrap();
    assert_eq!((resumed.turn, &*resumed.output), (2, "Queued"));
    assert_ran_once(&chat).await;
}

#[tokio::test]
async fn a_model_call_is_given_time_to_finish_and_no_new_work_starts() {
    let (mut stack, chat, barrier) = waiting(|launch| launch.flag("shutdown-timeout", "1h")).await;
    chat.send("Next").await;
    stack.berth.signal(Signal::SIGINT);
    eventually("health to say so", async || {
        (stack.berth.health("").await == Some(ServingStatus::NotServing)).then_some(())
    })
    .await;
    let refused = chat.try_send("", "Refused", Delivery::NextTurn).await;
    assert_eq!(refused.unwrap_err().code(), tonic::Code::Unavailable);
    barrier.release();
    assert!(stack.berth.wait().await.success());
    assert_eq!(stack.model.requests().len(), 1);

    stack.berth.restart().await;
    assert!(chat.turn(1).await.success && chat.turn(2).await.success);
    assert_eq!(stack.model.requests().len(), 2);
}

#[tokio::test]
async fn a_model_call_that_outlasts_the_deadline_is_made_again_by_the_next_start() {
    let (mut stack, chat, barrier) = waiting(|launch| launch.flag("shutdown-timeout", "1s")).await;
    assert!(stack.berth.terminate().await.success());
    barrier.release();
    stack.berth.restart().await;
    assert_eq!(chat.turn(1).await.output, "Half done");
}

#[tokio::test]
async fn a_second_signal_exits_at_once() {
    let (mut stack, _chat, _barrier) =
        waiting(|launch| launch.flag("shutdown-timeout", "1h")).await;
    stack.berth.signal(Signal::SIGTERM);
    stack.berth.wait_for_log("shutting down").await;
    assert_eq!(stack.berth.terminate().await.code(), Some(143));
}

//! Tests input to a busy session: repeated requests, queued messages, steering messages and their
//! limits.

use berth_api::v1::event::Kind;
use berth_api::v1::*;
use berth_tests::model::{Barrier, Message as Sent, Model, Reply};
use berth_tests::{Launch, reason};
use tonic::Status;

use super::{Chat, GATE, Gate, Stack, obey};

/// A model that blocks partway through its answer to the task "Wait".
pub async fn waiting_model() -> (Model, Barrier) {
    let barrier = Barrier::new();
    let held = Reply::text("Half").and_hold(&barrier).and_text(" done");
    let script = move |request: &_| match berth_tests::model::Request::last_user_text(request) {
        "Wait" => held.clone(),
        _ => obey(request),
    };
    (Model::start(script).await, barrier)
}

/// A stack with [`waiting_model`], whose session `a` is waiting.
pub async fn waiting(flags: impl FnOnce(Launch) -> Launch) -> (Stack, Chat, Barrier) {
    let (model, barrier) = waiting_model().await;
    let stack = Stack::of(model, Launch::sandbox(), flags).await;
    let chat = stack.chat("a").create().await;
    chat.try_send("wait", "Wait", Delivery::NextTurn).await.unwrap();
    barrier.arrived().await;
    (stack, chat, barrier)
}

async fn pending(chat: &Chat) -> Vec<String> {
    let request = ListPendingMessagesRequest { session_id: chat.id.clone(), ..Default::default() };
    let page = chat.client().list_pending_messages(request).await.unwrap().into_inner();
    page.messages.into_iter().map(|message| message.text).collect()
}

async fn withdraw(chat: &Chat, request_id: &str) -> Result<(), Status> {
    let (session_id, message_request_id) = (chat.id.clone(), request_id.into());
    let request = WithdrawMessageRequest { session_id, message_request_id };
    chat.client().withdraw_message(request).await.map(drop)
}

#[tokio::test]
async fn a_request_id_sent_twice_at_once_or_after_a_restart_is_one_turn() {
    let mut stack = Stack::start().await;
    let chat = stack.chat("");
    let run = async || chat.run_as("r", "$ echo x >> f; cat f").await.unwrap();
    let (first, second) = tokio::join!(run(), run());
    assert_eq!((&*first.output, &first), ("x", &second));

    stack.berth.restart().await;
    assert_eq!(run().await, first);
    assert_eq!(
        (stack.chat(&first.session_id).get().await.turns, stack.model.requests().len()),
        (1, 2)
    );
}

#[tokio::test]
async fn queued_messages_survive_a_crash_keep_their_order_and_can_be_withdrawn() {
    let (mut stack, chat, barrier) = waiting(|launch| launch).await;
    for text in ["one", "two", "three", "one"] {
        let message = chat.try_send(text, text, Delivery::NextTurn).await.unwrap();
        assert_eq!(message.state(), MessageState::Pending);
    }
    stack.berth.restart().await;
    assert_eq!(pending(&chat).await, ["one", "two", "three"]);

    let (dropped, withdrawn) = tokio::join!(chat.run_as("two", "two"), withdraw(&chat, "two"));
    assert_eq!((&*reason(dropped), withdrawn.is_ok()), ("MESSAGE_DROPPED", true));
    withdraw(&chat, "two").await.unwrap();
    assert_eq!(reason(withdraw(&chat, "wait").await), "MESSAGE_NOT_PENDING");
    assert_eq!(reason(withdraw(&chat, "absent").await), "MESSAGE_NOT_FOUND");
    assert_eq!(pending(&chat).await, ["one", "three"]);

    barrier.release();
    assert_eq!(chat.turn(3).await.request_id, "three");
    assert_eq!(stack.model.last_request().user_texts(), ["Wait", "one", "three"]);
    assert_eq!(pending(&chat).await, [""; 0]);
}

#[tokio::test]
async fn a_steering_message_reaches_the_running_turn_at_its_next_step() {
    let stack = Stack::start().await;
    let chat = stack.chat("a").create().await;
    chat.send(&format!("$ {GATE}")).await;
    let gate = Gate::reached(&stack.sandbox).await;
    let steer = async || chat.try_send("s", "Be brief", Delivery::Steer).await.unwrap();
    assert_eq!(steer().await.state(), MessageState::Pending);
    gate.open();

    assert_eq!(chat.turn(1).await.steps, 2);
    let request = stack.model.last_request();
    assert!(
        matches!(request.new_messages(), [Sent::Result(_), Sent::User(text)] if text == "Be brief")
    );
    let delivered = steer().await;
    assert_eq!((delivered.state(), delivered.turn), (MessageState::Delivered, 1));
}

#[tokio::test]
async fn a_steering_message_during_the_last_reply_keeps_the_turn_going() {
    let (_stack, chat, barrier) = waiting(|launch| launch).await;
    chat.try_send("", "Also this", Delivery::Steer).await.unwrap();
    chat.until("the steer", |kind| {
        matches!(kind, Kind::MessageReceived(message) if message.request_id != "wait").then_some(())
    })
    .await;
    barrier.release();
    assert_eq!(chat.turn(1).await.output, "Also this");
}

#[tokio::test]
async fn a_steering_message_that_misses_its_turn_is_reported_and_starts_no_other() {
    let (stack, chat, _barrier) = waiting(|launch| launch).await;
    let steer = async |id| chat.try_send(id, "Too late", Delivery::Steer).await.unwrap().state();
    assert_eq!(steer("overtaken").await, MessageState::Pending);
    chat.interrupt().await;
    steer("idle").await;
    chat.ask("Next").await;
    assert_eq!([steer("overtaken").await, steer("idle").await], [MessageState::MissedTurn; 2]);
    assert!(!stack.model.last_request().user_texts().contains(&"Too late"));
    assert_eq!(chat.get().await.turns, 2);
}

#[tokio::test]
async fn a_full_inbox_refuses_messages_but_not_an_interrupt() {
    let (_stack, chat, _barrier) = waiting(|launch| launch).await;
    let send = async |id: &str| chat.try_send(id, "Wait", Delivery::NextTurn).await;
    futures::future::join_all((0..100).map(async |n| send(&format!("m{n}")).await.unwrap())).await;
    assert_eq!(reason(send("more").await), "INBOX_FULL");
    send("m0").await.expect("a repeat takes no room");
    assert_eq!(chat.interrupt().await.unwrap().turn, 1);
    send("more").await.unwrap();
}

#[tokio::test]
async fn a_replica_at_its_session_limit_refuses_another_until_one_is_idle() {
    let (stack, chat, barrier) = waiting(|launch| launch.flag("max-live-sessions", 1)).await;
    let other = stack.chat("b");
    assert_eq!(reason(other.run("Hi").await), "POOL_FULL");
    assert_eq!(reason(other.try_get().await), "SESSION_NOT_FOUND");
    chat.send("Still room here").await;

    barrier.release();
    chat.turn(2).await;
    for chat in [&other, &chat] {
        berth_tests::eventually("room", async || chat.run("Hi").await.ok()).await;
    }
    assert_eq!(stack.model.last_request().user_texts(), ["Wait", "Still room here", "Hi"]);
}

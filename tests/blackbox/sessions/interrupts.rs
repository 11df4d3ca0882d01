//! Tests interrupting a turn, and cancelling one of its tool calls.

use berth_api::v1::ToolOutcome::{CancelUnconfirmed, Cancelled, NotRun, Ran};
use berth_api::v1::event::Kind;
use berth_api::v1::*;
use berth_tests::model::Message as Sent;
use berth_tests::reason;

use super::inbox::waiting_model;
use super::{GATE, Gate, Stack};

#[tokio::test]
async fn an_interrupt_during_the_second_of_three_calls_gives_three_results_and_kills_it() {
    let stack = Stack::start().await;
    let chat = stack.chat("a").create().await;
    chat.send(&format!("$ touch first\n$ echo so far; {GATE}\n$ touch third")).await;
    let gate = Gate::reached(&stack.sandbox).await;
    let result = chat.interrupt().await.unwrap();
    assert_eq!((result.success, result.stop_reason()), (false, StopReason::Interrupted));
    assert_eq!(chat.outcomes().await, [Ran, Cancelled, NotRun]);
    assert!(!gate.is_waiting());

    chat.ask("What now?").await;
    assert!(stack.model.last_request().new_results()[1].text.starts_with("so far\n[Cancelled"));
    assert_eq!(chat.ask("$ ls").await, "first\nruns");
    assert_eq!(chat.interrupt().await, None);
}

#[tokio::test]
async fn an_interrupt_in_mid_text_ends_the_stream_and_keeps_the_text() {
    let (model, barrier) = waiting_model().await;
    let stack = Stack::of(model, berth_tests::Launch::sandbox(), |launch| launch).await;
    let chat = stack.chat("a").create().await;
    let mut watcher = chat.watch(0).await;
    chat.send("Wait").await;
    watcher.delta().await;
    let interrupt = async |turn, request_id: &str| {
        let request =
            InterruptRequest { session_id: "a".into(), turn, request_id: request_id.into() };
        chat.client().interrupt(request).await.unwrap().into_inner().result
    };
    assert_eq!(interrupt(7, "").await, None);
    let result = interrupt(0, "r").await.unwrap();
    barrier.abandoned().await;
    assert!(!result.output.is_empty() && "Half".starts_with(&result.output), "{result:?}");

    chat.send("Wait").await;
    barrier.arrivals(2).await;
    let said = &stack.model.last_request().messages[1];
    assert!(matches!(said, Sent::Assistant { text, .. } if *text == result.output), "{said:?}");
    assert_eq!(interrupt(0, "r").await, Some(result), "a repeat spares the next turn");
    barrier.release();
    assert!(chat.turn(2).await.success);
}

#[tokio::test]
async fn one_call_can_be_cancelled_without_the_others() {
    let stack = Stack::start().await;
    let chat = stack.chat("a").create().await;
    chat.send(&format!("$ {GATE}\n$ echo next")).await;
    let gate = Gate::reached(&stack.sandbox).await;
    let call_id = chat.until("the call", |kind| match kind {
        Kind::ToolCallStarted(started) => Some(started.call_id),
        _ => None,
    });
    let request = CancelToolCallRequest { session_id: "a".into(), call_id: call_id.await };
    chat.client().cancel_tool_call(request.clone()).await.unwrap();

    let result = chat.turn(1).await;
    assert!(result.success && result.output.ends_with("next"), "{result:?}");
    assert_eq!((chat.outcomes().await, gate.is_waiting()), (vec![Cancelled, Ran], false));
    assert_eq!(reason(chat.client().cancel_tool_call(request).await), "CALL_NOT_OPEN");
}

#[tokio::test]
async fn an_interrupt_that_cannot_reach_the_command_says_so() {
    let mut stack = Stack::start().await;
    let chat = stack.chat("a").create().await;
    chat.send(&format!("$ {GATE}")).await;
    Gate::reached(&stack.sandbox).await;
    stack.sandbox.kill();
    let result = chat.interrupt().await.unwrap();
    assert!(!result.success && result.error.contains("may still be running"), "{result:?}");
    assert_eq!(chat.outcomes().await, [CancelUnconfirmed]);
}

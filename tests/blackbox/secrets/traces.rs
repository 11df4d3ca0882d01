//! Tests that the traces of a session do not contain its secrets.

use berth_tests::Launch;
use berth_tests::model::{Model, Reply};

use super::{VALUE, chat_with_token, labels};
use crate::operating::collector::Collector;
use crate::sessions::Stack;

#[tokio::test]
async fn no_span_holds_a_secret_that_a_command_printed_or_a_model_quoted() {
    let collector = Collector::start();
    let traced = |launch: Launch| launch.flag("otlp-endpoint", collector.url());
    let replies = [Reply::bash("echo $TOKEN; $TOKEN"), Reply::error(400, format!("bad {VALUE}"))];
    let mut stack =
        Stack::of(Model::replies(replies).await, traced(Launch::sandbox()), traced).await;
    let failed = chat_with_token(&stack).await.run(&format!("Try {VALUE}")).await.unwrap();
    assert!(labels(&failed.error).contains("bad <TOKEN>"), "{failed:?}");
    // A clean exit sends the last batch.
    stack.berth.terminate().await;
    stack.sandbox.terminate().await;
    let spans = format!("{:?}", collector.spans());
    assert!(spans.contains("execute_tool bash") && !spans.contains(VALUE), "{spans}");
}

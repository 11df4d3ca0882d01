//! Tests thinking and tool calls that a model leaves in its text, in each protocol.

use berth_api::v1::StopReason;
use berth_tests::Launch;
use berth_tests::model::{Model, Reply};

use super::{output, run_by_each};

#[tokio::test]
async fn a_printed_call_is_sent_back_or_run_and_thinking_stays_out_of_the_answer() {
    let model = Model::start(|request| {
        Reply::text(match (request.step(), request.last_result()) {
            (0, _) => "<function=bash>\n<parameter=command>\nls\n</parameter>\n</function>".into(),
            (_, None) => r#"<think>Again.</think>
                <tool_call>{"name": "bash", "arguments": {"command": "echo $((6*7))"}}</tool_call>"#
                .into(),
            (_, Some(result)) => format!("It ran.\n</think>\n\n{}", result.trim()),
        })
    })
    .await;
    let sandbox = Launch::sandbox().start().await;
    let berth = Launch::orchestrator(&sandbox).model(&model).start().await;
    for response in run_by_each(&berth).await {
        assert_eq!(output(&response), "42");
    }
}

#[tokio::test]
async fn a_model_that_only_prints_calls_or_only_thinks_fails_its_turn() {
    for text in ["[bash(command=\"ls\")]", "<think>It is 5"] {
        let model = Model::start(move |_| Reply::text(text)).await;
        let berth = Launch::orchestrator_alone().model(&model).start().await;
        for response in run_by_each(&berth).await {
            assert_eq!(response.stop_reason(), StopReason::ModelError, "{response:?}");
            assert_eq!(response.output, "");
        }
    }
}

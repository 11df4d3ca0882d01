//! Tests against a real model, served by llama.cpp. The model is tiny and its chat template
//! contains worked examples, so this shows only that the protocols work end to end. It says nothing
//! about how capable an agent is.

use berth_api::v1::event::Kind;
use berth_api::v1::{ModelSettings, ToolOutcome};
use berth_tests::model::local_model;
use berth_tests::{Launch, Port, Process, isolated, tool};

use super::{events, named, output, run};

#[tokio::test]
async fn a_real_model_computes_in_a_container_through_chat_completions_and_messages() {
    let port = Port::reserve();
    let mut command = isolated(tool("llama-server"));
    command.arg("--model").arg(local_model()).args(["--port", &port.number().to_string()]);
    command.args("--host 127.0.0.1 --jinja --ctx-size 8192 --threads 1 --parallel 1".split(' '));
    let llama = Process::spawn(&mut command);
    let sandbox = Launch::sandbox().start().await;
    let berth = Launch::orchestrator(&sandbox)
        .env("OPENAI_BASE_URL", format!("http://{}/v1", port.address()))
        .env("ANTHROPIC_BASE_URL", format!("http://{}", port.address()))
        .start()
        .await;
    llama.wait_for_log("server is listening").await;

    for (provider, a, b) in [("openai-chat", 1234, 5678), ("anthropic", 4321, 8765)] {
        let (temperature, max_output_tokens) = (Some(0.0), Some(64));
        let settings =
            ModelSettings { temperature, max_output_tokens, ..named(&format!("{provider}/local")) };
        let task = format!("Use the python tool to compute {a}*{b}");
        let response = run(&berth, provider, settings, &task).await;

        let product = (a * b).to_string();
        assert!(output(&response).contains(&product), "{response:?}");
        assert!(response.usage.unwrap().output_tokens > 0);
        let events = events(&berth, provider).await;
        let computed = events.iter().any(|event| {
            matches!(event, Kind::ToolCallFinished(end) if end.outcome() == ToolOutcome::Ran
                && end.result.as_ref().unwrap().text.trim() == product)
        });
        assert!(computed, "{events:#?}");
    }
    assert_eq!(sandbox.containers().len(), 2);
}

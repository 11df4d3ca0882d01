//! Tests Bedrock, Vertex, Foundry and Azure OpenAI against a local stand-in.

mod chains;
mod sdks;
mod stand_in;

use berth_api::v1::RunTaskResponse;
use berth_tests::{Service, unique_name};

use super::{named, output, run};

const MODELS: [&str; 4] = [
    "bedrock/anthropic.claude-sonnet-5-5",
    "vertex/claude-sonnet-5-5@default",
    "foundry/my-claude",
    "azure/my-gpt",
];

/// Runs a turn in a new session.
async fn ask(berth: &Service, model: &str) -> RunTaskResponse {
    run(berth, &unique_name(), named(model), "Grüße").await
}

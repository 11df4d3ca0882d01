//! Tests sub-agents, round-robin turns and outcomes.

mod baselines;
mod outcomes;
mod round_robin;
mod subagents;

use berth_api::v1::{RunTaskRequest, RunTaskResponse, TurnOptions};
use tonic::Status;

use crate::sessions::Chat;

async fn run(chat: &Chat, task: &str, options: TurnOptions) -> Result<RunTaskResponse, Status> {
    chat.run_with(RunTaskRequest {
        task: task.into(),
        options: Some(options),
        ..Default::default()
    })
    .await
}

//! Tests the prompt, compaction, goals, fork and rewind.

mod compaction;
mod forks;
mod goals;
mod images;
mod prompt;

use berth_api::v1::*;
use berth_tests::Launch;
use berth_tests::model::{Model, Reply, Request};
use tonic::Status;

use crate::sessions::{Chat, Stack};

pub async fn scripted(script: impl Fn(&Request) -> Reply + Send + Sync + 'static) -> Stack {
    Stack::of(Model::start(script).await, Launch::sandbox(), |launch| launch).await
}

fn wants_summary(request: &Request) -> bool {
    request.system.starts_with("You write the summary")
}

async fn compact(chat: &Chat, instructions: &str) -> Result<CompactResponse, Status> {
    let request = CompactRequest {
        session_id: chat.id.clone(),
        instructions: instructions.into(),
        ..Default::default()
    };
    Ok(chat.client().compact(request).await?.into_inner())
}

async fn set_goal(chat: &Chat, objective: &str, budget: GoalBudget) {
    let request = SetGoalRequest {
        session_id: chat.id.clone(),
        objective: objective.into(),
        budget: Some(budget),
        ..Default::default()
    };
    chat.client().set_goal(request).await.unwrap();
}

async fn set_context(chat: &Chat, name: &str, text: &str) -> Result<(), Status> {
    let request =
        SetContextRequest { session_id: chat.id.clone(), name: name.into(), text: text.into() };
    chat.client().set_context(request).await.map(drop)
}

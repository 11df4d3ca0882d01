//! Tests the model APIs: Berth's adapters, and the scripted server that checks them.

mod catalog;
mod clouds;
mod conversations;
mod markup;
mod outages;
mod providers;
mod real;
mod repairs;
mod streams;
mod strictness;

use berth_api::v1::event::Kind;
use berth_api::v1::{ListEventsRequest, ModelSettings, RunTaskRequest, RunTaskResponse};
use berth_tests::Service;
use berth_tests::model::Protocol;

/// Runs a turn in the session `name`.
async fn run(berth: &Service, name: &str, model: ModelSettings, task: &str) -> RunTaskResponse {
    let (session_id, task, model) = (name.into(), task.into(), Some(model));
    let request = RunTaskRequest { session_id, task, model, ..Default::default() };
    berth.sessions().run_task(request).await.unwrap().into_inner()
}

fn named(model: &str) -> ModelSettings {
    ModelSettings { name: model.into(), ..Default::default() }
}

fn session_of(protocol: Protocol) -> String {
    format!("{protocol:?}")
}

/// Runs a turn through each protocol at once, each in its own session.
async fn run_by_each(berth: &Service) -> [RunTaskResponse; 3] {
    let turns = Protocol::ALL.map(async |protocol| {
        run(berth, &session_of(protocol), named(protocol.model()), "Go").await
    });
    futures::future::join_all(turns).await.try_into().unwrap()
}

async fn events(berth: &Service, session_id: &str) -> Vec<Kind> {
    let session_id = session_id.into();
    let request = ListEventsRequest { session_id, page_size: 1000, ..Default::default() };
    let page = berth.sessions().list_events(request).await.unwrap().into_inner();
    page.events.into_iter().filter_map(|event| event.kind).collect()
}

#[track_caller]
fn output(response: &RunTaskResponse) -> &str {
    assert!(response.success, "{response:?}");
    &response.output
}

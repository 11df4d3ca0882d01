use berth_tests::model::{Barrier, Message, Model, Reply, Request};
use berth_tests::{Launch, Postgres};
use serde_json::json;

use super::run_sdk;
use crate::sessions::{Stack, obey};

/// Like [`obey`], with a few tasks that it treats specially.
fn script(request: &Request) -> Reply {
    let never = Barrier::new();
    if request.tools.is_empty() && request.system.contains("RUBRIC") {
        let is_met = request.last_user_text().contains("second draft");
        let verdict = if is_met { "satisfied" } else { "needs_revision" };
        return Reply::text(json!({ "verdict": verdict, "feedback": "Try again." }).to_string());
    }
    if !matches!(request.messages.last(), Some(Message::User(_))) {
        return obey(request);
    }
    match request.last_user_text() {
        "think" => Reply::reasoning("Hmm.").and_text("Thought."),
        "hang" => Reply::text("I was saying ").and_hold(&never),
        "hang once" => Reply::text("All of it.").after([Reply::text("Half of ").and_hold(&never)]),
        "stumble" => Reply::text("Recovered.").after([Reply::error(529, "busy")]),
        "fail" => Reply::error(401, "bad key"),
        "what were you told" => Reply::text(request.json["messages"].to_string()),
        text if text.contains("Try again.") => Reply::text("second draft"),
        _ => obey(request),
    }
}

async fn run(flags: impl FnOnce(Launch) -> Launch, scenario: &str) {
    let mut stack = Stack::of(Model::start(script).await, Launch::sandbox(), flags).await;
    run_sdk(&mut stack.berth, scenario, &[]).await;
}

#[tokio::test]
async fn messages_tools_confirmations_outcomes_and_threads_give_their_events() {
    run(|launch| launch, "events.everything").await;
}

#[tokio::test]
async fn events_and_their_ids_survive_a_kill_while_a_tool_waits_and_in_mid_stream() {
    run(|launch| launch, "events.kills").await;
}

#[tokio::test]
async fn events_are_listed_in_pages_and_no_retry_repeats_work_on_postgres() {
    let postgres = Postgres::start().await;
    run(|launch| launch.flag("database", postgres.url()), "events.pages_and_retries").await;
}

#[tokio::test]
async fn events_are_listed_in_pages_and_no_retry_repeats_work_on_sqlite() {
    run(|launch| launch, "events.pages_and_retries").await;
}

#[tokio::test]
async fn the_program_in_the_guide_runs_as_it_is_written() {
    let replies =
        [Reply::bash("echo 2 3 5 > /mnt/session/outputs/primes.txt"), Reply::text("Done.")];
    let mut stack = Stack::replying(replies).await;
    run_sdk(&mut stack.berth, "events.the_guide", &[]).await;
    let prompt = &stack.model.last_request().system;
    assert!(
        prompt.contains("/mnt/session/outputs") && !prompt.contains("save it under /workspace")
    );
}

//! Measures live text: the latency of one token, and the cost of a thousand streams.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use berth_api::v1::delta::Content;
use berth_api::v1::event::Kind;
use berth_api::v1::stream_events_response::Update;
use berth_api::v1::*;
use berth_tests::Launch;
use futures::future::try_join_all;
use serde_json::json;

use crate::Options;
use crate::model::Task;
use crate::rig::{Client, Rig, memory};
use crate::table::{self, millis, percentile};

const SESSIONS: usize = 1_000;
const SESSIONS_A_CONNECTION: usize = 50;

pub async fn one_token(options: &Options) -> Result<()> {
    let rig = Rig::start(options, Launch::orchestrator_alone()).await?;
    let (task, epoch) =
        (Task { tokens: 2_000, pause_millis: 2, ..Task::default() }, rig.model.epoch);
    let through = watch(rig.client(), "a".into(), task, epoch).await?;

    let post = reqwest::Client::builder()
        .no_proxy()
        .build()?
        .post(format!("http://{}/v1/messages", rig.model.address));
    let mut response = post.json(&json!({ "stream": true, "task": task.text() })).send().await?;
    let mut direct = Vec::new();
    while let Some(chunk) = response.chunk().await? {
        direct.extend(delays(str::from_utf8(&chunk)?, epoch));
    }
    table::heading(&["A token, from the model to a client", "p50", "p99"]);
    table::spread("Directly", &direct);
    table::spread("Through Berth", &through);
    Ok(())
}

pub async fn many(options: &Options) -> Result<()> {
    let rig = Rig::start(options, Launch::orchestrator_alone()).await?;
    let task = Task { tokens: 200, pause_millis: 100, ..Task::default() };
    let clients = Vec::from_iter((0..SESSIONS / SESSIONS_A_CONNECTION).map(|_| rig.client()));
    let sessions = clients.iter().cycle().zip(0..SESSIONS).map(|(client, number)| {
        tokio::spawn(watch(client.clone(), number.to_string(), task, rig.model.epoch))
    });
    let delays = try_join_all(sessions).await?.into_iter().collect::<Result<Vec<_>>>()?.concat();
    ensure!(rig.model.most_streams() == SESSIONS, "the streams did not all overlap");
    table::heading(&[
        "Each watched, at 10 tokens a second",
        "Tokens",
        "Delay, p50",
        "p99",
        "Peak memory",
    ]);
    let [median, worst] = [50, 99].map(|share| millis(percentile(&delays, share)));
    let tokens = delays.len().to_string();
    table::row("1,000 sessions", &[tokens, median, worst, memory(&rig.berth, "VmHWM")?]);
    Ok(())
}

/// Runs a task in a new session, and returns how late each token was. None may be missing.
pub async fn watch(
    mut client: Client,
    session_id: String,
    task: Task,
    epoch: Instant,
) -> Result<Vec<Duration>> {
    let request = CreateSessionRequest { session_id: session_id.clone(), ..Default::default() };
    client.0.create_session(request).await?;
    let request = StreamEventsRequest { session_id: session_id.clone(), ..Default::default() };
    let mut updates = client.0.stream_events(request).await?.into_inner();
    let read = async {
        let mut seen = Vec::new();
        loop {
            match updates.message().await?.context("the stream ended")?.update {
                Some(Update::Delta(Delta { content: Some(Content::Text(text)), .. })) => {
                    seen.extend(delays(&text, epoch))
                }
                Some(Update::Event(Event { kind: Some(Kind::TurnEnded(_)), .. })) => {
                    return Ok(seen);
                }
                _ => {}
            }
        }
    };
    let (_, seen) = tokio::try_join!(client.run(&session_id, task), read)?;
    ensure!(seen.len() == task.tokens as usize, "{} of {} tokens came", seen.len(), task.tokens);
    Ok(seen)
}

fn delays(text: &str, epoch: Instant) -> impl Iterator<Item = Duration> {
    let now = epoch.elapsed();
    let sent = text.split('<').skip(1).filter_map(|token| token.split_once('>')?.0.parse().ok());
    sent.map(move |micros| now - Duration::from_micros(micros))
}

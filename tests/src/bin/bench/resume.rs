//! Measures resuming a long session that is not in memory.

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use berth_api::v1::GetSessionRequest;
use berth_tests::Launch;

use crate::Options;
use crate::model::Task;
use crate::rig::Rig;
use crate::table;

pub async fn run(options: &Options) -> Result<()> {
    let sandbox = Launch::sandbox().start().await;
    let mut rig = Rig::start(options, Launch::orchestrator(&sandbox)).await?;
    rig.client().run("a", Task { steps: 2_500, ..Task::default() }).await?;
    let (mut times, mut events) = (Vec::new(), 0);
    for _ in 0..20 {
        rig.berth.restart().await;
        let mut client = rig.client();
        let found = client
            .0
            .get_session(GetSessionRequest { session_id: "a".into(), ..Default::default() })
            .await?;
        events = found.into_inner().session.context("no session")?.last_sequence;
        let start = Instant::now();
        client.run("a", Task { run: 1, ..Task::default() }).await?;
        times.push(*rig.model.take_requests(1).first().context("no request")? - start);
    }
    ensure!(events >= 10_000, "the session has only {events} events");
    table::heading(&["After a restart", "p50", "Worst of 20"]);
    table::spread(
        &format!("From a task to its model call, in a session of {events} events"),
        &times,
    );
    Ok(())
}

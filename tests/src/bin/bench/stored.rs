//! Measures the cost of sessions that are stored but not running. Each has had one turn.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use berth_api::v1::{ListSessionsRequest, SessionState};
use berth_tests::{Launch, health};
use futures::{StreamExt, TryStreamExt, stream};
use tokio::time::sleep;

use crate::Options;
use crate::model::Task;
use crate::rig::{Rig, memory, metric};
use crate::table::{self, millis, percentile};

pub async fn run(options: &Options) -> Result<()> {
    let launch =
        Launch::orchestrator_alone().flag("sweep-interval", "20ms").flag("log-level", "error");
    let mut rig = Rig::start(options, launch).await?;
    table::heading(&[
        "Stored sessions",
        "Start-up",
        "A page of 100",
        "By state",
        "By label",
        "None, by label and state",
        "A sweep",
        "Memory",
        "Turns a second, to fill it",
    ]);
    for (from, to) in [(0, 1_000), (1_000, 100_000)] {
        let (client, start) = (&rig.client(), Instant::now());
        let turn =
            async |number: u32| client.run(&number.to_string(), Task::default()).await.map(drop);
        stream::iter(from..to).map(turn).buffer_unordered(100).try_collect::<()>().await?;
        let rate = format!("{:.0}", f64::from(to - from) / start.elapsed().as_secs_f64());

        let mut cells = vec![start_up(&mut rig).await];
        let labels = [("suite".into(), "bench".into())].into();
        let labelled = ListSessionsRequest { labels, ..Default::default() };
        for (request, expected) in [
            (ListSessionsRequest::default(), 100),
            (ListSessionsRequest { state: SessionState::Idle.into(), ..Default::default() }, 100),
            (labelled.clone(), 100),
            // Every session has the label and none has the state, so a full scan would show in the
            // timing.
            (ListSessionsRequest { state: SessionState::Running.into(), ..labelled }, 0),
        ] {
            cells.push(list(&rig, request, expected).await?);
        }
        cells.extend([sweep(&rig).await?, memory(&rig.berth, "VmRSS")?, rate]);
        table::row(&to.to_string(), &cells);
    }
    Ok(())
}

async fn start_up(rig: &mut Rig) -> String {
    let (address, mut times) = (rig.berth.monitor_address(), Vec::new());
    for _ in 0..9 {
        rig.berth.terminate().await;
        let start = Instant::now();
        // The harness polls too slowly to time anything this short.
        let serving = async {
            while health(address, "").await.is_none() {
                sleep(Duration::from_millis(1)).await;
            }
            start.elapsed()
        };
        times.push(tokio::join!(rig.berth.restart(), serving).1);
    }
    millis(percentile(&times, 50))
}

async fn list(rig: &Rig, request: ListSessionsRequest, expected: usize) -> Result<String> {
    let (mut client, mut times) = (rig.client().0, Vec::new());
    for _ in 0..100 {
        let start = Instant::now();
        let page = client.list_sessions(request.clone()).await?.into_inner();
        times.push(start.elapsed());
        ensure!(page.sessions.len() == expected, "a page has {} sessions", page.sessions.len());
    }
    Ok(millis(percentile(&times, 50)))
}

/// The mean duration of a sweep, from the orchestrator's own metrics.
async fn sweep(rig: &Rig) -> Result<String> {
    sleep(Duration::from_secs(3)).await;
    let seconds = metric(&rig.berth, "berth_sweep_seconds_sum").await;
    let count = metric(&rig.berth, "berth_sweep_seconds_count").await;
    Ok(millis(Duration::try_from_secs_f64(seconds / count)?))
}

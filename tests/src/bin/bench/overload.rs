//! Measures overload: turns arrive at a steady rate, ten times what a replica has capacity for.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use berth_tests::Launch;
use futures::future::try_join_all;
use tonic::Code;

use crate::Options;
use crate::model::Task;
use crate::rig::{Rig, memory};
use crate::table::{self, millis, percentile};

/// A turn takes a second, so this is also the capacity in turns per second.
const CAPACITY: u32 = 100;
const SECONDS: u32 = 20;

pub async fn run(options: &Options) -> Result<()> {
    table::heading(&[
        "Offered, for 20 s",
        "Admitted, and all finished",
        "Refused",
        "A refusal, p50",
        "p99",
        "Peak memory",
    ]);
    for rate in [CAPACITY * 4 / 5, CAPACITY * 10] {
        let launch = Launch::orchestrator_alone().flag("max-live-sessions", CAPACITY);
        let rig = Rig::start(options, launch).await?;
        let clients = [(); 8].map(|()| rig.client());
        let (mut ticks, mut calls) =
            (tokio::time::interval(Duration::from_secs(1) / rate), Vec::new());
        for (client, _) in clients.iter().cloned().cycle().zip(0..rate * SECONDS) {
            // Latency is measured from the scheduled time, so a load generator that falls behind
            // hides no delay.
            let due = ticks.tick().await;
            calls.push(tokio::spawn(async move {
                let task = Task { tokens: 10, pause_millis: 100, ..Task::default() };
                (client.try_run("", task).await, due.elapsed())
            }));
        }
        let (mut admitted, mut refusals) = (0, Vec::new());
        for (answer, time) in try_join_all(calls).await? {
            match answer {
                Ok(answer) => {
                    ensure!(answer.success, "{answer:?}");
                    admitted += 1;
                }
                Err(status) if status.code() == Code::ResourceExhausted => refusals.push(time),
                Err(status) => bail!(status),
            }
        }
        ensure!(
            admitted > 0 && (rate < CAPACITY || !refusals.is_empty()),
            "{admitted} were admitted"
        );
        let time = |share| {
            if refusals.is_empty() { String::new() } else { millis(percentile(&refusals, share)) }
        };
        let cells = [
            admitted.to_string(),
            refusals.len().to_string(),
            time(50),
            time(99),
            memory(&rig.berth, "VmHWM")?,
        ];
        table::row(&format!("{rate} turns a second"), &cells);
    }
    Ok(())
}

//! A soak test that creates, uses and deletes sessions repeatedly. No session is left between
//! rounds, so resource use must not grow.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use berth_api::v1::{ForkSessionRequest, InterruptRequest, SendMessageRequest};
use berth_tests::{Launch, Service, eventually};
use futures::future::try_join_all;
use tokio::time::sleep;

use crate::model::Task;
use crate::rig::{Client, Rig, memory, metric};
use crate::{Options, streams, table};

const ROUNDS: u32 = 10;
const USERS: u32 = 4;
const WARM: usize = 2;

pub async fn run(options: &Options) -> Result<()> {
    let sandbox = Launch::sandbox().flag("warm", WARM).flag("sweep-interval", "5s").start().await;
    let launch =
        Launch::orchestrator(&sandbox).flag("idle-timeout", "2s").flag("sweep-interval", "1s");
    let rig = Rig::start(options, launch.flag("max-live-sessions", 50)).await?;
    table::heading(&[
        "Minute",
        "Sessions so far",
        "Orchestrator: memory",
        "files",
        "tasks",
        "Sandbox service: memory",
        "files",
        "tasks",
        "Containers",
    ]);
    let (start, mut sessions) = (Instant::now(), 0);
    for round in 1..=ROUNDS {
        let until = start + Duration::from_secs(60) * options.minutes * round / ROUNDS;
        let user = async |user: u32| {
            let (client, mut lives) = (rig.client(), 0);
            while Instant::now() < until {
                live(&client, &format!("{round}-{user}-{lives}"), rig.model.epoch, lives).await?;
                lives += 1;
            }
            anyhow::Ok(2 * lives)
        };
        sessions += try_join_all((0..USERS).map(user)).await?.iter().sum::<u32>();
        let only_warm = async || Some(sandbox.containers().len()).filter(|count| *count <= WARM);
        let containers = eventually("only the warm pool to be left", only_warm).await;
        let cells = [
            &[sessions.to_string()][..],
            &usage(&rig.berth).await?,
            &usage(&sandbox).await?,
            &[containers.to_string()],
        ];
        table::row(&format!("{:.0}", start.elapsed().as_secs_f64() / 60.0), &cells.concat());
    }
    Ok(())
}

/// One session's life: a watched turn, an interrupted turn, sometimes a park and a wake, and a
/// fork.
async fn live(client: &Client, name: &str, epoch: Instant, number: u32) -> Result<()> {
    let (mut api, work) =
        (client.0.clone(), Task { steps: 20, tokens: 20, pause_millis: 50, ..Task::default() });
    streams::watch(client.clone(), name.into(), work, epoch).await?;
    let text = Task { steps: 100_000, ..work }.text();
    api.send_message(SendMessageRequest { session_id: name.into(), text, ..Default::default() })
        .await?;
    sleep(Duration::from_millis(100)).await;
    let stopped =
        api.interrupt(InterruptRequest { session_id: name.into(), ..Default::default() }).await?;
    ensure!(stopped.into_inner().result.is_some(), "no turn was running");
    if number.is_multiple_of(2) {
        sleep(Duration::from_secs(4)).await;
    }
    let fork = format!("{name}-fork");
    let (session_id, new_session_id) = (name.into(), fork.clone());
    api.fork_session(ForkSessionRequest { session_id, new_session_id, ..Default::default() })
        .await?;
    // The same task would repeat the ids of its calls, and Berth would send others in their place.
    let other = Task { steps: work.steps + 1, ..work };
    for session in [name, &fork] {
        client.run(session, other).await?;
        client.delete(session).await?;
    }
    Ok(())
}

async fn usage(service: &Service) -> Result<[String; 3]> {
    let files = std::fs::read_dir(format!("/proc/{}/fd", service.pid()))?.count();
    let tasks = metric(service, "berth_tasks").await;
    ensure!(tasks > 0.0, "no tasks are reported");
    Ok([memory(service, "VmRSS")?, files.to_string(), tasks.to_string()])
}

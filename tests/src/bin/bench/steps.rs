//! Measures the time, rate and storage of model-and-tool steps, in Berth and its peers. The model
//! times them all: a step is the gap between two of its requests.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use berth_tests::{Launch, Service, isolated, repository};
use futures::future::try_join_all;
use serde_json::json;
use tempfile::TempDir;

use crate::Options;
use crate::model::{Model, Task};
use crate::rig::Rig;
use crate::table::{self, millis, percentile};

const STEPS: u32 = 200;
const ROUNDS: u32 = 3;
const SESSIONS: u32 = 50;
const STEPS_AT_ONCE: u32 = 40;
const WARM_UP: Task = Task { run: 0, step: 0, steps: 3, tokens: 0, pause_millis: 0 };

pub async fn run(options: &Options) -> Result<()> {
    let sandbox = Launch::sandbox().start().await;
    let peers = options.python.iter().flat_map(|_| ["LangGraph", "DBOS"]);
    let names = Vec::from_iter(["Berth"].into_iter().chain(peers));
    let mut rounds = vec![Vec::new(); names.len()];
    let mut stored = vec![0; names.len()];
    // Alternate between them, so that drift in the machine's speed favours none.
    for _ in 0..ROUNDS {
        for (index, name) in names.iter().enumerate() {
            let (requests, bytes) = measure(options, &sandbox, name, 1, STEPS).await?;
            rounds[index].push(Vec::from_iter(requests.windows(2).map(|pair| pair[1] - pair[0])));
            stored[index] = bytes;
        }
    }

    table::heading(&[
        "",
        "A step",
        "p99",
        "Steps 1 to 20",
        "Steps 181 to 200",
        "Steps a second, 50 at once",
        "Stored",
    ]);
    let mut lines = serde_json::Map::new();
    for ((name, rounds), bytes) in names.iter().zip(&rounds).zip(stored) {
        let among = |from: usize, to: usize, share| {
            percentile(
                &Vec::from_iter(rounds.iter().flat_map(|round| &round[from..to]).copied()),
                share,
            )
        };
        let times = [among(0, 200, 50), among(0, 200, 99), among(0, 20, 50), among(180, 200, 50)];
        let (requests, _) = measure(options, &sandbox, name, SESSIONS, STEPS_AT_ONCE).await?;
        let span = requests[requests.len() - 1] - requests[0];
        let rate = format!("{:.0}", f64::from(SESSIONS * STEPS_AT_ONCE) / span.as_secs_f64());
        let size =
            if options.postgres { String::new() } else { format!("{:.2} MB", bytes as f64 / 1e6) };
        table::row(name, &[&times.map(millis)[..], &[rate, size]].concat());
        let line = (0..200).map(|step| among(step, step + 1, 50).as_secs_f64() * 1e3);
        lines.insert((*name).into(), line.collect());
    }

    table::heading(&["Floor", "p50", "p99"]);
    let (alone, mut times) = (sandbox.sandbox("floor").create().await, Vec::new());
    for step in 0..1_000 {
        let start = Instant::now();
        alone.sh(&format!("printf %01024d {step}")).await;
        times.push(start.elapsed());
    }
    table::spread("The command alone, through the sandbox service", &times);
    if options.python.is_some() {
        let floors = python(options, "floors.py", vec![]).await?;
        for (name, seconds) in serde_json::from_str::<Vec<(String, Vec<f64>)>>(&floors)? {
            table::spread(&name, &Vec::from_iter(seconds.into_iter().map(Duration::from_secs_f64)));
        }
    }
    if let Some(chart) = &options.chart {
        python(options, "chart.py", vec![chart.display().to_string(), json!(lines).to_string()])
            .await?;
    }
    Ok(())
}

/// Returns the times of the model's requests, and the bytes stored. Each session's sandbox is
/// started beforehand.
async fn measure(
    options: &Options,
    sandbox: &Service,
    name: &str,
    sessions: u32,
    steps: u32,
) -> Result<(Vec<Instant>, u64)> {
    let task = Task { run: 1, steps, ..Task::default() };
    let (requests, bytes) = if name == "Berth" {
        let mut rig = Rig::start(options, Launch::orchestrator(sandbox)).await?;
        let (client, names) = (rig.client(), Vec::from_iter((0..sessions).map(|n| n.to_string())));
        for task in [WARM_UP, task] {
            try_join_all(names.iter().map(|name| client.run(name, task))).await?;
        }
        rig.berth.terminate().await;
        let bytes = stored_bytes(&rig.berth.data_dir().join("berth.db"))?;
        rig.berth.restart().await;
        let client = rig.client();
        try_join_all(names.iter().map(|name| client.delete(name))).await?;
        (rig.model.take_requests(task.run), bytes)
    } else {
        let (model, folder) = (Model::start()?, TempDir::new()?);
        let database = folder.path().join("peer.db");
        let arguments = [
            name.into(),
            model.address.to_string(),
            sandbox.address().to_string(),
            database.display().to_string(),
            sessions.to_string(),
            WARM_UP.text(),
            task.text(),
        ];
        python(options, "agents.py", arguments.into()).await?;
        (model.take_requests(task.run), stored_bytes(&database)?)
    };
    ensure!(
        requests.len() == (sessions * (steps + 1)) as usize,
        "{name} made {} requests",
        requests.len()
    );
    Ok((requests, bytes))
}

/// The size of the database file, after its write-ahead log is checkpointed.
fn stored_bytes(database: &Path) -> Result<u64> {
    let script = "import sqlite3, sys; sqlite3.connect(sys.argv[1]).execute('PRAGMA wal_checkpoint(TRUNCATE)')";
    berth_tests::run(isolated("python3").args(["-c", script]).arg(database));
    Ok(database.metadata()?.len())
}

async fn python(options: &Options, script: &str, arguments: Vec<String>) -> Result<String> {
    let mut command = isolated(options.python.as_ref().context("--python is not set")?);
    command.envs(std::env::var_os("PYTHONPATH").map(|path| ("PYTHONPATH", path)));
    command.arg("-B").arg(repository().join("tests/bench").join(script)).args(arguments);
    Ok(tokio::task::spawn_blocking(move || berth_tests::run(&mut command)).await?)
}

//! Times recall in real turns, by the orchestrator's own `berth_memory_recall_seconds`.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;

use anyhow::{Context, Result, ensure};
use berth_api::v1::agent_service_client::AgentServiceClient;
use berth_api::v1::*;
use berth_tests::model::{Model, Reply};
use berth_tests::{Launch, Postgres, Service, isolated, run, tool};
use clap::Parser;
use fastrand::Rng;

const VOCABULARY: f64 = 50_000.0;
const WORDS_PER_MEMORY: usize = 30;
const WARM_UP: usize = 10;

/// Each kind of task, its number of words, and the ranks in the vocabulary that they come from.
const TASKS: [(&str, usize, f64, f64); 5] = [
    ("8 words, drawn as the memories' are", 8, 1.0, VOCABULARY),
    ("60 words, drawn likewise", 60, 1.0, VOCABULARY),
    ("8 words, each in a quarter or more of the memories", 8, 1.0, 10.0),
    ("8 words, each in 1% to 10% of them", 8, 27.0, 270.0),
    ("8 words that none has", 8, VOCABULARY, 2.0 * VOCABULARY),
];

/// Time recall among many memories. Build the workspace first
#[derive(Parser)]
struct Options {
    /// Use a throwaway PostgreSQL server, not SQLite
    #[arg(long)]
    postgres: bool,
    /// How many memories
    #[arg(long, default_value_t = 100_000)]
    memories: usize,
    /// How many users share them out
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..))]
    users: u16,
    /// How many turns are timed for each kind of task
    #[arg(long, default_value_t = 100, value_parser = clap::value_parser!(u16).range(1..))]
    turns: u16,
}

#[tokio::main]
async fn main() -> Result<()> {
    let (options, mut random) = (Options::parse(), Rng::with_seed(1));
    let model = Model::start(|_| Reply::text("Done.")).await;
    let postgres = if options.postgres { Some(Postgres::start().await) } else { None };
    let launch = Launch::orchestrator_alone().model(&model);
    let launch =
        postgres.iter().fold(launch, |launch, server| launch.flag("database", server.url()));
    let mut berth = launch.start().await;
    let memory = Some(MemorySettings { save: SavePolicy::Never.into(), ..Default::default() });
    let agent = Some(Agent { agent_id: "default".into(), memory, ..Default::default() });
    let request = UpdateAgentRequest { agent, allow_missing: true };
    AgentServiceClient::new(berth.channel()).update_agent(request).await?;

    let mut scopes = Vec::new();
    for user in 0..options.users {
        scopes.push(turn(&berth, user, "Hello".into()).await?.scope_hash);
    }
    berth.terminate().await;
    load(&berth, postgres.as_ref(), &inserts(&scopes, options.memories, &mut random)?)?;
    berth.restart().await;

    println!("| Task | Median | 99th percentile |\n|---|---|---|");
    for (name, count, lowest, highest) in TASKS {
        let (mut times, mut before) = (Vec::new(), seconds_recalling(&berth).await);
        for _ in 0..WARM_UP + usize::from(options.turns) {
            let task = Vec::from_iter((0..count).map(|_| word(&mut random, lowest, highest)));
            let recalled = turn(&berth, random.u16(..options.users), task.join(" ")).await?;
            let path =
                if lowest < VOCABULARY { RetrievalPath::Search } else { RetrievalPath::Recent };
            ensure!(recalled.retrieved > 0 && recalled.path() == path, "{name}: {recalled:?}");
            let after = seconds_recalling(&berth).await;
            times.push(1_000.0 * (after - std::mem::replace(&mut before, after)));
        }
        let times = &mut times[WARM_UP..];
        times.sort_by(f64::total_cmp);
        let [median, worst] = [50, 99].map(|share| times[(times.len() * share).div_ceil(100) - 1]);
        ensure!(median > 0.0, "the orchestrator reported no times");
        println!("| {name} | {median:.1} ms | {worst:.1} ms |");
    }
    Ok(())
}

/// By Zipf's law, as in real text. Such a word is its own search term.
fn word(random: &mut Rng, lowest: f64, highest: f64) -> String {
    format!("word{}", (lowest * (highest / lowest).powf(random.f64())) as u32)
}

/// The rows that `CreateMemory` would write, which would take it many minutes.
fn inserts(scopes: &[String], memories: usize, random: &mut Rng) -> Result<String> {
    let (mut rows, mut counts) = (Vec::new(), BTreeMap::<_, usize>::new());
    for (position, (user, scope)) in (1..=memories).zip(scopes.iter().enumerate().cycle()) {
        let words = Vec::from_iter((0..WORDS_PER_MEMORY).map(|_| word(random, 1.0, VOCABULARY)));
        let terms = Vec::from_iter(BTreeSet::from_iter(words.iter().cloned()));
        let (text, joined) = (words.join(" "), terms.join(" "));
        rows.push(format!(
            "('default', 'm{position}', '{scope}', {position}, 'default', 'u{user}', '', 0, 0, '{joined}', '{text}')"
        ));
        for term in terms.into_iter().chain([String::new()]) {
            *counts.entry((user, term)).or_default() += 1;
        }
    }
    let counts =
        counts.iter().map(|((user, term), count)| format!("('{}{term}', {count})", scopes[*user]));
    let mut sql = String::new();
    for (table, rows) in [("memories", rows), ("memory_counts", counts.collect())] {
        for batch in rows.chunks(100) {
            writeln!(sql, "INSERT INTO {table} VALUES {};", batch.join(", "))?;
        }
    }
    Ok(sql)
}

fn load(berth: &Service, postgres: Option<&Postgres>, sql: &str) -> Result<()> {
    let file = berth.data_dir().join("memories.sql");
    std::fs::write(&file, sql)?;
    let script = "import sqlite3; sqlite3.connect('berth.db').executescript('PRAGMA synchronous = OFF;' + open('memories.sql').read())";
    match postgres {
        Some(postgres) => {
            postgres.query(&format!("\\i {}", file.display()));
            // Or the server would do this by itself in the middle of the timing.
            postgres.query("VACUUM ANALYZE")
        }
        None => run(isolated(tool("python3")).args(["-c", script]).current_dir(berth.data_dir())),
    };
    Ok(())
}

async fn turn(berth: &Service, user: u16, task: String) -> Result<MemoryDiagnostics> {
    let request = RunTaskRequest { task, user_id: format!("u{user}"), ..Default::default() };
    let answer = berth.sessions().run_task(request).await?.into_inner();
    let recalled = answer.memory.context("the turn has no diagnostics")?;
    ensure!(answer.success && recalled.error.is_empty(), "{recalled:?}");
    Ok(recalled)
}

async fn seconds_recalling(berth: &Service) -> f64 {
    let page = berth.metrics().await;
    let sum = page.lines().find_map(|line| line.strip_prefix("berth_memory_recall_seconds_sum "));
    sum.and_then(|sum| sum.parse().ok()).unwrap_or_default()
}

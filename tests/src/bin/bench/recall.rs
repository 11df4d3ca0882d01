//! Times recall in real turns, by the orchestrator's own `berth_memory_recall_seconds`.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use berth_api::v1::*;
use berth_tests::{Launch, Postgres, Service, isolated, tool};
use fastrand::Rng;

use crate::model::Task;
use crate::rig::{Rig, metric};
use crate::{Options, table};

const VOCABULARY: f64 = 50_000.0;
const WORDS_PER_MEMORY: usize = 30;
const WARM_UP: usize = 10;
const TURNS: usize = 100;
const MEMORIES: usize = 100_000;
const RECALL_SECONDS: &str = "berth_memory_recall_seconds_sum";

/// Each kind of task, its number of words, and the ranks in the vocabulary that they come from.
const TASKS: [(&str, usize, f64, f64); 5] = [
    ("8 words, drawn as the memories' are", 8, 1.0, VOCABULARY),
    ("60 words, drawn likewise", 60, 1.0, VOCABULARY),
    ("8 words, each in a quarter or more of the memories", 8, 1.0, 10.0),
    ("8 words, each in 1% to 10% of them", 8, 27.0, 270.0),
    ("8 words that none has", 8, VOCABULARY, 2.0 * VOCABULARY),
];

pub async fn run(options: &Options) -> Result<()> {
    let (mut rig, mut random) =
        (Rig::start(options, Launch::orchestrator_alone()).await?, Rng::with_seed(1));
    let memory = Some(MemorySettings { save: SavePolicy::Never.into(), ..Default::default() });
    rig.set_agent(Agent { memory, ..Default::default() }).await?;
    let scope = turn(&rig.berth, "Hello").await?.scope_hash;
    rig.berth.terminate().await;
    load(&rig.berth, rig.postgres.as_ref(), &inserts(&scope, &mut random)?)?;
    rig.berth.restart().await;

    let berth = &rig.berth;
    table::heading(&["Recall among 100,000 memories, by", "p50", "p99"]);
    for (name, count, lowest, highest) in TASKS {
        let (mut times, mut before) = (Vec::new(), metric(berth, RECALL_SECONDS).await);
        for _ in 0..WARM_UP + TURNS {
            let task = Vec::from_iter((0..count).map(|_| word(&mut random, lowest, highest)));
            let recalled = turn(berth, &task.join(" ")).await?;
            let path =
                if lowest < VOCABULARY { RetrievalPath::Search } else { RetrievalPath::Recent };
            ensure!(recalled.retrieved > 0 && recalled.path() == path, "{name}: {recalled:?}");
            let after = metric(berth, RECALL_SECONDS).await;
            times.push(Duration::from_secs_f64(after - std::mem::replace(&mut before, after)));
        }
        ensure!(!times.contains(&Duration::ZERO), "the orchestrator reported no time");
        table::spread(name, &times[WARM_UP..]);
    }
    Ok(())
}

/// Picks a word by Zipf's law, as in real text. Each word is its own search term.
fn word(random: &mut Rng, lowest: f64, highest: f64) -> String {
    format!("word{}", (lowest * (highest / lowest).powf(random.f64())) as u32)
}

/// SQL for the rows that `CreateMemory` would write. Calling it would take many minutes.
fn inserts(scope: &str, random: &mut Rng) -> Result<String> {
    let (mut rows, mut counts) = (Vec::new(), BTreeMap::<_, usize>::new());
    for position in 1..=MEMORIES {
        let words = Vec::from_iter((0..WORDS_PER_MEMORY).map(|_| word(random, 1.0, VOCABULARY)));
        let terms = Vec::from_iter(BTreeSet::from_iter(words.iter().cloned()));
        let (text, joined) = (words.join(" "), terms.join(" "));
        rows.push(format!(
            "('default', 'm{position}', '{scope}', {position}, 'default', 'ann', '', 0, 0, '{joined}', '{text}')"
        ));
        for term in terms.into_iter().chain([String::new()]) {
            *counts.entry(term).or_default() += 1;
        }
    }
    let counts = counts.iter().map(|(term, count)| format!("('{scope}{term}', {count})"));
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
            // Otherwise the server would vacuum by itself during the measurement.
            postgres.query("VACUUM ANALYZE")
        }
        None => berth_tests::run(
            isolated(tool("python3")).args(["-c", script]).current_dir(berth.data_dir()),
        ),
    };
    Ok(())
}

async fn turn(berth: &Service, words: &str) -> Result<MemoryDiagnostics> {
    let task = format!("{words} {}", Task::default().text());
    let request = RunTaskRequest { task, user_id: "ann".into(), ..Default::default() };
    let answer = berth.sessions().run_task(request).await?.into_inner();
    let recalled = answer.memory.context("the turn has no diagnostics")?;
    ensure!(answer.success && recalled.error.is_empty(), "{recalled:?}");
    Ok(recalled)
}

//! Recalls before a turn, remembers after it, and runs the memory tools.
//!
//! Each is safe to run again after a crash. None fails the turn or keeps it waiting for long: what
//! went wrong is part of the outcome.

use std::time::{Duration, Instant};

use berth_api::v1::{Memory, MemoryDiagnostics, RetrievalPath};
use berth_machine::memory::{MemoryCall, Recall, Scope};
use berth_machine::{CallEnd, Outcome, Time, ToolOutput};
use berth_shared::id::ClientId;
use serde_json::json;
use tokio::sync::Semaphore;

use crate::clock;
use crate::runtime::Job;
use crate::store::memories::{self, MAX_TEXT_BYTES, Query};
use crate::store::{self, Store};

const TIMEOUT: Duration = Duration::from_secs(5);
const SEARCH_LIMIT: usize = 10;

/// Memory that hangs must leave connections for the sessions' logs.
static CONNECTIONS: Semaphore = Semaphore::const_new(4);

pub async fn recall(job: Job, recall: Recall) -> Outcome {
    let start = Instant::now();
    let (scope, query) = (stored(&job, &recall.scope), Query::new(&recall.query));
    let identity = recall.profile_identity;
    let wanted = Wanted {
        limit: recall.limit as usize,
        own_summaries: recall.own_summaries as usize,
        session_name: job.session.name.to_string(),
        since: recall.since,
    };
    let mut diagnostics = MemoryDiagnostics {
        scope_hash: scope.hash.clone(),
        query_id: format!("{}-{}", job.session.id, job.id.0),
        query_fingerprint: query.fingerprint(),
        identity: identity.clone(),
        ..Default::default()
    };
    let tenant = job.session.tenant.clone();
    let read = attempt(&job, move |store| async move {
        let profile = match identity.is_empty() {
            true => Ok(None),
            false => store.profile(&tenant, &identity).await,
        };
        Ok((profile, find(&store, &scope, &query, &wanted).await))
    });
    let (profile, found) = match read.await {
        Ok((Ok(profile), found)) => (profile, found),
        Ok((Err(error), found)) => (None, Found { error: Some(report(error)), ..found }),
        Err(error) => (None, Found { error: Some(error), ..Default::default() }),
    };
    diagnostics.set_path(found.path);
    diagnostics.retrieved = found.memories.len() as i32;
    diagnostics.fallback_reason = found.fallback_reason.into();
    diagnostics.has_profile = profile.is_some();
    diagnostics.error = found.error.unwrap_or_default();
    metrics::histogram!("berth_memory_recall_seconds").record(start.elapsed());
    Outcome::Recalled {
        diagnostics,
        profile: profile.unwrap_or_default(),
        memories: found.memories,
    }
}

#[derive(Default)]
struct Found {
    memories: Vec<Memory>,
    path: RetrievalPath,
    fallback_reason: &'static str,
    error: Option<String>,
}

struct Wanted {
    limit: usize,
    own_summaries: usize,
    session_name: String,
    since: Time,
}

impl Wanted {
    fn pick(&self, found: impl IntoIterator<Item = Memory>) -> Vec<Memory> {
        // What this session saved is in its conversation already.
        let is_news = |memory: &Memory| {
            memory.session_id != self.session_name
                || Time::from(memory.create_time.unwrap_or_default()) < self.since
        };
        found.into_iter().filter(is_news).take(self.limit).collect()
    }
}

async fn find(store: &Store, scope: &memories::Scope, query: &Query, wanted: &Wanted) -> Found {
    if wanted.limit == 0 {
        return Found::default();
    }
    let limit = wanted.limit + wanted.own_summaries;
    let matches = store.search_memories(scope, query, limit).await;
    let (fallback_reason, error) = match matches.map(|found| wanted.pick(found)) {
        Ok(memories) if !memories.is_empty() => {
            return Found { memories, path: RetrievalPath::Search, ..Default::default() };
        }
        Ok(_) if query.is_empty() => ("no_search_words", None),
        Ok(_) => ("no_match", None),
        Err(error) => ("search_failed", Some(report(error))),
    };
    match store.recent_memories(scope, i64::MAX, limit).await {
        Ok(recent) => {
            let memories = wanted.pick(recent.into_iter().map(|(_, memory)| memory));
            Found { memories, path: RetrievalPath::Recent, fallback_reason, error }
        }
        Err(error) => Found { error: Some(report(error)), ..Default::default() },
    }
}

pub async fn remember(job: Job, scope: Scope, memory_id: String, text: String) -> Outcome {
    let text = &text[..text.floor_char_boundary(MAX_TEXT_BYTES)];
    Outcome::Remembered(match storable(text) {
        Ok(text) => save(&job, &scope, &memory_id, text).await,
        Err(problem) => Err(problem),
    })
}

pub async fn use_tool(job: Job, scope: Scope, execution_id: String, call: MemoryCall) -> Outcome {
    let result = match call {
        MemoryCall::Search { query } => search(&job, &scope, &query).await.map(ToolOutput::ok),
        MemoryCall::Save { text } => match storable(&text) {
            Ok(text) => {
                let saved = save(&job, &scope, &execution_id, text).await;
                saved.map(|id| ToolOutput::ok(format!("Saved as {id}.")))
            }
            Err(problem) => {
                return Outcome::ToolEnded { end: CallEnd::not_run(problem), fault: None };
            }
        },
        MemoryCall::Forget { memory_id } => forget(&job, &scope, &memory_id).await,
    };
    // A write that failed or was given up on may still have been made.
    let unanswered = |error| CallEnd::Unanswered(format!("The outcome is unknown: {error}"));
    Outcome::ToolEnded { end: result.map_or_else(unanswered, CallEnd::Ran), fault: None }
}

async fn search(job: &Job, scope: &Scope, query: &str) -> Result<String, String> {
    let (scope, query) = (stored(job, scope), Query::new(query));
    let found = attempt(job, move |store| async move {
        store.search_memories(&scope, &query, SEARCH_LIMIT).await
    });
    // As JSON, no memory's text can pass for another memory.
    let line = |memory: Memory| json!({ "memory_id": memory.memory_id, "text": memory.text });
    let lines = Vec::from_iter(found.await?.into_iter().map(|memory| line(memory).to_string()));
    Ok(if lines.is_empty() { "No memory has any of those words.".into() } else { lines.join("\n") })
}

fn storable(text: &str) -> Result<String, String> {
    // PostgreSQL cannot store a NUL.
    let text = text.replace('\0', " ").trim().to_owned();
    if !(1..=MAX_TEXT_BYTES).contains(&text.len()) {
        return Err(format!("text has {} bytes; a memory takes 1 to {MAX_TEXT_BYTES}", text.len()));
    }
    Ok(text)
}

/// `key` tells this save from the session's others. Returns the memory's id.
async fn save(job: &Job, scope: &Scope, key: &str, text: String) -> Result<String, String> {
    let (scope, session) = (stored(job, scope), job.session.clone());
    let id = scope.memory_id([&session.id, key]);
    attempt(job, move |store| async move {
        store.add_memory(&scope, &id, &text, &session.name, clock::now()).await.map(|_| id)
    })
    .await
}

async fn forget(job: &Job, scope: &Scope, memory_id: &str) -> Result<ToolOutput, String> {
    let unknown =
        ToolOutput::error("memory_id names no memory here; search for the memory to get its id");
    let Ok(id) = ClientId::parse("memory_id", memory_id.trim()) else { return Ok(unknown) };
    let (scope, done) = (stored(job, scope), format!("Forgot {id}."));
    let forgot =
        attempt(
            job,
            move |store| async move { store.forget_memory(&scope, &id, clock::now()).await },
        );
    Ok(if forgot.await? { ToolOutput::ok(done) } else { unknown })
}

fn stored(job: &Job, scope: &Scope) -> memories::Scope {
    memories::Scope::new(&job.session.tenant, &scope.store_id, &scope.identity)
}

/// Stops waiting at the timeout. Work that has begun goes on, and counts as a connection until it
/// ends, since the database is still busy with it.
async fn attempt<T, F>(job: &Job, work: impl FnOnce(Store) -> F) -> Result<T, String>
where
    T: Send + 'static,
    F: Future<Output = store::Result<T>> + Send + 'static,
{
    let work = work(job.runtime.store.clone());
    let done = async {
        let permit = CONNECTIONS.acquire().await.map_err(report)?;
        let task = tokio::spawn(async move {
            let _permit = permit;
            work.await
        });
        task.await.map_err(report)?.map_err(report)
    };
    match tokio::time::timeout(TIMEOUT, job.cancel.run_until_cancelled(done)).await {
        Ok(Some(result)) => result,
        Ok(None) => Err("stopped before the memory store answered".into()),
        Err(_) => Err(report(format!("the memory store did not answer within {TIMEOUT:?}"))),
    }
}

fn report(error: impl std::fmt::Display) -> String {
    tracing::warn!(%error, "going on without memory");
    metrics::counter!("berth_memory_failures_total").increment(1);
    error.to_string()
}

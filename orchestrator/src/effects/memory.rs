//! Recalls memories before a turn, saves one after it, and runs the memory tools.
//!
//! Each is safe to run again after a crash. None fails the turn or delays it past [`TIMEOUT`]:
//! errors are reported in the effect's result.

use std::time::{Duration, Instant};

use berth_api::v1::{self as api, MemoryDiagnostics, RetrievalPath};
use berth_machine::features::memory::{MemoryCall, Recall, Recalled, Scope, Work, WorkResult};
use berth_machine::{CallEnd, EffectResult, Time, ToolOutput};
use berth_shared::id::ClientId;
use serde_json::json;
use tokio::sync::{AcquireError, Semaphore};
use tokio::task::JoinError;

use super::Job;
use crate::clock;
use crate::store::memories::{self, MAX_TEXT_BYTES, Query};
use crate::store::{self, Memories};

const TIMEOUT: Duration = Duration::from_secs(5);
const SEARCH_LIMIT: usize = 10;

/// Limits concurrent queries, so that slow ones leave database connections for the event logs.
static CONNECTIONS: Semaphore = Semaphore::const_new(4);

pub struct Memory {
    memories: Memories,
}

/// A query gave no answer. If it was a write, it may still have been made.
#[derive(Debug, thiserror::Error)]
enum QueryError {
    #[error("stopped before the memory store answered")]
    Cancelled,
    #[error("the memory store did not answer within {TIMEOUT:?}")]
    Timeout,
    #[error(transparent)]
    Store(#[from] store::Error),
    #[error(transparent)]
    Task(#[from] JoinError),
    #[error(transparent)]
    Permit(#[from] AcquireError),
}

#[derive(Debug, thiserror::Error)]
#[error("text has {0} bytes; a memory takes 1 to {MAX_TEXT_BYTES}")]
struct InvalidLength(usize);

impl Memory {
    pub fn new(memories: &Memories) -> Self {
        Self { memories: memories.clone() }
    }

    pub async fn perform(&self, job: &Job, work: Work) -> EffectResult {
        match work {
            Work::Recall(recall) => {
                WorkResult::Recalled(Box::new(self.recall(job, recall).await)).into()
            }
            Work::Remember { scope, memory_id, text } => {
                self.remember(job, scope, memory_id, text).await.into()
            }
            Work::Call { scope, execution_id, call } => {
                self.run_tool(job, scope, execution_id, call).await
            }
        }
    }

    async fn recall(&self, job: &Job, recall: Recall) -> Recalled {
        let start = Instant::now();
        let scope = stored_scope(job, &recall.scope);
        let query = Query::new(&recall.query);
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
        let read = self.query(job, move |memories| async move {
            let profile = if identity.is_empty() {
                Ok(None)
            } else {
                memories.profile(&tenant, &identity).await
            };
            Ok((profile, find(&memories, &scope, &query, &wanted).await))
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
        diagnostics.error = found.error.map(|error| error.to_string()).unwrap_or_default();
        metrics::histogram!("berth_memory_recall_seconds").record(start.elapsed());
        Recalled { diagnostics, profile: profile.unwrap_or_default(), memories: found.memories }
    }

    async fn remember(&self, job: &Job, scope: Scope, key: String, text: String) -> WorkResult {
        let text = match storable(&text[..text.floor_char_boundary(MAX_TEXT_BYTES)]) {
            Ok(text) => text,
            Err(error) => return WorkResult::NotRemembered { error: error.to_string() },
        };
        match self.save(job, &scope, &key, text).await {
            Ok(memory_id) => WorkResult::Remembered { memory_id },
            Err(error) => WorkResult::NotRemembered { error: error.to_string() },
        }
    }

    async fn run_tool(
        &self,
        job: &Job,
        scope: Scope,
        execution_id: String,
        call: MemoryCall,
    ) -> EffectResult {
        let result = match call {
            MemoryCall::Search { query } => self.search(job, &scope, &query).await,
            MemoryCall::Save { text } => match storable(&text) {
                Ok(text) => {
                    let saved = self.save(job, &scope, &execution_id, text).await;
                    saved.map(|id| ToolOutput::ok(format!("Saved as {id}.")))
                }
                Err(error) => {
                    let end = CallEnd::not_run(error.to_string());
                    return EffectResult::ToolEnded { end, fault: None };
                }
            },
            MemoryCall::Forget { memory_id } => self.forget(job, &scope, &memory_id).await,
        };
        let unanswered = |error| CallEnd::Unanswered(format!("The outcome is unknown: {error}"));
        EffectResult::ToolEnded { end: result.map_or_else(unanswered, CallEnd::Ran), fault: None }
    }

    async fn search(
        &self,
        job: &Job,
        scope: &Scope,
        query: &str,
    ) -> Result<ToolOutput, QueryError> {
        let scope = stored_scope(job, scope);
        let query = Query::new(query);
        let found = self.query(job, move |memories| async move {
            memories.search(&scope, &query, SEARCH_LIMIT).await
        });
        let found = found.await?;
        if found.is_empty() {
            return Ok(ToolOutput::ok("No memory has any of those words."));
        }
        // JSON quoting stops one memory's text from posing as another memory.
        let line = |memory: api::Memory| {
            json!({ "memory_id": memory.memory_id, "text": memory.text }).to_string()
        };
        Ok(ToolOutput::ok(Vec::from_iter(found.into_iter().map(line)).join("\n")))
    }

    /// Returns the memory's id. Saving again with the same `key` in one session adds nothing.
    async fn save(
        &self,
        job: &Job,
        scope: &Scope,
        key: &str,
        text: String,
    ) -> Result<String, QueryError> {
        let scope = stored_scope(job, scope);
        let session = job.session.clone();
        let id = scope.memory_id([&session.id, key]);
        self.query(job, move |memories| async move {
            memories.add(&scope, &id, &text, &session.name, clock::now()).await.map(|_| id)
        })
        .await
    }

    async fn forget(&self, job: &Job, scope: &Scope, id: &str) -> Result<ToolOutput, QueryError> {
        let unknown = ToolOutput::error(
            "memory_id names no memory here; search for the memory to get its id",
        );
        let Ok(id) = ClientId::parse("memory_id", id.trim()) else { return Ok(unknown) };
        let scope = stored_scope(job, scope);
        let done = ToolOutput::ok(format!("Forgot {id}."));
        let forget = move |memories: Memories| async move {
            memories.forget(&scope, &id, clock::now()).await
        };
        Ok(if self.query(job, forget).await? { done } else { unknown })
    }

    /// Runs `work`, and stops waiting for it at the timeout. Work that has started keeps running
    /// and keeps its permit, since the database is still busy with it.
    async fn query<T, F>(
        &self,
        job: &Job,
        work: impl FnOnce(Memories) -> F,
    ) -> Result<T, QueryError>
    where
        T: Send + 'static,
        F: Future<Output = store::Result<T>> + Send + 'static,
    {
        let work = work(self.memories.clone());
        let done = async {
            let permit = CONNECTIONS.acquire().await?;
            let task = tokio::spawn(async move {
                let _permit = permit;
                work.await
            });
            Ok::<T, QueryError>(task.await??)
        };
        match tokio::time::timeout(TIMEOUT, job.cancel.run_until_cancelled(done)).await {
            Ok(Some(result)) => result.map_err(report),
            Ok(None) => Err(QueryError::Cancelled),
            Err(_) => Err(report(QueryError::Timeout)),
        }
    }
}

#[derive(Default)]
struct Found {
    memories: Vec<api::Memory>,
    path: RetrievalPath,
    fallback_reason: &'static str,
    error: Option<QueryError>,
}

struct Wanted {
    limit: usize,
    own_summaries: usize,
    session_name: String,
    since: Time,
}

impl Wanted {
    fn pick(&self, found: impl IntoIterator<Item = api::Memory>) -> Vec<api::Memory> {
        // What this session has saved since then is already in its conversation.
        let is_new = |memory: &api::Memory| {
            memory.session_id != self.session_name
                || Time::from(memory.create_time.unwrap_or_default()) < self.since
        };
        found.into_iter().filter(is_new).take(self.limit).collect()
    }
}

/// Searches, and falls back to the most recent memories if the search finds none or fails.
async fn find(store: &Memories, scope: &memories::Scope, query: &Query, wanted: &Wanted) -> Found {
    if wanted.limit == 0 {
        return Found::default();
    }
    let limit = wanted.limit + wanted.own_summaries;
    let matches = store.search(scope, query, limit).await;
    let (fallback_reason, error) = match matches.map(|found| wanted.pick(found)) {
        Ok(memories) if !memories.is_empty() => {
            return Found { memories, path: RetrievalPath::Search, ..Default::default() };
        }
        Ok(_) if query.is_empty() => ("no_search_words", None),
        Ok(_) => ("no_match", None),
        Err(error) => ("search_failed", Some(report(error))),
    };
    match store.recent(scope, i64::MAX, limit).await {
        Ok(recent) => {
            let memories = wanted.pick(recent.into_iter().map(|(_, memory)| memory));
            Found { memories, path: RetrievalPath::Recent, fallback_reason, error }
        }
        Err(error) => Found { error: Some(report(error)), ..Default::default() },
    }
}

fn storable(text: &str) -> Result<String, InvalidLength> {
    // PostgreSQL cannot store a NUL.
    let text = text.replace('\0', " ").trim().to_owned();
    if !(1..=MAX_TEXT_BYTES).contains(&text.len()) {
        return Err(InvalidLength(text.len()));
    }
    Ok(text)
}

fn stored_scope(job: &Job, scope: &Scope) -> memories::Scope {
    memories::Scope::new(&job.session.tenant, &scope.store_id, &scope.identity)
}

/// Logs and counts a failure, and returns it.
fn report(error: impl Into<QueryError>) -> QueryError {
    let error = error.into();
    tracing::warn!(%error, "going on without memory");
    metrics::counter!("berth_memory_failures_total").increment(1);
    error
}

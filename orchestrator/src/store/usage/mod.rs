//! The tokens and cost of model calls, added up for each session, day and model.
//!
//! A call is added in the transaction that logs it, so it counts exactly once. A fork copies its
//! source's events without adding them again.

mod backfill;
mod report;

use berth_api::v1::Usage;
use berth_machine::Spend;
use prost_types::Timestamp;
use sqlx::AnyConnection;

pub use self::report::{Dimension, UsageQuery};
use super::{Database, Log, Result};
use crate::ids::SessionId;

/// Far above any real call. A provider that reports nonsense must not overflow a sum, which would
/// fail the commit.
const MAX_TOKENS: i64 = 1 << 32;

#[derive(Clone)]
pub struct ModelUsage {
    pub(super) db: Database,
    pub(super) log: Log,
}

pub(super) async fn add(
    tx: &mut AnyConnection,
    session: &SessionId,
    agent_id: &str,
    spend: &Spend,
) -> Result<()> {
    let Spend { time, model, usage } = spend;
    let time = Timestamp::from(*time).to_string();
    let day = time.split('T').next().unwrap_or_default();
    let query = sqlx::query(
        "WITH RECURSIVE ancestors (id, parent_id, tenant) AS (
             SELECT id, parent_id, tenant FROM sessions WHERE id = $1
             UNION ALL SELECT sessions.id, sessions.parent_id, sessions.tenant FROM ancestors JOIN sessions ON sessions.id = ancestors.parent_id
         )
         INSERT INTO model_usage (session_id, day, model, tenant, agent_id, root_id, calls, cost,
             input_tokens, output_tokens, cache_read_tokens, cache_write_tokens, reasoning_tokens, unpriced_tokens)
         SELECT $1, $2, $3, tenant, $4, id, 1, $5, $6, $7, $8, $9, $10, $11 FROM ancestors WHERE parent_id = ''
         ON CONFLICT (session_id, day, model) DO UPDATE SET calls = model_usage.calls + 1, cost = model_usage.cost + $5,
             input_tokens = model_usage.input_tokens + $6, output_tokens = model_usage.output_tokens + $7,
             cache_read_tokens = model_usage.cache_read_tokens + $8, cache_write_tokens = model_usage.cache_write_tokens + $9,
             reasoning_tokens = model_usage.reasoning_tokens + $10, unpriced_tokens = model_usage.unpriced_tokens + $11",
    );
    // PostgreSQL refuses a NUL in text.
    let model = model.replace('\0', "\u{fffd}");
    let query = query.bind(&**session).bind(day).bind(model).bind(agent_id).bind(usage.cost);
    let counts = token_counts(usage).map(|tokens| tokens.clamp(0, MAX_TOKENS));
    counts.into_iter().fold(query, |query, tokens| query.bind(tokens)).execute(tx).await?;
    Ok(())
}

/// In the order of the table's columns.
fn token_counts(usage: &Usage) -> [i64; 6] {
    [
        usage.input_tokens,
        usage.output_tokens,
        usage.cache_read_tokens,
        usage.cache_write_tokens,
        usage.reasoning_tokens,
        usage.unpriced_tokens,
    ]
}

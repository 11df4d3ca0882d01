//! Adds up a tenant's usage in groups.

use std::collections::BTreeMap;

use berth_api::v1::{Usage, UsageRow};
use sqlx::any::AnyRow;
use sqlx::{AssertSqlSafe, Row};

use super::ModelUsage;
use crate::ids::Tenant;
use crate::store::Result;

const SUMMED: [&str; 7] = [
    "calls",
    "input_tokens",
    "output_tokens",
    "cache_read_tokens",
    "cache_write_tokens",
    "reasoning_tokens",
    "unpriced_tokens",
];

#[derive(Clone, Debug, PartialEq)]
pub enum Dimension {
    Day,
    Model,
    Agent,
    Label(String),
}

/// An empty text matches everything.
#[derive(Default)]
pub struct UsageQuery {
    pub first_day: String,
    pub last_day: String,
    pub model: String,
    pub agent_id: String,
    pub labels: BTreeMap<String, String>,
    pub group_by: Vec<Dimension>,
}

impl ModelUsage {
    /// Returns up to `limit` rows in the order of their groups, after skipping `offset`.
    pub async fn report(
        &self,
        tenant: &Tenant,
        query: &UsageQuery,
        offset: u32,
        limit: usize,
    ) -> Result<Vec<UsageRow>> {
        let (sql, texts) = statement(tenant, query);
        let sql = AssertSqlSafe(format!("{sql} LIMIT {limit} OFFSET {offset}"));
        let rows = texts.into_iter().fold(sqlx::query(sql), |rows, text| rows.bind(text));
        let rows = rows.fetch_all(self.db.reader()).await?;
        rows.iter().map(|row| decode(row, query.group_by.len())).collect()
    }
}

/// The SQL, and the texts to bind to it.
fn statement<'a>(tenant: &'a str, query: &'a UsageQuery) -> (String, Vec<&'a str>) {
    let mut texts = vec![tenant];
    let mut bind = |text: &'a str| {
        texts.push(text);
        format!("${}", texts.len())
    };
    let label = |name: String| {
        format!(
            "(SELECT value FROM session_labels WHERE session_labels.session_id = root_id AND name = {name})"
        )
    };

    let mut columns = Vec::from_iter(query.group_by.iter().map(|dimension| match dimension {
        Dimension::Day => "day".to_owned(),
        Dimension::Model => "model".to_owned(),
        Dimension::Agent => "agent_id".to_owned(),
        Dimension::Label(name) => format!("COALESCE({}, '')", label(bind(name))),
    }));
    columns.extend(SUMMED.map(|name| format!("CAST(SUM({name}) AS BIGINT) AS {name}")));
    columns.push("SUM(cost) AS cost".to_owned());
    let mut sql = format!("SELECT {} FROM model_usage WHERE tenant = $1", columns.join(", "));

    for (comparison, text) in [
        ("day >=", &query.first_day),
        ("day <=", &query.last_day),
        ("model =", &query.model),
        ("agent_id =", &query.agent_id),
    ] {
        if !text.is_empty() {
            sql += &format!(" AND {comparison} {}", bind(text));
        }
    }
    for (name, value) in &query.labels {
        sql += &format!(" AND {} = {}", label(bind(name)), bind(value));
    }

    if query.group_by.is_empty() {
        sql += " HAVING COUNT(*) > 0";
    } else {
        let positions = Vec::from_iter((1..=query.group_by.len()).map(|n| n.to_string()));
        sql += &format!(" GROUP BY {0} ORDER BY {0}", positions.join(", "));
    }
    (sql, texts)
}

fn decode(row: &AnyRow, dimensions: usize) -> Result<UsageRow> {
    let group = (0..dimensions).map(|column| row.try_get(column));
    Ok(UsageRow {
        group: group.collect::<sqlx::Result<_>>()?,
        calls: row.try_get("calls")?,
        usage: Some(Usage {
            input_tokens: row.try_get("input_tokens")?,
            output_tokens: row.try_get("output_tokens")?,
            cache_read_tokens: row.try_get("cache_read_tokens")?,
            cache_write_tokens: row.try_get("cache_write_tokens")?,
            reasoning_tokens: row.try_get("reasoning_tokens")?,
            unpriced_tokens: row.try_get("unpriced_tokens")?,
            cost: row.try_get("cost")?,
        }),
    })
}

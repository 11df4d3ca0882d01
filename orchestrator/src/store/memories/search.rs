//! Finds the memories that best match a text, in a time that does not grow with their number.
//!
//! A memory's score is the sum of the weights of the terms that it shares with the query. Rarer
//! terms weigh more, and the newer memory wins a tie. The databases' own ranking reads every match,
//! which for a common word is most of the scope. So the full-text index is used only to pick
//! candidates: the best of those that have a rare term, and the newest of those that have the least
//! common of the other terms.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap};

use berth_api::v1::Memory;
use serde_json::{Value, json};

use super::{COLUMNS, Scope, memory, sql, terms};
use crate::store::database::Dialect;
use crate::store::{Memories, Result};

const MAX_QUERY_BYTES: usize = 4 << 10;
const MAX_QUERY_TERMS: usize = 128;
/// Starting from the rarest, terms count as rare until their matches add up to more than this.
const RARE_MATCHES: i64 = 1_000;
/// The fewest candidates of each kind that are scored.
const MIN_CANDIDATES: usize = 25;
/// How many common terms the first lookup requires together. Later lookups require fewer.
const MAX_TOGETHER: usize = 3;
/// How many of the newest memories PostgreSQL scans for each candidate before it uses its index.
const SCAN_PER_CANDIDATE: i64 = 80;

/// The terms at the start of a text, sorted.
pub struct Query(Vec<String>);

impl Query {
    pub fn new(text: &str) -> Self {
        let mut terms = terms::of(&text[..text.floor_char_boundary(MAX_QUERY_BYTES)]);
        terms.truncate(MAX_QUERY_TERMS);
        terms.sort();
        Self(terms)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn fingerprint(&self) -> String {
        super::hash(&[&self.0.join(" ")])
    }
}

struct Term<'q> {
    text: &'q str,
    /// The term's key in the index: the scope's hash, then the term.
    entry: String,
    matches: i64,
    weight: i64,
}

impl Memories {
    /// Returns the best matches first. If no more than `limit` memories match, it returns them all.
    pub async fn search(&self, scope: &Scope, query: &Query, limit: usize) -> Result<Vec<Memory>> {
        let terms = self.weigh(scope, query).await?;
        let wanted = limit.max(MIN_CANDIDATES);
        let mut matches = 0;
        let rare = terms.iter().take_while(|term| {
            matches += term.matches;
            matches <= RARE_MATCHES
        });
        let (rare, common) = terms.split_at(rare.count());

        let mut candidates = BTreeSet::new();
        let together = (2..=common.len().min(MAX_TOGETHER)).rev().map(|count| &common[..count]);
        for group in Vec::from_iter(together.chain(common.chunks(1))) {
            candidates.extend(self.newest_with_all(scope, group, wanted as i64).await?);
            if candidates.len() >= wanted {
                break;
            }
        }
        candidates.extend(self.best_with_any(rare, wanted as i64).await?);
        self.rank(scope, &terms, candidates, limit).await
    }

    /// Returns the query's terms that occur in the scope, rarest first.
    async fn weigh<'q>(&self, scope: &Scope, query: &'q Query) -> Result<Vec<Term<'q>>> {
        let select = "SELECT entry, memories FROM memory_counts WHERE entry {among_texts}";
        let counts: Vec<(String, i64)> = sqlx::query_as(sql(&self.db.dialect, select))
            .bind(super::entries(&scope.hash, query.0.iter().map(String::as_str)))
            .fetch_all(self.db.reader())
            .await?;
        let counts: HashMap<_, _> = counts.into_iter().collect();
        let all = counts.get(&scope.hash).copied().unwrap_or_default() as f64;
        let mut terms = Vec::from_iter(query.0.iter().filter_map(|text| {
            let entry = format!("{}{text}", scope.hash);
            let matches = *counts.get(&entry)?;
            // An integer in thousandths, so that a sum does not depend on the order of its terms.
            let weight = ((all / matches as f64).ln_1p() * 1_000.0) as i64;
            Some(Term { text, entry, matches, weight })
        }));
        terms.sort_by_key(|term| term.matches);
        Ok(terms)
    }

    async fn best_with_any(&self, terms: &[Term<'_>], limit: i64) -> Result<Vec<i64>> {
        if terms.is_empty() {
            return Ok(Vec::new());
        }
        let select = match self.db.dialect {
            Dialect::Sqlite { .. } => {
                "SELECT memory_index.rowid FROM json_each($1) AS term CROSS JOIN memory_index
                 WHERE memory_index MATCH term.key GROUP BY 1 ORDER BY SUM(term.value) DESC, 1 DESC LIMIT $2"
            }
            Dialect::Postgres { .. } => {
                "SELECT found FROM json_each_text(CAST($1 AS json)) AS term, memories_matching(term.key) AS found
                 GROUP BY 1 ORDER BY SUM(CAST(term.value AS INT)) DESC, 1 DESC LIMIT $2"
            }
        };
        let weights = Value::from_iter(terms.iter().map(|term| (&*term.entry, term.weight)));
        let select = sqlx::query_scalar(select).bind(weights.to_string()).bind(limit);
        Ok(select.fetch_all(self.db.reader()).await?)
    }

    async fn newest_with_all(
        &self,
        scope: &Scope,
        terms: &[Term<'_>],
        limit: i64,
    ) -> Result<Vec<i64>> {
        let (select, and) = match self.db.dialect {
            Dialect::Sqlite { .. } => (
                "SELECT rowid FROM memory_index WHERE memory_index MATCH $1 ORDER BY rowid DESC LIMIT $2",
                " AND ",
            ),
            Dialect::Postgres { .. } => {
                // A GIN index is unordered, so use it only for terms with few enough matches to
                // sort.
                let newest = self.scan_newest(scope, terms, limit).await?;
                if newest.len() as i64 == limit {
                    return Ok(newest);
                }
                ("SELECT found FROM memories_matching($1) AS found ORDER BY 1 DESC LIMIT $2", " & ")
            }
        };
        let all = Vec::from_iter(terms.iter().map(|term| &*term.entry)).join(and);
        Ok(sqlx::query_scalar(select).bind(all).bind(limit).fetch_all(self.db.reader()).await?)
    }

    async fn scan_newest(&self, scope: &Scope, terms: &[Term<'_>], limit: i64) -> Result<Vec<i64>> {
        let select = sqlx::query_scalar(
            "SELECT position FROM (SELECT position, terms FROM memories WHERE scope = $1 ORDER BY position DESC LIMIT $2) AS newest
             WHERE ' ' || terms || ' ' LIKE ALL ((SELECT string_to_array($3, ','))::text[]) ORDER BY position DESC LIMIT $4",
        );
        let patterns = Vec::from_iter(terms.iter().map(|term| format!("% {} %", term.text)));
        let select = select.bind(&scope.hash).bind(limit * SCAN_PER_CANDIDATE);
        Ok(select.bind(patterns.join(",")).bind(limit).fetch_all(self.db.reader()).await?)
    }

    async fn rank(
        &self,
        scope: &Scope,
        terms: &[Term<'_>],
        candidates: BTreeSet<i64>,
        limit: usize,
    ) -> Result<Vec<Memory>> {
        if candidates.is_empty() {
            return Ok(Vec::new());
        }
        let select = format!(
            "SELECT {COLUMNS}, terms FROM memories WHERE position {{among_numbers}} AND scope = $2 ORDER BY position DESC"
        );
        let select = sqlx::query(sql(&self.db.dialect, &select));
        let select = select.bind(json!(candidates).to_string()).bind(&scope.hash);
        let weights: HashMap<_, _> = terms.iter().map(|term| (term.text, term.weight)).collect();
        let mut scored = Vec::new();
        for row in select.fetch_all(self.db.reader()).await? {
            let terms: String = sqlx::Row::try_get(&row, "terms")?;
            let score: i64 = terms.split(' ').filter_map(|term| weights.get(term)).sum();
            scored.push((score, row));
        }
        scored.sort_by_key(|(score, _)| Reverse(*score));
        scored.iter().take(limit).map(|(_, row)| memory(row)).collect()
    }
}

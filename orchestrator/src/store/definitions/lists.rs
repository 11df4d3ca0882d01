//! Lists of definitions, and of one definition's versions.

use std::ops::Range;

use super::{Definition, Definitions, read, select};
use crate::ids::Tenant;
use crate::store::Result;

pub struct DefinitionFilter {
    pub show_archived: bool,
    pub created: Range<i64>,
}

impl Default for DefinitionFilter {
    fn default() -> Self {
        Self { show_archived: true, created: i64::MIN..i64::MAX }
    }
}

/// The order of a list, and where in it to start.
pub enum Position<'a> {
    /// By name.
    AfterName(&'a str),
    /// Newest first.
    Before { created_at: i64, name: &'a str },
}

impl<D: Definition> Definitions<D> {
    /// Lists the latest version of each definition, sorted by name.
    pub async fn list(&self, tenant: &Tenant, after: &str, limit: usize) -> Result<Vec<D>> {
        self.search(tenant, &DefinitionFilter::default(), Position::AfterName(after), limit).await
    }

    /// Lists the latest version of each definition that passes the filter.
    pub async fn search(
        &self,
        tenant: &Tenant,
        filter: &DefinitionFilter,
        position: Position<'_>,
        limit: usize,
    ) -> Result<Vec<D>> {
        let latest = select!(
            "own.version = (SELECT MAX(version) FROM definitions WHERE tenant = $1 AND kind = $2 AND name = head.name)
             AND ($3 = 1 OR head.archived_at IS NULL)
             AND COALESCE(head.created_at, 0) >= $4 AND COALESCE(head.created_at, 0) < $5"
        );
        let (rest, name, time) = match position {
            Position::AfterName(name) => ("head.name > $7 ORDER BY head.name", name, None),
            Position::Before { created_at, name } => (
                "(COALESCE(head.created_at, 0), head.name) < ($8, $7) ORDER BY COALESCE(head.created_at, 0) DESC, head.name DESC",
                name,
                Some(created_at),
            ),
        };
        let mut query =
            sqlx::query_as(sqlx::AssertSqlSafe(format!("{latest} AND {rest} LIMIT $6")))
                .bind(&**tenant)
                .bind(D::KIND)
                .bind(i64::from(filter.show_archived))
                .bind(filter.created.start)
                .bind(filter.created.end)
                .bind(limit as i64)
                .bind(name);
        if let Some(time) = time {
            query = query.bind(time);
        }
        query.fetch_all(self.db.reader()).await?.into_iter().map(read).collect()
    }

    /// Lists the versions below `before`, newest first.
    pub async fn versions(
        &self,
        tenant: &Tenant,
        name: &str,
        before: i32,
        limit: usize,
    ) -> Result<Vec<D>> {
        let rows = sqlx::query_as(select!(
            "own.name = $3 AND own.version < $4 ORDER BY own.version DESC LIMIT $5"
        ))
        .bind(&**tenant)
        .bind(D::KIND)
        .bind(name)
        .bind(i64::from(before))
        .bind(limit as i64)
        .fetch_all(self.db.reader())
        .await?;
        rows.into_iter().map(read).collect()
    }
}

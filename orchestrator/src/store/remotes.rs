//! What a session has done with git repositories, as far as that decides what it may do next.
//!
//! A repository is named by a hash of its address.

use super::{Database, Result, sessions};
use crate::ids::SessionId;

#[derive(Clone)]
pub struct Remotes {
    pub(super) db: Database,
}

impl Remotes {
    pub async fn own_branches(&self, session: &SessionId, repository: &str) -> Result<Vec<String>> {
        let branches = sqlx::query_scalar(
            "SELECT branch FROM pushed_branches WHERE session_id = $1 AND repository = $2",
        );
        Ok(branches.bind(&**session).bind(repository).fetch_all(self.db.reader()).await?)
    }

    pub async fn add_branches(
        &self,
        session: &SessionId,
        repository: String,
        branches: Vec<String>,
    ) -> Result<()> {
        let session = session.clone();
        self.db.write(move |tx| Box::pin(async move {
            sessions::lock(tx, &session).await?;
            for branch in branches {
                sqlx::query("INSERT INTO pushed_branches (session_id, repository, branch) VALUES ($1, $2, $3) ON CONFLICT DO NOTHING")
                    .bind(&*session).bind(&repository).bind(branch).execute(&mut *tx).await?;
            }
            Ok(())
        })).await
    }

    /// The index of the session's repository whose clone fetched this one.
    pub async fn parent_of(&self, session: &SessionId, repository: &str) -> Result<Option<usize>> {
        let parent = sqlx::query_scalar(
            "SELECT parent FROM submodules WHERE session_id = $1 AND repository = $2",
        );
        let parent: Option<i64> =
            parent.bind(&**session).bind(repository).fetch_optional(self.db.reader()).await?;
        Ok(parent.map(|index| index as usize))
    }

    pub async fn add_submodule(
        &self,
        session: &SessionId,
        repository: String,
        parent: usize,
    ) -> Result<()> {
        let session = session.clone();
        self.db.write(move |tx| Box::pin(async move {
            sessions::lock(tx, &session).await?;
            sqlx::query("INSERT INTO submodules (session_id, repository, parent) VALUES ($1, $2, $3) ON CONFLICT DO NOTHING")
                .bind(&*session).bind(repository).bind(parent as i64).execute(tx).await?;
            Ok(())
        })).await
    }
}

//! Creates sessions that start from another one: forks and sub-agents.
//!
//! One transaction creates the session and shares with it the checkpoints and secrets that it
//! needs, so deleting a fork's source does not affect the fork.

use berth_api::v1::event::Kind;
use berth_api::v1::{SessionCreated, SessionForked};
use berth_machine::{State, Time};

use super::{Sessions, StoredSession, insert, lock, new_session};
use crate::ids::SessionKey;
use crate::store::{Result, checkpoints, log};

impl Sessions {
    /// Creates a session whose log is `created`, then the source's later events up to `through`,
    /// then `forked`. Returns `None` if the name is taken.
    pub async fn fork(
        &self,
        source: &SessionKey,
        created: SessionCreated,
        request_id: String,
        through: i64,
        forked: SessionForked,
        now: Time,
    ) -> Result<Option<StoredSession>> {
        let key = SessionKey::generate(&source.tenant, &created.session_id);
        let mut state = State::new(&*key.id);
        let mut events = Vec::new();
        state.record(vec![Kind::SessionCreated(created)], now, &mut events);
        self.log
            .replay(&source.id, 1, |event| {
                if event.sequence <= through {
                    state.apply(event)
                }
            })
            .await?;
        let checkpoint = forked.checkpoint.clone();
        state.record(vec![Kind::SessionForked(forked)], now, &mut events);
        let source = source.id.clone();
        let session =
            StoredSession { key, summary: state.summary(), create_request_id: request_id };
        self.db.write(move |tx| Box::pin(async move {
            lock(tx, &source).await?;
            if !insert(tx, &session, "").await? {
                return Ok(None);
            }
            let fork = &session.key.id;
            log::insert(tx, &session.key, &events).await?;
            sqlx::query(
                "INSERT INTO events (session_id, sequence, tenant, kind, time, size, body)
                 SELECT $2, sequence, tenant, kind, time, size, body FROM events WHERE session_id = $1 AND sequence > 1 AND sequence <= $3",
            ).bind(&*source).bind(&**fork).bind(through).execute(&mut *tx).await?;
            for copy in [
                "INSERT INTO blob_uses (session_id, tenant, hash) SELECT $2, tenant, hash FROM blob_uses WHERE session_id = $1",
                "INSERT INTO file_uses (session_id, file_id) SELECT $2, file_id FROM file_uses WHERE session_id = $1 ON CONFLICT DO NOTHING",
                "INSERT INTO submodules (session_id, repository, parent) SELECT $2, repository, parent FROM submodules WHERE session_id = $1",
                COPY_GIVEN_SECRETS,
            ] {
                sqlx::query(copy).bind(&*source).bind(&**fork).execute(&mut *tx).await?;
            }
            checkpoints::share(tx, &source, fork, checkpoint.as_ref(), through).await?;
            Ok(Some(session))
        })).await
    }

    /// Does nothing if the name is taken.
    pub async fn create_subagent(
        &self,
        parent: &SessionKey,
        created: SessionCreated,
        now: Time,
    ) -> Result<()> {
        let checkpoint = created.checkpoint.clone();
        let (session, events) = new_session(&parent.tenant, created, String::new(), now);
        let parent = parent.id.clone();
        self.db
            .write(move |tx| {
                Box::pin(async move {
                    lock(tx, &parent).await?;
                    if insert(tx, &session, &parent).await? {
                        log::insert(tx, &session.key, &events).await?;
                        sqlx::query(COPY_GIVEN_SECRETS)
                            .bind(&*parent)
                            .bind(&*session.key.id)
                            .execute(&mut *tx)
                            .await?;
                        checkpoints::share(tx, &parent, &session.key.id, checkpoint.as_ref(), 0)
                            .await?;
                    }
                    Ok(())
                })
            })
            .await
    }
}

/// The new session's files may hold secrets that the source's sandbox was given, so those must stay
/// masked.
const COPY_GIVEN_SECRETS: &str = "INSERT INTO given_secrets (session_id, tenant, vault, name, variable, repository_host, updated_at, key_id, sealed)
    SELECT $2, tenant, vault, name, variable, repository_host, updated_at, key_id, sealed FROM given_secrets WHERE session_id = $1";

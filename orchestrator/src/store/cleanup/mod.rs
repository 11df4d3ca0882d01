//! The list of sandboxes and snapshots that no session needs, and that are waiting to be deleted.
//!
//! Each is listed in the transaction that drops the last reference to it, and stays listed until a
//! replica has deleted it, so a crash cannot leak one.

mod unclaimed;

use berth_api::v1::event::Kind;
use berth_api::v1::{Event, ReleaseReason};
use sqlx::AnyConnection;

use super::{Database, Result, decode};
use crate::ids::{SessionKey, Tenant};

/// Field numbers in `berth.v1.Event`, which the column `kind` holds.
const SANDBOX_RELEASED: i64 = 27;
const SESSION_FORKED: i64 = 55;

#[derive(Clone, Debug, PartialEq)]
pub struct Removal {
    pub tenant: Tenant,
    pub name: String,
    pub target: RemovalTarget,
}

#[derive(Clone, Debug, PartialEq)]
pub enum RemovalTarget {
    Sandbox { node: String },
    Snapshot { store_id: String },
}

impl RemovalTarget {
    fn columns(&self) -> (&'static str, &str) {
        match self {
            Self::Sandbox { node } => ("sandbox", node),
            Self::Snapshot { store_id } => ("snapshot", store_id),
        }
    }
}

#[derive(Clone)]
pub struct Cleanup {
    pub(super) db: Database,
}

impl Cleanup {
    /// Lists the pending removals after a name, sorted by name.
    pub async fn pending_removals(&self, after: &str, limit: usize) -> Result<Vec<Removal>> {
        let rows: Vec<(String, String, String, String)> = sqlx::query_as(
            "SELECT tenant, name, kind, place FROM removals WHERE name > $1 AND kind IN ('sandbox', 'snapshot') ORDER BY name LIMIT $2",
        )
        .bind(after).bind(limit as i64).fetch_all(self.db.reader()).await?;
        let removal = |(tenant, name, kind, place): (String, _, String, _)| {
            let target = if kind == "sandbox" {
                RemovalTarget::Sandbox { node: place }
            } else {
                RemovalTarget::Snapshot { store_id: place }
            };
            Removal { tenant: tenant.into(), name, target }
        };
        Ok(rows.into_iter().map(removal).collect())
    }

    /// Takes a removal off the list, once its sandbox or snapshot has been deleted.
    pub async fn finish_removal(&self, removal: Removal) -> Result<()> {
        self.db
            .write(move |tx| {
                Box::pin(async move {
                    let (kind, _) = removal.target.columns();
                    sqlx::query("DELETE FROM removals WHERE name = $1 AND kind = $2")
                        .bind(&removal.name)
                        .bind(kind)
                        .execute(tx)
                        .await?;
                    Ok(())
                })
            })
            .await
    }
}

/// If the event releases a sandbox whose files were saved, lists it for removal and returns it.
pub(super) async fn project(
    tx: &mut AnyConnection,
    tenant: &Tenant,
    kind: &Kind,
) -> Result<Option<Removal>> {
    match kind {
        Kind::SandboxReleased(released) if released.reason() == ReleaseReason::Saved => {
            discard_sandbox(tx, tenant, &released.node, &released.sandbox_id).await
        }
        _ => Ok(None),
    }
}

/// Lists for removal the sandboxes that the session abandoned, which may still be in quarantine.
/// Those in the part of a fork's log that was copied belong to its source, and are skipped.
pub(super) async fn discard_abandoned(
    tx: &mut AnyConnection,
    session: &SessionKey,
) -> Result<Vec<Removal>> {
    let select = sqlx::query_scalar(
        "SELECT body FROM events WHERE session_id = $1 AND kind IN ($2, $3) ORDER BY sequence DESC",
    );
    let select = select.bind(&*session.id).bind(SANDBOX_RELEASED).bind(SESSION_FORKED);
    let mut removals = Vec::new();
    for body in select.fetch_all(&mut *tx).await? {
        // A session that cannot be read can still be deleted.
        match decode::<Event>(body).ok().and_then(|event| event.kind) {
            Some(Kind::SessionForked(_)) => break,
            Some(Kind::SandboxReleased(it)) if it.reason() == ReleaseReason::Abandoned => {
                removals
                    .extend(discard_sandbox(tx, &session.tenant, &it.node, &it.sandbox_id).await?);
            }
            _ => {}
        }
    }
    Ok(removals)
}

pub(super) async fn discard_sandbox(
    tx: &mut AnyConnection,
    tenant: &Tenant,
    node: &str,
    sandbox_id: &str,
) -> Result<Option<Removal>> {
    if sandbox_id.is_empty() {
        return Ok(None);
    }
    schedule(tx, tenant, sandbox_id.into(), RemovalTarget::Sandbox { node: node.into() })
        .await
        .map(Some)
}

/// Adds a sandbox or snapshot to the list, unless it is already there.
pub(super) async fn schedule(
    tx: &mut AnyConnection,
    tenant: &Tenant,
    name: String,
    target: RemovalTarget,
) -> Result<Removal> {
    let (kind, place) = target.columns();
    sqlx::query("INSERT INTO removals (name, kind, tenant, place) VALUES ($1, $2, $3, $4) ON CONFLICT DO NOTHING")
        .bind(&name).bind(kind).bind(&**tenant).bind(place).execute(tx).await?;
    Ok(Removal { tenant: tenant.clone(), name, target })
}

//! Sandboxes and snapshots that no session needs any more. Each is listed in the transaction that
//! lets go of it, so a crash cannot leak one.

use berth_api::v1::ReleaseReason;
use berth_api::v1::event::Kind;
use sqlx::AnyConnection;

use super::{Result, Store};
use crate::ids::{SessionKey, Tenant};

#[derive(Clone, Debug, PartialEq)]
pub struct Removal {
    pub tenant: Tenant,
    pub name: String,
    pub remnant: Remnant,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Remnant {
    Sandbox { node: String },
    Snapshot { store_id: String },
}

impl Removal {
    /// The sandbox that an event lets go of for good, if it does.
    pub fn of_sandbox(tenant: &Tenant, kind: &Kind) -> Option<Self> {
        let Kind::SandboxReleased(released) = kind else { return None };
        (released.reason() == ReleaseReason::Saved).then(|| Self {
            tenant: tenant.clone(),
            name: released.sandbox_id.clone(),
            remnant: Remnant::Sandbox { node: released.node.clone() },
        })
    }
}

impl Remnant {
    fn columns(&self) -> (&'static str, &str) {
        match self {
            Self::Sandbox { node } => ("sandbox", node),
            Self::Snapshot { store_id } => ("snapshot", store_id),
        }
    }
}

impl Store {
    /// The next removals by name.
    pub async fn removals(&self, after: &str, limit: usize) -> Result<Vec<Removal>> {
        let rows: Vec<(String, String, String, String)> = sqlx::query_as(
            "SELECT tenant, name, kind, place FROM removals WHERE name > $1 AND kind IN ('sandbox', 'snapshot') ORDER BY name LIMIT $2",
        )
        .bind(after).bind(limit as i64).fetch_all(self.db.reader()).await?;
        let removal = |(tenant, name, kind, place): (String, _, String, _)| {
            let remnant = if kind == "sandbox" {
                Remnant::Sandbox { node: place }
            } else {
                Remnant::Snapshot { store_id: place }
            };
            Removal { tenant: tenant.into(), name, remnant }
        };
        Ok(rows.into_iter().map(removal).collect())
    }

    pub async fn finish_removal(&self, removal: Removal) -> Result<()> {
        self.db
            .write(move |tx| {
                Box::pin(async move {
                    let (kind, _) = removal.remnant.columns();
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

pub(super) async fn project(
    tx: &mut AnyConnection,
    session: &SessionKey,
    sequence: i64,
    kind: &Kind,
    kept: u32,
) -> Result<()> {
    match kind {
        Kind::CheckpointStarted(started) => {
            sqlx::query("INSERT INTO checkpoints (session_id, snapshot_id, store_id, sequence) VALUES ($1, $2, $3, $4)")
                .bind(&*session.id).bind(&started.snapshot_id).bind(&started.snapshot_store_id).bind(sequence).execute(tx).await?;
        }
        Kind::CheckpointFinished(finished) if finished.error.is_empty() => {
            discard_old_checkpoints(tx, session, kept).await?;
        }
        Kind::CheckpointFinished(failed) => {
            let gone = sqlx::query_as(
                "DELETE FROM checkpoints WHERE session_id = $1 AND snapshot_id = $2 RETURNING snapshot_id, store_id",
            );
            let gone =
                gone.bind(&*session.id).bind(&failed.snapshot_id).fetch_all(&mut *tx).await?;
            discard_snapshots(tx, &session.tenant, gone).await?;
        }
        _ => {
            if let Some(Removal { tenant, name, remnant }) =
                Removal::of_sandbox(&session.tenant, kind)
            {
                list(tx, &tenant, name, remnant).await?;
            }
        }
    }
    Ok(())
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
    list(tx, tenant, sandbox_id.into(), Remnant::Sandbox { node: node.into() }).await.map(Some)
}

pub(super) async fn discard_old_checkpoints(
    tx: &mut AnyConnection,
    session: &SessionKey,
    kept: u32,
) -> Result<Vec<Removal>> {
    let gone = sqlx::query_as(
        "DELETE FROM checkpoints WHERE session_id = $1 AND sequence NOT IN (
             SELECT sequence FROM checkpoints WHERE session_id = $1 ORDER BY sequence DESC LIMIT $2
         ) RETURNING snapshot_id, store_id",
    );
    let gone = gone.bind(&*session.id).bind(i64::from(kept)).fetch_all(&mut *tx).await?;
    discard_snapshots(tx, &session.tenant, gone).await
}

async fn discard_snapshots(
    tx: &mut AnyConnection,
    tenant: &Tenant,
    snapshots: Vec<(String, String)>,
) -> Result<Vec<Removal>> {
    let mut removals = Vec::new();
    for (snapshot_id, store_id) in snapshots {
        removals.push(list(tx, tenant, snapshot_id, Remnant::Snapshot { store_id }).await?);
    }
    Ok(removals)
}

async fn list(
    tx: &mut AnyConnection,
    tenant: &Tenant,
    name: String,
    remnant: Remnant,
) -> Result<Removal> {
    let (kind, place) = remnant.columns();
    sqlx::query("INSERT INTO removals (name, kind, tenant, place) VALUES ($1, $2, $3, $4) ON CONFLICT DO NOTHING")
        .bind(&name).bind(kind).bind(&**tenant).bind(place).execute(tx).await?;
    Ok(Removal { tenant: tenant.clone(), name, remnant })
}

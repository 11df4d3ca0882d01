//! Agents, environments and packs.
//!
//! Each is saved under a name. A save adds a version and never changes an existing one.

use std::marker::PhantomData;

use berth_api::v1::{Agent, Environment, Pack};
use berth_machine::Time;
use prost_types::Timestamp;
use sqlx::{Any, Executor};

use super::{Database, Error, Result, Store, decode, tenants};
use crate::ids::Tenant;

/// A kind of resource that is stored as numbered versions under a name.
pub trait Definition: prost::Message + Clone + Default + PartialEq + 'static {
    /// The value of the `kind` column.
    const KIND: &str;
    fn handle(store: &Store) -> &Definitions<Self>;
    fn name(&self) -> &str;
    fn version(&self) -> i32;
    /// Returns the same content with the output-only fields replaced.
    fn stamped(self, version: i32, update_time: Option<Timestamp>) -> Self;
}

/// The agent `default`, until a tenant saves its own.
pub fn default_agent() -> Agent {
    Agent {
        agent_id: crate::ids::DEFAULT.into(),
        description: "The server's model with every built-in tool.".into(),
        toolset: Some(berth_api::v1::Toolset::default()),
        ..Agent::default()
    }
}

impl Definition for Agent {
    const KIND: &str = "agent";

    fn handle(store: &Store) -> &Definitions<Self> {
        store.agents()
    }

    fn name(&self) -> &str {
        &self.agent_id
    }

    fn version(&self) -> i32 {
        self.version
    }

    fn stamped(self, version: i32, update_time: Option<Timestamp>) -> Self {
        Self { version, update_time, ..self }
    }
}

impl Definition for Environment {
    const KIND: &str = "environment";

    fn handle(store: &Store) -> &Definitions<Self> {
        store.environments()
    }

    fn name(&self) -> &str {
        &self.environment_id
    }

    fn version(&self) -> i32 {
        self.version
    }

    fn stamped(self, version: i32, update_time: Option<Timestamp>) -> Self {
        Self { version, update_time, ..self }
    }
}

impl Definition for Pack {
    const KIND: &str = "pack";

    fn handle(store: &Store) -> &Definitions<Self> {
        store.packs()
    }

    fn name(&self) -> &str {
        &self.pack_id
    }

    fn version(&self) -> i32 {
        self.version
    }

    fn stamped(self, version: i32, update_time: Option<Timestamp>) -> Self {
        Self { version, update_time, ..self }
    }
}

/// The latest version that a save expects to find. Any other is a conflict.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Save {
    OverAnything,
    /// 0 means that the name must be unused.
    OverVersion(i32),
}

#[derive(Clone)]
pub struct Definitions<D> {
    db: Database,
    kind: PhantomData<D>,
}

impl<D: Definition> Definitions<D> {
    pub(super) fn new(db: Database) -> Self {
        Self { db, kind: PhantomData }
    }

    /// Saves a new version, unless the latest has the same content, which is then returned.
    pub async fn save(&self, tenant: &Tenant, definition: D, save: Save, now: Time) -> Result<D> {
        let tenant = tenant.clone();
        self.db.write(move |tx| Box::pin(async move {
            tenants::lock(tx, &tenant).await?;
            let latest: Option<D> = find(&mut *tx, &tenant, definition.name(), 0).await?;
            let version = latest.as_ref().map_or(0, D::version);
            let content = definition.stamped(0, None);
            if let Some(latest) = latest
                && latest.clone().stamped(0, None) == content
            {
                return Ok(latest);
            }
            if ![Save::OverAnything, Save::OverVersion(version)].contains(&save) {
                return Err(Error::VersionConflict(version));
            }
            let saved = content.stamped(version + 1, Some(now.into()));
            sqlx::query("INSERT INTO definitions (tenant, kind, name, version, body) VALUES ($1, $2, $3, $4, $5)")
                .bind(&*tenant).bind(D::KIND).bind(saved.name()).bind(i64::from(saved.version())).bind(saved.encode_to_vec())
                .execute(tx).await?;
            Ok(saved)
        })).await
    }

    /// Version 0 means the latest.
    pub async fn get(&self, tenant: &Tenant, name: &str, version: i32) -> Result<Option<D>> {
        find(self.db.reader(), tenant, name, version).await
    }

    /// Lists the latest version of each definition, sorted by name.
    pub async fn list(&self, tenant: &Tenant, after: &str, limit: usize) -> Result<Vec<D>> {
        let bodies: Vec<Vec<u8>> = sqlx::query_scalar(
            "SELECT body FROM definitions AS listed WHERE tenant = $1 AND kind = $2 AND name > $3 AND version = (
                 SELECT MAX(version) FROM definitions WHERE tenant = $1 AND kind = $2 AND name = listed.name
             ) ORDER BY name LIMIT $4",
        )
        .bind(&**tenant).bind(D::KIND).bind(after).bind(limit as i64).fetch_all(self.db.reader()).await?;
        bodies.into_iter().map(decode).collect()
    }

    /// Deletes every version. Returns whether there was one.
    pub async fn delete(&self, tenant: &Tenant, name: &str) -> Result<bool> {
        let tenant = tenant.clone();
        let name = name.to_owned();
        self.db
            .delete(move |tx| {
                Box::pin(async move {
                    let delete = sqlx::query(
                        "DELETE FROM definitions WHERE tenant = $1 AND kind = $2 AND name = $3",
                    );
                    Ok(delete
                        .bind(&*tenant)
                        .bind(D::KIND)
                        .bind(name)
                        .execute(tx)
                        .await?
                        .rows_affected()
                        > 0)
                })
            })
            .await
    }
}

async fn find<D: Definition>(
    db: impl Executor<'_, Database = Any>,
    tenant: &Tenant,
    name: &str,
    version: i32,
) -> Result<Option<D>> {
    let body = sqlx::query_scalar(
        "SELECT body FROM definitions WHERE tenant = $1 AND kind = $2 AND name = $3 AND $4 IN (0, version) ORDER BY version DESC LIMIT 1",
    );
    body.bind(&**tenant)
        .bind(D::KIND)
        .bind(name)
        .bind(i64::from(version))
        .fetch_optional(db)
        .await?
        .map(decode)
        .transpose()
}

//! Agents, environments and packs.
//!
//! Each is saved under a name. A save adds a version and never changes an existing one.

mod kinds;
mod lists;

use std::marker::PhantomData;

use berth_machine::Time;
use sqlx::{Any, AnyConnection, Executor};

use self::kinds::Events;
pub use self::kinds::{Definition, default_agent};
pub use self::lists::{DefinitionFilter, Position};
use super::webhooks::{self, EventType};
use super::{Database, Error, Result, decode, tenants};
use crate::ids::Tenant;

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
            let latest = find(&mut *tx, &tenant, D::KIND, definition.name(), 0).await?;
            let created_at = match latest {
                Some((_, _, Some(_))) => return Err(Error::DefinitionArchived),
                Some((_, created_at, None)) => created_at,
                None => Some(now.0),
            };
            let latest = latest.map(read::<D>).transpose()?;
            let version = latest.as_ref().map_or(0, D::version);
            let content = definition.stamped(0, None).dated(None, None);
            if let Some(latest) = latest
                && latest.clone().stamped(0, None).dated(None, None) == content
            {
                return Ok(latest);
            }
            if ![Save::OverAnything, Save::OverVersion(version)].contains(&save) {
                return Err(Error::VersionConflict(version));
            }
            let saved = content.stamped(version + 1, Some(now.into()));
            sqlx::query("INSERT INTO definitions (tenant, kind, name, version, body, created_at) VALUES ($1, $2, $3, $4, $5, $6)")
                .bind(&*tenant).bind(D::KIND).bind(saved.name()).bind(i64::from(saved.version())).bind(saved.encode_to_vec())
                .bind(created_at).execute(&mut *tx).await?;
            Self::notify(tx, &tenant, saved.name(), |it| if version == 0 { it.created } else { it.updated }).await?;
            Ok(saved.dated(created_at.map(|micros| Time(micros).into()), None))
        })).await
    }

    /// Version 0 means the latest.
    pub async fn get(&self, tenant: &Tenant, name: &str, version: i32) -> Result<Option<D>> {
        find(self.db.reader(), tenant, D::KIND, name, version).await?.map(read).transpose()
    }

    /// Returns the latest version, or `None` if there is none. Archiving twice changes nothing.
    pub async fn archive(&self, tenant: &Tenant, name: &str, now: Time) -> Result<Option<D>> {
        let (tenant, name) = (tenant.clone(), name.to_owned());
        self.db.write(move |tx| Box::pin(async move {
            tenants::lock(tx, &tenant).await?;
            let archived = sqlx::query("UPDATE definitions SET archived_at = $4 WHERE tenant = $1 AND kind = $2 AND name = $3 AND version = 1 AND archived_at IS NULL")
                .bind(&*tenant).bind(D::KIND).bind(&name).bind(now.0).execute(&mut *tx).await?;
            if archived.rows_affected() > 0 {
                Self::notify(tx, &tenant, &name, |it| it.archived).await?;
            }
            find(tx, &tenant, D::KIND, &name, 0).await?.map(read).transpose()
        })).await
    }

    /// Gives `created_at` to the rows that an earlier release saved.
    pub async fn fill_create_times(&self) -> Result<()> {
        loop {
            let rows: Vec<(String, Vec<u8>)> = sqlx::query_as(
                "SELECT tenant, body FROM definitions WHERE kind = $1 AND version = 1 AND created_at IS NULL LIMIT 50",
            )
            .bind(D::KIND).fetch_all(self.db.reader()).await?;
            if rows.is_empty() {
                return Ok(());
            }
            self.db.write(move |tx| Box::pin(async move {
                for (tenant, body) in rows {
                    let first: D = decode(body)?;
                    let time = first.update_time().map_or(0, |time| Time::from(time).0);
                    sqlx::query("UPDATE definitions SET created_at = $4 WHERE tenant = $1 AND kind = $2 AND name = $3 AND version = 1")
                        .bind(tenant).bind(D::KIND).bind(first.name()).bind(time).execute(&mut *tx).await?;
                }
                Ok(())
            })).await?;
        }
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
                    let delete = delete.bind(&*tenant).bind(D::KIND).bind(&name);
                    let existed = delete.execute(&mut *tx).await?.rows_affected() > 0;
                    if existed {
                        Self::notify(tx, &tenant, &name, |it| it.deleted).await?;
                    }
                    Ok(existed)
                })
            })
            .await
    }

    async fn notify(
        tx: &mut AnyConnection,
        tenant: &Tenant,
        name: &str,
        pick: impl FnOnce(Events) -> EventType,
    ) -> Result<()> {
        let event = D::EVENTS.map(|events| pick(events).of(name));
        webhooks::notify(tx, tenant, event.as_slice()).await
    }
}

/// A version's body, and when its definition was created and archived.
type Row = (Vec<u8>, Option<i64>, Option<i64>);

/// Selects [`Row`]s of the tenant `$1` and the kind `$2`.
macro_rules! select {
    ($rest:literal) => {
        concat!(
            "SELECT own.body, head.created_at, head.archived_at FROM definitions AS own
             JOIN definitions AS head ON head.tenant = own.tenant AND head.kind = own.kind AND head.name = own.name AND head.version = 1
             WHERE own.tenant = $1 AND own.kind = $2 AND ",
            $rest
        )
    };
}
use select;

fn read<D: Definition>((body, created_at, archived_at): Row) -> Result<D> {
    let time = |micros: Option<i64>| micros.map(|micros| Time(micros).into());
    Ok(decode::<D>(body)?.dated(time(created_at), time(archived_at)))
}

async fn find(
    db: impl Executor<'_, Database = Any>,
    tenant: &Tenant,
    kind: &str,
    name: &str,
    version: i32,
) -> Result<Option<Row>> {
    let row = sqlx::query_as(select!(
        "own.name = $3 AND $4 IN (0, own.version) ORDER BY own.version DESC LIMIT 1"
    ));
    Ok(row
        .bind(&**tenant)
        .bind(kind)
        .bind(name)
        .bind(i64::from(version))
        .fetch_optional(db)
        .await?)
}

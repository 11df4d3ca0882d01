//! API keys and their roles.
//!
//! Only a key's hash is stored. A key has 244 random bits, so a fast hash is enough.

use berth_machine::Time;
use clap::ValueEnum;
use uuid::Uuid;

use super::{Database, Result, tenants};
use crate::ids::Tenant;

/// Each role includes the ones before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
pub enum Role {
    /// Get, list, watch and download
    Read,
    /// Also create, drive and delete sessions
    Run,
    /// Also change agents and environments
    Admin,
}

impl Role {
    pub fn name(self) -> &'static str {
        match self {
            Self::Read => "read",
            Self::Run => "run",
            Self::Admin => "admin",
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct ApiKey {
    pub id: String,
    pub tenant: Tenant,
    pub role: Role,
    pub note: String,
    pub create_time: Time,
    pub revoked: bool,
}

type Row = (String, String, String, String, i64, i64);

impl From<Row> for ApiKey {
    fn from((id, tenant, role, note, created_at, revoked_at): Row) -> Self {
        // A role that a later version added is treated as the least privileged one.
        let role = Role::from_str(&role, false).unwrap_or(Role::Read);
        Self {
            id,
            tenant: tenant.into(),
            role,
            note,
            create_time: Time(created_at),
            revoked: revoked_at > 0,
        }
    }
}

#[derive(Clone)]
pub struct ApiKeys {
    pub(super) db: Database,
}

impl ApiKeys {
    /// Returns the key's id and the key itself, which cannot be retrieved later.
    pub async fn create(
        &self,
        tenant: &Tenant,
        role: Role,
        note: &str,
        now: Time,
    ) -> Result<(String, String)> {
        let id = format!("{:08x}", Uuid::new_v4().as_fields().0);
        let secret = format!("berth_{id}_{}{}", Uuid::new_v4().simple(), Uuid::new_v4().simple());
        let tenant = tenant.clone();
        let note = note.to_owned();
        self.db.write(move |tx| Box::pin(async move {
            tenants::lock(tx, &tenant).await?;
            sqlx::query("INSERT INTO api_keys (id, hash, tenant, role, note, created_at) VALUES ($1, $2, $3, $4, $5, $6)")
                .bind(&id).bind(hash(&secret)).bind(&*tenant).bind(role.name()).bind(note).bind(now.0).execute(tx).await?;
            Ok((id, secret))
        })).await
    }

    pub async fn find(&self, secret: &str) -> Result<Option<ApiKey>> {
        let row = sqlx::query_as::<_, Row>(
            "SELECT id, tenant, role, note, created_at, revoked_at FROM api_keys WHERE hash = $1",
        );
        Ok(row.bind(hash(secret)).fetch_optional(self.db.reader()).await?.map(ApiKey::from))
    }

    pub async fn list(&self) -> Result<Vec<ApiKey>> {
        let rows = sqlx::query_as::<_, Row>(
            "SELECT id, tenant, role, note, created_at, revoked_at FROM api_keys ORDER BY created_at",
        );
        Ok(rows.fetch_all(self.db.reader()).await?.into_iter().map(ApiKey::from).collect())
    }

    /// Revoked keys count, so that revoking the last one does not open the server to everyone.
    pub async fn any_exist(&self) -> Result<bool> {
        Ok(sqlx::query("SELECT 1 FROM api_keys LIMIT 1")
            .fetch_optional(self.db.reader())
            .await?
            .is_some())
    }

    /// Returns whether the key exists.
    pub async fn revoke(&self, id: &str, now: Time) -> Result<bool> {
        let id = id.to_owned();
        self.db
            .write(move |tx| {
                Box::pin(async move {
                    let revoke = sqlx::query("UPDATE api_keys SET revoked_at = $2 WHERE id = $1")
                        .bind(id)
                        .bind(now.0);
                    Ok(revoke.execute(tx).await?.rows_affected() > 0)
                })
            })
            .await
    }
}

fn hash(secret: &str) -> String {
    blake3::hash(secret.as_bytes()).to_string()
}

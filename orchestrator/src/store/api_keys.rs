//! API keys and their roles.
//!
//! Only a key's hash is stored. A key has 244 random bits, so a fast hash is enough.

use berth_api::v1::{Key, KeyRole};
use berth_machine::Time;
use clap::ValueEnum;
use sqlx::{AnyConnection, AssertSqlSafe};
use uuid::Uuid;

use super::vaults::at_most;
use super::{CreationCursor, Database, Result, nonzero, tenants};
use crate::ids::Tenant;

const MAX_ACTIVE_KEYS: i64 = 10_000;
/// Goes before the hash of a key that expires. A replica that knows nothing of expiry then cannot
/// find the key, and refuses it instead of accepting it forever.
const EXPIRING: &str = "expiring:";

const COLUMNS: &str = "id, tenant, role, note, created_at, expires_at, revoked_at, creator_id";
/// The tenant `$1`'s keys that work at the time `$2`.
const ACTIVE: &str = "tenant = $1 AND revoked_at = 0 AND (expires_at = 0 OR expires_at > $2)";

/// The values of [`COLUMNS`].
type Row = (String, String, String, String, i64, i64, i64, String);

/// Each role includes the ones before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
pub enum Role {
    /// Get, list, watch and download
    Read,
    /// Also create, drive and delete sessions
    Run,
    /// Also change agents, environments, vaults and keys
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

impl From<Role> for KeyRole {
    fn from(role: Role) -> Self {
        match role {
            Role::Read => Self::Read,
            Role::Run => Self::Run,
            Role::Admin => Self::Admin,
        }
    }
}

impl From<KeyRole> for Role {
    fn from(role: KeyRole) -> Self {
        match role {
            KeyRole::Read => Self::Read,
            KeyRole::Unspecified | KeyRole::Run => Self::Run,
            KeyRole::Admin => Self::Admin,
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
    pub expire_time: Option<Time>,
    pub revoke_time: Option<Time>,
    pub creator_id: String,
}

impl ApiKey {
    pub fn has_expired(&self, now: Time) -> bool {
        self.expire_time.is_some_and(|time| time <= now)
    }

    fn is_active(&self, now: Time) -> bool {
        self.revoke_time.is_none() && !self.has_expired(now)
    }
}

impl From<Row> for ApiKey {
    fn from((id, tenant, role, note, created_at, expires_at, revoked_at, creator_id): Row) -> Self {
        Self {
            id,
            tenant: tenant.into(),
            // A role that a later version added is treated as the least privileged one.
            role: Role::from_str(&role, false).unwrap_or(Role::Read),
            note,
            create_time: Time(created_at),
            expire_time: nonzero(expires_at),
            revoke_time: nonzero(revoked_at),
            creator_id,
        }
    }
}

impl From<ApiKey> for Key {
    fn from(key: ApiKey) -> Self {
        Self {
            key_id: key.id,
            tenant: key.tenant.to_string(),
            role: KeyRole::from(key.role).into(),
            note: key.note,
            create_time: Some(key.create_time.into()),
            expire_time: key.expire_time.map(Into::into),
            revoke_time: key.revoke_time.map(Into::into),
            creator_key_id: key.creator_id,
        }
    }
}

pub struct NewKey {
    pub tenant: Tenant,
    pub role: Role,
    pub note: String,
    pub expire_time: Option<Time>,
}

pub enum KeyCreation {
    /// With its secret.
    Created(ApiKey, String),
    /// An earlier request with the same id created this key.
    Repeated(ApiKey),
    /// The creator's key stopped working, or the server got its first key, since the call began.
    CreatorRefused,
}

pub enum Revocation {
    Revoked(ApiKey),
    NotFound,
    LastAdmin,
}

#[derive(Clone)]
pub struct ApiKeys {
    pub(super) db: Database,
}

impl ApiKeys {
    /// For the operator. Returns the key and its secret, which cannot be retrieved later.
    pub async fn create(&self, new: NewKey, now: Time) -> Result<(ApiKey, String)> {
        self.db
            .write(move |tx| {
                Box::pin(async move {
                    tenants::lock(tx, &new.tenant).await?;
                    insert(tx, &new, "", "", now).await
                })
            })
            .await
    }

    /// For a client, which has no `creator_id` on a server with no keys.
    pub async fn create_for_client(
        &self,
        new: NewKey,
        creator_id: Option<String>,
        request_id: String,
        now: Time,
    ) -> Result<KeyCreation> {
        self.db
            .write(move |tx| {
                Box::pin(async move {
                    let tenant = &new.tenant;
                    tenants::lock(tx, tenant).await?;
                    let may_create = match &creator_id {
                        Some(id) => one(tx, tenant, "id = $2", id)
                            .await?
                            .is_some_and(|it| it.is_active(now)),
                        None => sqlx::query("SELECT 1 FROM api_keys LIMIT 1")
                            .fetch_optional(&mut *tx)
                            .await?
                            .is_none(),
                    };
                    if !may_create {
                        return Ok(KeyCreation::CreatorRefused);
                    }
                    if let Some(key) =
                        one(tx, tenant, "request_id = $2 AND request_id <> ''", &request_id).await?
                    {
                        return Ok(KeyCreation::Repeated(key));
                    }
                    at_most(
                        count_active(tx, tenant, now, "TRUE").await? + 1,
                        MAX_ACTIVE_KEYS,
                        "active API keys",
                    )?;
                    let (key, secret) =
                        insert(tx, &new, &creator_id.unwrap_or_default(), &request_id, now).await?;
                    Ok(KeyCreation::Created(key, secret))
                })
            })
            .await
    }

    pub async fn find(&self, secret: &str) -> Result<Option<ApiKey>> {
        let hash = hash(secret);
        let row = sqlx::query_as::<_, Row>(select("hash IN ($1, $2)"));
        let row = row.bind(format!("{EXPIRING}{hash}")).bind(hash);
        Ok(row.fetch_optional(self.db.reader()).await?.map(ApiKey::from))
    }

    /// Every tenant's keys, oldest first.
    pub async fn list_all(&self) -> Result<Vec<ApiKey>> {
        let rows = sqlx::query_as::<_, Row>(select("TRUE ORDER BY created_at"));
        Ok(rows.fetch_all(self.db.reader()).await?.into_iter().map(ApiKey::from).collect())
    }

    /// Oldest first.
    pub async fn list(
        &self,
        tenant: &Tenant,
        after: Option<&CreationCursor>,
        limit: usize,
    ) -> Result<Vec<ApiKey>> {
        let (time, id) = after.map_or((i64::MIN, ""), |it| (it.time.0, &it.id));
        let filter = "tenant = $1 AND (created_at, id) > ($2, $3) ORDER BY created_at, id LIMIT $4";
        let rows = sqlx::query_as::<_, Row>(select(filter));
        let rows = rows.bind(&**tenant).bind(time).bind(id).bind(limit as i64);
        Ok(rows.fetch_all(self.db.reader()).await?.into_iter().map(ApiKey::from).collect())
    }

    /// Revoked keys count, so that revoking the last one does not open the server to everyone.
    pub async fn any_exist(&self) -> Result<bool> {
        Ok(sqlx::query("SELECT 1 FROM api_keys LIMIT 1")
            .fetch_optional(self.db.reader())
            .await?
            .is_some())
    }

    /// For the operator, who may revoke any key. Returns whether the key exists.
    pub async fn revoke(&self, id: &str, now: Time) -> Result<bool> {
        let id = id.to_owned();
        self.db.write(move |tx| Box::pin(async move { mark_revoked(tx, &id, now).await })).await
    }

    /// For a client, which may not lock its tenant out, now or when its other admin keys expire.
    pub async fn revoke_for_client(
        &self,
        tenant: &Tenant,
        id: &str,
        now: Time,
    ) -> Result<Revocation> {
        let (tenant, id) = (tenant.clone(), id.to_owned());
        self.db
            .write(move |tx| {
                Box::pin(async move {
                    tenants::lock(tx, &tenant).await?;
                    let Some(mut key) = one(tx, &tenant, "id = $2", &id).await? else {
                        return Ok(Revocation::NotFound);
                    };
                    let peers = match key.expire_time {
                        Some(_) => "role = 'admin'",
                        None => "role = 'admin' AND expires_at = 0",
                    };
                    if key.role == Role::Admin
                        && key.is_active(now)
                        && count_active(tx, &tenant, now, peers).await? == 1
                    {
                        return Ok(Revocation::LastAdmin);
                    }
                    mark_revoked(tx, &id, *key.revoke_time.get_or_insert(now)).await?;
                    Ok(Revocation::Revoked(key))
                })
            })
            .await
    }
}

async fn insert(
    tx: &mut AnyConnection,
    new: &NewKey,
    creator_id: &str,
    request_id: &str,
    now: Time,
) -> Result<(ApiKey, String)> {
    let prefix = if new.expire_time.is_some() { EXPIRING } else { "" };
    // An id has only 32 bits, so it may be taken.
    loop {
        let id = format!("{:08x}", Uuid::new_v4().as_fields().0);
        let secret = format!("berth_{id}_{}{}", Uuid::new_v4().simple(), Uuid::new_v4().simple());
        let row = sqlx::query_as::<_, Row>(AssertSqlSafe(format!(
            "INSERT INTO api_keys ({COLUMNS}, request_id, hash) VALUES ($1, $2, $3, $4, $5, $6, 0, $7, $8, $9)
             ON CONFLICT (id) DO NOTHING RETURNING {COLUMNS}"
        )));
        let row = row.bind(id).bind(&*new.tenant).bind(new.role.name()).bind(&new.note);
        let row = row.bind(now.0).bind(new.expire_time.map_or(0, |time| time.0));
        let row = row.bind(creator_id).bind(request_id).bind(format!("{prefix}{}", hash(&secret)));
        if let Some(row) = row.fetch_optional(&mut *tx).await? {
            return Ok((row.into(), secret));
        }
    }
}

async fn mark_revoked(tx: &mut AnyConnection, id: &str, time: Time) -> Result<bool> {
    let revoke = sqlx::query("UPDATE api_keys SET revoked_at = $2 WHERE id = $1");
    Ok(revoke.bind(id).bind(time.0).execute(tx).await?.rows_affected() > 0)
}

/// `filter` has `value` as `$2`.
async fn one(
    tx: &mut AnyConnection,
    tenant: &Tenant,
    filter: &str,
    value: &str,
) -> Result<Option<ApiKey>> {
    let row = sqlx::query_as::<_, Row>(select(&format!("tenant = $1 AND {filter}")));
    Ok(row.bind(&**tenant).bind(value).fetch_optional(tx).await?.map(ApiKey::from))
}

async fn count_active(
    tx: &mut AnyConnection,
    tenant: &Tenant,
    now: Time,
    filter: &str,
) -> Result<i64> {
    let count = AssertSqlSafe(format!("SELECT COUNT(*) FROM api_keys WHERE {ACTIVE} AND {filter}"));
    Ok(sqlx::query_scalar(count).bind(&**tenant).bind(now.0).fetch_one(tx).await?)
}

fn select(filter: &str) -> AssertSqlSafe<String> {
    AssertSqlSafe(format!("SELECT {COLUMNS} FROM api_keys WHERE {filter}"))
}

fn hash(secret: &str) -> String {
    blake3::hash(secret.as_bytes()).to_string()
}

//! The ids and descriptions of a vault's credentials: its grants, and its secrets that have hosts.
//!
//! Each row follows the secret or grant that it describes, however that is set or deleted. Archiving
//! detaches the row first, so that it remains. Every write locks the vault's row.

use berth_api::v1::credential::Kind;
use berth_api::v1::{Credential, GrantDetails, Secret};
use berth_machine::Time;
use prost::Message;
use sqlx::{AnyConnection, AssertSqlSafe};

use super::vaults::{self, at_most};
use super::{CreationCursor, Database, Result, Sealed, StoredGrant, decode, grants, nonzero};
use crate::ids::{self, Tenant};

const MAX_CREDENTIALS: i64 = 1_000;

const SELECT: &str = "SELECT c.id, c.server_url, c.secret_name, s.hosts, s.repository_host, s.updated_at, c.body, c.created_at, c.updated_at, c.archived_at
     FROM credentials c LEFT JOIN secrets s ON s.tenant = c.tenant AND s.vault = c.vault AND s.name = c.secret_name
     WHERE c.tenant = $1 AND c.vault = $2";

#[rustfmt::skip]
type Row = (String, Option<String>, Option<String>, Option<String>, Option<String>, Option<i64>, Option<Vec<u8>>, i64, i64, i64);

/// What a credential holds, encrypted.
pub enum Contents {
    Secret(Sealed),
    Grant(StoredGrant),
}

/// A change to one credential, which is made only if nothing else has changed it since it was read.
pub struct CredentialUpdate {
    pub credential: Credential,
    pub read_update_time: Time,
    pub contents: Option<Contents>,
    /// The version of the tokens that a grant's new ones were made from.
    pub read_version: String,
}

#[derive(PartialEq)]
pub enum CredentialCreation {
    /// Now, or by an earlier request with the same id.
    Created,
    NoVault,
    /// The vault has a secret of this name, or a grant for this server.
    Taken,
}

#[derive(Clone)]
pub struct Credentials {
    pub(super) db: Database,
}

impl Credentials {
    pub async fn create(
        &self,
        tenant: &Tenant,
        credential: Credential,
        contents: Contents,
    ) -> Result<CredentialCreation> {
        let tenant = tenant.clone();
        self.db.write(move |tx| Box::pin(async move {
            let Credential { vault_id, credential_id, .. } = &credential;
            if !vaults::lock(tx, &tenant, vault_id).await? {
                return Ok(CredentialCreation::NoVault);
            }
            if exists(tx, "credentials", "id", [&tenant, vault_id, credential_id]).await? {
                return Ok(CredentialCreation::Created);
            }
            let (column, target) = contents.target();
            let (table, key) = match contents {
                Contents::Secret(_) => ("secrets", "name"),
                Contents::Grant(_) => ("grants", "server_url"),
            };
            if exists(tx, table, key, [&tenant, vault_id, target]).await? {
                return Ok(CredentialCreation::Taken);
            }
            contents.write(tx).await?;
            let name = format!("UPDATE credentials SET id = $4, body = $5 WHERE tenant = $1 AND vault = $2 AND {column} = $3");
            sqlx::query(AssertSqlSafe(name)).bind(&*tenant).bind(vault_id).bind(target)
                .bind(credential_id).bind(body(&credential, None)).execute(tx).await?;
            Ok(CredentialCreation::Created)
        })).await
    }

    /// An active grant has only its URL, since the rest is encrypted with its tokens.
    pub async fn get(&self, tenant: &Tenant, vault: &str, id: &str) -> Result<Option<Credential>> {
        let row = sqlx::query_as(AssertSqlSafe(format!("{SELECT} AND c.id = $3")));
        let row = row.bind(&**tenant).bind(vault).bind(id).fetch_optional(self.db.reader()).await?;
        row.map(|row| from_row(vault, row)).transpose()
    }

    /// Newest first.
    pub async fn list(
        &self,
        tenant: &Tenant,
        vault: &str,
        include_archived: bool,
        after: Option<&CreationCursor>,
        limit: usize,
    ) -> Result<Vec<Credential>> {
        let (time, id) = CreationCursor::bound(after);
        let active = if include_archived { "" } else { "AND c.archived_at = 0" };
        let rows = sqlx::query_as(AssertSqlSafe(format!(
            "{SELECT} {active} AND (c.created_at, c.id) < ($3, $4) ORDER BY c.created_at DESC, c.id DESC LIMIT $5"
        )));
        let rows = rows.bind(&**tenant).bind(vault).bind(time).bind(id).bind(limit as i64);
        rows.fetch_all(self.db.reader())
            .await?
            .into_iter()
            .map(|row| from_row(vault, row))
            .collect()
    }

    /// Returns false, with nothing done, if the credential has changed or its grant is being refreshed.
    pub async fn update(&self, tenant: &Tenant, update: CredentialUpdate) -> Result<bool> {
        let (db, tenant) = (self.db.clone(), tenant.clone());
        self.db.replace(move |tx| Box::pin(async move {
            let CredentialUpdate { credential, read_update_time, contents, read_version } = &update;
            let Credential { vault_id, credential_id, .. } = credential;
            if !vaults::lock(tx, &tenant, vault_id).await? {
                return Ok(false);
            }
            let unchanged = sqlx::query("SELECT 1 FROM credentials WHERE tenant = $1 AND vault = $2 AND id = $3 AND updated_at = $4 AND archived_at = 0");
            let unchanged = unchanged.bind(&*tenant).bind(vault_id).bind(credential_id).bind(read_update_time.0);
            if unchanged.fetch_optional(&mut *tx).await?.is_none() {
                return Ok(false);
            }
            if let Some(Contents::Grant(grant)) = contents
                && !grants::lock_if_idle(&db, tx, &grant.key, read_version).await?
            {
                return Ok(false);
            }
            if let Some(contents) = contents {
                contents.write(tx).await?;
            }
            sqlx::query("UPDATE credentials SET body = $4, updated_at = $5 WHERE tenant = $1 AND vault = $2 AND id = $3")
                .bind(&*tenant).bind(vault_id).bind(credential_id).bind(body(credential, None))
                .bind(Time::from(credential.update_time.unwrap_or_default()).0).execute(tx).await?;
            Ok(true)
        })).await
    }

    /// Keeps this description, and deletes the secret or grant.
    pub async fn archive(&self, tenant: &Tenant, credential: Credential, now: Time) -> Result<()> {
        let tenant = tenant.clone();
        self.db
            .delete(move |tx| {
                Box::pin(async move {
                    vaults::lock_even_if_archived(tx, &tenant, &credential.vault_id).await?;
                    archive(tx, &tenant, &credential, now).await
                })
            })
            .await
    }

    /// Returns whether the credential existed.
    pub async fn delete(&self, tenant: &Tenant, vault: &str, id: &str) -> Result<bool> {
        let (tenant, vault, id) = (tenant.clone(), vault.to_owned(), id.to_owned());
        self.db.delete(move |tx| Box::pin(async move {
            vaults::lock_even_if_archived(tx, &tenant, &vault).await?;
            let target = sqlx::query_as("DELETE FROM credentials WHERE tenant = $1 AND vault = $2 AND id = $3 RETURNING secret_name, server_url");
            match target.bind(&*tenant).bind(&vault).bind(id).fetch_optional(&mut *tx).await? {
                Some(target) => delete_contents(tx, &tenant, &vault, target).await.map(|()| true),
                None => Ok(false),
            }
        })).await
    }
}

impl Contents {
    /// The column of `credentials` that names it, and that column's value.
    fn target(&self) -> (&'static str, &str) {
        match self {
            Self::Secret(secret) => ("secret_name", &secret.label.name),
            Self::Grant(grant) => ("server_url", &grant.key.server_url),
        }
    }

    /// Adds or replaces the secret or grant, and its credential. The caller holds the vault's lock.
    pub(super) async fn write(&self, tx: &mut AnyConnection) -> Result<()> {
        let (tenant, vault, now, is_credential) = match self {
            Self::Secret(secret @ Sealed { label, .. }) => {
                vaults::write_secret(tx, secret).await?;
                (&label.tenant, &label.vault, label.update_time, !label.hosts.is_empty())
            }
            Self::Grant(grant) => {
                grants::write(tx, grant).await?;
                (&grant.key.tenant, &grant.key.vault, grant.create_time, true)
            }
        };
        let (column, target) = self.target();
        if !is_credential {
            sqlx::query(
                "DELETE FROM credentials WHERE tenant = $1 AND vault = $2 AND secret_name = $3",
            )
            .bind(&**tenant)
            .bind(vault)
            .bind(target)
            .execute(tx)
            .await?;
            return Ok(());
        }
        let insert = sqlx::query(AssertSqlSafe(format!(
            "INSERT INTO credentials (tenant, vault, {column}, id, created_at, updated_at) VALUES ($1, $2, $3, $4, $5, $5)
             ON CONFLICT (tenant, vault, {column}) DO UPDATE SET updated_at = $5"
        )));
        let insert = insert.bind(&**tenant).bind(vault).bind(target);
        insert.bind(format!("vcrd_{}", ids::generate())).bind(now.0).execute(&mut *tx).await?;
        let count =
            sqlx::query_scalar("SELECT COUNT(*) FROM credentials WHERE tenant = $1 AND vault = $2");
        let count = count.bind(&**tenant).bind(vault).fetch_one(tx).await?;
        at_most(count, MAX_CREDENTIALS, "credentials in one vault, counting archived ones")
    }
}

/// Does nothing if the credential is gone or already archived.
pub(super) async fn archive(
    tx: &mut AnyConnection,
    tenant: &Tenant,
    credential: &Credential,
    now: Time,
) -> Result<()> {
    let Credential { vault_id, credential_id, kind, .. } = credential;
    let target = sqlx::query_as(
        "SELECT secret_name, server_url FROM credentials WHERE tenant = $1 AND vault = $2 AND id = $3 AND archived_at = 0",
    );
    let target = target.bind(&**tenant).bind(vault_id).bind(credential_id);
    let Some(target) = target.fetch_optional(&mut *tx).await? else { return Ok(()) };
    let detach = sqlx::query(
        "UPDATE credentials SET secret_name = NULL, server_url = NULL, body = $4, updated_at = $5, archived_at = $5
         WHERE tenant = $1 AND vault = $2 AND id = $3",
    );
    let detach = detach.bind(&**tenant).bind(vault_id).bind(credential_id);
    detach.bind(body(credential, kind.clone())).bind(now.0).execute(&mut *tx).await?;
    delete_contents(tx, tenant, vault_id, target).await
}

async fn delete_contents(
    tx: &mut AnyConnection,
    tenant: &Tenant,
    vault: &str,
    target: (Option<String>, Option<String>),
) -> Result<()> {
    let (delete, key) = match target {
        (Some(name), _) => {
            ("DELETE FROM secrets WHERE tenant = $1 AND vault = $2 AND name = $3", name)
        }
        (_, Some(url)) => {
            ("DELETE FROM grants WHERE tenant = $1 AND vault = $2 AND server_url = $3", url)
        }
        (None, None) => return Ok(()),
    };
    sqlx::query(delete).bind(&**tenant).bind(vault).bind(key).execute(tx).await?;
    Ok(())
}

/// `key` is the tenant, the vault and the column's value.
async fn exists(tx: &mut AnyConnection, table: &str, column: &str, key: [&str; 3]) -> Result<bool> {
    let select =
        format!("SELECT 1 FROM {table} WHERE tenant = $1 AND vault = $2 AND {column} = $3");
    let select = key.into_iter().fold(sqlx::query(AssertSqlSafe(select)), |it, part| it.bind(part));
    Ok(select.fetch_optional(tx).await?.is_some())
}

fn body(credential: &Credential, kind: Option<Kind>) -> Vec<u8> {
    let (display_name, labels) = (credential.display_name.clone(), credential.labels.clone());
    Credential { display_name, labels, kind, ..Default::default() }.encode_to_vec()
}

fn from_row(vault: &str, row: Row) -> Result<Credential> {
    let (id, url, name, hosts, repository_host, set_at, body, created_at, updated_at, archived_at) =
        row;
    let stored: Credential = decode(body.unwrap_or_default())?;
    let kind = match (name, url) {
        (Some(name), _) => Some(Kind::Secret(Secret {
            name,
            variable: false,
            update_time: set_at.map(|time| Time(time).into()),
            repository_host: repository_host.unwrap_or_default(),
            hosts: vaults::split(&hosts.unwrap_or_default()),
        })),
        (_, Some(server_url)) => {
            Some(Kind::Grant(GrantDetails { server_url, ..Default::default() }))
        }
        (None, None) => stored.kind,
    };
    Ok(Credential {
        credential_id: id,
        vault_id: vault.into(),
        create_time: Some(Time(created_at).into()),
        update_time: Some(Time(updated_at).into()),
        archive_time: nonzero(archived_at).map(Into::into),
        kind,
        ..stored
    })
}

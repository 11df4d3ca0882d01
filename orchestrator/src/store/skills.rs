//! The skills that tenants have uploaded or promoted.
//!
//! A save adds a version and never changes an existing one. A tenant's skills have a total size
//! limit.

use berth_api::v1::Skill;
use berth_machine::Time;
use berth_machine::features::skills::name_of;
use bytes::Bytes;
use sqlx::{Any, AnyConnection, Executor};

use super::{Database, Error, Result, tenants};
use crate::ids::Tenant;

/// The limit on all versions of all of a tenant's skills together.
const MAX_SKILL_BYTES: i64 = 4 << 30;

/// A version of a skill, checked and ready to be saved.
#[derive(Clone, Debug)]
pub struct NewSkill {
    pub id: String,
    /// Empty keeps the one that the skill has.
    pub display_name: String,
    pub name: String,
    pub description: String,
    pub contents: SkillContents,
    pub tar: Bytes,
    /// A hash of `tar`, which tells whether a version with the same files is already saved.
    pub digest: String,
}

/// What the model is shown when it loads a skill.
#[derive(Clone, Debug)]
pub struct SkillContents {
    pub instructions: String,
    /// The paths of the skill's files.
    pub files: Vec<String>,
}

type Row = (String, i64, String, i64, String, String, i64);

/// Selects [`Row`]s of the tenant `$1`. A skill that an earlier release saves has no details.
macro_rules! select {
    ($rest:literal) => {
        concat!(
            "SELECT name, version, description, updated_at, COALESCE(own_name, ''), COALESCE(display_name, ''), COALESCE(created_at, updated_at)
             FROM skills AS listed LEFT JOIN skill_details AS details ON details.tenant = listed.tenant AND skill_id = name
             WHERE listed.tenant = $1 AND ",
            $rest
        )
    };
}

#[derive(Clone)]
pub struct Skills {
    pub(super) db: Database,
}

impl Skills {
    /// Saves a new version, unless the latest has the same files, which is then returned.
    pub async fn save(&self, tenant: &Tenant, new: NewSkill, now: Time) -> Result<Skill> {
        let tenant = tenant.clone();
        self.db
            .write(move |tx| {
                Box::pin(async move {
                    tenants::lock(tx, &tenant).await?;
                    save(tx, &tenant, &new, now).await
                })
            })
            .await
    }

    /// Version 0 means the latest.
    pub async fn get(&self, tenant: &Tenant, name: &str, version: i32) -> Result<Option<Skill>> {
        find(self.db.reader(), tenant, name, version).await
    }

    /// Returns `None` once the skill is deleted, even if another has since taken its name and
    /// version.
    pub async fn contents(&self, tenant: &Tenant, skill: &Skill) -> Result<Option<SkillContents>> {
        let row: Option<(String, String)> = sqlx::query_as(
            "SELECT instructions, files FROM skills WHERE tenant = $1 AND name = $2 AND version = $3 AND updated_at = $4",
        )
        .bind(&**tenant).bind(&skill.skill_id).bind(i64::from(skill.version)).bind(saved_at(skill))
        .fetch_optional(self.db.reader()).await?;
        Ok(row.map(|(instructions, files)| SkillContents {
            instructions,
            files: files.lines().map(Into::into).collect(),
        }))
    }

    /// Returns `None` in the same cases as [`Self::contents`].
    pub async fn tar(&self, tenant: &Tenant, skill: &Skill) -> Result<Option<Bytes>> {
        let tar: Option<Vec<u8>> = sqlx::query_scalar(
            "SELECT tar FROM skills WHERE tenant = $1 AND name = $2 AND version = $3 AND updated_at = $4",
        )
        .bind(&**tenant).bind(&skill.skill_id).bind(i64::from(skill.version)).bind(saved_at(skill))
        .fetch_optional(self.db.reader()).await?;
        Ok(tar.map(Bytes::from))
    }

    /// Lists the latest version of each skill, sorted by name.
    pub async fn list(&self, tenant: &Tenant, after: &str, limit: usize) -> Result<Vec<Skill>> {
        let rows = sqlx::query_as(
            select!("name > $2 AND version = (SELECT MAX(version) FROM skills WHERE tenant = $1 AND name = listed.name) ORDER BY name LIMIT $3"),
        )
        .bind(&**tenant).bind(after).bind(limit as i64).fetch_all(self.db.reader()).await?;
        Ok(rows.into_iter().map(skill).collect())
    }

    /// Lists the versions below `before`, newest first.
    pub async fn versions(
        &self,
        tenant: &Tenant,
        name: &str,
        before: i32,
        limit: usize,
    ) -> Result<Vec<Skill>> {
        let rows =
            sqlx::query_as(select!("name = $2 AND version < $3 ORDER BY version DESC LIMIT $4"))
                .bind(&**tenant)
                .bind(name)
                .bind(i64::from(before))
                .bind(limit as i64)
                .fetch_all(self.db.reader())
                .await?;
        Ok(rows.into_iter().map(skill).collect())
    }

    /// Deletes one version, unless it is the only one. Returns whether it existed.
    pub async fn delete_version(&self, tenant: &Tenant, name: &str, version: i32) -> Result<bool> {
        let (tenant, name, version) = (tenant.clone(), name.to_owned(), i64::from(version));
        self.db
            .delete(move |tx| {
                Box::pin(async move {
                    tenants::lock(tx, &tenant).await?;
                    let versions: Vec<i64> = sqlx::query_scalar(
                        "SELECT version FROM skills WHERE tenant = $1 AND name = $2 LIMIT 2",
                    )
                    .bind(&*tenant)
                    .bind(&name)
                    .fetch_all(&mut *tx)
                    .await?;
                    if versions == [version] {
                        return Err(Error::OnlySkillVersion);
                    }
                    let delete = sqlx::query(
                        "DELETE FROM skills WHERE tenant = $1 AND name = $2 AND version = $3",
                    );
                    Ok(delete
                        .bind(&*tenant)
                        .bind(name)
                        .bind(version)
                        .execute(tx)
                        .await?
                        .rows_affected()
                        > 0)
                })
            })
            .await
    }

    /// Deletes every version, and returns whether there was one. A version can be large, so each
    /// has its own transaction, oldest first.
    pub async fn delete(&self, tenant: &Tenant, name: &str) -> Result<bool> {
        let mut existed = false;
        loop {
            let tenant = tenant.clone();
            let name = name.to_owned();
            let deleted = self.db.delete_part(move |tx| Box::pin(async move {
                tenants::lock(tx, &tenant).await?;
                let delete = sqlx::query(
                    "DELETE FROM skills WHERE tenant = $1 AND name = $2 AND version = (SELECT MIN(version) FROM skills WHERE tenant = $1 AND name = $2)",
                );
                let deleted = delete.bind(&*tenant).bind(&name).execute(&mut *tx).await?.rows_affected() > 0;
                sqlx::query("DELETE FROM skill_details WHERE tenant = $1 AND skill_id = $2 AND NOT EXISTS (SELECT 1 FROM skills WHERE tenant = $1 AND name = $2)")
                    .bind(&*tenant).bind(name).execute(tx).await?;
                Ok(deleted)
            }));
            if !deleted.await? {
                self.db.scrub().await;
                return Ok(existed);
            }
            existed = true;
        }
    }
}

fn skill(
    (skill_id, version, description, updated_at, name, display_name, created_at): Row,
) -> Skill {
    Skill {
        skill_id,
        version: version as i32,
        description,
        update_time: Some(Time(updated_at).into()),
        name,
        display_name,
        create_time: Some(Time(created_at).into()),
    }
}

fn saved_at(skill: &Skill) -> i64 {
    skill.update_time.map_or(0, |time| Time::from(time).0)
}

pub(super) async fn find(
    db: impl Executor<'_, Database = Any>,
    tenant: &Tenant,
    name: &str,
    version: i32,
) -> Result<Option<Skill>> {
    let row =
        sqlx::query_as(select!("name = $2 AND $3 IN (0, version) ORDER BY version DESC LIMIT 1"));
    Ok(row.bind(&**tenant).bind(name).bind(i64::from(version)).fetch_optional(db).await?.map(skill))
}

/// Returns whether the saved version `skill` has exactly the files of `new`.
pub(super) async fn has_same_files(
    tx: &mut AnyConnection,
    tenant: &Tenant,
    skill: &Skill,
    new: &NewSkill,
) -> Result<bool> {
    let row = sqlx::query("SELECT version FROM skills WHERE tenant = $1 AND name = $2 AND version = $3 AND digest = $4")
        .bind(&**tenant).bind(&skill.skill_id).bind(i64::from(skill.version)).bind(&new.digest);
    Ok(row.fetch_optional(tx).await?.is_some())
}

/// Like [`Skills::save`], in the caller's transaction, which must have locked the tenant.
pub(super) async fn save(
    tx: &mut AnyConnection,
    tenant: &Tenant,
    new: &NewSkill,
    now: Time,
) -> Result<Skill> {
    let mut saved = find(&mut *tx, tenant, &new.id, 0).await?.unwrap_or_else(|| Skill {
        skill_id: new.id.clone(),
        name: if new.name == new.id { String::new() } else { new.name.clone() },
        create_time: Some(now.into()),
        ..Skill::default()
    });
    if name_of(&saved) != new.name {
        return Err(Error::SkillRenamed { new: new.name.clone(), kept: name_of(&saved).into() });
    }
    if !new.display_name.is_empty() {
        saved.display_name = new.display_name.clone();
    }
    let last = save_details(tx, tenant, &saved).await?;
    if has_same_files(tx, tenant, &saved, new).await? {
        return Ok(saved);
    }
    saved.version = last as i32 + 1;
    saved.description = new.description.clone();
    saved.update_time = Some(now.into());
    let version = save_details(tx, tenant, &saved).await?;
    let size = new.tar.len() as i64;
    let used: i64 = sqlx::query_scalar(
        "SELECT CAST(COALESCE(SUM(size), 0) AS BIGINT) FROM skills WHERE tenant = $1",
    )
    .bind(&**tenant)
    .fetch_one(&mut *tx)
    .await?;
    if used + size > MAX_SKILL_BYTES {
        return Err(Error::Quota { limit: MAX_SKILL_BYTES, what: "bytes of skills" });
    }
    sqlx::query(
        "INSERT INTO skills (tenant, name, version, updated_at, digest, size, description, instructions, files, tar)
         VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10)",
    )
    .bind(&**tenant).bind(&new.id).bind(version).bind(now.0).bind(&new.digest).bind(size)
    .bind(&new.description).bind(&new.contents.instructions).bind(new.contents.files.join("\n")).bind(&*new.tar)
    .execute(tx).await?;
    Ok(saved)
}

/// Returns the highest version that the skill has had, counting this one.
async fn save_details(tx: &mut AnyConnection, tenant: &Tenant, skill: &Skill) -> Result<i64> {
    let upsert = sqlx::query_scalar(
        "INSERT INTO skill_details (tenant, skill_id, own_name, display_name, created_at, last_version) VALUES ($1, $2, $3, $4, $5, $6)
         ON CONFLICT (tenant, skill_id) DO UPDATE SET own_name = $3, display_name = $4, created_at = $5,
             last_version = CASE WHEN skill_details.last_version > $6 THEN skill_details.last_version ELSE $6 END
         RETURNING last_version",
    );
    let created_at = skill.create_time.map_or(0, |time| Time::from(time).0);
    Ok(upsert
        .bind(&**tenant)
        .bind(&skill.skill_id)
        .bind(&skill.name)
        .bind(&skill.display_name)
        .bind(created_at)
        .bind(i64::from(skill.version))
        .fetch_one(tx)
        .await?)
}

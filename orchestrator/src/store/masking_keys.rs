//! The keys that tag secret placeholders and encrypt masked calls, one for each generation.
//!
//! The caller encrypts a key with the vault key, if the server has one, before storing it.

use super::{Database, Result};

#[derive(Clone)]
pub struct StoredMaskingKey {
    pub generation: i64,
    pub key_id: String,
    pub sealed: Vec<u8>,
}

#[derive(Clone)]
pub struct MaskingKeys {
    pub(super) db: Database,
}

impl MaskingKeys {
    /// Lists every key, oldest first.
    pub async fn list(&self) -> Result<Vec<StoredMaskingKey>> {
        let select = "SELECT generation, key_id, sealed FROM masking_keys ORDER BY generation";
        let rows: Vec<(i64, String, Vec<u8>)> =
            sqlx::query_as(select).fetch_all(self.db.reader()).await?;
        let key = |(generation, key_id, sealed)| StoredMaskingKey { generation, key_id, sealed };
        Ok(rows.into_iter().map(key).collect())
    }

    /// Does nothing if another replica has added that generation.
    pub async fn add(&self, key: StoredMaskingKey) -> Result<()> {
        let insert = "INSERT INTO masking_keys (generation, key_id, sealed) VALUES ($1, $2, $3)
            ON CONFLICT DO NOTHING";
        self.write_masking_key(insert, key).await
    }

    /// Replaces the stored form of a generation's key.
    pub async fn reseal(&self, key: StoredMaskingKey) -> Result<()> {
        let update = "UPDATE masking_keys SET key_id = $2, sealed = $3 WHERE generation = $1";
        self.write_masking_key(update, key).await
    }

    async fn write_masking_key(&self, sql: &'static str, key: StoredMaskingKey) -> Result<()> {
        self.db
            .write(move |tx| {
                Box::pin(async move {
                    let query = sqlx::query(sql).bind(key.generation).bind(key.key_id);
                    query.bind(key.sealed).execute(tx).await?;
                    Ok(())
                })
            })
            .await
    }
}

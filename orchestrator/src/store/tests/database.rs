//! Tests that a failed write does not affect the others in its group.

use super::*;

/// Writes a row, then runs `sql`.
async fn insert_then(store: &Store, name: &'static str, sql: &'static str) -> Result<()> {
    store
        .database()
        .write(move |tx| {
            Box::pin(async move {
                crate::store::tenants::lock(tx, &name.into()).await?;
                assert_ne!(sql, "panic", "on purpose");
                tx.execute(sql).await?;
                Ok(())
            })
        })
        .await
}

async fn tenant_names(store: &Store) -> Vec<String> {
    store.tenants().list().await.unwrap().into_iter().map(|(name, _)| name.to_string()).collect()
}

pub async fn only_the_job_that_fails_or_panics_is_rolled_back(store: Store) {
    // On SQLite the jobs queue behind this one, and so are committed as one group.
    let blocker = open_transaction(&store, "SELECT 1").await;
    let jobs = [("a", "SELECT 1"), ("b", "SELECT nonsense"), ("c", "panic"), ("d", "SELECT 1")];
    let jobs = join_all(jobs.map(|(name, sql)| insert_then(&store, name, sql)));
    let (results, ()) = tokio::join!(biased; jobs, async { drop(blocker) });
    assert_eq!(Vec::from_iter(results.iter().map(Result::is_ok)), [true, false, false, true]);
    assert_eq!(tenant_names(&store).await, ["a", "d"]);
}

#[tokio::test]
async fn a_full_sqlite_file_acknowledges_only_stored_writes_and_recovers() {
    let folder = tempfile::tempdir().unwrap();
    let store = open(&format!("sqlite://{}/berth.db", folder.path().display())).await;
    let blocker = open_transaction(&store, "SELECT 1").await;
    let overflow =
        "PRAGMA max_page_count = 1; INSERT INTO blobs VALUES ('t', 'h', zeroblob(1000000))";
    let jobs = [("a", "SELECT 1"), ("b", overflow), ("c", "SELECT 1")];
    let written = join_all(jobs.map(|(name, sql)| insert_then(&store, name, sql)));
    let (results, ()) = tokio::join!(biased; written, async { drop(blocker) });
    assert!(
        results[1].as_ref().is_err_and(|error| error.to_string().contains("full")),
        "{results:?}"
    );
    let acknowledged = jobs.iter().zip(&results).filter(|(_, result)| result.is_ok());
    assert_eq!(
        tenant_names(&store).await,
        Vec::from_iter(acknowledged.map(|((name, _), _)| *name))
    );
    insert_then(&store, "d", "SELECT 1").await.unwrap();
}

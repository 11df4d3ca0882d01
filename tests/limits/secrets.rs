//! Tests the limits on vaults and repositories.

use serde_json::{Value, json};

use crate::KIB;
use crate::rows::*;
use crate::stack::Stack;
use crate::tally::Tally;

const QUOTA: &str = "ResourceExhausted QUOTA_EXCEEDED";

#[tokio::test]
async fn vaults_and_repositories_are_limited() {
    let (stack, mut tally) = (Stack::alone().await, Tally::default());
    let api = &stack.api;
    for index in 0..9 {
        api.must("CreateVault", json!({ "vault_id": format!("n{index}") })).await;
    }
    let session = json!({ "repository": { "url": "https://git.test/a" } });
    let rows = [
        most("vault_ids", 8, names),
        most("repository.url", 2_048, |n| padded("https://git.test/", n, "").into()),
        most("repository.ref", 256, text),
        most("repository.path", 256, text),
        most("repository.author", 256, |n| padded("", n, " <a@git.test>").into()),
    ];
    tally.fields(api, "CreateSession", session, rows).await;

    let several = |n| (0..n).map(|n| json!({ "url": format!("https://git.test/{n}") })).collect();
    tally.fields(api, "CreateSession", json!({}), [most("repositories", 16, several)]).await;

    let secret = json!({ "vault_id": "n0", "name": "A", "value": x(8) });
    let rows = [
        most("name", 64, text),
        least("value", 8, text),
        most("value", 16 * KIB, text),
        most("hosts", 16, names),
    ];
    tally.fields(api, "SetSecret", secret, rows).await;

    let fill = async |sizes: Vec<usize>| {
        let vault_id = Value::from(format!("v{}", sizes.iter().sum::<usize>()));
        api.must("CreateVault", json!({ "vault_id": vault_id })).await;
        for (index, size) in sizes.into_iter().enumerate() {
            let secret =
                json!({ "vault_id": vault_id, "name": format!("N{index}"), "value": x(size) });
            api.call("SetSecret", secret).await?;
        }
        Ok::<_, String>(())
    };
    tally.refuses("secrets", 100, &[QUOTA, "100 secrets"], async |n| fill(vec![8; n]).await).await;
    let bytes = async |n| fill([vec![16 * KIB; 7], vec![n - 112 * KIB - 8 * 28]].concat()).await;
    tally.refuses("a vault's bytes", 128 * KIB, &[QUOTA, "131072 bytes"], bytes).await;

    let vaults = async |n| {
        stack.sql(&format!(
            "DELETE FROM vaults;
             WITH RECURSIVE seed(n) AS (SELECT 2 UNION ALL SELECT n + 1 FROM seed WHERE n < {n})
             INSERT INTO vaults (tenant, name, created_at) SELECT 'default', n, 0 FROM seed"
        ));
        api.call("CreateVault", json!({ "vault_id": "last" })).await
    };
    tally.refuses("vaults", 100_000, &[QUOTA, "100000 vaults"], vaults).await;
}

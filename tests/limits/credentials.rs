//! Tests the limits on credentials and API keys.

use serde_json::json;

use crate::client::Client;
use crate::rows::*;
use crate::stack::Stack;
use crate::tally::Tally;
use crate::{DAY, KIB};

const QUOTA: &str = "ResourceExhausted QUOTA_EXCEEDED";

#[tokio::test]
async fn credentials_and_keys_are_limited() {
    let (stack, mut tally) = (Stack::alone().await, Tally::default());
    let api = &stack.api;
    tally
        .fields(api, "CreateVault", json!({ "vault_id": "v" }), [most("display_name", 255, text)])
        .await;
    let grant =
        json!({ "server_url": "https://mcp.test/", "credentials": { "access_token": "a" } });
    let request = json!({ "vault_id": "v", "credential_id": "c", "grant": grant });
    let rows = [
        most("display_name", 255, text),
        most("grant.credentials.scope", 16 * KIB, |n| {
            padded("", 100, " ").repeat(n / 100 + 1)[..n].into()
        }),
    ];
    tally.fields(api, "CreateCredential", request.clone(), rows).await;
    let credentials = async |n| {
        stack.sql(&format!(
            "DELETE FROM credentials; DELETE FROM grants;
             WITH RECURSIVE seed(n) AS (SELECT 2 UNION ALL SELECT n + 1 FROM seed WHERE n < {n})
             INSERT INTO credentials (tenant, vault, id, created_at, updated_at, archived_at)
             SELECT 'default', 'v', n, 1, 1, 1 FROM seed"
        ));
        api.call("CreateCredential", request.clone()).await
    };
    tally.refuses("credentials", 1_000, &[QUOTA, "1000 credentials"], credentials).await;

    let first = api.must("CreateKey", json!({ "role": "KEY_ROLE_ADMIN" })).await;
    let api = &Client::with_key(&stack.berth, first["secret"].as_str().unwrap());
    let rows = [most("note", 256, text), most("ttl", 36_500 * DAY, seconds).stated("36500d")];
    tally.fields(api, "CreateKey", json!({}), rows).await;
    let keys = async |n| {
        stack.sql(&format!(
            "DELETE FROM api_keys WHERE role <> 'admin';
             WITH RECURSIVE seed(n) AS (SELECT 3 UNION ALL SELECT n + 1 FROM seed WHERE n < {n})
             INSERT INTO api_keys (id, hash, tenant, role, note, created_at)
             SELECT n, n, 'default', 'run', '', 1 FROM seed"
        ));
        api.call("CreateKey", json!({})).await
    };
    tally.refuses("keys", 10_000, &[QUOTA, "10000 active API keys"], keys).await;
}

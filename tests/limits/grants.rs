//! Tests the limits on OAuth grants.

use serde_json::json;

use crate::rows::*;
use crate::stack::Stack;
use crate::tally::Tally;
use crate::{DAY, KIB};

const QUOTA: &str = "ResourceExhausted QUOTA_EXCEEDED";

#[tokio::test]
async fn grants_are_limited() {
    let (stack, mut tally) = (Stack::alone().await, Tally::default());
    let api = &stack.api;
    let grant = |vault_id: &str, url: &str| json!({ "vault_id": vault_id, "server_url": url, "credentials": { "access_token": "a" } });
    api.must("CreateVault", json!({ "vault_id": "v" })).await;
    let rows = [
        most("server_url", 2_048, |n| padded("https://mcp.test/", n, "").into()),
        most("scopes", 256, names),
        most("scopes[0]", 256, text),
        most("credentials.access_token", 16 * KIB, text),
        most("credentials.refresh_token", 16 * KIB, text),
        most("credentials.client_secret", 16 * KIB, text),
        most("credentials.expires_in", 3_650 * DAY, seconds).stated("3650d"),
    ];
    let mut request = grant("v", "https://mcp.test/");
    request["scopes"] = json!(["a"]);
    request["credentials"]["token_url"] = "https://login.test/".into();
    request["credentials"]["client_id"] = "c".into();
    tally.fields(api, "SetGrant", request, rows).await;

    let fill = async |url_sizes: Vec<usize>| {
        let vault_id = format!("v{}", url_sizes.iter().sum::<usize>());
        api.must("CreateVault", json!({ "vault_id": vault_id })).await;
        for (index, size) in url_sizes.into_iter().enumerate() {
            let url = padded(&format!("https://mcp.test/{index}"), size, "");
            api.call("SetGrant", grant(&vault_id, &url)).await?;
        }
        Ok::<_, String>(())
    };
    tally.refuses("grants", 100, &[QUOTA, "100 grants"], async |n| fill(vec![32; n]).await).await;
    let bytes = async |n| fill([vec![2_000; 32], vec![n - 64_000]].concat()).await;
    tally.refuses("their URLs' bytes", 64 * KIB, &[QUOTA, "65536 bytes"], bytes).await;
}

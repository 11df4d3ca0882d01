//! Tests the limits that both servers share.

use berth_tests::Launch;
use serde_json::json;
use tempfile::NamedTempFile;

use crate::MIB;
use crate::client::Client;
use crate::rows::{padded, payload};
use crate::tally::Tally;

#[tokio::test]
async fn the_size_of_a_message_to_each_service_is_limited() {
    let (sandbox, berth) =
        tokio::join!(Launch::sandbox().start(), Launch::orchestrator_alone().start());
    let (node, api) = (Client::sandbox(&sandbox), Client::orchestrator(&berth));
    let mut tally = Tally::default();
    for (client, method, field) in [
        (&node, "GetSandbox", "sandbox_id"),
        (&api, "GetSession", "session_id"),
        (&api, "GetAgent", "agent_id"),
        (&api, "GetEnvironment", "environment_id"),
        (&api, "GetVault", "vault_id"),
        (&api, "GetSkill", "skill_id"),
        (&api, "GetProfile", "identity"),
        (&api, "Download", "session_id"),
    ] {
        // If a message is refused for its content, it was within the size limit.
        let read = async |n| {
            let answer = client.call(method, json!({ field: padded("\n", payload(n), "") })).await;
            answer.or_else(|why| why.starts_with("InvalidArgument").then_some(json!({})).ok_or(why))
        };
        let words = ["ResourceExhausted REQUEST_TOO_LARGE", "16 MiB"];
        tally.refuses(method, 16 * MIB, &words, read).await;
    }
}

#[tokio::test]
async fn the_config_file_is_limited() {
    let file = NamedTempFile::new().unwrap();
    let launch = |bytes| {
        std::fs::write(&file, padded("#", bytes, "\n")).unwrap();
        Launch::orchestrator_alone().flag("config", file.path().display())
    };
    assert!(launch(MIB + 1).refusal().await.contains("over 1 MiB"));
    launch(MIB).start().await;
}

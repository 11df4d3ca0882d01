//! Vaults, masking and repositories.

mod masking;
pub mod repositories;
mod traces;
mod vaults;

use berth_api::v1::vault_service_client::VaultServiceClient;
use berth_api::v1::*;
use tonic::Status;

use crate::sessions::{Chat, Stack};

pub const VALUE: &str = "correct-horse-battery";
pub const STARS: &str = "*********************";

/// Creates the vault too, in the tenant of `caller`.
async fn set(
    caller: &Chat,
    vault_id: &str,
    name: &str,
    value: &str,
    variable: bool,
) -> Result<(), Status> {
    let mut client = VaultServiceClient::new(caller.channel());
    client.create_vault(CreateVaultRequest { vault_id: vault_id.into() }).await?;
    let repository_host = if name == "GIT_TOKEN" { "127.0.0.1" } else { "" }.into();
    let (vault_id, name, value) = (vault_id.into(), name.into(), value.into());
    client
        .set_secret(SetSecretRequest { vault_id, name, value, variable, repository_host })
        .await
        .map(drop)
}

async fn create(
    chat: &Chat,
    vault_ids: &[&str],
    repository: Option<Repository>,
) -> Result<(), Status> {
    let (session_id, vault_ids) =
        (chat.id.clone(), vault_ids.iter().map(|id| id.to_string()).collect());
    let request = CreateSessionRequest { session_id, vault_ids, repository, ..Default::default() };
    chat.client().create_session(request).await.map(drop)
}

/// A session whose sandbox has [`VALUE`] as `$TOKEN`.
async fn chat_with_token(stack: &Stack) -> Chat {
    let chat = stack.chat("a");
    set(&chat, "v", "TOKEN", VALUE, true).await.unwrap();
    create(&chat, &["v"], None).await.unwrap();
    chat
}

/// Not in the session's events, the model's requests, a server's log or the database's files.
async fn assert_nowhere(secret: &str, stack: &Stack, chat: &Chat) {
    let mut places =
        vec![format!("{:?}", chat.events().await), stack.berth.logs(), stack.sandbox.logs()];
    places.extend(stack.model.requests().iter().map(|request| request.json.to_string()));
    for name in ["berth.db", "berth.db-wal"] {
        let bytes = std::fs::read(stack.berth.data_dir().join(name)).unwrap();
        places.push(String::from_utf8_lossy(&bytes).into());
    }
    assert_eq!(places.iter().position(|place| place.contains(secret)), None);
}

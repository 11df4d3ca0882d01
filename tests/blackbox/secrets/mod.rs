//! Tests vaults, masking and repositories.

mod bound;
mod exact_calls;
pub mod host;
mod masking;
mod placeholders;
mod provider_keys;
pub mod pushes;
pub mod repositories;
mod traces;
mod vaults;

use base64::prelude::{BASE64_STANDARD, Engine};
use berth_api::v1::vault_service_client::VaultServiceClient;
use berth_api::v1::*;
use berth_tests::model::{Message, Model, Reply};
use serde_json::{Value, json};
use tonic::Status;

use crate::sessions::{Chat, Stack, obey};

pub const VALUE: &str = "correct-horse-battery";
/// How [`VALUE`] appears in live output and in `Exec`.
const STARS: &str = "*********************";

/// Replaces each placeholder with `<LABEL>`, because its tag differs from one database to the next.
pub fn labels(text: &str) -> String {
    berth_machine::features::placeholders::find(text).fold(text.into(), |text: String, it| {
        text.replace(it.text, &format!("<{}>", it.text.split(':').nth(1).unwrap()))
    })
}

/// Random letters and digits, the same for the same seed.
fn random_text(length: usize, seed: u64) -> String {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..length).map(|_| random.alphanumeric()).collect()
}

fn github_token(seed: u64) -> String {
    format!("ghp_{}", random_text(36, seed))
}

pub fn key(seed: u8) -> String {
    BASE64_STANDARD.encode([seed; 32])
}

/// A model that decodes a task made by [`encoded`], then follows it as [`obey`] does. This lets it
/// write a secret that no message may contain.
async fn decoding_model() -> Model {
    Model::start(|request| match (request.messages.last(), decoded(request.last_user_text())) {
        (Some(Message::User(_)), Some((tool, arguments))) => Reply::call(&tool, arguments),
        _ => obey(request),
    })
    .await
}

fn encoded(tool: &str, arguments: Value) -> String {
    BASE64_STANDARD.encode(json!([tool, arguments]).to_string())
}

fn decoded(task: &str) -> Option<(String, Value)> {
    serde_json::from_slice(&BASE64_STANDARD.decode(task).ok()?).ok()
}

/// Sets a secret in the tenant of `caller`, creating the vault too.
pub async fn set(
    caller: &Chat,
    vault_id: &str,
    name: &str,
    value: &str,
    variable: bool,
) -> Result<(), Status> {
    let mut client = VaultServiceClient::new(caller.channel());
    client
        .create_vault(CreateVaultRequest { vault_id: vault_id.into(), ..Default::default() })
        .await?;
    let repository_host = if name == "GIT_TOKEN" { "127.0.0.1" } else { "" }.into();
    let (vault_id, name, value) = (vault_id.into(), name.into(), value.into());
    client
        .set_secret(SetSecretRequest {
            vault_id,
            name,
            value,
            variable,
            repository_host,
            hosts: vec![],
        })
        .await
        .map(drop)
}

pub async fn create(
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

/// Asserts that the text is not in the session's events, the model's requests, a server's log or
/// the database's files.
pub async fn assert_nowhere(secret: &str, stack: &Stack, chat: &Chat) {
    let mut places =
        vec![format!("{:?}", chat.events().await), stack.berth.logs(), stack.sandbox.logs()];
    places.extend(stack.model.requests().iter().map(|request| request.json.to_string()));
    for name in ["berth.db", "berth.db-wal"] {
        let bytes = std::fs::read(stack.berth.data_dir().join(name)).unwrap();
        places.push(String::from_utf8_lossy(&bytes).into());
    }
    assert_eq!(places.iter().position(|place| place.contains(secret)), None);
}

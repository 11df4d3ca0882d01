//! Tests a tenant's own key for a model provider.

use berth_api::v1::vault_service_client::VaultServiceClient;
use berth_api::v1::*;
use berth_tests::model::Model;
use berth_tests::{Launch, Service};
use serde_json::json;
use tonic::Code;

use super::{assert_nowhere, create, set};
use crate::control::HookServer;
use crate::sessions::{Chat, Stack, obey};

const NAME: &str = "provider:anthropic";

/// A session whose vault has `key` for `anthropic`.
async fn chat_with_key(berth: &Service, key: &str) -> Chat {
    let chat = Chat::new(berth, "a");
    set(&chat, "v", NAME, key, false).await.unwrap();
    create(&chat, &["v"], None).await.unwrap();
    chat
}

fn spawn(model: &str) -> String {
    format!("!spawn_agent {}", json!({ "prompt": "Hello there", "model": model }))
}

#[tokio::test]
async fn the_key_goes_to_its_provider_alone_and_with_nothing_of_the_operators() {
    let stack = Stack::with(|launch| {
        launch.flag("log-level", "trace").envs([
            ("ANTHROPIC_API_KEY", ""),
            ("ANTHROPIC_AUTH_TOKEN", "operators-token"),
            ("ANTHROPIC_CUSTOM_HEADERS", "x-gateway: operators"),
            ("OPENAI_API_KEY", ""),
        ])
    })
    .await;
    // The scripted model takes no other key, so each answer shows that this one was sent.
    let chat = chat_with_key(&stack.berth, Model::KEY).await;
    assert!(chat.ask("$ env").await.contains("HOME="));
    assert!(chat.ask(&spawn("anthropic/other")).await.contains("Hello there"));
    assert!(chat.ask(&spawn("openai/other")).await.contains("No key was sent"));
    assert_eq!(super::labels(&chat.ask(Model::KEY).await), "<PROVIDER_KEY>");
    for request in stack.model.requests() {
        assert!(["authorization", "x-gateway"].iter().all(|it| !request.headers.contains_key(*it)));
    }
    assert_nowhere(Model::KEY, &stack, &chat).await;

    let refused = stack.chat("no-vault").run("Hi").await.unwrap();
    assert!(refused.error.contains("the key in ANTHROPIC_AUTH_TOKEN"), "{refused:?}");
}

#[tokio::test]
async fn the_operators_key_never_stands_in_for_a_wrong_or_deleted_one() {
    let model = Model::start(obey).await;
    let berth = Launch::orchestrator_alone().model(&model).start().await;
    let chat = chat_with_key(&berth, "a-wrong-key").await;
    let error = chat.run("Hi").await.unwrap().error;
    assert!(error.contains("[hidden]. Check that the key in the session's vault"), "{error}");

    let request = DeleteSecretRequest { vault_id: "v".into(), name: NAME.into() };
    VaultServiceClient::new(berth.channel()).delete_secret(request).await.unwrap();
    let fork = ForkSessionRequest { session_id: "a".into(), ..Default::default() };
    let fork = chat.client().fork_session(fork).await.unwrap().into_inner().session.unwrap();
    for chat in [&chat, &Chat::new(&berth, &fork.session_id)] {
        let error = chat.run("Hi").await.unwrap().error;
        assert!(error.contains("berth vaults set VAULT provider:anthropic"), "{error}");
    }
    assert!(model.requests().is_empty());

    set(&chat, "v", NAME, Model::KEY, false).await.unwrap();
    assert_eq!(chat.ask("Hi").await, "Hi");
}

#[tokio::test]
async fn the_key_cannot_be_given_another_use() {
    let stack = Stack::start().await;
    let hooks = HookServer::start(|_| None);
    let hook = Hook { token_secret: NAME.into(), ..hooks.at(&[HookPoint::Input]) };
    let agent = Agent { agent_id: "default".into(), hooks: vec![hook], ..Default::default() };
    stack.save_agent(agent).await;
    let chat = chat_with_key(&stack.berth, Model::KEY).await;
    let refusal = chat.run("Hi").await.unwrap_err();
    assert!(refusal.message().contains("goes only to its provider"), "{refusal}");
    assert!(hooks.decided().is_empty());

    let (vault_id, name, value) = ("v".into(), NAME.into(), Model::KEY.into());
    let valid = SetSecretRequest { vault_id, name, value, ..Default::default() };
    for (field, request) in [
        ("variable", SetSecretRequest { variable: true, ..valid.clone() }),
        ("repository_host", SetSecretRequest { repository_host: "a.test".into(), ..valid.clone() }),
        ("name", SetSecretRequest { name: "provider:antropic".into(), ..valid.clone() }),
        ("value", SetSecretRequest { value: "one-line\nx-two: lines".into(), ..valid.clone() }),
    ] {
        let error = VaultServiceClient::new(chat.channel()).set_secret(request).await.unwrap_err();
        assert_eq!(error.code(), Code::InvalidArgument);
        assert!(error.message().starts_with(field), "{error}");
    }
}

//! Tests the vault API, and the keys that encrypt vaults.

use std::os::unix::fs::PermissionsExt;

use berth_api::v1::vault_service_client::VaultServiceClient;
use berth_api::v1::*;
use berth_shared::status::field;
use berth_tests::{Launch, Postgres, reason, run};

use super::{VALUE, chat_with_token, create, key, labels, set};
use crate::sessions::{Chat, Stack};

#[tokio::test]
async fn vaults_are_created_listed_and_deleted_on_both_databases_and_show_no_value() {
    let postgres = Postgres::start().await;
    let on_postgres = Launch::orchestrator_alone().flag("database", postgres.url());
    for launch in [Launch::orchestrator_alone(), on_postgres.flag("vault-key", key(1))] {
        let berth = launch.start().await;
        let (chat, mut client) = (Chat::new(&berth, "a"), VaultServiceClient::new(berth.channel()));
        for (vault, name, variable) in [
            ("b", "X", false),
            ("a", "Y", false),
            ("a", "X", false),
            ("a", "X", true),
            ("c", "Z", false),
        ] {
            set(&chat, vault, name, VALUE, variable).await.unwrap();
        }
        let remove = DeleteSecretRequest { vault_id: "c".into(), name: "Z".into() };
        client.delete_secret(remove.clone()).await.unwrap();
        assert_eq!(reason(client.delete_secret(remove).await), "SECRET_NOT_FOUND");

        let mut list = ListVaultsRequest { page_size: 2, ..Default::default() };
        let first = client.list_vaults(list.clone()).await.unwrap().into_inner();
        list.page_token = first.next_page_token;
        let second = client.list_vaults(list).await.unwrap().into_inner();
        assert_eq!(second.next_page_token, "");
        let vaults = [first.vaults, second.vaults].concat();
        assert!(!format!("{vaults:?}").contains(VALUE));
        let listed = Vec::from_iter(vaults.iter().map(|vault| {
            (
                &*vault.vault_id,
                Vec::from_iter(vault.secrets.iter().map(|it| (&*it.name, it.variable))),
            )
        }));
        assert_eq!(
            listed,
            [("a", vec![("X", true), ("Y", false)]), ("b", vec![("X", false)]), ("c", vec![])]
        );

        client.delete_vault(DeleteVaultRequest { vault_id: "a".into() }).await.unwrap();
        assert_eq!(
            reason(client.get_vault(GetVaultRequest { vault_id: "a".into() }).await),
            "VAULT_NOT_FOUND"
        );
        assert_eq!(reason(create(&chat, &["b", "a"], None).await), "VAULT_NOT_FOUND");
        let again = client
            .create_vault(CreateVaultRequest { vault_id: "a".into(), ..Default::default() })
            .await
            .unwrap();
        assert_eq!(again.into_inner().vault.unwrap().secrets, []);
    }
}

#[tokio::test]
async fn a_bad_secret_is_refused_by_field_and_a_full_vault_by_its_limit() {
    let berth = Launch::orchestrator_alone().start().await;
    let (chat, large) = (Chat::new(&berth, "a"), "x".repeat(16 << 10));
    for (name, value, at_fault) in [
        ("", VALUE, "name"),
        ("1X", VALUE, "name"),
        (VALUE, VALUE, "name"),
        ("X", " short  \n", "value"),
        ("X", "u\0t\0f\x001\x006\0", "value"),
        ("X", &format!("{large}x"), "value"),
    ] {
        let refusal = set(&chat, "v", name, value, false).await.unwrap_err();
        assert_eq!(field(&refusal).unwrap(), at_fault);
        assert!(!refusal.message().contains(VALUE));
    }
    for index in 0..7 {
        set(&chat, "v", &format!("X{index}"), &large, false).await.unwrap();
    }
    assert_eq!(reason(set(&chat, "v", "X7", &large, false).await), "QUOTA_EXCEEDED");
    set(&chat, "v", "SMALL", VALUE, false).await.unwrap();
}

#[tokio::test]
async fn a_vault_is_private_to_its_tenant() {
    let berth = Launch::orchestrator_alone().start().await;
    let [owner, other] = ["one", "two"].map(|tenant| {
        let mut command = berth_tests::isolated(berth_tests::binary("berth"));
        command.args(["keys", "create", "--role", "admin", "--tenant", tenant, "--database"]);
        Chat::new(&berth, "a").with_key(run(command.arg(berth.flag("database").unwrap())).trim())
    });
    set(&owner, "v", "TOKEN", VALUE, true).await.unwrap();
    let mut client = VaultServiceClient::new(other.channel());
    assert_eq!(
        client.list_vaults(ListVaultsRequest::default()).await.unwrap().into_inner().vaults,
        []
    );
    assert_eq!(
        reason(client.delete_vault(DeleteVaultRequest { vault_id: "v".into() }).await),
        "VAULT_NOT_FOUND"
    );
    assert_eq!(reason(create(&other, &["v"], None).await), "VAULT_NOT_FOUND");
    create(&owner, &["v"], None).await.unwrap();
}

#[tokio::test]
async fn postgres_needs_a_key_and_a_bad_one_stops_startup() {
    let postgres = Postgres::start().await;
    let berth = Launch::orchestrator_alone().flag("database", postgres.url()).start().await;
    assert_eq!(reason(set(&Chat::new(&berth, "a"), "v", "X", VALUE, false).await), "NO_VAULT_KEY");
    let refusal = Launch::orchestrator_alone().flag("vault-key", VALUE).refusal().await;
    assert!(refusal.contains("--vault-key") && !refusal.contains(VALUE), "{refusal}");
}

#[tokio::test]
async fn the_key_can_be_changed_and_without_it_a_session_does_nothing() {
    let mut stack = Stack::start().await;
    let chat = chat_with_token(&stack).await;
    let stand_in = chat.ask("$ echo $TOKEN").await;
    assert_eq!(labels(&stand_in), "<TOKEN>");
    let file = stack.berth.data_dir().join("berth.db.vault-key");
    assert_eq!(file.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    let old = std::fs::read_to_string(file).unwrap();

    stack.berth.set_flag("vault-key", key(1));
    stack.berth.restart().await;
    assert_eq!(reason(chat.run("$ echo $TOKEN").await), "SECRET_UNREADABLE");

    for keys in [format!("{},{old}", key(1)), key(1)] {
        stack.berth.set_flag("vault-key", keys);
        stack.berth.restart().await;
    }
    assert_eq!(chat.ask("$ echo $TOKEN").await, stand_in);
}

use berth_api::v1::vault_service_client::VaultServiceClient;
use berth_api::v1::*;
use berth_tests::model::Model;
use berth_tests::{Launch, Postgres};

use super::run_sdk;
use crate::secrets::host::{Host, assert_never_held};
use crate::secrets::{VALUE, key};
use crate::sessions::access::create_key;
use crate::sessions::{Stack, obey};

#[tokio::test]
async fn vaults_and_credentials_are_managed_and_shared_with_grpc_on_both_databases() {
    let postgres = Postgres::start().await;
    let on_postgres = Launch::orchestrator_alone().flag("database", postgres.url());
    for launch in [Launch::orchestrator_alone(), on_postgres.flag("vault-key", key(1))] {
        let mut berth = launch.start().await;
        let mut vaults = VaultServiceClient::new(berth.channel());
        vaults
            .create_vault(CreateVaultRequest { vault_id: "v".into(), ..Default::default() })
            .await
            .unwrap();
        for (name, hosts) in [
            ("UNBOUND", vec!["a.test".into()]),
            ("BOUND", vec!["a.test".into()]),
            ("UNBOUND", vec![]),
        ] {
            let (vault_id, name, value) = ("v".into(), name.into(), VALUE.into());
            let repository_host = "git.test".into();
            let request = SetSecretRequest {
                vault_id,
                name,
                value,
                hosts,
                repository_host,
                ..Default::default()
            };
            vaults.set_secret(request).await.unwrap();
        }
        let credentials =
            Some(GrantCredentials { access_token: VALUE.into(), ..Default::default() });
        let (vault_id, server_url) = ("v".into(), "https://mcp.test/".into());
        vaults
            .set_grant(SetGrantRequest { vault_id, server_url, credentials, ..Default::default() })
            .await
            .unwrap();

        run_sdk(&mut berth, "vaults.management", &[]).await;
        let mut vaults = VaultServiceClient::new(berth.channel());
        let mut get = async || {
            let request = GetVaultRequest { vault_id: "v".into() };
            vaults.get_vault(request).await.unwrap().into_inner().vault.unwrap()
        };
        let Vault { secrets, grants, .. } = get().await;
        assert_eq!((secrets.len(), grants.len()), (2, 0));
        assert_eq!((&*secrets[0].repository_host, &*secrets[0].hosts[0]), ("git.test", "b.test"));
        let mut other = VaultServiceClient::new(berth.channel());
        other.archive_vault(ArchiveVaultRequest { vault_id: "v".into() }).await.unwrap();
        assert_eq!(get().await.secrets, []);
        assert!(!berth.logs().contains("hush-"));
    }
}

#[tokio::test]
async fn validation_masks_what_servers_echo_and_obeys_the_address_guard() {
    let mut berth = Launch::orchestrator_alone().start().await;
    run_sdk(&mut berth, "vaults.echoes", &[]).await;
    let key = create_key(&berth, "default", "admin");
    run_sdk(&mut berth, "vaults.guarded", &[&key]).await;
    assert!(!berth.logs().contains("hush-"));
}

#[tokio::test]
async fn a_session_authenticates_to_a_host_with_a_variable_whose_value_it_never_holds() {
    let host = Host::start().await;
    let mut stack = Stack::of(Model::start(obey).await, host.sandbox_service(), |it| it).await;
    run_sdk(&mut stack.berth, "vaults_in_use.bound_host", &[&host.name(), VALUE]).await;
    let sessions = stack.berth.sessions().list_sessions(ListSessionsRequest::default()).await;
    let session_id = &sessions.unwrap().into_inner().sessions[0].session_id;
    assert_never_held(&stack, &stack.chat(session_id)).await;
}

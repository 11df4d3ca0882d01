//! Tests grants that are set through the API. Every address is a listener that the test started.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use berth_api::v1::vault_service_client::VaultServiceClient;
use berth_shared::status::field;
use berth_tests::{reason, run};
use tokio::net::TcpListener;

use super::*;
use crate::sources::assert_says;

/// A grant whose token has expired by the time that it is used.
fn request(server_url: &str, token_url: &str) -> SetGrantRequest {
    let credentials = GrantCredentials {
        access_token: format!("{ISSUED}access"),
        expires_in: Some(prost_types::Duration { seconds: 0, nanos: 1_000 }),
        refresh_token: format!("{ISSUED}refresh"),
        token_url: token_url.into(),
        client_id: "client".into(),
        ..Default::default()
    };
    let (vault_id, server_url) = ("v".into(), server_url.into());
    SetGrantRequest { vault_id, server_url, scopes: Vec::new(), credentials: Some(credentials) }
}

#[tokio::test]
async fn a_bad_grant_is_refused_by_field_and_a_good_one_goes_with_its_vault() {
    let berth = Launch::orchestrator_alone().start().await;
    let mut vaults = VaultServiceClient::new(berth.channel());
    let good = request("https://mcp.test/", "https://login.test/");
    assert_eq!(reason(vaults.set_grant(good.clone()).await), "VAULT_NOT_FOUND");
    vaults
        .create_vault(CreateVaultRequest { vault_id: "v".into(), ..Default::default() })
        .await
        .unwrap();

    let changed = |change: fn(&mut GrantCredentials)| {
        let mut request = good.clone();
        change(request.credentials.as_mut().unwrap());
        request
    };
    for (at_fault, bad) in [
        ("server_url", request("mcp.test", "https://login.test/")),
        ("server_url", request("http://mcp.test/", "https://login.test/")),
        ("scopes[0]", SetGrantRequest { scopes: vec!["a b".into()], ..good.clone() }),
        ("credentials", SetGrantRequest { credentials: None, ..good.clone() }),
        ("credentials.token_url", request("https://mcp.test/", "http://login.test/")),
        ("credentials.access_token", changed(|it| it.access_token.clear())),
        ("credentials.access_token", changed(|it| it.access_token += "\r\nHost: a")),
        ("credentials.refresh_token", changed(|it| it.refresh_token += "\n")),
        ("credentials.client_id", changed(|it| it.client_id.clear())),
    ] {
        let refusal = vaults.set_grant(bad).await.unwrap_err();
        assert_eq!(field(&refusal).unwrap(), at_fault);
        assert!(!refusal.message().contains(ISSUED), "{refusal}");
    }

    let grant = vaults.set_grant(good).await.unwrap().into_inner().grant.unwrap();
    for expected in [vec![grant], vec![]] {
        let created = vaults
            .create_vault(CreateVaultRequest { vault_id: "v".into(), ..Default::default() })
            .await;
        assert_eq!(created.unwrap().into_inner().vault.unwrap().grants, expected);
        vaults.delete_vault(DeleteVaultRequest { vault_id: "v".into() }).await.unwrap();
    }
}

#[tokio::test]
async fn once_a_key_exists_a_token_endpoint_may_be_private_only_in_an_allowed_range() {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (port, connections) =
        (listener.local_addr().unwrap().port(), Arc::new(AtomicUsize::new(0)));
    let counter = connections.clone();
    tokio::spawn(async move {
        while let Ok(_connection) = listener.accept().await {
            counter.fetch_add(1, Ordering::SeqCst);
        }
    });
    let model = Model::start(obey).await;
    let mut berth = Launch::orchestrator_alone().model(&model).start().await;
    let mut vaults = VaultServiceClient::new(berth.channel());
    vaults
        .create_vault(CreateVaultRequest { vault_id: "v".into(), ..Default::default() })
        .await
        .unwrap();
    let mut chats = Vec::new();
    for (id, host) in [("a", "127.0.0.1"), ("b", "localhost")] {
        let url = format!("http://127.0.0.1:{port}/{id}");
        vaults.set_grant(request(&url, &format!("http://{host}:{port}/token"))).await.unwrap();
        use_server(&berth, &url).await;
        chats.push(session(&berth, id, &["v"]).await);
    }
    let database = berth.flag("database").unwrap();
    let key = run(berth.sibling().args(["keys", "create", "--role=admin", "--database", database]));
    let chats = Vec::from_iter(chats.into_iter().map(|chat| chat.with_key(&key)));
    for chat in &chats {
        assert_says(&listing_error(chat).await, &["could not be refreshed", "private"]);
    }
    assert_eq!(connections.load(Ordering::SeqCst), 0);

    berth.set_flag("allow-private-range", "127.0.0.1/32");
    berth.restart().await;
    assert_says(&listing_error(&chats[0]).await, &["request to the token endpoint failed"]);
    assert_eq!(connections.load(Ordering::SeqCst), 1);
}

//! Tests API keys that are managed over the API, and keys that expire.

use std::process::Command;
use std::time::{Duration, SystemTime};

use berth_api::v1::create_key_request::Expiration;
use berth_api::v1::key_service_client::KeyServiceClient;
use berth_api::v1::*;
use berth_shared::client::Channel;
use berth_shared::status::field;
use berth_tests::{Launch, Postgres, Service, eventually, isolated, reason, run, tool};
use futures::future::join_all;
use tonic::Status;

use super::Chat;
use super::access::{create_key, operate};

#[derive(Clone)]
struct Keys(KeyServiceClient<Channel>);

impl Keys {
    fn of(berth: &Service, secret: &str) -> Self {
        Self(KeyServiceClient::new(Chat::new(berth, "a").with_key(secret).channel()))
    }

    async fn create(&self, request: CreateKeyRequest) -> Result<(Key, String), Status> {
        let created = self.0.clone().create_key(request).await?.into_inner();
        Ok((created.key.unwrap(), created.secret))
    }

    async fn revoke(&self, key_id: &str) -> Result<Key, Status> {
        let request = RevokeKeyRequest { key_id: key_id.into() };
        Ok(self.0.clone().revoke_key(request).await?.into_inner().key.unwrap())
    }

    async fn list(&self) -> Result<Vec<Key>, Status> {
        let (mut all, mut page_token) = (Vec::new(), String::new());
        loop {
            let request = ListKeysRequest { page_size: 2, page_token };
            let page = self.0.clone().list_keys(request).await?.into_inner();
            all.extend(page.keys);
            page_token = page.next_page_token;
            if page_token.is_empty() {
                return Ok(all);
            }
        }
    }
}

fn request(role: KeyRole, seconds: Option<i64>) -> CreateKeyRequest {
    let ttl = |seconds| Expiration::Ttl(prost_types::Duration { seconds, nanos: 0 });
    CreateKeyRequest { role: role.into(), expiration: seconds.map(ttl), ..Default::default() }
}

#[tokio::test]
async fn an_admin_manages_its_tenants_keys_and_cannot_lock_it_out() {
    let postgres = Postgres::start().await;
    let on_postgres = Launch::orchestrator_alone().flag("database", postgres.url());
    for launch in [Launch::orchestrator_alone(), on_postgres] {
        let mut berth = launch.start().await;
        let anyone = Keys::of(&berth, "made-up");
        for first in [request(KeyRole::Run, None), request(KeyRole::Admin, Some(3_600))] {
            assert_eq!(reason(anyone.create(first).await), "FIRST_KEY_NOT_ADMIN");
        }
        let firsts = join_all((0..4).map(|_| anyone.create(request(KeyRole::Admin, None)))).await;
        let [(first, secret)] = Vec::from_iter(firsts.into_iter().flatten()).try_into().unwrap();
        assert_eq!(reason(anyone.list().await), "API_KEY_REQUIRED");
        let admin = Keys::of(&berth, &secret);

        let once =
            CreateKeyRequest { request_id: "r".into(), ..request(KeyRole::Admin, Some(3_600)) };
        let tries = join_all((0..4).map(|_| admin.create(once.clone()))).await;
        let mut tries = Vec::from_iter(tries.into_iter().map(Result::unwrap));
        assert!(tries.iter().all(|(key, _)| *key == tries[0].0));
        tries.retain(|(_, secret)| !secret.is_empty());
        let [(short, short_secret)] = tries.try_into().unwrap();
        assert_eq!(short.creator_key_id, first.key_id);
        berth.restart().await;
        let admin = Keys::of(&berth, &secret);
        assert_eq!(admin.create(once.clone()).await.unwrap(), (short.clone(), String::new()));
        let other = CreateKeyRequest { expiration: None, ..once };
        assert_eq!(reason(admin.create(other).await), "REQUEST_ID_REUSED");

        let temporary = Keys::of(&berth, &short_secret);
        for longer in [None, Some(3_601)] {
            let refused = temporary.create(request(KeyRole::Read, longer)).await;
            assert_eq!(reason(refused), "KEY_OUTLIVES_CREATOR");
        }
        let (runner, runner_secret) =
            temporary.create(request(KeyRole::Unspecified, Some(600))).await.unwrap();
        assert_eq!(runner.role(), KeyRole::Run);
        assert_eq!(reason(Keys::of(&berth, &runner_secret).list().await), "ROLE_TOO_LOW");

        let stranger = Keys::of(&berth, &create_key(&berth, "other", "admin"));
        assert_eq!(reason(stranger.revoke(&runner.key_id).await), "KEY_NOT_FOUND");
        assert_eq!(admin.list().await.unwrap(), [first.clone(), short.clone(), runner]);
        let pasted = admin.revoke(&runner_secret).await.unwrap_err();
        assert!(field(&pasted).is_some() && !pasted.message().contains(&runner_secret));

        assert_eq!(reason(temporary.revoke(&first.key_id).await), "LAST_ADMIN_KEY");
        let revoked = admin.revoke(&short.key_id).await.unwrap();
        assert!(revoked.revoke_time.is_some());
        assert_eq!(admin.revoke(&short.key_id).await.unwrap(), revoked);
        assert_eq!(reason(temporary.list().await), "API_KEY_REQUIRED");

        let (second, second_secret) = admin.create(request(KeyRole::Admin, None)).await.unwrap();
        let rival = Keys::of(&berth, &second_secret);
        let (one, other) = tokio::join!(admin.revoke(&second.key_id), rival.revoke(&first.key_id));
        assert!(one.is_ok() != other.is_ok(), "{one:?} {other:?}");
        assert!(!berth.logs().contains(&secret));
    }
}

#[tokio::test]
async fn a_key_that_expires_loses_its_streams_and_is_unknown_to_an_older_replica() {
    let berth = Launch::orchestrator_alone().start().await;
    let secret = create_key(&berth, "default", "admin");
    let (admin, chat) =
        (Keys::of(&berth, &secret), Chat::new(&berth, "a").with_key(&secret).create().await);
    let past = Some(Expiration::ExpireTime((SystemTime::now() - Duration::from_secs(1)).into()));
    let refused = admin.create(CreateKeyRequest { expiration: past, ..Default::default() }).await;
    assert_eq!(field(&refused.unwrap_err()).unwrap(), "expire_time");

    // On a slow machine a key may expire before its stream opens.
    let (chat, mut stream) = eventually("a stream to open", async || {
        let (_, secret) = admin.create(request(KeyRole::Read, Some(2))).await.unwrap();
        let chat = Chat::new(&berth, &chat.id).with_key(&secret);
        let request = StreamEventsRequest { session_id: chat.id.clone(), ..Default::default() };
        let stream = chat.client().stream_events(request).await.ok()?;
        Some((chat, stream.into_inner()))
    })
    .await;
    let end = loop {
        match stream.message().await {
            Ok(update) => assert!(update.is_some()),
            Err(status) => break status,
        }
    };
    assert!(end.message().contains("expired"), "{end}");
    assert_eq!(reason(chat.try_get().await), "API_KEY_REQUIRED");
    assert!(operate(&berth, "keys list").contains("expired"));

    // Older replicas look a key up by a bare hash.
    let count = "import sqlite3, sys; print(*sqlite3.connect(sys.argv[1]).execute(
        'SELECT COUNT(*) FROM api_keys WHERE LENGTH(hash) = 64').fetchone())";
    let database = berth.data_dir().join("berth.db");
    assert_eq!(run(isolated(tool("python3")).args(["-c", count]).arg(database)), "1");
}

#[tokio::test]
async fn the_command_works_through_a_server_or_on_the_database() {
    let berth = Launch::orchestrator_alone().start().await;
    let (home, url) = (tempfile::tempdir().unwrap(), berth.url());
    let keys = |line: &str, key: &str| -> Command {
        let mut command = berth.sibling();
        command
            .arg("keys")
            .args(line.split(' '))
            .env("HOME", home.path())
            .env_remove("XDG_DATA_HOME");
        command.env("BERTH_SERVER", &url).env("BERTH_API_KEY", key);
        command
    };
    let error = |mut command: Command| {
        let output = command.output().unwrap();
        assert!(!output.status.success());
        String::from_utf8(output.stderr).unwrap()
    };
    let admin = run(&mut keys(&format!("create --role admin --server {url}"), ""));
    let guest = run(&mut keys("create --expires 2100-01-02T03:04:05Z --note guest", &admin));
    run(&mut keys(&format!("revoke {}", guest.split('_').nth(1).unwrap()), &admin));
    let listed = run(&mut keys("list", &admin));
    assert!(listed.contains("revoked  2100-01-02T03:04:05Z  guest"), "{listed}");
    assert_eq!(listed, operate(&berth, "keys list"));
    assert_eq!(std::fs::read_dir(home.path()).unwrap().count(), 0);

    let database = berth.flag("database").unwrap();
    let theirs = run(&mut keys(
        &format!("create --tenant t --role admin --expires 1h --database {database}"),
        "",
    ));
    assert!(error(keys("create", &theirs)).contains("must expire by then"));
    assert!(error(keys("create --tenant t", &admin)).contains("--tenant needs the database"));
    assert!(error(keys("create --expires 2001-01-01T00:00:00Z", &admin)).contains("in the future"));
    assert!(
        error(keys(&format!("list --server {url} --database {database}"), "")).contains("either")
    );
}

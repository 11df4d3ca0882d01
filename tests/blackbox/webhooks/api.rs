//! Tests subscriptions, their secrets and the address guard.

use berth_api::v1::*;
use berth_tests::{Launch, reason};

use super::receiver::{Receiver, verify};
use super::{CREATED, Subscriber};
use crate::managed::run_sdk;
use crate::sessions::{Chat, create_key};

#[tokio::test]
async fn a_repeat_returns_the_same_secret_and_a_mistake_is_named() {
    let mut berth = Launch::orchestrator_alone().start().await;
    let (receiver, hook) = (Receiver::answering(200).await, Subscriber::new(&berth, "w"));
    for (url, event_types, words) in [
        (&*receiver.url, &[][..], "event_types: is empty; choose from session.created"),
        (&receiver.url, &[CREATED, "session.idled"], "[1]: Berth never sends \"session.idled\""),
        (&receiver.url.replace("http", "ftp"), &[CREATED], "url: is \"ftp:"),
        (&receiver.url.replace("//", "//token@"), &[CREATED], "url: has a user or password"),
        (&format!("{}\0", receiver.url), &[CREATED], "url: has a line break or another control"),
    ] {
        let refusal = hook.create(url, event_types).await.unwrap_err();
        assert!(refusal.message().contains(words), "{refusal}");
    }

    let request =
        CreateWebhookRequest { request_id: "r".into(), ..hook.request(&receiver.url, &[CREATED]) };
    let created = hook.client().create_webhook(request.clone()).await.unwrap().into_inner();
    assert_eq!(hook.client().create_webhook(request.clone()).await.unwrap().into_inner(), created);
    let changed = CreateWebhookRequest { url: format!("{}/2", receiver.url), ..request };
    assert_eq!(reason(hook.client().create_webhook(changed).await), "REQUEST_ID_REUSED");
    assert_eq!(reason(hook.create(&receiver.url, &[CREATED]).await), "WEBHOOK_EXISTS");
    assert_eq!(reason(hook.resend("whe_0").await), "DELIVERY_NOT_FOUND");

    Chat::new(&berth, "a").create().await;
    assert_eq!(hook.delivered().await.len(), 1);
    hook.client().delete_webhook(DeleteWebhookRequest { webhook_id: "w".into() }).await.unwrap();
    assert_eq!(reason(hook.update(Default::default()).await), "WEBHOOK_NOT_FOUND");
    assert_ne!(hook.create(&receiver.url, &[CREATED]).await.unwrap(), created.secret);
    assert_eq!(hook.deliveries().await, []);
    run_sdk(&mut berth, "webhooks.organization", &[]).await;
}

#[tokio::test]
async fn both_secrets_sign_during_an_overlap_and_neither_is_stored_in_the_clear() {
    let mut berth = Launch::orchestrator_alone().start().await;
    let (receiver, hook) = (Receiver::answering(204).await, Subscriber::new(&berth, "w"));
    let rotate = async |request_id: &str, overlap| {
        let (webhook_id, request_id) = ("w".into(), request_id.into());
        let request = RotateWebhookSecretRequest { webhook_id, overlap, request_id };
        hook.client().rotate_webhook_secret(request).await.unwrap().into_inner()
    };
    let first = hook.create(&receiver.url, &[CREATED]).await.unwrap();
    let second = rotate("a", None).await;
    assert_eq!(rotate("a", None).await, second);
    assert!(second.webhook.unwrap().previous_secret_expire_time.is_some());
    Chat::new(&berth, "a").create().await;
    verify(&mut berth, &receiver.until(1).await, &[&first, &second.secret], &[]).await;

    let third = rotate("b", Some(Default::default())).await.secret;
    hook.resend(receiver.posts()[0].id()).await.unwrap();
    let posts = receiver.until(2).await;
    assert_eq!(posts[0].body, posts[1].body);
    verify(&mut berth, &posts[1..], &[&third], &[&first, &second.secret]).await;

    let mut stored = berth.logs();
    for file in ["berth.db", "berth.db-wal"] {
        stored += &String::from_utf8_lossy(&std::fs::read(berth.data_dir().join(file)).unwrap());
    }
    assert!(stored.contains(&receiver.url));
    for secret in [first, second.secret, third] {
        assert!(!stored.contains(secret.strip_prefix("whsec_").unwrap()));
    }
}

#[tokio::test]
async fn once_a_key_exists_a_private_address_needs_an_allowed_range() {
    let mut berth = Launch::orchestrator_alone().start().await;
    let receiver = Receiver::answering(200).await;
    let hosts = [("literal", "127.0.0.1"), ("named", "localhost"), ("short", "127.1")];
    let urls = hosts.map(|(id, host)| (id, receiver.url.replace("127.0.0.1", host)));
    for (id, url) in &urls {
        Subscriber::new(&berth, id).create(url, &[CREATED]).await.unwrap();
    }
    let key = create_key(&berth, "default", "admin");
    let stranger = create_key(&berth, "other", "admin");
    Chat::new(&berth, "theirs").with_key(&stranger).create().await;
    Chat::new(&berth, "ours").with_key(&key).create().await;
    for (id, url) in &urls {
        let hook = Subscriber::with_key(&berth, id, &key);
        assert!(hook.error().await.contains("private addresses"), "{id}");
        let moved = UpdateWebhookRequest { url: Some(url.clone()), ..Default::default() };
        assert!(hook.update(moved).await.unwrap_err().message().contains("private addresses"));
        let refusal = Subscriber::with_key(&berth, "new", &key).create(url, &[CREATED]).await;
        assert!(refusal.unwrap_err().message().contains("private addresses"));
    }
    assert!(receiver.posts().is_empty());

    berth.set_flag("allow-private-range", "127.0.0.1/32");
    berth.restart().await;
    for (id, _) in &urls {
        assert_eq!(Subscriber::with_key(&berth, id, &key).delivered().await.len(), 1);
    }
    assert!(receiver.posts().iter().all(|post| post.data()["session_id"] == "ours"));
}

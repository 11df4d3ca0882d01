//! Tests retries, crashes, replicas, and receivers that misbehave.

use std::collections::BTreeSet;

use berth_api::v1::*;
use berth_tests::{Launch, Postgres, eventually};
use futures::future::join_all;

use super::receiver::{Receiver, SILENCE, verify};
use super::{CREATED, Subscriber};
use crate::sessions::Chat;

#[tokio::test]
async fn a_failed_delivery_is_retried_with_one_id_across_a_crash_and_no_redirect_is_followed() {
    let mut berth = Launch::orchestrator_alone().start().await;
    let elsewhere = Receiver::answering(200).await;
    let receiver = Receiver::pointing_to(307, &elsewhere.url).await;
    let hook = Subscriber::new(&berth, "w");
    hook.create(&receiver.url, &[CREATED]).await.unwrap();
    Chat::new(&berth, "a").create().await;
    assert!(hook.error().await.contains("307 Temporary Redirect, and redirects are not followed"));
    receiver.answer(503);
    hook.until("a 503", |it| it.last_error == "the receiver answered 503 Service Unavailable")
        .await;

    berth.kill();
    receiver.answer(200);
    berth.restart().await;
    let [delivery] = &hook.delivered().await[..] else { panic!() };
    assert!(delivery.attempts >= 3 && delivery.last_error.is_empty(), "{delivery:?}");
    for post in receiver.posts() {
        assert_eq!((post.id(), &post.body), (&*delivery.delivery_id, &delivery.body));
    }
    assert!(elsewhere.posts().is_empty());
    assert!(
        berth.metrics().await.contains("berth_webhook_attempts_total{outcome=\"delivered\"} 1")
    );
}

/// The replicas have no vault key.
#[tokio::test]
async fn replicas_send_a_delivery_once_and_take_over_from_one_that_dies_in_an_attempt() {
    let postgres = Postgres::start().await;
    let launch = || {
        Launch::orchestrator_alone()
            .flag("database", postgres.url())
            .flag("sweep-interval", "200ms")
    };
    let (mut first, receiver) = (launch().start().await, Receiver::answering(SILENCE).await);
    let secret = Subscriber::new(&first, "w").create(&receiver.url, &[CREATED]).await.unwrap();
    Chat::new(&first, "interrupted").create().await;
    receiver.until(1).await;
    first.kill();
    receiver.answer(200);

    let mut replicas = [launch().start().await, launch().start().await];
    let chats = (0..60).map(|n| Chat::new(&replicas[n % 2], &format!("s{n}")).create());
    join_all(chats).await;
    let hook = Subscriber::new(&replicas[0], "w");
    let attempts = Vec::from_iter(hook.delivered().await.iter().map(|it| it.attempts));
    assert_eq!(attempts, [&[2][..], &[1; 60]].concat());
    let posts = receiver.posts();
    let ids = BTreeSet::from_iter(posts.iter().map(|post| post.id()));
    assert_eq!((posts.len(), ids.len()), (62, 61));
    verify(&mut replicas[0], &posts, &[&secret], &[]).await;

    // As if days had passed.
    hook.update(UpdateWebhookRequest { paused: Some(true), ..Default::default() }).await.unwrap();
    Chat::new(&replicas[1], "held").create().await;
    postgres.query("UPDATE webhook_deliveries SET expires_at = 1");
    let failed = hook.until("the expiry", |it| it.state() == WebhookDeliveryState::Failed).await;
    let [failed] = &failed[..] else { panic!("{failed:?}") };
    assert_eq!((failed.attempts, &*failed.last_error), (0, "it was not sent within a day"));
    hook.resend(&failed.delivery_id).await.unwrap();
    hook.update(UpdateWebhookRequest { paused: Some(false), ..Default::default() }).await.unwrap();
    assert_eq!(receiver.until(63).await[62].data()["session_id"], "held");
}

#[tokio::test]
async fn a_receiver_that_never_answers_holds_up_no_other() {
    let berth = Launch::orchestrator_alone().start().await;
    let (silent, healthy) = (Receiver::answering(SILENCE).await, Receiver::answering(200).await);
    let stuck = Vec::from_iter((0..10).map(|n| Subscriber::new(&berth, &format!("stuck-{n}"))));
    for hook in &stuck {
        hook.create(&silent.url, &[CREATED]).await.unwrap();
    }
    Subscriber::new(&berth, "well").create(&healthy.url, &[CREATED]).await.unwrap();
    for n in 0..40 {
        Chat::new(&berth, &format!("s{n}")).create().await;
    }
    healthy.until(40).await;
    // In a shared queue, the newest of these would have had their turn too.
    for hook in &stuck {
        assert_eq!(hook.deliveries().await[39].attempts, 0);
    }
    let error = eventually("a timeout", async || {
        Some(stuck[0].deliveries().await.remove(0).last_error).filter(|error| !error.is_empty())
    });
    assert_eq!(error.await, "the receiver did not answer within 15s");
}

//! Tests `berth webhooks`.

use berth_tests::model::{Model, Reply};
use serde_json::json;

use super::User;
use crate::webhooks::Subscriber;
use crate::webhooks::receiver::{Receiver, verify};

#[tokio::test]
async fn a_webhook_is_created_paused_moved_rotated_and_deleted() {
    let model = Model::start(|_| Reply::text("Done.")).await;
    let mut user = User::without_sandbox(&model).await;
    let (old, new) = (Receiver::answering(200).await, Receiver::answering(200).await);
    let create = format!("webhooks create ci {} --event", old.url);
    user.berth(&format!("{create} turn.ended")).await.exited(1).said("never sends \"turn.ended\"");
    let first = user.ok(&format!("{create} session.status_idled,session.requires_action")).await;
    assert!(first.starts_with("whsec_") && first.lines().count() == 1, "{first}");

    assert_eq!(user.ok("webhooks pause ci").await, "paused ci\n");
    user.ok("run Hi").await;
    let listed = user.ok("webhooks list").await;
    let row = listed.lines().nth(1).unwrap().split_whitespace();
    assert_eq!(Vec::from_iter(row.take(4)), ["ci", "paused", "1", &old.url]);
    assert_eq!(user.json("webhooks deliveries ci --state delivered --json").await, json!([]));

    user.berth("webhooks update ci").await.exited(2);
    user.ok(&format!("webhooks update ci --url {} --description Builds", new.url)).await;
    let second = user.ok("webhooks rotate ci --overlap 0s").await;
    let shown = user.json("webhooks show ci").await;
    assert_eq!(shown["event_types"], json!(["session.status_idled", "session.requires_action"]));
    assert_eq!((&shown["description"], &shown["paused"]), (&json!("Builds"), &json!(true)));
    user.ok("webhooks resume ci").await;
    let id = Subscriber::new(&user.server, "ci").delivered().await.remove(0).delivery_id;
    let listed = user.ok("webhooks deliveries ci").await;
    assert!(listed.contains(&id) && listed.contains("delivered"), "{listed}");

    assert_eq!(user.ok(&format!("webhooks resend ci {id}")).await, format!("queued {id}\n"));
    verify(&mut user.server, &new.until(2).await, &[&second], &[&first]).await;
    assert!(old.posts().is_empty());
    user.ok("webhooks delete ci").await;
    user.berth("webhooks show ci").await.exited(1).said("there is no webhook \"ci\"");
}

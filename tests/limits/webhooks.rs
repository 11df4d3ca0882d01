//! Tests the limits on webhooks. Each is paused or gets no event, so nothing is sent.

use berth_tests::{Launch, Port, eventually};
use serde_json::json;

use crate::rows::*;
use crate::stack::Stack;
use crate::tally::Tally;
use crate::{DAY, KIB};

#[tokio::test]
async fn webhooks_are_limited() {
    let (stack, mut tally) = (Stack::alone().await, Tally::default());
    let (api, port) = (&stack.api, Port::reserve());
    let url = format!("http://{}/", port.address());
    let webhook =
        |id: &str| json!({ "webhook_id": id, "url": url, "event_types": ["session.created"] });
    api.must("CreateWebhook", webhook("w")).await;
    let long = |bytes| padded(&url, bytes, "").into();
    let rows = [
        Row::new("url", 2 * KIB, long(2 * KIB), long(2 * KIB + 1)),
        most("description", KIB, text),
    ];
    tally.fields(api, "UpdateWebhook", json!({ "webhook_id": "w" }), rows).await;
    let rows = [most("overlap", 7 * DAY, seconds).stated("7d")];
    tally.fields(api, "RotateWebhookSecret", json!({ "webhook_id": "w" }), rows).await;

    for index in 2..=32 {
        api.must("CreateWebhook", webhook(&format!("w{index}"))).await;
    }
    let refusal = api.call("CreateWebhook", webhook("w33")).await.unwrap_err();
    assert!(refusal.contains("QUOTA_EXCEEDED") && refusal.contains("32 webhooks"), "{refusal}");
}

#[tokio::test]
async fn a_webhook_keeps_its_newest_deliveries() {
    let stack = Stack::of(Launch::orchestrator_alone().flag("sweep-interval", "200ms")).await;
    let (api, port) = (&stack.api, Port::reserve());
    let url = format!("http://{}/", port.address());
    let webhook = json!({ "webhook_id": "w", "url": url, "event_types": ["session.created"] });
    api.must("CreateWebhook", webhook).await;
    api.must("UpdateWebhook", json!({ "webhook_id": "w", "paused": true })).await;
    // More than one batch too many are pending, and one too many is delivered.
    stack.sql(
        "WITH RECURSIVE n (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 200602)
         INSERT INTO webhook_deliveries (webhook, id, event_type, body, state, created_at, due_at, expires_at)
         SELECT id, printf('d%06d', i), '', '', 1 + (i > 100601), 1, 1, 1 << 62 FROM n CROSS JOIN webhooks",
    );
    let metric = "berth_webhook_failures_total{reason=\"backlog\"} 601";
    eventually("the sweep", async || stack.berth.metrics().await.contains(metric).then_some(()))
        .await;
    let webhook = api.must("GetWebhook", json!({ "webhook_id": "w" })).await;
    assert_eq!(webhook["webhook"]["pending_deliveries"].to_string().trim_matches('"'), "100000");
    let failed = json!({ "webhook_id": "w", "state": 3, "page_size": 1 });
    let newest = api.must("ListWebhookDeliveries", failed).await["deliveries"][0].take();
    assert_eq!(newest["delivery_id"], "d000601");
    assert_eq!(newest["last_error"], "over 100000 deliveries were pending");
    let resend =
        |id| api.call("ResendWebhookDelivery", json!({ "webhook_id": "w", "delivery_id": id }));
    assert!(resend("d100602").await.unwrap_err().contains("DELIVERY_NOT_FOUND"));
    resend("d100603").await.unwrap();
}

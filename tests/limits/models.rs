//! Tests the limits on what a model may send and be sent.

use berth_provider::image;
use berth_tests::model::{Message, Reply};
use serde_json::json;

use crate::MIB;
use crate::rows::*;
use crate::stack::Stack;
use crate::tally::Tally;

#[tokio::test]
async fn replies_are_limited() {
    let (stack, mut tally) = (Stack::alone().await, Tally::default());
    let text = async |n| stack.turn([Reply::text(x(n))]).await;
    tally.refuses("a reply", 2 * MIB, &["MODEL_ERROR", "2 MiB"], text).await;

    let blocks = async |n| {
        let block = json!({ "type": "text", "text": "" });
        let start =
            |n| json!({ "type": "content_block_start", "index": n, "content_block": block });
        let empty = (1..n).map(start).fold(Reply::empty(), Reply::and_event);
        stack.turn([empty.and_text("Done.")]).await
    };
    tally.refuses("blocks", 4_096, &["MODEL_ERROR", "4096 blocks"], blocks).await;

    let event = async |n: usize| {
        let ping = json!({ "type": "ping", "x": x(n - r#"data: {"type":"ping","x":""}"#.len()) });
        stack.turn([Reply::empty().and_event(ping).and_text("Done.")]).await
    };
    tally.refuses("an event", 16 * MIB, &["MODEL_ERROR", "16 MiB"], event).await;

    let quoted = async |n| stack.turn([Reply::error(400, x(n))]).await.unwrap_err().contains(&x(n));
    tally.cuts("an error", 600, quoted).await;
}

#[tokio::test]
async fn images_are_limited() {
    let (stack, mut tally) = (Stack::alone().await, Tally::default());
    let check = |data: &[u8]| image::check(data).map_err(|error| error.to_string());
    tally.refuses("an image", 3 * MIB, &["3 MiB"], async |n| check(&png(1, n))).await;
    tally.refuses("a side", 8_000, &["8000 pixels"], async |n| check(&png(n, 100))).await;

    let shown = || {
        let is_image = |message: &&Message| matches!(message, Message::Image(_));
        stack.model.last_request().messages.iter().filter(is_image).count()
    };
    let all_shown = async |count: usize, width: usize| {
        let images = list(count, |name| json!({ "name": name, "data": base64(&png(width, 100)) }));
        stack.run(json!({ "task": "Look", "attachments": images })).await.unwrap();
        shown() == count
    };
    tally.cuts("wide images", 20, async |n| all_shown(n, 2_001).await).await;
    tally.cuts("a side among many", 2_000, async |n| all_shown(21, n).await).await;

    let all_fit = async |bytes: usize| {
        let request = json!({ "session_id": stack.session().await, "task": "Look" });
        for sizes in [&[3 * MIB - 100][..], &[3 * MIB; 5], &[bytes - (18 * MIB - 100)]] {
            let image = |(name, &bytes): (char, &usize)| json!({ "name": name, "data": base64(&png(1, bytes)) });
            let attachments = ('a'..).zip(sizes).map(image).collect();
            stack.run(with(&request, "attachments", attachments)).await.unwrap();
        }
        shown() == 7
    };
    tally.cuts("all images", 18 * MIB, all_fit).await;
}

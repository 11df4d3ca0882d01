//! Tests that images which are too large for a provider are scaled.

use axum::Router;
use berth_api::sandbox::v1::{Network, NetworkMode};
use berth_api::v1::{Attachment, Environment, RunTaskRequest};
use serde_json::json;
use tokio::net::TcpListener;

use super::{assert_image_fits, assert_says, failure, padded_pixel};
use crate::sessions::Stack;

#[tokio::test]
async fn a_large_attachment_or_figure_is_scaled() {
    let stack = Stack::start().await;
    let chat = stack.chat("a");
    let photo = Attachment { name: "photo.png".into(), data: padded_pixel(5 << 20).into() };
    let task =
        RunTaskRequest { task: "Look".into(), attachments: vec![photo], ..Default::default() };
    chat.run_with(task).await.unwrap();
    assert_image_fits(&stack);

    let figure =
        "type('', (), {'_repr_png_': lambda _: open('attachments/photo.png', 'rb').read()})";
    chat.ask(&format!(">>> {figure}()")).await;
    assert_image_fits(&stack);
}

#[tokio::test]
async fn a_fetched_image_is_read_beyond_the_limit_for_pages_and_scaled() {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    let site = Router::new()
        .route("/large", axum::routing::get(async || padded_pixel(6 << 20)))
        .route("/huge", axum::routing::get(async || padded_pixel(32 << 20)));
    tokio::spawn(axum::serve(listener, site).into_future());
    let stack = Stack::with(|launch| launch.flag("allow-private-range", "127.0.0.1/32")).await;
    let mut network = Network { allowed_hosts: vec![address.to_string()], ..Default::default() };
    network.set_mode(NetworkMode::Limited);
    let (environment_id, network) = ("default".into(), Some(network));
    stack.save_environment(Environment { environment_id, network, ..Default::default() }).await;

    let chat = stack.chat("a");
    let fetch =
        |path| format!("!web_fetch {}", json!({ "url": format!("http://{address}/{path}") }));
    chat.ask(&fetch("large")).await;
    assert_image_fits(&stack);
    assert_says(&failure(&chat, &fetch("huge")).await, &["over 32 MiB"]);
}

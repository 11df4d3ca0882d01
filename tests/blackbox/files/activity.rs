//! Tests that a sandbox is kept running while a client's command or file transfer uses it.

use berth_api::v1::event::Kind;
use berth_api::v1::{DownloadRequest, UploadRequest};
use berth_tests::{Launch, eventually, reason};
use futures::channel::mpsc;
use futures::{SinkExt, TryStreamExt};

use crate::sessions::{Chat, GATE, Gate, Stack, wait_for_sweep};

fn eager(launch: Launch) -> Launch {
    launch.flag("sweep-interval", "100ms").flag("idle-timeout", "10ms")
}

async fn assert_held(stack: &Stack, chat: &Chat) {
    wait_for_sweep(&stack.berth).await;
    assert_eq!(reason(chat.archive().await), "SESSION_BUSY");
    assert_eq!(reason(chat.rewind_to(0).await), "SESSION_BUSY");
    assert!(chat.get().await.sandbox.unwrap().running);
}

#[tokio::test]
async fn a_running_command_blocks_parking_archiving_and_rewinding() {
    let stack = Stack::with(eager).await;
    let chat = stack.chat("a").create().await;
    let command = chat.start_exec(GATE).await;
    let gate = Gate::reached(&stack.sandbox).await;
    assert_held(&stack, &chat).await;
    gate.open();
    command.try_collect::<Vec<_>>().await.unwrap();
    chat.until_parked().await;
}

#[tokio::test]
async fn an_upload_or_a_download_blocks_parking_archiving_and_rewinding() {
    let stack = Stack::with(eager).await;
    let chat = stack.chat("a").create().await;
    let (mut pieces, stream) = mpsc::channel(1);
    let piece = UploadRequest {
        session_id: "a".into(),
        path: "big".into(),
        data: vec![1; 1 << 20].into(),
        ..Default::default()
    };
    let mut workspace = chat.workspace();
    let upload = tokio::spawn(async move { workspace.upload(stream).await });
    // Larger than any buffer between the client and the sandbox.
    for _ in 0..64 {
        pieces.send(piece.clone()).await.unwrap();
    }
    assert_held(&stack, &chat).await;
    drop(pieces);
    assert_eq!(upload.await.unwrap().unwrap().into_inner().size_bytes, 64 << 20);

    let request = DownloadRequest { session_id: "a".into(), path: "big".into(), archive: false };
    let download = chat.workspace().download(request).await.unwrap().into_inner();
    assert_held(&stack, &chat).await;
    let size = download.try_fold(0, async |size, piece| Ok(size + piece.data.len()));
    assert_eq!(size.await.unwrap(), 64 << 20);
    chat.until_parked().await;
}

#[tokio::test]
async fn a_hold_is_renewed_expires_with_its_orchestrator_and_its_writes_are_saved() {
    let mut stack = Stack::start().await;
    let chat = stack.chat("a").create().await;
    let _command = chat.start_exec(&format!("echo work > report; {GATE}")).await;
    let holds =
        async || chat.logged(|kind| matches!(kind, Kind::WorkspaceHeld(_)).then_some(())).await;
    eventually("a renewal", async || (holds().await.len() > 1).then_some(())).await;
    stack.berth.restart().await;
    let saved = chat.until("a checkpoint", |kind| match kind {
        Kind::CheckpointFinished(finished) => Some(finished),
        _ => None,
    });
    assert!(saved.await.added_bytes > 0);
    chat.archive().await.unwrap();
}

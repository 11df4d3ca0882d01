//! Tests a client's file transfers and commands in a session's sandbox.

use berth_api::v1::event::Kind;
use berth_api::v1::exec_response::Update;
use berth_api::v1::*;
use berth_tests::eventually;
use futures::{StreamExt, TryStreamExt, stream};
use tonic::{Code, Streaming};

use super::{Chat, GATE, Gate, Stack};

async fn exec(chat: &Chat, command: &str, stdin: &'static [u8]) -> Streaming<ExecResponse> {
    let (session_id, command, stdin) = (chat.id.clone(), command.into(), stdin.into());
    let request = ExecRequest { session_id, command, stdin, ..Default::default() };
    chat.workspace().exec(request).await.unwrap().into_inner()
}

#[tokio::test]
async fn files_are_uploaded_and_downloaded_unchanged_and_are_checkpointed() {
    let stack = Stack::start().await;
    let chat = stack.chat("a").create().await;
    let mut data = vec![0; 5 << 20];
    fastrand::Rng::with_seed(1).fill(&mut data);
    assert_eq!(chat.upload("in/a b.bin", &data).await.unwrap(), 5 << 20);
    let saved = chat.until("a checkpoint", |kind| match kind {
        Kind::CheckpointFinished(finished) => Some(finished.error),
        _ => None,
    });
    assert_eq!(saved.await, "");
    chat.ask("$ cp 'in/a b.bin' out.bin").await;
    assert!(chat.download("out.bin").await.unwrap() == data);
    assert_eq!(chat.download("absent").await.unwrap_err().code(), Code::NotFound);
    assert_eq!(chat.upload("/etc/passwd", b"x").await.unwrap_err().code(), Code::PermissionDenied);

    let (session_id, archive) = (chat.id.clone(), true);
    let request = DownloadRequest { session_id: session_id.clone(), path: "in".into(), archive };
    let folder = chat.workspace().download(request).await.unwrap().into_inner();
    let pieces = folder.map(move |piece| UploadRequest {
        session_id: session_id.clone(),
        path: "copy".into(),
        archive,
        data: piece.unwrap().data,
    });
    chat.workspace().upload(pieces).await.unwrap();
    assert_eq!(chat.ask("$ cmp out.bin 'copy/in/a b.bin' && echo same").await, "same");
}

#[tokio::test]
async fn an_upload_whose_client_disconnects_leaves_the_old_file() {
    let stack = Stack::start().await;
    let chat = stack.chat("a").create().await;
    chat.upload("f", b"whole").await.unwrap();
    let sandbox = stack.sandbox.sandbox(&chat.get().await.sandbox.unwrap().sandbox_id);
    let (session_id, path, data) = ("a".into(), "f".into(), "half".into());
    let half = UploadRequest { session_id, path, data, ..Default::default() };
    sandbox.sh(&crate::guest::watch_drafts(".")).await;
    // The server may see either the end of the request or the dropped call first.
    for _ in 0..10 {
        let (mut workspace, pieces) = (chat.workspace(), stream::iter([half.clone()]));
        tokio::select! {
            ended = workspace.upload(pieces.chain(stream::pending())) => panic!("{ended:?}"),
            _ = sandbox.sh("until grep -q w$ /tmp/drafts; do sleep 0.01; done") => {}
        }
        let settled = sandbox.sh("until grep -q c$ /tmp/drafts; do sleep 0.01; done; cat f").await;
        assert_eq!(settled, "whole");
    }
}

#[tokio::test]
async fn a_clients_command_has_its_own_shell_and_is_killed_if_the_client_disconnects() {
    let stack = Stack::start().await;
    let chat = stack.chat("a").create().await;
    chat.upload("f", b"whole").await.unwrap();
    let (output, gate) = (exec(&chat, GATE, b"").await, Gate::reached(&stack.sandbox).await);
    assert_eq!(chat.ask("$ echo the shell is free").await, "the shell is free");
    drop(output);
    eventually("the command to be killed", async || (!gate.is_waiting()).then_some(())).await;

    let updates: Vec<_> = exec(&chat, "cat f -; false", b"\xff").await.try_collect().await.unwrap();
    let (mut stdout, mut exit_code) = (Vec::new(), None);
    for update in updates {
        match update.update.unwrap() {
            Update::Stdout(output) => stdout.extend(output.data),
            Update::Stderr(bytes) => panic!("{bytes:?}"),
            Update::Result(result) => exit_code = Some(result.exit_code),
        }
    }
    assert_eq!((&stdout[..], exit_code), (&b"whole\xff"[..], Some(1)));
}

#[tokio::test]
async fn an_upload_reports_that_the_sandbox_service_died_during_it() {
    let mut stack = Stack::start().await;
    let chat = stack.chat("a").create().await;
    let piece = UploadRequest {
        session_id: "a".into(),
        path: "made/file".into(),
        data: "half".into(),
        ..Default::default()
    };
    let pieces = stream::iter([piece]).chain(stream::pending());
    let mut workspace = chat.workspace();
    let upload = tokio::spawn(async move { workspace.upload(pieces).await });
    let folder = || {
        let request =
            DownloadRequest { session_id: "a".into(), path: "made".into(), archive: true };
        async { chat.workspace().download(request).await.ok() }
    };
    eventually("the upload to begin", async || folder().await).await;
    stack.sandbox.kill();
    let broken = upload.await.unwrap().unwrap_err();
    assert_eq!(broken.code(), Code::Unavailable, "{broken}");
    assert!(broken.message().contains("sandbox service stopped answering"), "{broken}");
    stack.sandbox.restart().await;
}

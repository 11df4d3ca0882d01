//! Tests sessions that start from a git repository, which the test serves on loopback.

use std::fs;
use std::path::Path;

use axum::http::{HeaderMap, StatusCode, Uri, header};
use axum::response::IntoResponse;
use base64::prelude::{BASE64_STANDARD, Engine};
use berth_api::v1::{GetDiffRequest, Repository};
use berth_shared::status::field;
use berth_tests::model::Model;
use berth_tests::{Launch, eventually, isolated, reason, run, tool};
use futures::TryStreamExt;
use tempfile::TempDir;
use tokio::net::TcpListener;
use tonic::Status;

use super::{VALUE, assert_nowhere, create, set};
use crate::sessions::{Chat, Stack, obey, snapshots};

const HISTORY: &str = "
    git init -q -b main; git config user.name Test; git config user.email test@example.test
    echo one >kept; echo old >gone; echo '*.log' >.gitignore; git add .; git commit -qm First
    git tag v1; git checkout -qb side; echo side >kept; git commit -qam Side
    git checkout -q main; echo two >kept; git commit -qam Second; git update-server-info";

pub fn sh(folder: &Path, script: &str) -> String {
    run(isolated("sh").args(["-ec", script]).current_dir(folder)).trim().into()
}

/// Serves a repository's files, as git's plain HTTP protocol needs, to callers with the token.
pub async fn origin() -> (TempDir, Repository) {
    let folder = tempfile::tempdir().unwrap();
    sh(folder.path(), HISTORY);
    let root = folder.path().to_owned();
    let expected = format!("Basic {}", BASE64_STANDARD.encode(format!("x-access-token:{VALUE}")));
    let answer = move |uri: Uri, headers: HeaderMap| async move {
        if headers.get(header::AUTHORIZATION).is_none_or(|given| *given != expected) {
            return (StatusCode::UNAUTHORIZED, [(header::WWW_AUTHENTICATE, "Basic")])
                .into_response();
        }
        fs::read(root.join(&uri.path()[1..])).map_err(|_| StatusCode::NOT_FOUND).into_response()
    };
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}/.git", listener.local_addr().unwrap());
    tokio::spawn(axum::serve(listener, axum::Router::new().fallback(answer)).into_future());
    (folder, Repository { url, token_secret: "GIT_TOKEN".into(), ..Default::default() })
}

async fn stack() -> Stack {
    let sandbox = Launch::sandbox().flag("allow-private-range", "127.0.0.1/32");
    let stack = Stack::of(Model::start(obey).await, sandbox, |launch| launch).await;
    set(&stack.chat("a"), "v", "GIT_TOKEN", VALUE, false).await.unwrap();
    stack
}

pub async fn diff(chat: &Chat) -> Result<Vec<u8>, Status> {
    let request = GetDiffRequest { session_id: chat.id.clone(), ..Default::default() };
    let pieces = chat.workspace().get_diff(request).await?;
    pieces.into_inner().map_ok(|piece| piece.data.to_vec()).try_concat().await
}

#[tokio::test]
async fn the_work_on_a_private_repository_comes_back_as_a_patch_and_never_exposes_the_token() {
    let ((origin, repository), stack) = tokio::join!(origin(), stack());
    let chat = stack.chat("a");
    create(&chat, &["v"], Some(repository)).await.unwrap();
    assert_eq!(diff(&chat).await.unwrap(), b"");
    let search = "$ { env; grep -rah . /workspace ~; } | grep -c horse-battery; cat kept";
    assert_eq!(chat.ask(search).await, "0\ntwo");
    assert_eq!(stack.sandbox.containers().len(), 1);
    assert_eq!(diff(&chat).await.unwrap(), b"");

    chat.ask("$ echo three >kept; git commit -qam Third; rm gone; echo x >ignored.log").await;
    chat.ask(
        "$ head -c 3000000 /dev/urandom >'new é.bin'; printf 'a\\r\\n\\351' >run; chmod +x run",
    )
    .await;
    let (status, sums) = ("git status --short", "sha256sum kept new* run");
    let before = chat.ask(&format!("$ {status}")).await;
    fs::write(origin.path().join("work.patch"), diff(&chat).await.unwrap()).unwrap();
    assert_eq!(chat.ask(&format!("$ {status}")).await, before);
    let apply =
        format!("git apply work.patch; test -x run; test ! -e gone; test ! -e ignored.log; {sums}");
    assert_eq!(sh(origin.path(), &apply), chat.ask(&format!("$ {sums}")).await);
    assert_nowhere(VALUE, &stack, &chat).await;

    let patch = diff(&chat).await.unwrap();
    chat.ask("$ rm -rf .git").await;
    assert!(diff(&chat).await.unwrap() == patch);
    chat.delete().await;
    let are_gone = async || snapshots(&stack.sandbox).await.is_empty().then_some(());
    eventually("the clone's snapshot to go", are_gone).await;
}

#[tokio::test]
async fn a_session_whose_clone_was_not_kept_gets_its_patch_from_git() {
    let ((_origin, repository), stack) = tokio::join!(origin(), stack());
    let chat = stack.chat("a");
    create(&chat, &["v"], Some(repository)).await.unwrap();
    chat.ask("$ echo three >kept").await;
    let patch = diff(&chat).await.unwrap();
    let forget = "import sqlite3, sys; sqlite3.connect(sys.argv[1], 60).executescript(\
        'DELETE FROM checkpoints WHERE original_since > 0')";
    let database = stack.berth.data_dir().join("berth.db");
    run(isolated(tool("python3")).args(["-c", forget]).arg(database));
    assert!(patch.ends_with(b"-two\n+three\n"));
    assert!(diff(&chat).await.unwrap().ends_with(b"-two\n+three\n"));
    chat.ask("$ rm -rf .git").await;
    assert_eq!(reason(diff(&chat).await), "DIFF_FAILED");
}

#[tokio::test]
async fn a_session_starts_from_a_branch_a_tag_or_a_commit() {
    let ((origin, repository), stack) = tokio::join!(origin(), stack());
    let commit = sh(origin.path(), "git rev-parse side");
    for (start, kept) in [("side", "side"), ("v1", "one"), (&commit, "side")] {
        let chat = stack.chat(start);
        create(&chat, &["v"], Some(Repository { r#ref: start.into(), ..repository.clone() }))
            .await
            .unwrap();
        assert_eq!(chat.ask("$ cat kept").await, kept);
    }
}

#[tokio::test]
async fn a_clone_that_fails_says_why_leaves_nothing_and_is_tried_again() {
    let ((_origin, repository), stack) = tokio::join!(origin(), stack());
    let chat = stack.chat("a");
    set(&chat, "v", "GIT_TOKEN", "an-expired-token", false).await.unwrap();
    create(&chat, &["v"], Some(repository)).await.unwrap();
    let failed = chat.run("$ cat kept").await.unwrap();
    assert!(failed.error.contains("Authentication failed"), "{failed:?}");
    eventually("the clone's sandbox to go", async || {
        stack.sandbox.volumes().is_empty().then_some(())
    })
    .await;
    set(&chat, "v", "GIT_TOKEN", VALUE, false).await.unwrap();
    assert_eq!(chat.ask("$ cat kept").await, "two");
}

#[tokio::test]
async fn a_bad_repository_is_refused_when_the_session_is_created() {
    let ((_origin, good), berth) = tokio::join!(origin(), Launch::orchestrator_alone().start());
    let chat = Chat::new(&berth, "a");
    set(&chat, "v", "GIT_TOKEN", VALUE, false).await.unwrap();
    set(&chat, "v", "SHARED", "given-to-sandboxes", true).await.unwrap();
    let with_user = |user: &str| good.url.replace("//", &format!("//{user}@"));
    for (name, repository) in [
        ("url", Repository { url: "a/folder".into(), ..good.clone() }),
        ("url", Repository { url: with_user("me:password"), ..good.clone() }),
        ("url", Repository { url: with_user(VALUE), ..good.clone() }),
        ("ref", Repository { r#ref: "--force".into(), ..good.clone() }),
        ("ref", Repository { r#ref: "two\nlines".into(), ..good.clone() }),
        ("token_secret", Repository { token_secret: "ABSENT".into(), ..good.clone() }),
        ("token_secret", Repository { token_secret: "SHARED".into(), ..good.clone() }),
        (
            "token_secret",
            Repository { url: good.url.replace("127.0.0.1", "localhost"), ..good.clone() },
        ),
    ] {
        let refusal = create(&chat, &["v"], Some(repository)).await.unwrap_err();
        assert_eq!(field(&refusal).unwrap(), format!("repository.{name}"));
        assert!(!refusal.message().contains(VALUE));
    }
}

#[tokio::test]
async fn a_clone_and_uploads_go_into_the_work_folder_beside_the_images_files() {
    let (_folder, repository) = origin().await;
    let stack = stack().await;
    let environment = berth_api::v1::Environment {
        environment_id: "default".into(),
        image: "berth-test-alpine".into(),
        user: "guest".into(),
        workdir: "/srv/project".into(),
        setup: Some(berth_api::sandbox::v1::Setup {
            script: "echo mine >/home/user/.gitconfig".into(),
            ..Default::default()
        }),
        ..Default::default()
    };
    stack.save_environment(environment).await;
    let chat = stack.chat("a");
    create(&chat, &["v"], Some(repository)).await.unwrap();
    chat.upload("given", b"given\n").await.unwrap();
    let listed =
        chat.ask("$ echo $PWD * $(stat -c %U kept .git); echo new >>greet.sh; rm gone").await;
    assert_eq!(listed, "/srv/project given gone greet.sh kept guest guest");
    assert_eq!(chat.ask("$ cat ~/.gitconfig").await, "mine");
    let patch = String::from_utf8(diff(&chat).await.unwrap()).unwrap();
    let changes = patch
        .lines()
        .filter(|line| line.starts_with(['+', '-']) && !line[1..].starts_with(['+', '-']));
    assert_eq!(Vec::from_iter(changes), ["-old", "+new"]);
}

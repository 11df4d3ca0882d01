//! Tests the files that a session is given and the outputs that it leaves, over gRPC.

use berth_api::v1::file_service_client::FileServiceClient;
use berth_api::v1::*;
use berth_tests::model::{Model, Reply};
use berth_tests::{Launch, docker, eventually, reason};
use futures::stream;
use serde_json::json;

use crate::sessions::{Chat, Stack, obey};

fn files(chat: &Chat) -> FileServiceClient<berth_shared::client::Channel> {
    FileServiceClient::new(chat.channel())
}

async fn upload(chat: &Chat, request_id: &str, data: &'static str) -> Result<File, tonic::Status> {
    let piece = UploadFileRequest {
        request_id: request_id.into(),
        data: data.into(),
        ..Default::default()
    };
    Ok(files(chat).upload_file(stream::iter([piece])).await?.into_inner().file.unwrap())
}

async fn outputs(chat: &Chat) -> Vec<File> {
    let request = ListFilesRequest { session_id: chat.id.clone(), ..Default::default() };
    files(chat).list_files(request).await.unwrap().into_inner().files
}

/// Creates the session with a file at `/mnt/session/uploads/a`, and then deletes the stored file.
async fn create_with_file(chat: &Chat) {
    let file = upload(chat, "once", "given\n").await.unwrap();
    assert_eq!(upload(chat, "once", "given\n").await.unwrap(), file);
    assert_eq!(reason(upload(chat, "once", "other").await), "REQUEST_ID_REUSED");
    let request = CreateSessionRequest {
        session_id: chat.id.clone(),
        files: vec![FileMount { file_id: file.file_id.clone(), path: "a".into() }],
        ..Default::default()
    };
    chat.client().create_session(request).await.unwrap();
    files(chat).delete_file(DeleteFileRequest { file_id: file.file_id }).await.unwrap();
}

async fn fork(chat: &Chat, new_session_id: &str, turn: Option<i32>) {
    let (session_id, new_session_id) = (chat.id.clone(), new_session_id.into());
    let request = ForkSessionRequest { session_id, new_session_id, turn, ..Default::default() };
    chat.client().fork_session(request).await.unwrap();
}

#[tokio::test]
async fn a_given_file_and_outputs_outlast_parking_forks_and_a_lost_container() {
    let parks = |launch: Launch| launch.flag("idle-timeout", "1s").flag("sweep-interval", "200ms");
    let stack = Stack::with(parks).await;
    let (chat, cat) = (stack.chat("a"), "$ cat /mnt/session/uploads/a");
    create_with_file(&chat).await;
    assert_eq!((outputs(&chat).await, chat.get().await.sandbox), (Vec::new(), None));
    let edit = "$ cd /mnt; echo edited >>session/uploads/a; touch memory/m session/outputs/o";
    chat.ask(edit).await;
    let listed = outputs(&chat).await;
    assert_eq!(listed[0].filename, "o");

    let is_parked = async || (!chat.get().await.sandbox.unwrap().running).then_some(());
    eventually("parking", is_parked).await;
    assert_eq!(outputs(&chat).await, listed);
    assert!(is_parked().await.is_some());
    assert!(chat.ask(cat).await.starts_with("given\nedited"));

    fork(&chat, "now", None).await;
    fork(&chat, "before", Some(0)).await;
    chat.delete().await;
    assert!(stack.chat("now").ask(cat).await.starts_with("given\nedited"));
    let before = stack.chat("before");
    assert_eq!(before.ask(cat).await, "given");
    for container in stack.sandbox.containers() {
        docker(&["rm", "--force", &container]);
    }
    before.ask("$ true").await;
    assert!(before.ask(cat).await.starts_with("given"));
}

#[tokio::test]
async fn a_sub_agent_finds_the_files_and_the_grader_sees_the_outputs() {
    let model = Model::start(|request| match request.system.starts_with("You grade") {
        true => Reply::text(json!({ "verdict": "satisfied", "feedback": "" }).to_string()),
        false => obey(request),
    });
    let stack = Stack::of(model.await, Launch::sandbox(), |launch| launch).await;
    let chat = stack.chat("a");
    create_with_file(&chat).await;

    let copy = "$ rev /mnt/session/uploads/a >/mnt/session/outputs/report.txt";
    let outcome = OutcomeCriteria { rubric: "There is a report.".into(), ..Default::default() };
    let request = RunTaskRequest {
        task: format!("!spawn_agent {}", json!({ "prompt": copy })),
        options: Some(TurnOptions { outcome: Some(outcome), ..Default::default() }),
        ..Default::default()
    };
    assert!(chat.run_with(request).await.unwrap().success);
    let graded = stack.model.last_request().json.to_string();
    assert!(graded.contains("added report.txt") && graded.contains("+nevig"), "{graded}");
    assert!(!stack.model.requests()[0].system.contains("/mnt/session/outputs"));
}

use berth_api::v1::schedule_service_client::ScheduleServiceClient;
use berth_api::v1::*;
use berth_tests::model::Model;

use super::run_sdk;
use crate::secrets::VALUE;
use crate::secrets::host::assert_never_held;
use crate::secrets::pushes::git_host;
use crate::secrets::repositories::sh;
use crate::sessions::{Stack, obey};

#[tokio::test]
async fn a_session_is_given_files_and_leaves_outputs() {
    let mut stack = Stack::start().await;
    run_sdk(&mut stack.berth, "resources.files_and_outputs", &[]).await;
    let requests = stack.model.requests();
    assert!(requests[0].system.contains("/mnt/session/outputs"));
    assert!(requests[0].json.to_string().contains("/workspace/in/data.csv"));
    let moved = "that file is at /mnt/session/uploads/srv/data.csv";
    assert!(requests[3].json.to_string().contains(moved));
}

#[tokio::test]
async fn a_repositorys_own_token_is_used_and_rotated_and_never_seen() {
    let host = git_host().await;
    let mut stack = Stack::of(Model::start(obey).await, host.sandbox_service(), |it| it).await;
    let commit = sh(host.path(), "git -C lib rev-parse HEAD~1");
    let arguments = [&host.name(), host.path().to_str().unwrap(), VALUE, &commit];
    run_sdk(&mut stack.berth, "resources.repositories", &arguments).await;

    let sessions = stack.berth.sessions().list_sessions(ListSessionsRequest::default()).await;
    let chat = stack.chat(&sessions.unwrap().into_inner().sessions[0].session_id);
    stack.sandbox.restart().await;
    assert!(chat.ask("$ git -C docs fetch -q; echo code $?").await.ends_with("code 0"));

    let url = format!("https://{}/git/docs.git", host.name());
    let template = CreateSessionRequest {
        repositories: vec![Repository { url, ..Default::default() }],
        repository_tokens: vec![RepositoryToken { repository_index: 0, token: VALUE.into() }],
        initial_messages: vec![SendMessageRequest { text: "Hi".into(), ..Default::default() }],
        ..Default::default()
    };
    let schedule =
        Schedule { name: "nightly".into(), template: Some(template), ..Default::default() };
    let request = CreateScheduleRequest { schedule: Some(schedule), ..Default::default() };
    let created = ScheduleServiceClient::new(chat.channel()).create_schedule(request).await;
    assert!(!format!("{:?}", created.unwrap()).contains(VALUE));
    assert_never_held(&stack, &chat).await;
}

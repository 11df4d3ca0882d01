//! Tests invalid requests, and sessions whose dependencies are broken and then fixed.

use berth_api::v1::agent_service_client::AgentServiceClient;
use berth_api::v1::*;
use berth_shared::status;
use berth_tests::model::Model;
use berth_tests::{Launch, Port, Proxy, docker, eventually, reason, unique_name};
use tonic::{Code, Status};

use super::{Chat, Stack, obey};

#[track_caller]
fn assert_names<T: std::fmt::Debug>(field: &str, result: Result<T, Status>) {
    let refusal = result.expect_err(field);
    let named = (refusal.code(), status::field(&refusal));
    assert_eq!(named, (Code::InvalidArgument, Some(field.into())), "{refusal}");
}

async fn assert_fails(chat: &Chat, task: &str, stop_reason: StopReason, advice: &str) {
    let answer = chat.run(task).await.unwrap();
    assert_eq!((answer.success, answer.stop_reason()), (false, stop_reason), "{answer:?}");
    assert!(answer.error.contains(advice), "{answer:?}");
}

#[tokio::test]
async fn a_bad_task_names_its_field_and_creates_nothing() {
    let stack = Stack::start().await;
    let run = async |change: fn(&mut RunTaskRequest)| {
        let mut request = RunTaskRequest { task: "Hi".into(), ..Default::default() };
        change(&mut request);
        stack.berth.sessions().run_task(request).await
    };
    assert_names("task", run(|request| request.task.clear()).await);
    assert_names("task", run(|request| request.task = " \r\n\t".into()).await);
    assert_names("task", run(|request| request.task = "x".repeat((1 << 20) + 1)).await);
    assert_names("session_id", run(|request| request.session_id = "../a".into()).await);
    assert_names("request_id", run(|request| request.request_id = "r".repeat(65)).await);
    assert_names("agent_id", run(|request| request.agent_id = "a\0".into()).await);
    assert_names("agent_version", run(|request| request.agent_version = -1).await);
    assert_names("title", run(|request| request.title = "two\nlines".into()).await);
    assert_names(
        "labels.a",
        run(|request| request.labels = [("a".into(), "\0".into())].into()).await,
    );
    let unknown = |request: &mut RunTaskRequest| {
        request.model = Some(ModelSettings { name: "nobody/model".into(), ..Default::default() });
    };
    assert_names("model.name", run(unknown).await);
    assert_eq!(reason(run(|request| request.agent_id = "absent".into()).await), "AGENT_NOT_FOUND");
    assert_eq!(
        reason(run(|request| request.task = "x".repeat(17 << 20)).await),
        "REQUEST_TOO_LARGE"
    );

    let listed = stack.berth.sessions().list_sessions(ListSessionsRequest::default()).await;
    assert_eq!(listed.unwrap().into_inner().sessions, []);
    assert!(stack.model.requests().is_empty());
}

#[tokio::test]
async fn other_bad_requests_name_their_fields() {
    let stack = Stack::start().await;
    let mut sessions = stack.chat("a").create().await.client();
    let session_id = || String::from("a");
    let page = ListSessionsRequest { page_token: "nonsense".into(), ..Default::default() };
    assert_names("page_token", sessions.list_sessions(page).await);
    let page = ListEventsRequest { session_id: session_id(), page_size: -1, ..Default::default() };
    assert_names("page_size", sessions.list_events(page).await);
    let (text, delivery) = ("Hi".into(), 99);
    let message =
        SendMessageRequest { session_id: session_id(), text, delivery, ..Default::default() };
    assert_names("delivery", sessions.send_message(message).await);
    let ahead =
        StreamEventsRequest { session_id: session_id(), after_sequence: 2, ..Default::default() };
    assert_names("after_sequence", sessions.stream_events(ahead).await);
    let turns = StreamTurnsRequest { cursor: "nonsense".into(), ..Default::default() };
    assert_names("cursor", sessions.stream_turns(turns).await);

    let limits = Some(Limits { max_steps: Some(0), ..Default::default() });
    let agent = Some(Agent { agent_id: "a".into(), limits, ..Default::default() });
    let mut agents = AgentServiceClient::new(stack.berth.channel());
    assert_names("agent.limits.max_steps", agents.create_agent(CreateAgentRequest { agent }).await);
    assert_names("agent", agents.create_agent(CreateAgentRequest::default()).await);
}

#[tokio::test]
async fn a_session_works_once_its_model_is_chosen_reachable_and_given_the_right_key() {
    let port = Port::reserve();
    let launch = Launch::orchestrator_alone().envs(Model::env_for(port.address()));
    let mut berth = launch.env("ANTHROPIC_API_KEY", "sk-wrong-0123456789").start().await;
    let chat = Chat::new(&berth, "a");
    assert_eq!(reason(chat.run("Hi").await), "NO_MODEL");

    berth.set_flag("model", "anthropic/scripted");
    berth.restart().await;
    assert_fails(&chat, "Hi", StopReason::ModelError, "ANTHROPIC_BASE_URL").await;
    let model = Model::start_at(port.address(), obey).await;
    assert_fails(&chat, "Hi", StopReason::ModelError, "ANTHROPIC_API_KEY").await;
    assert!(!format!("{:?}{}", chat.events().await, berth.logs()).contains("sk-wrong-0123456789"));
    model.take_rejections();

    berth.set_env("ANTHROPIC_API_KEY", Model::KEY);
    berth.restart().await;
    assert_eq!(chat.ask("Again").await, "Again");
}

#[tokio::test]
async fn a_session_works_once_the_docker_engine_is_started() {
    let engine = Proxy::to_docker().await;
    engine.cut();
    let sandbox = Launch::sandbox().env("DOCKER_HOST", format!("tcp://{}", engine.address()));
    let stack = Stack::of(Model::start(obey).await, sandbox, |launch| launch).await;
    let chat = stack.chat("a");
    assert_fails(
        &chat,
        "$ echo x >> f",
        StopReason::SandboxError,
        "start it, or point DOCKER_HOST",
    )
    .await;

    engine.repair();
    assert_eq!(chat.ask("$ echo y >> f; cat f").await, "y");

    engine.cut();
    eventually("the service to lose its engine", async || {
        let node =
            stack.sandbox.sandboxes().get_node(berth_api::sandbox::v1::GetNodeRequest {}).await;
        (!node.ok()?.into_inner().node?.engine_error.is_empty()).then_some(())
    })
    .await;
    assert_fails(&chat, "$ echo z >> f", StopReason::SandboxError, "Docker engine").await;
    engine.repair();
    assert_eq!(chat.ask("$ cat f").await, "y");
}

#[tokio::test]
async fn a_session_works_once_its_image_exists() {
    struct Tag(String);
    impl Drop for Tag {
        fn drop(&mut self) {
            drop(std::process::Command::new("docker").args(["rmi", &self.0]).output());
        }
    }
    let tag = Tag(unique_name());
    let stack = Stack::start().await;
    let (environment_id, image) = ("default".into(), tag.0.clone());
    stack.save_environment(Environment { environment_id, image, ..Default::default() }).await;
    let chat = stack.chat("a");
    assert_fails(&chat, "$ echo hi", StopReason::SandboxError, &tag.0).await;
    assert_eq!(reason(chat.upload("f", b"x").await), "SANDBOX_FAILED");

    docker(&["tag", "berth-base", &tag.0]);
    assert_eq!(chat.ask("$ echo hi").await, "hi");
}

#[tokio::test]
async fn a_session_works_once_its_sandbox_service_is_started() {
    let mut stack = Stack::with(|launch| launch.flag("node-deadline", "200ms")).await;
    stack.sandbox.kill();
    stack.berth.restart().await;
    let chat = stack.chat("a");
    assert_fails(&chat, "$ echo hi", StopReason::SandboxError, "start `berth-sandbox serve`").await;

    stack.sandbox.restart().await;
    stack.berth.set_flag("node-deadline", "2m");
    stack.berth.restart().await;
    assert_eq!(chat.ask("$ echo hi").await, "hi");
}

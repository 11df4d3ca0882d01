//! Tests authentication, roles and tenant isolation on every RPC listed by server reflection, so a
//! new RPC is covered with no change here. Each test runs over gRPC and over Connect.

use std::time::Duration;

use berth_api::v1::RunTaskRequest;
use berth_api::v1::event::Kind;
use berth_shared::status;
use berth_tests::reason;
use futures::future::join_all;
use prost_reflect::MethodDescriptor;
use tonic::{Code, Status};

use super::Stack;
use super::access::{create_key, revoke};
use super::any_rpc::{Caller, methods};
use crate::http::{self, connect::Connect};

// Lower-case letters only, which suit most fields.
/// The id of each of the first tenant's resources.
const ID: &str = "sharedid";
const UNUSED_ID: &str = "unusedid";
/// Text that is in each of those resources, and in no other tenant's request.
const SECRET: &str = "onlytheownerknows";

#[derive(Clone, Copy, PartialEq)]
enum Edge {
    Grpc,
    Connect,
}

macro_rules! on_both_edges {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            #[tokio::test]
            async fn grpc() {
                super::$test(super::Edge::Grpc).await;
            }

            #[tokio::test]
            async fn connect() {
                super::$test(super::Edge::Connect).await;
            }
        }
    )*};
}

on_both_edges!(
    no_rpc_serves_a_caller_without_a_valid_key_and_a_read_key_only_reads,
    a_run_key_changes_sessions_and_workspaces_and_nothing_else,
    no_rpc_shows_or_changes_anything_of_another_tenant,
);

fn stranger(stack: &Stack, edge: Edge, key: Option<&str>) -> Caller {
    let connect =
        || Connect { client: http::client(), url: stack.berth.url(), key: key.map(Into::into) };
    let chat = key.into_iter().fold(stack.chat(ID), |chat, key| chat.with_key(key));
    Caller {
        channel: chat.channel(),
        connect: (edge == Edge::Connect).then(connect),
        id: ID,
        minted: Default::default(),
        text: "strangerstext",
        quiet: Duration::from_millis(500),
    }
}

fn is_read(method: &MethodDescriptor) -> bool {
    let options = method.method_descriptor_proto().options.clone().unwrap_or_default();
    options.idempotency_level().as_str_name() == "NO_SIDE_EFFECTS"
        || ["Get", "Stream", "Download"].iter().any(|verb| method.name().starts_with(verb))
}

fn needs_only_read_role(method: &MethodDescriptor) -> bool {
    is_read(method) && method.parent_service().name() != "KeyService"
}

async fn no_rpc_serves_a_caller_without_a_valid_key_and_a_read_key_only_reads(edge: Edge) {
    let stack = Stack::start().await;
    let [revoked, reader] = ["admin", "read"].map(|role| create_key(&stack.berth, "default", role));
    revoke(&stack.berth, &revoked);
    let methods = methods(&stack.berth.channel()).await;
    assert!(methods.len() >= 38, "{methods:?}");
    for caller in [None, Some(&*revoked), Some("made-up")].map(|key| stranger(&stack, edge, key)) {
        for method in &methods {
            let refusal = reason(caller.call(method).await);
            assert_eq!(refusal, "API_KEY_REQUIRED", "{}", method.full_name());
        }
    }
    let reader = stranger(&stack, edge, Some(&reader));
    for method in &methods {
        let refusal = reader.call(method).await.err().and_then(|status| status::reason(&status));
        let is_allowed = refusal.as_deref() != Some("ROLE_TOO_LOW");
        assert_eq!(is_allowed, needs_only_read_role(method), "{}", method.full_name());
    }
}

async fn a_run_key_changes_sessions_and_workspaces_and_nothing_else(edge: Edge) {
    let stack = Stack::start().await;
    let runner = stranger(&stack, edge, Some(&create_key(&stack.berth, "default", "run")));
    for method in &methods(&stack.berth.channel()).await {
        let is_about_sessions =
            ["SessionService", "WorkspaceService", "FileService", "ResourceService"]
                .contains(&method.parent_service().name())
                || method.name() == "RunSchedule";
        let refusal = runner.call(method).await.err().and_then(|status| status::reason(&status));
        let is_allowed = refusal.as_deref() != Some("ROLE_TOO_LOW");
        assert_eq!(
            is_allowed,
            is_about_sessions || needs_only_read_role(method),
            "{}",
            method.full_name()
        );
    }
}

/// Creates a session for the owner, and one of every resource that needs no session.
async fn populate(stack: &Stack, key: &str, owner: &mut Caller, methods: &[MethodDescriptor]) {
    let task = RunTaskRequest {
        task: format!("$ git init -q; echo {SECRET} | tee {ID}"),
        request_id: ID.into(),
        title: SECRET.into(),
        ..Default::default()
    };
    assert!(stack.chat(ID).with_key(key).run_with(task).await.unwrap().success);
    let makers = methods.iter().filter(|method| {
        let needs_session = method.input().get_field_by_name("session_id").is_some();
        let ends =
            ["Delete", "Archive", "Revoke"].iter().any(|verb| method.name().starts_with(verb));
        !needs_session && !is_read(method) && !ends
    });
    // Twice, since one resource may need another.
    for method in makers.clone().chain(makers) {
        owner.make(method).await;
    }
}

/// What a caller can learn from a response: the error, or how often `id` appears in it.
fn observable(answer: &Result<String, Status>, id: &str) -> Result<usize, (Code, Option<String>)> {
    let text = answer.as_ref().map_err(|status| (status.code(), status::reason(status)))?;
    Ok(text.matches(id).count())
}

async fn no_rpc_shows_or_changes_anything_of_another_tenant(edge: Edge) {
    // For the sample address of a webhook.
    let stack = Stack::with(|launch| launch.flag("allow-private-range", "127.0.0.1/32")).await;
    let key = create_key(&stack.berth, "default", "admin");
    let mut owner = Caller {
        text: SECRET,
        quiet: Duration::from_secs(30),
        ..stranger(&stack, edge, Some(&key))
    };
    let methods = methods(&owner.channel).await;
    populate(&stack, &key, &mut owner, &methods).await;

    // The owner's responses show that the requests reach the intended resources. A download adds to
    // the log, so it goes first.
    let reads = methods.iter().filter(|method| is_read(method));
    let seen = join_all(reads.clone().map(|method| owner.call(method))).await;
    let revealing = seen.iter().flatten().filter(|text| text.contains(SECRET) || text.contains(ID));
    assert!(revealing.count() >= 13, "{seen:?}");
    // The download was left unfinished, so its end is logged later.
    let released = |kind| matches!(kind, Kind::WorkspaceReleased(_)).then_some(());
    stack.chat(ID).with_key(&key).until("the download's end", released).await;
    let view = async || {
        let unary = reads.clone().filter(|method| !method.is_server_streaming());
        let answers = join_all(unary.map(|method| owner.call(method))).await;
        Vec::from_iter(answers.into_iter().map(|answer| answer.map_err(|status| status.code())))
    };
    let before = view().await;

    for (index, method) in methods.iter().enumerate() {
        // Each RPC gets a tenant of its own, so that none finds what another has created.
        let key = create_key(&stack.berth, &format!("stranger-{index}"), "admin");
        let (name, stranger) = (method.full_name(), stranger(&stack, edge, Some(&key)));
        let answer = Caller { minted: owner.minted.clone(), ..stranger.clone() }.call(method).await;
        assert!(!format!("{answer:?}").contains(SECRET), "{name}: {answer:?}");
        assert!(
            !answer.as_ref().is_err_and(|status| status.code() == Code::InvalidArgument),
            "{name} was not reached; teach `Caller::sample` this field: {answer:?}"
        );
        let unused = Caller { id: UNUSED_ID, ..stranger }.call(method).await;
        assert_eq!(
            observable(&answer, ID),
            observable(&unused, UNUSED_ID),
            "{name} tells that an id is in use"
        );
    }

    assert_eq!(view().await, before);
    let file = stack.chat(ID).with_key(&key).download(ID).await;
    assert_eq!(file.unwrap(), format!("{SECRET}\n").as_bytes());
}

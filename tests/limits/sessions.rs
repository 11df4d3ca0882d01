//! Tests the limits on sessions, their messages, hooks and guardrails.

use berth_api::v1::hook_service_server::{HookService, HookServiceServer};
use berth_api::v1::{
    DecideRequest, DecideResponse, Decision, Delivery, InboxMessage, MessageState, ObserveRequest,
    ObserveResponse,
};
use berth_tests::model::Reply;
use prost::Message;
use serde_json::{Value, json};
use tonic::transport::{Server, server::TcpIncoming};
use tonic::{Request, Response, Status};

use crate::definitions::{schema, tools};
use crate::rows::*;
use crate::stack::Stack;
use crate::tally::Tally;
use crate::{KIB, MIB};

fn images(count: usize) -> Value {
    list(count, |name| json!({ "name": name, "data": base64(&png(1, 100)) }))
}

fn participants(count: usize) -> Value {
    list(count, |name| json!({ "agent_id": name }))
}

/// A session whose first turn never ends, so that later messages only wait.
async fn busy(stack: &Stack) -> Value {
    stack.script([Reply::silence()]);
    let message = json!({ "session_id": stack.session().await, "text": "Wait" });
    stack.api.must("SendMessage", message.clone()).await;
    message
}

#[tokio::test]
async fn a_session_and_its_long_work_settings_are_limited() {
    let (stack, mut tally) = (Stack::alone().await, Tally::default());
    let api = &stack.api;
    let rows = [
        most("session_id", 64, text),
        most("request_id", 64, text),
        most("title", KIB, text),
        most("labels", 64, map),
        most("labels", 256, |n| json!({ x(n): "" })),
        most("labels.a", 512, text),
        most("user_id", 256, text),
        most("initial_messages", 50, |n| list(n, |text| json!({ "text": text }))),
        most("correlation_id", 256, text),
    ];
    tally.fields(api, "CreateSession", json!({}), rows).await;
    let priced = json!({ "agent": { "model": { "prices": {} } } });
    let rows = [lowest("budget.max_cost", 1e-6), highest("budget.max_cost", 1e12)];
    tally.fields(api, "CreateSession", priced, rows).await;

    let session = json!({ "session_id": stack.session().await });
    tally.fields(api, "GetPrompt", session.clone(), [most("text", MIB, text)]).await;
    tally.fields(api, "RunTask", session.clone(), [most("task", MIB, text)]).await;
    tally.fields(api, "Compact", session.clone(), [most("instructions", 64 * KIB, text)]).await;
    let context = with(&session, "name", json!("a"));
    tally.fields(api, "SetContext", context, [most("text", 64 * KIB, text)]).await;
    let pieces = async |n| {
        let piece = json!({ "session_id": stack.session().await, "text": "Note" });
        for index in 0..n {
            api.call("SetContext", with(&piece, "name", json!(format!("n{index}")))).await?;
        }
        Ok::<_, String>(())
    };
    tally.refuses("context", 32, &["ResourceExhausted TOO_MUCH_CONTEXT", "32"], pieces).await;

    let session_id = &busy(&stack).await["session_id"];
    let goal = json!({ "session_id": session_id, "objective": "Win" });
    let rows =
        [most("objective", 64 * KIB, text), most("budget.max_continuations", 100_000, number)];
    tally.fields(api, "SetGoal", goal, rows).await;
    let pause = json!({ "session_id": session_id, "state": "GOAL_STATE_PAUSED" });
    tally.fields(api, "UpdateGoal", pause, [most("note", 64 * KIB, text)]).await;
}

#[tokio::test]
async fn a_message_and_its_options_are_limited() {
    let (stack, mut tally) = (Stack::alone().await, Tally::default());
    let (api, message) = (&stack.api, busy(&stack).await);
    // The tool's name takes 3 bytes.
    let options = |n| json!([{ "name": "a", "description": x(payload(payload(n) - 3)) }]);
    let rows = [
        most("text", MIB, text),
        most("attachments", 100, images),
        most("attachments[0].name", 255, text),
        most("options.client_tools", 512 * KIB, options).naming("options"),
        most("options.client_tools", 256, tools),
        most("options.allowed_tools", 256, names),
        most("options.output_schema_json", 64 * KIB, schema),
    ];
    tally.fields(api, "SendMessage", with(&message, "attachments", images(1)), rows).await;

    let round = with(&message, "options.round_robin.participants", participants(1));
    let rows = [
        most("options.round_robin.participants", 32, participants),
        most("options.round_robin.participants[0].tools", 256, names),
        least("options.round_robin.max_speeches", 1, number),
        most("options.round_robin.max_speeches", 1_000, number),
        most("options.round_robin.closing_phrase", KIB, text),
    ];
    tally.fields(api, "SendMessage", round, rows).await;

    let outcome = json!({ "checks": ["true"], "protected_paths": ["tests"] });
    let rows = [
        most("options.outcome.rubric", 64 * KIB, text),
        most("options.outcome.checks", 32, names),
        most("options.outcome.checks[0]", 64 * KIB, text),
        most("options.outcome.protected_paths", 256, names),
        most("options.outcome.protected_paths[0]", KIB, text),
        most("options.outcome.max_revisions", 100, number),
        most("options.outcome.check_timeout", 3_600, seconds).stated("1h"),
    ];
    tally.fields(api, "SendMessage", with(&message, "options.outcome", outcome), rows).await;

    let page = async |n: usize| {
        let message = busy(&stack).await;
        for (id, bytes) in [("a", MIB), ("b", MIB), ("c", n - 2 * MIB)] {
            let (delivery, state) = (Delivery::NextTurn.into(), MessageState::Pending.into());
            let listed = InboxMessage { request_id: id.into(), delivery, state, ..<_>::default() };
            let message = with(&message, "text", text(payload(bytes - listed.encoded_len())));
            api.must("SendMessage", with(&message, "request_id", json!(id))).await;
        }
        let session = json!({ "session_id": message["session_id"] });
        api.must("ListPendingMessages", session).await["next_page_token"].is_null()
    };
    tally.cuts("a page", 3 * MIB, page).await;

    let unread = async |n: usize| {
        let id = format!("unread{n}");
        api.must("CreateSession", json!({ "session_id": id })).await;
        stack.sql(&format!("UPDATE sessions SET inbox_head = {n} - 1 WHERE name = '{id}'"));
        api.call("SendMessage", json!({ "session_id": id, "text": "Hi" })).await
    };
    tally.refuses("unread", 1_000, &["ResourceExhausted INBOX_FULL", "1000"], unread).await;
}

#[tokio::test]
async fn answers_to_a_waiting_turn_are_limited() {
    let (stack, mut tally) = (Stack::alone().await, Tally::default());
    stack.script([Reply::call("n0", json!({}))]);
    for (action, pending, method, row) in [
        ("POLICY_ACTION_ALLOW", "tool_call", "SubmitToolResult", most("text", MIB, text)),
        ("POLICY_ACTION_ASK", "approval", "ResolveApproval", most("reason", 16 * KIB, text)),
    ] {
        let policies = json!({ "default": { "rules": [{ "tool": "n0", "action": action }] } });
        stack.agent(json!({ "client_tools": tools(1), "policies": policies })).await;
        let waiting = stack.api.must("RunTask", json!({ "task": "Go" })).await;
        let call_id = &waiting["pending_actions"][0][pending]["call_id"];
        let answer = json!({ "session_id": waiting["session_id"], "call_id": call_id });
        tally.fields(&stack.api, method, answer, [row]).await;
    }
}

/// A hook that allows a task that is a number, with a response of that many bytes.
struct Wordy;

#[tonic::async_trait]
impl HookService for Wordy {
    async fn decide(
        &self,
        request: Request<DecideRequest>,
    ) -> Result<Response<DecideResponse>, Status> {
        let bytes: usize = request.get_ref().text.parse().unwrap();
        let allow = DecideResponse { decision: Decision::Allow.into(), ..Default::default() };
        let reason = x(payload(bytes - allow.encoded_len()));
        Ok(Response::new(DecideResponse { reason, ..allow }))
    }

    async fn observe(
        &self,
        _: Request<ObserveRequest>,
    ) -> Result<Response<ObserveResponse>, Status> {
        Ok(Response::new(ObserveResponse {}))
    }
}

#[tokio::test]
async fn hooks_and_guardrails_are_limited() {
    let (stack, mut tally) = (Stack::alone().await, Tally::default());
    let incoming = TcpIncoming::bind(([127, 0, 0, 1], 0).into()).unwrap();
    let url = format!("http://{}", incoming.local_addr().unwrap());
    tokio::spawn(Server::builder().serve_with_incoming(HookServiceServer::new(Wordy), incoming));
    let hook =
        json!({ "name": "h", "url": url, "points": ["HOOK_POINT_INPUT"], "timeout": "120s" });
    stack.agent(json!({ "hooks": [hook] })).await;
    let answer = async |n: usize| stack.run(json!({ "task": n.to_string() })).await;
    tally.refuses("a hook's answer", MIB, &["POLICY_VIOLATION", "1048576"], answer).await;

    let guardrail = json!({ "pattern": "@", "replacement": x(64 * KIB) });
    stack.agent(json!({ "input_guardrails": [guardrail] })).await;
    let rewrite = async |n| stack.run(json!({ "task": "@".repeat(32) + &x(n - 2 * MIB) })).await;
    tally.refuses("a rewritten text", 2 * MIB, &["POLICY_VIOLATION", "2 MiB"], rewrite).await;
}

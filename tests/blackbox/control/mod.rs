//! Tests toolsets, client tools, code mode, policy, hooks and guards.

mod addresses;
mod client_tools;
mod code_mode;
mod definitions;
mod guardrails;
mod guards;
pub mod hook_server;
mod hooks;
mod policy;

use berth_api::v1::pending_action::Action;
use berth_api::v1::*;
use tonic::Status;

pub use self::hook_server::HookServer;
use crate::sessions::Chat;

/// The default agent with every built-in tool, and a client tool `lookup` that takes an integer.
pub fn agent() -> Agent {
    let schema = r#"{"type":"object","properties":{"id":{"type":"integer"}},"required":["id"]}"#;
    Agent {
        agent_id: "default".into(),
        toolset: Some(Toolset::default()),
        client_tools: vec![ClientTool {
            name: "lookup".into(),
            input_schema_json: schema.into(),
            ..Default::default()
        }],
        ..Default::default()
    }
}

pub fn rule(tool: &str, pattern: &str, action: PolicyAction) -> PolicyRule {
    PolicyRule {
        tool: tool.into(),
        pattern: pattern.into(),
        action: action.into(),
        reason: "house rule".into(),
        ..Default::default()
    }
}

pub fn with_rules(rules: impl Into<Vec<PolicyRule>>) -> Agent {
    Agent {
        policies: [("default".into(), Policy { rules: rules.into(), ..Default::default() })].into(),
        ..agent()
    }
}

/// The id and arguments of each call that a waiting turn needs an answer to.
pub fn waiting(answer: &RunTaskResponse) -> Vec<(String, String)> {
    assert_eq!((answer.success, answer.stop_reason()), (false, StopReason::Waiting), "{answer:?}");
    let calls =
        answer.pending_actions.iter().map(|pending| match pending.action.clone().unwrap() {
            Action::ToolCall(call) => (call.call_id, call.arguments_json),
            Action::Approval(call) => (call.call_id, call.arguments_json),
            Action::Input(question) => (question.input_id, question.schema_json),
        });
    calls.collect()
}

pub async fn submit(chat: &Chat, call_id: &str, text: &str) -> Result<(), Status> {
    let request = SubmitToolResultRequest {
        session_id: chat.id.clone(),
        call_id: call_id.into(),
        text: text.into(),
        ..Default::default()
    };
    chat.client().submit_tool_result(request).await.map(drop)
}

pub async fn resolve(chat: &Chat, call_id: &str, approve: bool) -> Result<(), Status> {
    let request = ResolveApprovalRequest {
        session_id: chat.id.clone(),
        call_id: call_id.into(),
        approve,
        reason: "not today".into(),
        ..Default::default()
    };
    chat.client().resolve_approval(request).await.map(drop)
}

/// Everything that a client can read of the session.
async fn visible(chat: &Chat) -> String {
    let messages = chat
        .client()
        .list_messages(ListMessagesRequest { session_id: chat.id.clone(), ..Default::default() })
        .await;
    format!("{:?} {:?}", chat.events().await, messages.unwrap().into_inner())
}

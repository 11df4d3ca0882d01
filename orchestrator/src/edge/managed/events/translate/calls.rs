//! Tool calls. A call is shown once the gate has judged it, since its event holds the verdict.

use berth_api::v1::*;
use serde_json::{Value, json};

use super::status::Retry;
use super::{Ids, Translator, content};

/// Between a server's name and its tool's.
const MCP_SEPARATOR: &str = "__";

#[derive(Default)]
pub struct Call {
    name: String,
    arguments_json: String,
    /// Set once it has been shown.
    kind: Option<ToolKind>,
    is_asking: bool,
    /// The sub-agent that made it.
    thread_id: Option<String>,
}

#[derive(Clone, Copy, PartialEq)]
enum ToolKind {
    BuiltIn,
    Mcp,
    Custom,
}

pub fn confirmation(ids: &Ids, call_id: &str, is_allowed: bool, reason: &str) -> Value {
    json!({
        "type": "user.tool_confirmation",
        "tool_use_id": ids.event(call_id),
        "result": if is_allowed { "allow" } else { "deny" },
        "deny_message": crate::edge::managed::values::non_empty(reason),
    })
}

pub fn custom_result(ids: &Ids, call_id: &str, content: Vec<Value>, is_error: bool) -> Value {
    json!({
        "type": "user.custom_tool_result",
        "custom_tool_use_id": ids.event(call_id),
        "content": content,
        "is_error": is_error,
    })
}

impl Translator {
    pub(super) fn note_call(&mut self, ToolCall { call_id, name, arguments_json, .. }: ToolCall) {
        self.turn.calls.insert(call_id, Call { name, arguments_json, ..Call::default() });
    }

    pub(super) fn approval_requested(
        &mut self,
        asked: &ApprovalRequested,
        thread_id: Option<&str>,
    ) {
        self.checked_call(&asked.call_id, &asked.name, &asked.arguments_json, thread_id)
            .is_asking = true;
        self.show(&asked.call_id, asked.is_client_tool, "ask");
    }

    pub(super) fn call_deferred(&mut self, call: &ToolCallDeferred, thread_id: Option<&str>) {
        self.checked_call(&call.call_id, &call.name, &call.arguments_json, thread_id);
        self.show(&call.call_id, true, "allow");
    }

    pub(super) fn call_started(&mut self, call_id: &str) {
        self.resume();
        self.show(call_id, false, "allow");
    }

    pub(super) fn confirm(&mut self, call_id: &str, is_allowed: bool, reason: &str) {
        let Some(call) = self.turn.calls.get_mut(call_id) else { return };
        call.is_asking = false;
        let mut body = confirmation(&self.scope.ids, call_id, is_allowed, reason);
        body["session_thread_id"] = json!(call.thread_id);
        self.emit(self.scope.ids.confirmation(call_id), body);
    }

    pub(super) fn call_finished(&mut self, finished: ToolCallFinished) {
        let is_refused = finished.outcome() == ToolOutcome::PolicyViolation;
        let result = finished.result.unwrap_or_default();
        let call_id = &result.call_id;
        // A call that never ran is not shown as a custom one, which some clients would run.
        self.show(call_id, false, "deny");
        if is_refused && self.turn.calls.get(call_id).is_some_and(|call| call.is_asking) {
            self.confirm(call_id, false, &finished.denial_reason);
        }
        self.result(call_id, content::of_result(&result), result.is_error);
    }

    pub(super) fn result(&mut self, call_id: &str, content: Vec<Value>, is_error: bool) {
        let Some(call) = self.turn.calls.remove(call_id) else { return };
        let ids = &self.scope.ids;
        let of = |kind: &str, field: &str, content| json!({ "type": kind, field: ids.event(call_id), "content": content, "is_error": is_error });
        let mut body = match call.kind {
            Some(ToolKind::Custom) => custom_result(ids, call_id, content, is_error),
            Some(ToolKind::Mcp) => of("agent.mcp_tool_result", "mcp_tool_use_id", content),
            Some(ToolKind::BuiltIn) | None => of("agent.tool_result", "tool_use_id", content),
        };
        if let Some(thread_id) = call.thread_id {
            body["session_thread_id"] = thread_id.into();
        }
        self.emit(ids.result(call_id), body);
    }

    /// This API has no event for an MCP server's question.
    pub(super) fn input_requested(&mut self, question: &InputRequested) {
        let message = format!(
            "the tool {} asks a question, which this API cannot answer; call AnswerInput with the input_id {}, or interrupt the session. It asks: {}",
            question.name, question.input_id, question.message
        );
        self.error(json!({ "type": "unknown_error", "message": message }), Retry::Retrying);
    }

    /// Replaces the model's arguments with those that the call will run with.
    fn checked_call(
        &mut self,
        call_id: &str,
        name: &str,
        arguments_json: &str,
        thread_id: Option<&str>,
    ) -> &mut Call {
        let call = self.turn.calls.entry(call_id.into()).or_default();
        call.name = name.into();
        call.arguments_json = arguments_json.into();
        call.thread_id = thread_id.map(Into::into);
        call
    }

    fn show(&mut self, call_id: &str, is_custom: bool, permission: &str) {
        let Some(call) = self.turn.calls.get_mut(call_id) else { return };
        if call.kind.is_some() {
            return;
        }
        let (kind, mut body) = match call.name.split_once(MCP_SEPARATOR) {
            _ if is_custom => {
                (ToolKind::Custom, json!({ "type": "agent.custom_tool_use", "name": call.name }))
            }
            Some((server, name)) => (
                ToolKind::Mcp,
                json!({ "type": "agent.mcp_tool_use", "name": name, "mcp_server_name": server }),
            ),
            None => (ToolKind::BuiltIn, json!({ "type": "agent.tool_use", "name": call.name })),
        };
        call.kind = Some(kind);
        // Arguments that are not an object get an error as their result.
        body["input"] =
            Value::Object(serde_json::from_str(&call.arguments_json).unwrap_or_default());
        body["evaluated_permission"] = permission.into();
        body["session_thread_id"] = json!(call.thread_id);
        self.emit(self.scope.ids.event(call_id), body);
    }
}

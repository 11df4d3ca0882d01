//! The session's status and its errors.
//!
//! A session is idle when its turn waits for a client, or when it has neither a turn nor a queued
//! message. It stays running from one queued message to the next.

use berth_api::v1::*;
use serde_json::{Value, json};

use super::{Translator, Turn, content};

#[derive(Clone, Copy, PartialEq)]
pub enum Status {
    Idle,
    Running,
    Rescheduled,
    Terminated,
}

impl Status {
    pub fn name(self) -> &'static str {
        match self {
            Self::Idle => "idle",
            Self::Running => "running",
            Self::Rescheduled => "rescheduled",
            Self::Terminated => "terminated",
        }
    }
}

pub enum Retry {
    Retrying,
    Exhausted,
}

/// Why a turn ended, as one of this API's few reasons.
pub fn stop_reason(result: &TurnResult) -> &'static str {
    match result.stop_reason() {
        StopReason::Completed | StopReason::Interrupted | StopReason::OutcomeNotMet => "end_turn",
        StopReason::Refusal => "refusal",
        StopReason::BudgetReached => "budget_reached",
        _ => FAILED,
    }
}

const FAILED: &str = "retries_exhausted";

impl Translator {
    pub(super) fn resume(&mut self) {
        if self.status != Status::Running {
            self.set_status(Status::Running, None);
        }
    }

    pub(super) fn set_status(&mut self, status: Status, stop_reason: Option<Value>) {
        self.status = status;
        if self.scope.parent_thread_id.is_some() {
            let (thread_id, name) = (self.scope.session_id.clone(), self.scope.agent_name.clone());
            return self.thread_status(&thread_id, &name, status, stop_reason);
        }
        let mut body = json!({ "type": format!("session.status_{}", status.name()) });
        if let Some(stop_reason) = stop_reason {
            body["stop_reason"] = stop_reason;
            body["stop_details"] = Value::Null;
        }
        self.emit_part(status.name(), body);
    }

    /// `error` has the type and the message.
    pub(super) fn error(&mut self, mut error: Value, retry: Retry) {
        let retry = match retry {
            Retry::Retrying => "retrying",
            Retry::Exhausted => "exhausted",
        };
        error["retry_status"] = json!({ "type": retry });
        self.emit_part("error", json!({ "type": "session.error", "error": error }));
    }

    pub(super) fn requires_action<'a>(&self, call_ids: impl Iterator<Item = &'a String>) -> Value {
        let event_ids = Vec::from_iter(call_ids.map(|id| self.scope.ids.event(id)));
        json!({ "type": "requires_action", "event_ids": event_ids })
    }

    pub(super) fn turn_waiting(&mut self, waiting: &TurnWaiting) {
        self.set_status(Status::Idle, Some(self.requires_action(waiting.ids.iter())));
    }

    pub(super) fn turn_ended(&mut self, result: &TurnResult) {
        self.abandon_evaluation(result);
        let reason = stop_reason(result);
        if reason == FAILED {
            let kind = match result.stop_reason() {
                StopReason::ModelError => "model_request_failed_error",
                _ => "unknown_error",
            };
            self.error(json!({ "type": kind, "message": result.error }), Retry::Exhausted);
        }
        if let Some(parent) = self.scope.parent_thread_id.clone() {
            let (kind, content) = ("agent.thread_message_sent", [content::text(&result.output)]);
            self.emit_part(
                "sent",
                json!({ "type": kind, "content": content, "to_session_thread_id": parent }),
            );
        } else if let Some(usage) = result.session_usage {
            self.emit_part(
                "usage",
                json!({ "type": "session.usage", "usage": super::model::usage(Some(usage)) }),
            );
        }
        self.turn = Turn::default();
        self.stop_reason = Some(json!({ "type": reason }));
        self.idle_if_done();
    }

    pub(super) fn message_dropped(&mut self, dropped: &MessageDropped) {
        self.dequeue(&dropped.request_id);
        if dropped.reason() == DropReason::PolicyViolation {
            let message = format!("a message was refused: {}", dropped.detail);
            self.error(json!({ "type": "unknown_error", "message": message }), Retry::Exhausted);
        }
        // The client that sent it waits for the session to go idle.
        if self.turn.number == 0 {
            self.stop_reason.get_or_insert_with(|| json!({ "type": "end_turn" }));
            self.idle_if_done();
        }
    }

    pub(super) fn session_closed(&mut self) {
        self.set_status(Status::Terminated, None);
    }

    fn idle_if_done(&mut self) {
        if self.queue.is_empty() {
            let stop_reason = self.stop_reason.take();
            self.set_status(Status::Idle, stop_reason);
        }
    }
}

//! What a session's log says of its sub-agents.

use berth_api::v1::pending_action::Action;
use berth_api::v1::*;
use serde_json::{Value, json};

use super::status::{self, Status};
use super::{Translator, content};

#[derive(Clone)]
pub struct Thread {
    id: String,
    agent_name: String,
    /// The calls for which it needs a client.
    waits_for: Vec<String>,
}

impl Translator {
    pub(super) fn thread_started(&mut self, started: ThreadStarted) {
        let arguments: Value = serde_json::from_str(&started.arguments_json).unwrap_or_default();
        let agent_name = match arguments["agent"].as_str().unwrap_or_default() {
            "" => self.scope.agent_name.clone(),
            id => self.scope.member_names.get(id).map_or(id, String::as_str).to_owned(),
        };
        let id = started.session_id;
        let created = json!({ "type": "session.thread_created", "session_thread_id": id, "agent_name": agent_name });
        self.emit_part("created", created);
        let sent = json!({
            "type": "agent.thread_message_sent",
            "content": [content::text(arguments["prompt"].as_str().unwrap_or_default())],
            "to_session_thread_id": id,
            "to_agent_name": agent_name,
        });
        self.emit_part("sent", sent);
        self.thread_status(&id, &agent_name, Status::Running, None);
        self.turn.threads.insert(started.thread, Thread { id, agent_name, waits_for: Vec::new() });
    }

    pub(super) fn thread_waiting(&mut self, waiting: &ThreadWaiting) {
        let Some(mut thread) = self.turn.threads.get(&waiting.thread).cloned() else { return };
        thread.waits_for.clear();
        let mut question = None;
        for action in waiting.pending_actions.iter().filter_map(|it| it.action.as_ref()) {
            let id = match action {
                Action::ToolCall(call) => {
                    self.call_deferred(call, Some(&thread.id));
                    &call.call_id
                }
                Action::Approval(asked) => {
                    self.approval_requested(asked, Some(&thread.id));
                    &asked.call_id
                }
                Action::Input(asked) => &question.insert(asked).input_id,
            };
            thread.waits_for.push(id.clone());
        }
        if let Some(question) = question {
            self.input_requested(question);
        }
        self.report_wait(waiting.thread, thread);
    }

    pub(super) fn thread_answered(&mut self, answer: &ThreadAnswered) {
        if answer.is_approval {
            self.confirm(&answer.call_id, answer.ok, "");
        } else {
            // The result's text is in the thread's own events.
            self.result(&answer.call_id, Vec::new(), !answer.ok);
        }
        let Some(mut thread) = self.turn.threads.get(&answer.thread).cloned() else { return };
        thread.waits_for.retain(|id| *id != answer.call_id);
        self.report_wait(answer.thread, thread);
    }

    pub(super) fn thread_ended(&mut self, ended: &ThreadEnded) {
        let Some(Thread { id, agent_name, .. }) = self.turn.threads.remove(&ended.thread) else {
            return;
        };
        let result = ended.result.clone().unwrap_or_default();
        let received = json!({
            "type": "agent.thread_message_received",
            "content": [content::text(if result.success { &result.output } else { &result.error })],
            "from_session_thread_id": id,
            "from_agent_name": agent_name,
        });
        self.emit_part("received", received);
        let stop_reason = json!({ "type": status::stop_reason(&result) });
        self.thread_status(&id, &agent_name, Status::Idle, Some(stop_reason));
        self.thread_status(&id, &agent_name, Status::Terminated, None);
    }

    pub(super) fn thread_status(
        &mut self,
        id: &str,
        agent_name: &str,
        status: Status,
        stop_reason: Option<Value>,
    ) {
        let kind = format!("session.thread_status_{}", status.name());
        let mut body = json!({ "type": kind, "session_thread_id": id, "agent_name": agent_name });
        if let Some(stop_reason) = stop_reason {
            body["stop_reason"] = stop_reason;
            body["stop_details"] = Value::Null;
        }
        self.emit_part(&format!("thread_{}", status.name()), body);
    }

    fn report_wait(&mut self, number: i32, thread: Thread) {
        if thread.waits_for.is_empty() {
            self.thread_status(&thread.id, &thread.agent_name, Status::Running, None);
        } else {
            let stop_reason = self.requires_action(thread.waits_for.iter());
            self.thread_status(&thread.id, &thread.agent_name, Status::Idle, Some(stop_reason));
        }
        self.turn.threads.insert(number, thread);
        if self.turn.threads.values().all(|thread| thread.waits_for.is_empty()) {
            self.resume();
        }
    }
}

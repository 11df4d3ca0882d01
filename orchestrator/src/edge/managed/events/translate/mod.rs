//! Translates a session's log, entry by entry, into this API's events. It does no I/O, so a list and
//! a stream give the same events.
//!
//! Its state is empty whenever the session is at rest, so it can start at any such point.

mod calls;
mod evaluations;
mod model;
mod status;
mod threads;

use std::collections::BTreeMap;

use berth_api::v1::event::Kind;
use berth_api::v1::*;
use prost_types::Timestamp;
use serde_json::{Value, json};

pub use self::calls::{confirmation, custom_result};
pub use self::model::{MESSAGE_PART, THINKING_PART};
use super::ids::Ids;
use super::{content, outcomes};
use crate::edge::managed::sessions::Budget;
use crate::edge::managed::{agents, values};

/// Starts the name of the context that a `system.message` sets.
pub const SYSTEM_CONTEXT: &str = "system-";

/// Whose log it is.
#[derive(Clone)]
pub struct Scope {
    pub ids: Ids,
    pub session_id: String,
    pub agent_name: String,
    /// The names of the agents in its roster, by id.
    member_names: BTreeMap<String, String>,
    /// Set for a sub-agent.
    pub parent_thread_id: Option<String>,
    /// The session was open at this entry, so an end before it is that of a fork's source.
    open_at: i64,
}

impl Scope {
    pub fn of(session: &Session) -> Self {
        let is_closed = matches!(session.state(), SessionState::Archived | SessionState::Expired);
        let name = |agent: &Agent| agents::name(agent).to_owned();
        let roster = session.agent.iter().flat_map(|agent| &agent.roster);
        let members = roster.flat_map(|roster| &roster.members);
        let members = members.flat_map(|member| &member.definition).chain(&session.agent);
        Self {
            ids: Ids::of_session(&session.session_id),
            session_id: session.session_id.clone(),
            agent_name: session.agent.as_ref().map(name).unwrap_or_default(),
            member_names: members.map(|agent| (agent.agent_id.clone(), name(agent))).collect(),
            parent_thread_id: None,
            open_at: if is_closed { 0 } else { session.last_sequence },
        }
    }

    pub fn is_end(&self, entry: &Event) -> bool {
        matches!(entry.kind, Some(Kind::SessionClosed(_))) && entry.sequence > self.open_at
    }
}

pub struct Translated {
    pub body: Value,
    /// `None` for the echo of a message that is still queued.
    pub time: Option<Timestamp>,
}

pub struct Translator {
    scope: Scope,
    /// The messages that the model has not seen, each with the time at which it came.
    queue: Vec<(MessageReceived, Timestamp)>,
    status: status::Status,
    /// What the last turn ended with, for when the messages after it are withdrawn.
    stop_reason: Option<Value>,
    turn: Turn,
    sequence: i64,
    time: Timestamp,
    output: Vec<Translated>,
}

#[derive(Default)]
struct Turn {
    number: i32,
    calls: BTreeMap<String, calls::Call>,
    threads: BTreeMap<i32, threads::Thread>,
    outcome: Option<evaluations::Outcome>,
}

impl Translator {
    pub fn new(scope: Scope) -> Self {
        Self {
            scope,
            queue: Vec::new(),
            status: status::Status::Idle,
            stop_reason: None,
            turn: Turn::default(),
            sequence: 0,
            time: Timestamp::default(),
            output: Vec::new(),
        }
    }

    /// The events for the next entry of the log.
    pub fn take(&mut self, entry: Event) -> Vec<Translated> {
        self.sequence = entry.sequence;
        self.time = entry.time.unwrap_or_default();
        let is_end = self.scope.is_end(&entry);
        let Some(kind) = entry.kind else { return Vec::new() };
        match kind {
            Kind::MessageReceived(message) => {
                self.output.push(self.message(&message, self.time, None));
                self.queue.push((message, self.time));
            }
            Kind::MessageSteered(steered) => self.deliver(&steered.request_id),
            Kind::MessageDropped(dropped) => self.message_dropped(&dropped),
            Kind::ContextSet(context) => self.context_set(&context),
            Kind::TurnStarted(started) => {
                self.turn = Turn { number: started.turn, ..Turn::default() };
                self.deliver(&started.request_id);
                self.resume();
            }
            Kind::TurnWaiting(waiting) => self.turn_waiting(&waiting),
            Kind::TurnStopping(it) if it.stop_reason() == StopReason::Interrupted => {
                let id = self.scope.ids.interrupt(self.turn.number);
                self.emit(id, json!({ "type": "user.interrupt" }));
            }
            Kind::TurnEnded(result) => self.turn_ended(&result),
            Kind::SessionUpdated(updated) => self.session_updated(updated),
            Kind::SessionClosed(_) if is_end => self.session_closed(),
            // A fork has none of its source's queue.
            Kind::SessionForked(_) => *self = Self::new(self.scope.clone()),

            Kind::ModelCallStarted(_) => self.model_call_started(),
            Kind::ModelCallFinished(reply) => self.model_call_finished(reply),
            Kind::ModelCallFailed(failed) => self.model_call_failed(&failed),
            Kind::OutputReleased(released) => self.agent_message(self.sequence, &released.text),
            Kind::ContextCompacted(compacted) if compacted.error.is_empty() => {
                self.emit_part("compacted", json!({ "type": "agent.thread_context_compacted" }));
            }
            Kind::McpListingFinished(listing) => self.mcp_listing_finished(&listing),

            Kind::CellCalledTool(called) => {
                called.call.into_iter().for_each(|it| self.note_call(it))
            }
            Kind::ApprovalRequested(asked) => self.approval_requested(&asked, None),
            Kind::ApprovalGranted(granted) => self.confirm(&granted.call_id, true, ""),
            Kind::ToolCallDeferred(deferred) => self.call_deferred(&deferred, None),
            Kind::ToolCallStarted(started) => self.call_started(&started.call_id),
            Kind::ToolCallFinished(finished) => self.call_finished(finished),
            Kind::InputRequested(question) => self.input_requested(&question),

            Kind::ThreadStarted(started) => self.thread_started(started),
            Kind::ThreadWaiting(waiting) => self.thread_waiting(&waiting),
            Kind::ThreadAnswered(answer) => self.thread_answered(&answer),
            Kind::ThreadEnded(ended) => self.thread_ended(&ended),

            Kind::EvaluationStarted(started) => self.evaluation_started(&started),
            Kind::InspectionFinished(_) => self.evaluation_ongoing(),
            Kind::EvaluationFinished(evaluation) => self.evaluation_finished(&evaluation),
            _ => {}
        }
        std::mem::take(&mut self.output)
    }

    /// The messages that still wait for a turn.
    pub fn queued(&self) -> Vec<Translated> {
        self.queue.iter().map(|(message, time)| self.message(message, *time, None)).collect()
    }

    fn emit(&mut self, id: String, mut body: Value) {
        body["id"] = id.into();
        body["processed_at"] = values::time(Some(self.time));
        self.output.push(Translated { body, time: Some(self.time) });
    }

    /// Emits an event that nothing refers to. `part` tells it from this entry's others.
    fn emit_part(&mut self, part: &str, body: Value) {
        self.emit(self.scope.ids.part(self.sequence, part), body);
    }

    fn message(
        &self,
        message: &MessageReceived,
        received: Timestamp,
        time: Option<Timestamp>,
    ) -> Translated {
        let Scope { ids, parent_thread_id, .. } = &self.scope;
        let criteria = message.options.as_ref().and_then(|options| options.outcome.as_ref());
        let content = content::of_message(&message.content);
        // Only a user's message may lack a time.
        let (mut body, shown_time) = match (criteria, parent_thread_id) {
            (Some(criteria), _) => {
                let mut body = outcomes::render_definition(
                    &berth_machine::text_of(&message.content),
                    criteria,
                );
                body["outcome_id"] = ids.outcome(&message.request_id).into();
                (body, Some(received))
            }
            (None, Some(parent)) if message.delivery() != Delivery::Steer => {
                let kind = "agent.thread_message_received";
                (
                    json!({ "type": kind, "content": content, "from_session_thread_id": parent }),
                    Some(received),
                )
            }
            (None, _) => (json!({ "type": "user.message", "content": content }), time),
        };
        body["id"] = ids.message(&message.request_id).into();
        body["processed_at"] = values::time(shown_time);
        Translated { body, time }
    }

    fn dequeue(&mut self, request_id: &str) -> Option<(MessageReceived, Timestamp)> {
        let index = self.queue.iter().position(|(it, _)| it.request_id == request_id)?;
        Some(self.queue.remove(index))
    }

    fn deliver(&mut self, request_id: &str) {
        let Some((message, received)) = self.dequeue(request_id) else { return };
        self.output.push(self.message(&message, received, Some(self.time)));
        if let Some(criteria) = message.options.and_then(|options| options.outcome) {
            self.turn.outcome =
                Some(evaluations::Outcome::new(self.scope.ids.outcome(request_id), &criteria));
        }
    }

    /// The event has only what changed.
    fn session_updated(&mut self, updated: SessionUpdated) {
        let SessionUpdated { title, labels, agent, budget, budget_removed } = updated;
        let mut body = json!({ "type": "session.updated" });
        let has_budget = budget.is_some() || budget_removed;
        for (field, value) in [
            ("title", title.map(|title| json!(values::non_empty(&title)))),
            ("metadata", labels.map(|it| json!(it.labels))),
            ("agent", agent.as_ref().map(agents::session_agent)),
            ("budget", has_budget.then(|| Budget::render(budget))),
        ] {
            if let Some(value) = value {
                body[field] = value;
            }
        }
        self.emit_part("updated", body);
    }

    fn context_set(&mut self, ContextSet { name, text }: &ContextSet) {
        let body = json!({ "type": "system.message", "content": [content::text(text)] });
        if text.is_empty() {
            return;
        }
        // Other names are set more than once.
        if name.starts_with(SYSTEM_CONTEXT) {
            self.emit(self.scope.ids.event(name), body);
        } else {
            self.emit_part("context", body);
        }
    }
}

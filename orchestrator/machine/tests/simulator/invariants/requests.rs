//! What the model is sent: a request that any provider accepts, and that keeps its cache.

use std::collections::BTreeSet;

use berth_api::v1::content_block::Block;
use berth_api::v1::event::Kind;
use berth_api::v1::{ModelStop, RewindScope, Role};
use berth_machine::features::session_budget::RESUME_ID_PREFIX;
use berth_machine::{Prompt, text_of};

use super::Findings;
use super::Invariant::{InputIsConsumedOnce, RequestsAreWellFormed, RequestsOnlyGrow};

#[derive(Default)]
pub struct Requests {
    last: Option<Prompt>,
    /// Messages delivered since the last request.
    unseen: Vec<String>,
    is_paused: bool,
}

impl Requests {
    pub fn logged(&mut self, kind: &Kind) {
        match kind {
            Kind::TurnStarted(started) => self.unseen.push(started.request_id.clone()),
            Kind::MessageSteered(steered) => self.unseen.push(steered.request_id.clone()),
            Kind::ModelCallFinished(reply) => self.is_paused = reply.stop() == ModelStop::Paused,
            // What must outlast these is checked in `context` and `rewinds`.
            Kind::ContextCompacted(compacted) if compacted.error.is_empty() => self.unseen.clear(),
            Kind::RequestRepaired(repaired) if !repaired.turns.is_empty() => self.unseen.clear(),
            // The provider accepted none of the requests that are taken back.
            Kind::RequestRepaired(repaired) if repaired.undoes_earlier => self.last = None,
            Kind::SessionRewound(rewound) if rewound.scope() != RewindScope::Files => {
                self.unseen.clear()
            }
            _ => {}
        }
    }

    pub fn sent(&mut self, prompt: Prompt, findings: &mut Findings) {
        let fault = self.fault(&prompt);
        findings.require(RequestsAreWellFormed, fault.is_none(), || fault.unwrap_or_default());
        // A message that resumes stopped work quotes a client's, and `context` checks that it is sent.
        self.unseen.retain(|request_id| !request_id.starts_with(RESUME_ID_PREFIX));
        for request_id in self.unseen.drain(..) {
            let said = prompt.messages.iter().filter(|message| message.author == "user");
            let texts = said.map(|message| text_of(&message.content));
            let texts = texts.filter(|text| !text.starts_with("[The budget has been raised"));
            let copies = texts.filter(|text| text.contains(&request_id)).count();
            findings.require(InputIsConsumedOnce, copies == 1, || {
                format!("the model is sent {request_id} {copies} times")
            });
        }
        if let Some(last) = &self.last
            && last.context_sequence == prompt.context_sequence
        {
            let has_grown = last.context == prompt.context
                && last.settings.name == prompt.settings.name
                && prompt.messages.starts_with(&last.messages);
            findings.require(RequestsOnlyGrow, has_grown, || {
                format!("{:?} does not start with {:?}", prompt.messages, last.messages)
            });
        }
        self.last = Some(prompt);
    }

    fn fault(&self, prompt: &Prompt) -> Option<String> {
        let mut unanswered = BTreeSet::new();
        for message in &prompt.messages {
            if message.role() != Role::Tool && !unanswered.is_empty() {
                return Some(format!("{message:?} comes before the results of {unanswered:?}"));
            }
            let is_paired = message.content.iter().all(|part| match &part.block {
                Some(Block::ToolCall(call)) => unanswered.insert(&call.call_id),
                Some(Block::ToolResult(result)) => unanswered.remove(&result.call_id),
                _ => true,
            });
            if !is_paired || message.content.is_empty() {
                return Some(format!("{message:?} is empty, repeats a call or answers none"));
            }
        }
        let (first, last) = (prompt.messages.first(), prompt.messages.last());
        if !unanswered.is_empty() {
            Some(format!("{unanswered:?} have no result"))
        } else if first.is_none_or(|first| first.role() != Role::User) {
            Some("it does not start with a user's message".into())
        } else if !self.is_paused && last.is_some_and(|last| last.role() == Role::Assistant) {
            Some("it ends with the model's own reply".into())
        } else {
            None
        }
    }
}

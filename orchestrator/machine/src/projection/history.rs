//! The message history that clients list.
//!
//! It is built from projected events only. Unlike the model's conversation it keeps every message
//! through compaction, and has a held answer only once that is released.

use std::sync::Arc;

use berth_api::v1::content_block::Block;
use berth_api::v1::event::Kind;
use berth_api::v1::{
    ContentBlock, Event, Message, MessageReceived, MessageSteered, RewindScope, Role, TurnStarted,
};

use super::{BERTH, USER, for_clients};

#[derive(Default)]
pub struct History {
    agent_id: String,
    /// The participant who is speaking, in a round-robin turn.
    speaker: Option<String>,
    turn: i32,
    queued: Vec<MessageReceived>,
    messages: Vec<Arc<Message>>,
    /// The messages as they were before each rewind, which a later rewind may return to.
    branches: Vec<(i64, Vec<Arc<Message>>)>,
}

impl History {
    /// Takes the next event as it is stored.
    pub fn apply(&mut self, event: &Event) {
        let Event { sequence, kind: Some(kind), .. } = for_clients(event.clone()) else { return };
        let single = |block| vec![ContentBlock { block: Some(block), ..Default::default() }];
        match kind {
            Kind::SessionCreated(created) => {
                self.agent_id = created.agent.map(|agent| agent.agent_id).unwrap_or_default()
            }
            Kind::SessionForked(_) => self.queued.clear(),
            Kind::SessionRewound(rewound) if rewound.scope() != RewindScope::Files => {
                self.rewind(sequence, rewound.through_sequence)
            }
            Kind::SpeechStarted(speech) => self.speaker = Some(speech.agent_id),
            Kind::TurnEnded(_) => self.speaker = None,
            Kind::MessageReceived(message) => self.queued.push(message),
            Kind::MessageDropped(dropped) => _ = self.dequeue(&dropped.request_id),
            Kind::TurnStarted(TurnStarted { turn, request_id }) => {
                self.turn = turn;
                let content = self.dequeue(&request_id);
                self.push(sequence, Role::User, USER.into(), content);
            }
            Kind::MessageSteered(MessageSteered { request_id, .. }) => {
                let content = self.dequeue(&request_id);
                self.push(sequence, Role::User, USER.into(), content);
            }
            Kind::NoticeAdded(notice) => {
                self.push(sequence, Role::User, BERTH.into(), single(Block::Text(notice.text)))
            }
            Kind::ModelCallFinished(reply) => {
                self.push(sequence, Role::Assistant, self.author(), reply.content)
            }
            Kind::OutputReleased(released) => {
                let content = single(Block::Text(released.text));
                self.push(sequence, Role::Assistant, self.author(), content);
            }
            Kind::ToolCallFinished(finished) if finished.parent_call_id.is_empty() => {
                let content = finished.result.map(Block::ToolResult).map(single);
                self.push(sequence, Role::Tool, BERTH.into(), content.unwrap_or_default());
            }
            _ => {}
        }
    }

    pub fn messages(&self) -> &[Arc<Message>] {
        &self.messages
    }

    fn author(&self) -> String {
        self.speaker.as_ref().unwrap_or(&self.agent_id).clone()
    }

    fn push(&mut self, sequence: i64, role: Role, author: String, content: Vec<ContentBlock>) {
        if !content.is_empty() {
            let message = Message { role: role.into(), author, content, turn: self.turn, sequence };
            self.messages.push(Arc::new(message));
        }
    }

    fn dequeue(&mut self, request_id: &str) -> Vec<ContentBlock> {
        let index = self.queued.iter().position(|message| message.request_id == request_id);
        index.map(|index| self.queued.remove(index).content).unwrap_or_default()
    }

    fn rewind(&mut self, sequence: i64, through: i64) {
        self.branches.push((sequence, std::mem::take(&mut self.messages)));
        let branch = self.branches.iter().find(|(left, _)| *left > through);
        let earlier = branch.into_iter().flat_map(|(_, messages)| messages);
        self.messages = earlier.filter(|message| message.sequence <= through).cloned().collect();
    }
}

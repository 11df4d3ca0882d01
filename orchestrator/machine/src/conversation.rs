//! The log read as messages: those that the model has seen, and those still queued.

use std::collections::VecDeque;
use std::sync::Arc;

use berth_api::v1::content_block::Block;
use berth_api::v1::event::Kind;
use berth_api::v1::{ContentBlock, Event, Message, MessageReceived, Role};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Conversation {
    agent_id: String,
    /// Whether this is read by clients, who see a held answer only once it is released.
    is_for_clients: bool,
    turn: i32,
    queue: VecDeque<MessageReceived>,
    messages: Vec<Arc<Message>>,
}

impl Conversation {
    /// A conversation that is to be given events from [`crate::for_clients`].
    pub fn for_clients() -> Self {
        Self { is_for_clients: true, ..Self::default() }
    }

    pub fn apply(&mut self, event: &Event) {
        let Some(kind) = &event.kind else { return };
        if let Some((role, author, content)) =
            self.said(kind).filter(|(.., content)| !content.is_empty())
        {
            let (turn, sequence) = (self.turn, event.sequence);
            self.messages.push(Arc::new(Message {
                role: role.into(),
                author,
                content,
                turn,
                sequence,
            }));
        }
    }

    pub fn messages(&self) -> &[Arc<Message>] {
        &self.messages
    }

    pub(crate) fn queue(&self) -> impl Iterator<Item = &MessageReceived> {
        self.queue.iter()
    }

    pub(crate) fn queued(&self, request_id: &str) -> Option<&MessageReceived> {
        self.queue.iter().find(|message| message.request_id == request_id)
    }

    /// Replaces a queued message's text, and keeps what is attached to it.
    pub(crate) fn rewrite(&mut self, request_id: &str, text: String) {
        if let Some(message) =
            self.queue.iter_mut().find(|message| message.request_id == request_id)
        {
            set_text(&mut message.content, text);
        }
    }

    fn said(&mut self, kind: &Kind) -> Option<(Role, String, Vec<ContentBlock>)> {
        match kind {
            Kind::SessionCreated(created) => {
                self.agent_id = created.agent.as_ref()?.agent_id.clone()
            }
            Kind::MessageReceived(message) => self.queue.push_back(message.clone()),
            Kind::MessageDropped(dropped) => drop(self.dequeue(&dropped.request_id)),
            Kind::TurnStarted(started) => {
                self.turn = started.turn;
                return self.deliver(&started.request_id);
            }
            Kind::MessageSteered(steered) => return self.deliver(&steered.request_id),
            Kind::NoticeAdded(notice) => {
                return Some((
                    Role::User,
                    "berth".into(),
                    vec![block(Block::Text(notice.text.clone()))],
                ));
            }
            Kind::ModelCallFinished(reply) => {
                return Some((Role::Assistant, self.agent_id.clone(), reply.content.clone()));
            }
            Kind::OutputReleased(released) if self.is_for_clients => {
                return Some((
                    Role::Assistant,
                    self.agent_id.clone(),
                    vec![block(Block::Text(released.text.clone()))],
                ));
            }
            Kind::ToolCallFinished(finished) if finished.parent_call_id.is_empty() => {
                let result = block(Block::ToolResult(finished.result.clone()?));
                return Some((Role::Tool, "berth".into(), vec![result]));
            }
            _ => {}
        }
        None
    }

    fn deliver(&mut self, request_id: &str) -> Option<(Role, String, Vec<ContentBlock>)> {
        Some((Role::User, "user".into(), self.dequeue(request_id)?.content))
    }

    fn dequeue(&mut self, request_id: &str) -> Option<MessageReceived> {
        let index = self.queue.iter().position(|message| message.request_id == request_id)?;
        self.queue.remove(index)
    }
}

pub fn block(block: Block) -> ContentBlock {
    ContentBlock { block: Some(block), provider_json: String::new() }
}

/// The text parts of `content`, joined.
pub fn text_of(content: &[ContentBlock]) -> String {
    let texts = content.iter().filter_map(|part| match &part.block {
        Some(Block::Text(text)) => Some(text.as_str()),
        _ => None,
    });
    texts.collect()
}

pub(crate) fn set_text(content: &mut Vec<ContentBlock>, text: String) {
    content.retain(|part| !matches!(part.block, Some(Block::Text(_))));
    content.push(block(Block::Text(text)));
}

//! The messages that the model is sent.
//!
//! Pruned and summarised messages are forgotten, so the conversation stays as small as one request.
//! Between such changes it only grows, so each request starts with the previous one.

use std::sync::Arc;

use berth_api::v1::content_block::Block;
use berth_api::v1::event::Kind;
use berth_api::v1::{Aside, ContentBlock, Message, Role};

use super::context::size;
use super::{EffectId, Entry};
use crate::projection::{self, BERTH, USER};
use crate::usage;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Conversation {
    messages: Vec<Arc<Message>>,
    /// Our estimate of the messages' size.
    tokens: i64,
    /// The provider's count of the last request and its reply, minus our estimate of its messages.
    correction: Option<i64>,
    /// The event that began the context epoch.
    epoch: i64,
    /// Whether the last message is a user's that no request has included yet.
    ends_unsent: bool,
    /// While changes are on trial, the conversation without them. It gets every new message too.
    original: Option<Box<Self>>,
}

impl Conversation {
    /// The conversation that the rewind `id` goes back to.
    pub(super) fn restored(messages: &[Message], id: EffectId) -> Self {
        let mut conversation = Self::default();
        conversation.rewrite(id, |empty| empty.extend(messages.iter().cloned().map(Arc::new)));
        conversation
    }

    /// `delivered` is the content of the user's message that the event took from the queue.
    pub(super) fn apply(
        &mut self,
        entry @ Entry { kind, id, .. }: Entry,
        turn: i32,
        author: &str,
        delivered: Option<Vec<ContentBlock>>,
    ) {
        if let Some(original) = &mut self.original {
            original.apply(entry, turn, author, delivered.clone());
        }
        let message = |role: Role, author: &str, content| Message {
            role: role.into(),
            author: author.into(),
            content,
            turn,
            sequence: id.0,
        };
        if let Some(content) = delivered {
            return self.push(message(Role::User, USER, content));
        }
        match kind {
            Kind::TurnEnded(_) | Kind::ModelCallStarted(_) => self.ends_unsent = false,
            Kind::ContextOpened(_) => self.begin_epoch(id),
            Kind::NoticeAdded(notice) => {
                let added =
                    message(Role::User, BERTH, vec![block(Block::Text(notice.text.clone()))]);
                if notice.ahead { self.push_ahead(added) } else { self.push(added) }
            }
            Kind::ModelCallFinished(reply) => {
                let mut content = reply.content.clone();
                projection::strip_sealed(&mut content);
                self.push(message(Role::Assistant, author, content));
                let counted = usage::tokens(reply.usage.unwrap_or_default());
                self.correction = (counted > 0).then(|| counted - self.tokens);
            }
            Kind::ToolCallFinished(finished) if finished.parent_call_id.is_empty() => {
                let content = finished.result.clone().map(Block::ToolResult).map(block);
                self.push(message(Role::Tool, BERTH, Vec::from_iter(content)));
            }
            _ => {}
        }
    }

    /// Changes earlier messages. That invalidates the provider's cache, so it begins an epoch.
    pub fn rewrite(&mut self, id: EffectId, change: impl FnOnce(&mut Vec<Arc<Message>>)) {
        change(&mut self.messages);
        self.tokens = self.messages.iter().map(|message| size::of_message(message)).sum();
        self.begin_epoch(id);
    }

    /// Puts the rewrites from now on on trial, unless some already are.
    pub fn begin_trial(&mut self) {
        if self.original.is_none() {
            self.original = Some(Box::new(self.clone()));
        }
    }

    /// Makes the rewrites on trial last.
    pub fn keep_trial(&mut self) {
        self.original = None;
    }

    /// Takes back the rewrites on trial.
    pub fn undo_trial(&mut self) {
        if let Some(original) = self.original.take() {
            *self = *original;
        }
    }

    pub fn is_on_trial(&self) -> bool {
        self.original.is_some()
    }

    /// The messages without the rewrites on trial.
    pub fn original_messages(&self) -> &[Arc<Message>] {
        &self.original.as_deref().unwrap_or(self).messages
    }

    pub fn messages(&self) -> &[Arc<Message>] {
        &self.messages
    }

    /// The messages up to and including the event `sequence`.
    pub fn through(&self, sequence: i64) -> &[Arc<Message>] {
        &self.messages[..self.messages.partition_point(|message| message.sequence <= sequence)]
    }

    /// The user's messages in one turn.
    pub(super) fn requests(&self, turn: i32) -> impl Iterator<Item = &Arc<Message>> {
        self.messages.iter().filter(move |message| message.turn == turn && is_request(message))
    }

    pub(super) fn tokens(&self) -> i64 {
        self.tokens
    }

    pub(super) fn correction(&self) -> Option<i64> {
        self.correction
    }

    pub(super) fn epoch(&self) -> i64 {
        self.epoch
    }

    fn begin_epoch(&mut self, id: EffectId) {
        self.epoch = id.0;
        self.correction = None;
    }

    fn push(&mut self, message: Message) {
        if message.content.is_empty() {
            return;
        }
        self.tokens += size::of_message(&message);
        self.ends_unsent = is_request(&message);
        self.messages.push(Arc::new(message));
    }

    /// Puts a notice before the user's unsent message, under that message's sequence.
    fn push_ahead(&mut self, notice: Message) {
        match self.messages.last() {
            Some(request) if self.ends_unsent => {
                let notice = Message { sequence: request.sequence, ..notice };
                self.tokens += size::of_message(&notice);
                self.messages.insert(self.messages.len() - 1, Arc::new(notice));
            }
            _ => self.push(notice),
        }
    }
}

/// Whether a user wrote the message.
pub fn is_request(message: &Message) -> bool {
    message.role() == Role::User && message.author == USER
}

pub fn block(block: Block) -> ContentBlock {
    ContentBlock { block: Some(block), ..Default::default() }
}

/// The text parts of `content`, joined, without a model's asides.
pub fn text_of(content: &[ContentBlock]) -> String {
    let texts = content.iter().filter_map(|part| match &part.block {
        Some(Block::Text(text)) if part.aside() == Aside::Unspecified => Some(text.as_str()),
        _ => None,
    });
    texts.collect()
}

//! The log read as messages. The model's copy forgets what is pruned or summarised, so it stays as
//! small as a request; a client's copy keeps everything.

use std::collections::VecDeque;
use std::sync::Arc;

use berth_api::v1::content_block::Block;
use berth_api::v1::event::Kind;
use berth_api::v1::{
    ContentBlock, ContextCompacted, Event, Message, MessageReceived, RewindScope, Role,
    SessionRewound, ToolResult,
};

use crate::context::size;
use crate::projection;

const USER: &str = "user";
pub(crate) const BERTH: &str = "berth";
const PRUNED: &str = "[This old result was removed to save room.]";
/// A shorter result is not worth pruning.
const MIN_PRUNED_BYTES: usize = 200;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Conversation {
    agent_id: String,
    /// The participant who has the floor, in a round.
    speaker: Option<String>,
    /// Whether this is read by clients, who see a held answer only once it is released.
    is_for_clients: bool,
    turn: i32,
    queue: VecDeque<MessageReceived>,
    messages: Vec<Arc<Message>>,
    tokens: i64,
    /// Whether the last message is a user's that no request has held yet.
    ends_unsent: bool,
    has_held_replies: bool,
    /// For clients: the messages as they stood at each rewind, which a later one may return to.
    branches: Vec<(i64, Vec<Arc<Message>>)>,
}

impl Conversation {
    /// A conversation that is to be given events from [`crate::for_clients`].
    pub fn for_clients() -> Self {
        Self { is_for_clients: true, ..Self::default() }
    }

    pub fn apply(&mut self, event: &Event) {
        let Some(kind) = &event.kind else { return };
        self.revise(kind, event.sequence);
        let Some((role, author, content)) =
            self.said(kind).filter(|(.., content)| !content.is_empty())
        else {
            return;
        };
        let (turn, sequence) = (self.turn, event.sequence);
        let mut message = Message { role: role.into(), author, content, turn, sequence };
        self.tokens += size::of_message(&message);
        let goes_ahead = matches!(kind, Kind::NoticeAdded(notice) if notice.ahead);
        match self
            .messages
            .last()
            .filter(|_| goes_ahead && self.ends_unsent && !self.is_for_clients)
        {
            Some(request) => {
                message.sequence = request.sequence;
                self.messages.insert(self.messages.len() - 1, Arc::new(message));
            }
            None => {
                self.ends_unsent = is_request(&message);
                self.messages.push(Arc::new(message));
            }
        }
    }

    pub fn messages(&self) -> &[Arc<Message>] {
        &self.messages
    }

    pub(crate) fn tokens(&self) -> i64 {
        self.tokens
    }

    pub(crate) fn has_held_replies(&self) -> bool {
        self.has_held_replies
    }

    /// Who writes the next reply.
    pub(crate) fn author(&self) -> &str {
        self.speaker.as_ref().unwrap_or(&self.agent_id)
    }

    /// The user's messages in one turn.
    pub(crate) fn requests(&self, turn: i32) -> impl Iterator<Item = &Arc<Message>> {
        self.messages.iter().filter(move |message| message.turn == turn && is_request(message))
    }

    /// Takes in an event that changes what is already there.
    fn revise(&mut self, kind: &Kind, sequence: i64) {
        match kind {
            Kind::SessionRewound(rewound) if rewound.scope() != RewindScope::Files => {
                self.rewind(rewound, sequence)
            }
            _ if self.is_for_clients => return,
            Kind::ContextCompacted(compacted) if compacted.error.is_empty() => {
                self.compact(compacted)
            }
            Kind::ResultsPruned(pruning) => {
                for message in
                    self.messages.iter_mut().filter(|old| old.sequence <= pruning.through_sequence)
                {
                    *message = pruned(message).map_or_else(|| message.clone(), Arc::new);
                }
            }
            _ => return,
        }
        self.tokens = self.messages.iter().map(|message| size::of_message(message)).sum();
    }

    fn compact(&mut self, compacted: &ContextCompacted) {
        let ContextCompacted { through_sequence, kept_sequences, text, .. } = compacted;
        self.messages.retain(|message| {
            message.sequence > *through_sequence
                || (is_request(message) && kept_sequences.contains(&message.sequence))
        });
        let content = vec![block(Block::Text(text.clone()))];
        let summary = Message {
            role: Role::User.into(),
            author: BERTH.into(),
            content,
            ..Default::default()
        };
        self.messages.insert(0, Arc::new(summary));
    }

    fn rewind(&mut self, rewound: &SessionRewound, sequence: i64) {
        self.ends_unsent = false;
        if !self.is_for_clients {
            return self.messages = rewound.messages.iter().cloned().map(Arc::new).collect();
        }
        self.branches.push((sequence, std::mem::take(&mut self.messages)));
        let branch = self.branches.iter().find(|(left, _)| *left > rewound.through_sequence);
        let earlier = branch.into_iter().flat_map(|(_, messages)| messages);
        self.messages = earlier
            .filter(|message| message.sequence <= rewound.through_sequence)
            .cloned()
            .collect();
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
            Kind::SpeechStarted(speech) => self.speaker = Some(speech.agent_id.clone()),
            Kind::TurnEnded(_) => (self.speaker, self.ends_unsent) = (None, false),
            Kind::ModelCallStarted(_) => self.ends_unsent = false,
            Kind::SessionForked(_) => self.queue.clear(),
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
                    BERTH.into(),
                    vec![block(Block::Text(notice.text.clone()))],
                ));
            }
            Kind::ModelCallFinished(reply) => {
                self.has_held_replies |= reply.held;
                let mut content = reply.content.clone();
                projection::strip_sealed(&mut content);
                return Some((Role::Assistant, self.author().into(), content));
            }
            Kind::OutputReleased(released) if self.is_for_clients => {
                return Some((
                    Role::Assistant,
                    self.author().into(),
                    vec![block(Block::Text(released.text.clone()))],
                ));
            }
            Kind::ToolCallFinished(finished) if finished.parent_call_id.is_empty() => {
                let result = block(Block::ToolResult(finished.result.clone()?));
                return Some((Role::Tool, BERTH.into(), vec![result]));
            }
            _ => {}
        }
        None
    }

    fn deliver(&mut self, request_id: &str) -> Option<(Role, String, Vec<ContentBlock>)> {
        Some((Role::User, USER.into(), self.dequeue(request_id)?.content))
    }

    fn dequeue(&mut self, request_id: &str) -> Option<MessageReceived> {
        let index = self.queue.iter().position(|message| message.request_id == request_id)?;
        self.queue.remove(index)
    }
}

fn is_request(message: &Message) -> bool {
    message.role() == Role::User && message.author == USER
}

/// A long tool result, with a note in its place.
pub(crate) fn pruned(message: &Message) -> Option<Message> {
    let [ContentBlock { block: Some(Block::ToolResult(result)), .. }] = &message.content[..] else {
        return None;
    };
    (result.text.len() >= MIN_PRUNED_BYTES || !result.images.is_empty()).then(|| {
        let (call_id, is_error) = (result.call_id.clone(), result.is_error);
        let note = ToolResult { call_id, is_error, text: PRUNED.into(), ..Default::default() };
        Message {
            content: vec![block(Block::ToolResult(note))],
            author: message.author.clone(),
            ..*message
        }
    })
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

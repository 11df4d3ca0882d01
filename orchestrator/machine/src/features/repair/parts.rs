//! Finds parts of the conversation, and leaves them out. A note takes the place of each, so calls
//! keep their results and the model knows that something is missing.

use std::collections::HashSet;
use std::sync::Arc;

use berth_api::v1::content_block::Block;
use berth_api::v1::{
    Message, MessagePart, RejectionCause, Repair, RequestRejection, RequestRepaired, Role,
};

use super::{counted, event};
use crate::core::conversation::is_request;
use crate::core::{EffectId, State, block};
use crate::projection::BERTH;

pub const REJECTED_MEDIA: &str =
    "[image or PDF left out: the model's provider rejected it. The file may be damaged]";
pub const OLD_MEDIA: &str = "[image or PDF left out, to make room for newer ones]";
pub const REJECTED_TEXT: &str = "[left out: the model's provider rejected it]";

/// The images and PDFs in `messages`, oldest first.
pub fn media(messages: &[Arc<Message>]) -> Vec<MessagePart> {
    let mut parts = Vec::new();
    for (message, index, block) in blocks(messages) {
        match block {
            Block::Image(_) | Block::Document(_) => parts.push(part(message, index, None)),
            Block::ToolResult(result) => parts
                .extend((0..result.images.len()).map(|image| part(message, index, Some(image)))),
            _ => {}
        }
    }
    parts
}

/// The texts, arguments and results that can be left out. The running turn's requests cannot: a
/// reply without them would pass for their answer.
pub fn texts(state: &State, messages: &[Arc<Message>]) -> Vec<MessagePart> {
    let can_go = |(message, _, block): &(&Message, usize, &Block)| match block {
        Block::Text(_) if is_request(message) && message.turn == state.lineage.turns => false,
        Block::Text(text) => text != REJECTED_TEXT,
        Block::ToolResult(result) => result.text != REJECTED_TEXT,
        Block::ToolCall(call) => call.arguments_json != "{}",
        _ => false,
    };
    blocks(messages).filter(can_go).map(|(message, index, _)| part(message, index, None)).collect()
}

pub fn have_reasoning(messages: &[Arc<Message>]) -> bool {
    messages.iter().flat_map(|message| &message.content).any(|part| !part.provider_json.is_empty())
}

/// Leaves out the parts that the rejection names, if any of them can be.
pub fn named(state: &State, rejection: &RequestRejection) -> Option<RequestRepaired> {
    let messages = state.conversation.messages();
    let named: HashSet<_> = rejection.parts.iter().map(key).collect();
    let (mut parts, omission) = match rejection.cause() {
        RejectionCause::TooMuchMedia => (media(messages), Omission::OldMedia),
        RejectionCause::Media => (media(messages), Omission::BadMedia),
        _ => (texts(state, messages), Omission::BadText),
    };
    parts.retain(|part| named.contains(&key(part)));
    Some(RequestRepaired { repair: Repair::Named.into(), ..omission.of(parts)? })
}

/// What is left out, and why.
#[derive(Clone, Copy)]
pub enum Omission {
    OldMedia,
    BadMedia,
    BadText,
}

impl Omission {
    /// The repair that leaves out `parts`, if there are any.
    pub fn of(self, parts: Vec<MessagePart>) -> Option<RequestRepaired> {
        let (repair, note, one, several) = match self {
            Self::OldMedia => {
                (Repair::Media, OLD_MEDIA, "older image or PDF is", "older images or PDFs are")
            }
            Self::BadMedia => {
                (Repair::Media, REJECTED_MEDIA, "image or PDF is", "images or PDFs are")
            }
            Self::BadText => (Repair::Texts, REJECTED_TEXT, "text is", "texts are"),
        };
        let description = format!("{} left out", counted(parts.len(), one, several));
        (!parts.is_empty()).then(|| RequestRepaired {
            parts,
            note: note.into(),
            ..event(repair, description)
        })
    }
}

pub fn is_notice(message: &Message) -> bool {
    message.role() == Role::User && message.author == BERTH
}

/// Records the repair `id`, which happened in `turn`.
pub fn apply(
    repaired: &RequestRepaired,
    messages: &mut Vec<Arc<Message>>,
    turn: i32,
    id: EffectId,
) {
    messages.retain(|message| is_notice(message) || !repaired.turns.contains(&message.turn));

    let parts: HashSet<_> = repaired.parts.iter().map(key).collect();
    let changed: HashSet<_> = repaired.parts.iter().map(|part| part.sequence).collect();
    for message in messages.iter_mut() {
        if changed.contains(&message.sequence) {
            replace(Arc::make_mut(message), &parts, &repaired.note);
        }
        if repaired.omits_reasoning && message.role() == Role::Assistant {
            Arc::make_mut(message).content.retain_mut(|part| {
                part.provider_json.clear();
                !matches!(part.block, None | Some(Block::Reasoning(_)))
            });
        }
    }
    messages.retain(|message| !message.content.is_empty());

    if !repaired.notice.is_empty() {
        let content = vec![block(Block::Text(repaired.notice.clone()))];
        let (role, author) = (Role::User.into(), BERTH.into());
        messages.push(Arc::new(Message { role, author, content, turn, sequence: id.0 }));
    }
}

fn replace(message: &mut Message, parts: &HashSet<Key>, note: &str) {
    let Message { sequence, author, content, .. } = message;
    for (index, part) in (0..).zip(content) {
        let is_listed = |image| parts.contains(&(*sequence, author.as_str(), index, image));
        match &mut part.block {
            Some(Block::ToolResult(result)) => {
                if is_listed(None) {
                    result.text = note.into();
                }
                for (number, image) in (0..).zip(std::mem::take(&mut result.images)) {
                    if is_listed(Some(number)) {
                        result.text += &format!("\n{note}");
                    } else {
                        result.images.push(image);
                    }
                }
            }
            _ if !is_listed(None) => {}
            Some(Block::ToolCall(call)) => call.arguments_json = "{}".into(),
            _ => *part = block(Block::Text(note.into())),
        }
    }
}

type Key<'a> = (i64, &'a str, i32, Option<i32>);

fn key(part: &MessagePart) -> Key<'_> {
    (part.sequence, &part.author, part.block, part.image)
}

fn part(message: &Message, block: usize, image: Option<usize>) -> MessagePart {
    MessagePart {
        sequence: message.sequence,
        author: message.author.clone(),
        block: block as i32,
        image: image.map(|index| index as i32),
    }
}

fn blocks(messages: &[Arc<Message>]) -> impl Iterator<Item = (&Message, usize, &Block)> {
    messages.iter().flat_map(|message| {
        let parts = message.content.iter().enumerate();
        parts.filter_map(|(index, part)| Some((&**message, index, part.block.as_ref()?)))
    })
}

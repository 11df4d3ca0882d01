//! Summaries: asking for one, and putting it in place of the older messages.
//!
//! The running turn's request, and the user's latest message in it, always stay word for word.

use std::sync::Arc;

use berth_api::v1::content_block::Block;
use berth_api::v1::event::Kind;
use berth_api::v1::{ContextCompacted, Message, Role, SideCallPurpose, SideCallStarted};

use super::Requests;
use crate::core::context::size;
use crate::core::conversation::is_request;
use crate::core::side_calls::{self, Ended, Fit, Question};
use crate::core::text::clip;
use crate::core::{State, block, settings, transcript};
use crate::projection::BERTH;

const MAX_TOKENS: i64 = 4_000;

/// Starts a summary of `head`, unless it has nothing new to summarise.
pub fn start(state: &State, head: &[Arc<Message>]) -> Option<Kind> {
    replaced(state, head).find(|message| !is_summary(message))?;
    let chosen = state.agent.compaction.as_ref().and_then(|settings| settings.model.clone());
    let model = settings::instead(chosen, state.model());
    Some(side_calls::start(SideCallPurpose::Summary, model, head.last()?.sequence))
}

/// The size of the messages in `head` that no summary covers yet.
pub fn tokens_to_gain(state: &State, head: &[Arc<Message>]) -> i64 {
    tokens(replaced(state, head).filter(|message| !is_summary(message)))
}

pub fn question(state: &State, call: &SideCallStarted, fit: Fit) -> Question {
    // A summary that reaches the output limit cannot be used.
    let limit = call.model.as_ref().and_then(|model| model.max_output_tokens);
    let words = max_tokens(state).min(limit.map_or(usize::MAX, |limit| limit as usize)) / 3;
    let mut instructions =
        format!("{} Use at most {words} words.", include_str!("summary.txt").trim_end());
    let of_agent = state.agent.compaction.as_ref().map(|settings| &settings.instructions);
    for more in of_agent.into_iter().chain(&state.get::<Requests>().serving) {
        if !more.is_empty() {
            instructions += &format!("\n\n{more}");
        }
    }
    let transcript = transcript::of(state.conversation.through(call.through_sequence), fit);
    let material =
        format!("<transcript>\n{transcript}\n</transcript>\n\nSummarise this conversation.");
    Question { instructions, material }
}

/// The event for a side call that has ended, with everything that the model must be told again.
pub fn adopt(state: &State, ended: &Ended) -> ContextCompacted {
    let requested = state.get::<Requests>().serving.is_some();
    let summary = match ended.reply {
        Ok(summary) => clip(summary.into(), max_tokens(state) * size::BYTES_PER_TOKEN),
        Err(error) => {
            return ContextCompacted { error: error.into(), requested, ..Default::default() };
        }
    };
    let mut text = format!("[Earlier messages have given way to this summary.\n{summary}]");
    for notice in state.turn.iter().flat_map(|turn| &turn.standing_notices) {
        text += &format!("\n\n{notice}");
    }
    for reminder in state.reminders() {
        text += &format!("\n\n[{reminder}]");
    }
    let through_sequence = ended.started.through_sequence;
    let request = size::of_request(state, state.model());
    let tokens_before = request.system_prompt + request.tools + request.messages;
    let head = state.conversation.through(through_sequence);
    let saved = tokens(replaced(state, head)) - size::of_text(&text);
    let kept = kept(state).into_iter().map(|message| message.sequence);
    ContextCompacted {
        through_sequence,
        kept_sequences: kept.filter(|sequence| *sequence <= through_sequence).collect(),
        text,
        held: state.lineage.has_held_replies,
        tokens_before,
        tokens_after: tokens_before - saved,
        error: String::new(),
        requested,
    }
}

pub fn apply(compacted: &ContextCompacted, messages: &mut Vec<Arc<Message>>) {
    messages.retain(|message| {
        message.sequence > compacted.through_sequence
            || (is_request(message) && compacted.kept_sequences.contains(&message.sequence))
    });
    let summary = Message {
        role: Role::User.into(),
        author: BERTH.into(),
        content: vec![block(Block::Text(compacted.text.clone()))],
        ..Default::default()
    };
    messages.insert(0, Arc::new(summary));
}

/// A summary has sequence 0, which places it before every event.
fn is_summary(message: &Message) -> bool {
    message.sequence == 0
}

fn kept(state: &State) -> Vec<&Arc<Message>> {
    let mut requests = state.requests();
    requests.next().into_iter().chain(requests.last()).collect()
}

fn replaced<'a>(
    state: &'a State,
    head: &'a [Arc<Message>],
) -> impl Iterator<Item = &'a Arc<Message>> {
    let kept = kept(state);
    let is_kept = move |message: &Message| {
        is_request(message) && kept.iter().any(|kept| kept.sequence == message.sequence)
    };
    head.iter().filter(move |message| !is_kept(message))
}

fn tokens<'a>(messages: impl Iterator<Item = &'a Arc<Message>>) -> i64 {
    messages.map(|message| size::of_message(message)).sum()
}

fn max_tokens(state: &State) -> usize {
    (size::input_budget(state.model()) / 8).min(MAX_TOKENS) as usize
}

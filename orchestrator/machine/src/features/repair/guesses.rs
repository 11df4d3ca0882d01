//! The repairs to try when a rejection names nothing that can be left out.
//!
//! A rejected request is quick and free, so there are many, and each leaves out little. The provider
//! accepted all that came before the model's last reply, so what is new since is the likeliest cause.

use std::iter::successors;
use std::sync::Arc;

use berth_api::v1::{
    Message, MessagePart, ModelFailure, RejectionCause, Repair, RequestRepaired, Role,
};

use super::parts::{self, Omission, REJECTED_MEDIA};
use super::{event, tools};
use crate::core::context::size;
use crate::core::{State, Turn};
use crate::features::compaction::Extent;

/// How many new parts are tried alone.
const MAX_SINGLES: usize = 10;
/// With this much to summarise, the request's size may be what is wrong with it.
const LARGE_TOKENS: i64 = 2_000;

#[derive(Clone, Copy, PartialEq)]
enum Suspect {
    OldMedia,
    NewMedia,
    Reasoning,
    Tools,
    NewTexts,
    OldMessages,
    Everything,
}

/// From the least loss to the most, except that what the error hints at comes first. Each applies to
/// the conversation as it was before the trial.
pub fn in_order(
    state: &State,
    turn: &Turn,
    cause: RejectionCause,
    summary_failure: ModelFailure,
) -> Vec<RequestRepaired> {
    use Suspect::{Everything, NewMedia, NewTexts, OldMedia, OldMessages, Reasoning, Tools};
    let messages = state.conversation.original_messages();
    let gain = |extent: Extent| extent.tokens(state, messages);
    // To drop what is new would also cure an overflow, but again at every step.
    let mut order = if gain(Extent::Older) >= LARGE_TOKENS {
        [OldMedia, Reasoning, Tools, OldMessages, NewMedia, NewTexts, Everything]
    } else {
        [OldMedia, NewMedia, Reasoning, Tools, NewTexts, OldMessages, Everything]
    };
    let may_be_overflow = may_be_overflow(state, cause);
    order.sort_by_key(|suspect| match cause {
        _ if may_be_overflow => *suspect != OldMessages,
        RejectionCause::Media | RejectionCause::TooMuchMedia => {
            !matches!(suspect, OldMedia | NewMedia)
        }
        RejectionCause::Reasoning => *suspect != Reasoning,
        RejectionCause::Tool => *suspect != Tools,
        RejectionCause::ContentFilter | RejectionCause::Unspecified => false,
    });

    let last_reply = messages.iter().rposition(|message| message.role() == Role::Assistant);
    let new = &messages[last_reply.map_or(0, |position| position + 1)..];
    let (media, new_media) = (parts::media(messages), parts::media(new).len());
    let can_summarise = |extent| summary_failure == ModelFailure::Unspecified && gain(extent) > 0;
    let of_suspect = |suspect| match suspect {
        OldMedia => {
            let kept = halves(media.len()).filter(|kept| *kept > new_media).chain([new_media]);
            kept.filter_map(|kept| all_but_newest(&media, kept)).collect()
        }
        NewMedia => of_new_media(&media, new_media),
        Reasoning if parts::have_reasoning(messages) => vec![RequestRepaired {
            omits_reasoning: true,
            ..event(Repair::Reasoning, "earlier reasoning is left out")
        }],
        Tools => Vec::from_iter(tools::guess(state, turn)),
        NewTexts => {
            let new = texts(state, new);
            let with_reply = texts(state, &messages[last_reply.unwrap_or_default()..]);
            let lists = singles(&new).chain([new.clone(), with_reply]);
            lists.filter_map(|parts| Omission::BadText.of(parts)).collect()
        }
        OldMessages if can_summarise(Extent::Older) => {
            vec![event(Repair::Summary, "older messages are summarised")]
        }
        Everything if can_summarise(Extent::All) => vec![RequestRepaired {
            parts: media.clone(),
            note: REJECTED_MEDIA.into(),
            omits_reasoning: true,
            ..event(Repair::FullSummary, "all but the turn's request is summarised")
        }],
        // The provider rejects the same texts in a transcript, so nothing else gets rid of them.
        Everything if summary_failure == ModelFailure::Rejected => {
            let all = texts(state, messages);
            let counts = Vec::from_iter(successors(Some(all.len()), |n| (*n > 1).then_some(n / 2)));
            let ends = counts.into_iter().rev().flat_map(|n| [&all[..n], &all[all.len() - n..]]);
            ends.filter_map(|end| Omission::BadText.of(end.to_vec())).collect()
        }
        Reasoning | OldMessages | Everything => Vec::new(),
    };
    order.into_iter().flat_map(of_suspect).collect()
}

/// Whether the rejection is unexplained and the request nearly full, as for an overflow in new words.
pub fn may_be_overflow(state: &State, cause: RejectionCause) -> bool {
    let request = size::of_request(state, state.model());
    let original: i64 =
        state.conversation.original_messages().iter().map(|it| size::of_message(it)).sum();
    let tokens = request.total.max(request.system_prompt + request.tools + original);
    cause == RejectionCause::Unspecified && tokens >= size::input_budget(state.model()) * 3 / 4
}

/// Guesses for when the last `count` of `media` are new: one is damaged, they are too many, or all
/// are unwelcome.
fn of_new_media(media: &[MessagePart], count: usize) -> Vec<RequestRepaired> {
    let rejected = |parts| Omission::BadMedia.of(parts);
    let new = &media[media.len() - count..];
    let damaged = singles(new).filter_map(rejected);
    let too_many = halves(count).filter_map(|kept| all_but_newest(media, kept));
    damaged
        .chain(too_many)
        .chain([new.to_vec(), media.to_vec()].into_iter().filter_map(rejected))
        .collect()
}

fn all_but_newest(media: &[MessagePart], kept: usize) -> Option<RequestRepaired> {
    Omission::OldMedia.of(media[..media.len() - kept].to_vec())
}

/// Berth's notices hold what the model must always know, so no guess takes them.
fn texts(state: &State, messages: &[Arc<Message>]) -> Vec<MessagePart> {
    let others = Vec::from_iter(messages.iter().filter(|it| !parts::is_notice(it)).cloned());
    parts::texts(state, &others)
}

fn singles(parts: &[MessagePart]) -> impl Iterator<Item = Vec<MessagePart>> {
    parts.iter().rev().take(MAX_SINGLES).map(|part| vec![part.clone()])
}

/// Half of `count`, a quarter, and so on down to 1.
fn halves(count: usize) -> impl Iterator<Item = usize> {
    successors(Some(count / 2), |count| Some(count / 2)).take_while(|count| *count > 0)
}

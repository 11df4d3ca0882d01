//! Keeps the conversation within the model's window. Old tool results are pruned first; when that
//! is not enough, a summary is made in the background and adopted at a settled boundary.

mod plan;

use std::sync::Arc;

use berth_api::v1::event::Kind;
use berth_api::v1::{
    ContextCompacted, Message, ModelFailure, ModelSettings, ModelStop, ResultsPruned, RewindScope,
    SideCallPurpose, StopReason,
};

use crate::context::size;
use crate::seams::{self, Ruling, notice, notice_ahead};
use crate::side::{self, Ended, Fit, Status};
use crate::turn::{Turn, stop};
use crate::{Events, State, calls, settings, skills, tools, transcript};

/// Prunings and summaries between one accepted request and the next.
const MAX_ATTEMPTS: u32 = 4;
const KEEP_TOKENS: i64 = 20_000;
const MAX_SUMMARY_TOKENS: i64 = 4_000;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Compaction {
    attempts: u32,
    /// What the provider said, until something has been done about it.
    overflow: Option<String>,
    last_error: String,
    /// The instructions of a client's request that has no summary yet.
    requested: Option<String>,
    /// Those of the request that the summary in hand is for.
    serving: Option<String>,
}

impl Compaction {
    pub fn apply(&mut self, kind: &Kind) {
        match kind {
            Kind::ModelCallFailed(failed) if failed.failure() == ModelFailure::ContextOverflow => {
                self.overflow = Some(failed.error.clone())
            }
            Kind::ModelCallFinished(reply) if reply.stop() == ModelStop::ContextFull => {
                self.overflow = Some("the reply filled the model's window".into())
            }
            Kind::ModelCallFinished(_) | Kind::TurnStarted(_) => {
                (self.attempts, self.overflow, self.last_error) = Default::default()
            }
            Kind::CompactionRequested(request) => {
                self.requested = Some(request.instructions.clone())
            }
            Kind::SideCallStarted(started)
                if started.purpose() == SideCallPurpose::Summary && started.attempt == 1 =>
            {
                (self.attempts, self.serving) = (self.attempts + 1, self.requested.take())
            }
            Kind::ResultsPruned(_) => (self.attempts, self.overflow) = (self.attempts + 1, None),
            Kind::ContextCompacted(compacted) => {
                if compacted.requested && self.serving.take().is_none() {
                    self.requested = None;
                }
                self.overflow.take_if(|_| compacted.error.is_empty());
                self.last_error.clone_from(&compacted.error);
            }
            // The summary in hand is of messages that are gone, so the request starts over.
            Kind::SessionRewound(rewound) if rewound.scope() != RewindScope::Files => {
                self.requested = self.requested.take().or(self.serving.take())
            }
            _ => {}
        }
    }
}

/// Adopts a summary that is ready, or starts one that a client has asked for. The caller sees to
/// it that no call is open.
pub fn tend(state: &State) -> Option<Events> {
    match side::status(state, SideCallPurpose::Summary) {
        Status::Ended(ended) => Some(vec![Kind::ContextCompacted(adopt(state, &ended))]),
        Status::Running => None,
        Status::None => {
            state.compaction.requested.as_ref()?;
            let most = if state.turn.is_some() { size::room(state.model()) / 3 } else { 0 };
            let head = plan::head(state.conversation.messages(), 0, most);
            Some(vec![summarise(state, head).unwrap_or_else(|| {
                let error = "there is nothing to summarise yet".into();
                Kind::ContextCompacted(ContextCompacted {
                    error,
                    requested: true,
                    ..Default::default()
                })
            })])
        }
    }
}

pub fn check(state: &State, turn: &Turn) -> Ruling {
    let has_cell = turn.calls.live_cell().is_some();
    if !has_cell && let Some(events) = tend(state) {
        return Ruling::Emit(events);
    }
    let Compaction { attempts, overflow, last_error, .. } = &state.compaction;
    let (room, request) = (size::room(&turn.model), size::of_request(state, &turn.model));
    let is_full = overflow.is_some() || request.total >= room;
    if !is_full && (request.total < room * 3 / 4 || *attempts > 0 || has_cell) {
        return Ruling::Pass;
    }
    if has_cell {
        let why = notice(
            "compaction",
            "Your running cell was stopped, to make room in the conversation.",
        );
        let stop = calls::stop_cell(turn).unwrap_or_default();
        return Ruling::Emit(if stop.is_empty() { stop } else { [stop, vec![why]].concat() });
    }
    if matches!(side::status(state, SideCallPurpose::Summary), Status::Running) {
        return if is_full { Ruling::WAIT } else { Ruling::Pass };
    }
    if *attempts < MAX_ATTEMPTS
        && let Some(step) = shrink(state, room, request.total, is_full)
    {
        let may_drop_skills = matches!(step, Kind::ResultsPruned(_));
        let reminders = skills::carried(state).into_iter().filter(|_| may_drop_skills);
        return Ruling::Emit(
            [step].into_iter().chain(reminders.map(|text| notice_ahead("skills", text))).collect(),
        );
    }
    // A window that is only a guess is left for the provider to enforce.
    if overflow.is_none() && (request.total < request.window || turn.model.context_window.is_none())
    {
        return Ruling::Pass;
    }
    let cause = overflow.clone().unwrap_or_else(|| {
        format!("the request holds about {} tokens and the model {}", request.total, request.window)
    });
    let failure = if last_error.is_empty() { "" } else { ", and no summary could be made: " };
    let error = format!("{cause}{failure}{last_error}; send less, or use a larger model");
    Ruling::Emit(vec![stop(StopReason::ContextOverflow, error)])
}

/// Each attempt keeps half as much as the one before.
fn shrink(state: &State, room: i64, tokens: i64, is_full: bool) -> Option<Kind> {
    let Compaction { attempts, overflow, last_error, .. } = &state.compaction;
    let messages = state.conversation.messages();
    let wanted = state.agent.compaction.as_ref().and_then(|settings| settings.keep_tokens);
    // An overflow shows that the real limit is under the present size, whatever the settings say.
    let room = if overflow.is_some() { room.min(tokens) } else { room };
    let keep = wanted.map_or(KEEP_TOKENS, i64::from).min(room / 3) >> attempts;
    let head = plan::head(messages, keep, if *attempts < 2 { room * 3 / 4 } else { 0 });

    let saved = plan::saved_by_pruning(head);
    if saved > 0 && (tokens - saved <= room / 2 || (is_full && !last_error.is_empty())) {
        return Some(Kind::ResultsPruned(ResultsPruned {
            through_sequence: head.last()?.sequence,
        }));
    }
    let gain = plan::tokens(replaced(state, head).filter(|message| !is_summary(message)));
    summarise(state, head).filter(|_| is_full || gain >= room / 8)
}

fn summarise(state: &State, head: &[Arc<Message>]) -> Option<Kind> {
    replaced(state, head).find(|message| !is_summary(message))?;
    let chosen = state.agent.compaction.as_ref().and_then(|settings| settings.model.clone());
    Some(side::start(
        SideCallPurpose::Summary,
        settings::instead(chosen, state.model()),
        head.last()?.sequence,
    ))
}

/// It stands before every event. Summarising it again gains nothing.
fn is_summary(message: &Message) -> bool {
    message.sequence == 0
}

/// The running turn's request, and the user's latest word in it.
fn kept(state: &State) -> Vec<&Arc<Message>> {
    let mut requests = state.requests();
    requests.next().into_iter().chain(requests.last()).collect()
}

fn replaced<'a>(
    state: &'a State,
    head: &'a [Arc<Message>],
) -> impl Iterator<Item = &'a Arc<Message>> {
    let kept = kept(state);
    head.iter().filter(move |message| !kept.iter().any(|kept| Arc::ptr_eq(kept, message)))
}

fn through(state: &State, sequence: i64) -> &[Arc<Message>] {
    let messages = state.conversation.messages();
    &messages[..messages.partition_point(|message| message.sequence <= sequence)]
}

fn summary_tokens(model: &ModelSettings) -> usize {
    (size::room(model) / 8).min(MAX_SUMMARY_TOKENS) as usize
}

pub fn question(state: &State, sequence: i64, fit: Fit) -> (String, String) {
    let words = summary_tokens(state.model()) / 3;
    let standing = state.agent.compaction.as_ref().map(|settings| &settings.instructions);
    let mut instructions =
        format!("{} Use at most {words} words.", include_str!("summary.txt").trim_end());
    for more in
        standing.into_iter().chain(&state.compaction.serving).filter(|more| !more.is_empty())
    {
        instructions += &format!("\n\n{more}");
    }
    let material = transcript::of(through(state, sequence), fit);
    (
        instructions,
        format!("<transcript>\n{material}\n</transcript>\n\nSummarise this conversation."),
    )
}

fn adopt(state: &State, ended: &Ended) -> ContextCompacted {
    let requested = state.compaction.serving.is_some();
    let summary = match ended.reply {
        Ok(summary) => {
            tools::clip(summary.into(), summary_tokens(state.model()) * size::BYTES_PER_TOKEN)
        }
        Err(error) => {
            return ContextCompacted { error: error.into(), requested, ..Default::default() };
        }
    };
    let mut text = format!("[Earlier messages have given way to this summary.\n{summary}]");
    for notice in state.turn.iter().flat_map(|turn| &turn.standing) {
        text += &format!("\n\n{notice}");
    }
    for section in seams::CARRIED.iter().flat_map(|carried| carried(state)) {
        text += &format!("\n\n[{section}]");
    }
    let through_sequence = ended.started.through_sequence;
    let request = size::of_request(state, state.model());
    let tokens_before = request.system_prompt + request.tools + request.messages;
    let saved =
        plan::tokens(replaced(state, through(state, through_sequence))) - size::of_text(&text);
    let kept = kept(state).into_iter().map(|message| message.sequence);
    ContextCompacted {
        through_sequence,
        kept_sequences: kept.filter(|sequence| *sequence <= through_sequence).collect(),
        text,
        held: state.conversation.has_held_replies(),
        tokens_before,
        tokens_after: tokens_before - saved,
        error: String::new(),
        requested,
    }
}

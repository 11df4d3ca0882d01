//! Keeps the conversation within the model's context window.
//!
//! Old tool results are pruned first. When that is not enough, a summary is made in the background,
//! and adopted at a point where no tool call is open. The log keeps every message either way.

mod plan;
mod pruning;
mod summary;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use berth_api::v1::event::Kind;
use berth_api::v1::{
    ContextCompacted, Message, ModelChangeReason, ModelFailure, ModelSettings, ModelStop,
    RewindScope, SideCallPurpose, SideCallStarted, StopReason, TurnOptions,
};

use crate::command::{Command, Rejection};
use crate::core::context::size;
use crate::core::feature::Priority;
use crate::core::notice::notice;
use crate::core::side_calls::{self, Fit, Question, Status};
use crate::core::slots::slot;
use crate::core::turn::stop;
use crate::core::{Boundary, Entry, Events, Feature, Ruling, State, Turn, calls};

/// The most prunings and summaries between one accepted request and the next.
const MAX_ATTEMPTS: u32 = 4;
const DEFAULT_KEEP_TOKENS: i64 = 20_000;

pub(crate) struct Compaction;

/// The effort to shrink the next request. It starts again with each reply.
#[derive(Clone, Debug, Default, PartialEq)]
struct Effort {
    attempts: u32,
    /// Set until something has been done about it.
    overflow: Option<Overflow>,
    /// Why the last summary failed.
    last_error: String,
}
slot!(Effort, Turn);

#[derive(Clone, Debug, PartialEq)]
enum Overflow {
    /// The provider refused the request, with this error.
    Request(String),
    Reply,
}

/// The instructions of clients' requests for a summary.
#[derive(Clone, Debug, Default, PartialEq)]
struct Requests {
    waiting: Option<String>,
    /// The request that the summary in progress is for.
    serving: Option<String>,
}
slot!(Requests, Session);

impl Requests {
    fn start_again(&mut self) {
        self.waiting = self.waiting.take().or(self.serving.take());
    }
}

/// How much of the conversation a summary replaces.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Extent {
    /// All but the latest third, or the last reply with its results if that is more.
    Older,
    All,
}

impl Extent {
    fn head(self, messages: &[Arc<Message>]) -> &[Arc<Message>] {
        let tokens: i64 = messages.iter().map(|message| size::of_message(message)).sum();
        match self {
            Self::Older => plan::head(messages, DEFAULT_KEEP_TOKENS.min(tokens / 3), tokens),
            Self::All => messages,
        }
    }

    /// The size of those `messages` that such a summary would replace.
    pub(super) fn tokens(self, state: &State, messages: &[Arc<Message>]) -> i64 {
        summary::tokens_to_gain(state, self.head(messages))
    }
}

/// The next step toward a summary that the turn must have before it goes on. The last step is a
/// `ContextCompacted`. `None` if there is nothing to summarise.
pub(super) fn summarise(state: &State, turn: &Turn, extent: Extent) -> Option<Ruling> {
    if turn.calls.live_cell().is_some() {
        return Some(stop_cell(turn));
    }
    match side_calls::status(state, SideCallPurpose::Summary) {
        Status::Running => Some(Ruling::WAIT),
        Status::Ended(_) => advance_summary(state).map(Ruling::Emit),
        Status::None => {
            let start = summary::start(state, extent.head(state.conversation.messages()))?;
            Some(Ruling::Emit(vec![start]))
        }
    }
}

impl Feature for Compaction {
    fn apply(&self, state: &mut State, Entry { kind, id, .. }: Entry) {
        match kind {
            Kind::ModelCallFailed(failed) if failed.failure() == ModelFailure::ContextOverflow => {
                state.get_mut::<Effort>().overflow = Some(Overflow::Request(failed.error.clone()))
            }
            Kind::ModelCallFinished(reply) if reply.stop() == ModelStop::ContextFull => {
                state.get_mut::<Effort>().overflow = Some(Overflow::Reply)
            }
            Kind::ModelCallFinished(_) => *state.get_mut() = Effort::default(),
            Kind::ModelChanged(changed) if changed.reason() != ModelChangeReason::Unspecified => {
                *state.get_mut() = Effort::default()
            }
            Kind::CompactionRequested(request) => {
                state.get_mut::<Requests>().waiting = Some(request.instructions.clone())
            }
            Kind::SideCallStarted(started)
                if started.purpose() == SideCallPurpose::Summary && started.attempt == 1 =>
            {
                state.get_mut::<Effort>().attempts += 1;
                let requests = state.get_mut::<Requests>();
                requests.serving = requests.waiting.take();
            }
            Kind::ResultsPruned(pruned) => {
                state.conversation.rewrite(id, |messages| pruning::apply(pruned, messages));
                let effort = state.get_mut::<Effort>();
                effort.attempts += 1;
                effort.overflow = None;
            }
            Kind::ContextCompacted(compacted) => {
                state.session.side_calls.close(SideCallPurpose::Summary);
                let requests = state.get_mut::<Requests>();
                if compacted.requested && requests.serving.take().is_none() {
                    requests.waiting = None;
                }
                state.get_mut::<Effort>().last_error.clone_from(&compacted.error);
                if compacted.error.is_empty() {
                    state.get_mut::<Effort>().overflow = None;
                    state.conversation.rewrite(id, |messages| summary::apply(compacted, messages));
                }
            }
            // The summary in progress is of messages that are gone, so its request starts again.
            Kind::SessionRewound(rewound) if rewound.scope() != RewindScope::Files => {
                state.get_mut::<Requests>().start_again()
            }
            Kind::RequestRepaired(repaired) => {
                *state.get_mut() = Effort::default();
                if repaired.undoes_earlier || !repaired.turns.is_empty() {
                    state.session.side_calls.close(SideCallPurpose::Summary);
                    state.get_mut::<Requests>().start_again();
                }
            }
            _ => {}
        }
    }

    fn command(&self, _: &State, command: &Command) -> Option<Result<Events, Rejection>> {
        let Command::Compact(request) = command else { return None };
        Some(Ok(vec![Kind::CompactionRequested(request.clone())]))
    }

    fn rule(&self, at: Boundary, state: &State, turn: &Turn) -> Ruling {
        if at == Boundary::BeforeModelCall { fit_request(state, turn) } else { Ruling::Pass }
    }

    fn background(&self, priority: Priority, state: &State) -> Option<Events> {
        if priority == Priority::BetweenTurns { advance_summary(state) } else { None }
    }

    fn other_models(&self, state: &State, _: &TurnOptions, models: &mut Vec<ModelSettings>) {
        models.extend(state.agent.compaction.as_ref().and_then(|it| it.model.clone()));
    }

    fn side_question(&self, state: &State, call: &SideCallStarted, fit: Fit) -> Option<Question> {
        (call.purpose() == SideCallPurpose::Summary).then(|| summary::question(state, call, fit))
    }
}

/// Adopts a summary that is ready, or starts one that a client has asked for. No call may be open.
fn advance_summary(state: &State) -> Option<Events> {
    match side_calls::status(state, SideCallPurpose::Summary) {
        Status::Ended(ended) => Some(vec![Kind::ContextCompacted(summary::adopt(state, &ended))]),
        Status::Running => None,
        Status::None => {
            state.get::<Requests>().waiting.as_ref()?;
            let most = if state.turn.is_some() { size::input_budget(state.model()) / 3 } else { 0 };
            let head = plan::head(state.conversation.messages(), 0, most);
            Some(vec![summary::start(state, head).unwrap_or_else(|| {
                Kind::ContextCompacted(ContextCompacted {
                    error: "there is nothing to summarise yet".into(),
                    requested: true,
                    ..Default::default()
                })
            })])
        }
    }
}

/// Starts shrinking at three quarters of the input budget, and holds the model call back once the
/// budget is full. Stops the turn only if nothing more can be done.
fn fit_request(state: &State, turn: &Turn) -> Ruling {
    let has_cell = turn.calls.live_cell().is_some();
    if !has_cell && let Some(events) = advance_summary(state) {
        return Ruling::Emit(events);
    }
    let Effort { attempts, overflow, last_error } = state.get();
    let budget = size::input_budget(&turn.model);
    let request = size::of_request(state, &turn.model);
    let is_full = overflow.is_some() || request.total >= budget;
    if !is_full && (request.total < budget * 3 / 4 || *attempts > 0 || has_cell) {
        return Ruling::Pass;
    }
    if has_cell {
        return stop_cell(turn);
    }
    if matches!(side_calls::status(state, SideCallPurpose::Summary), Status::Running) {
        return if is_full { Ruling::WAIT } else { Ruling::Pass };
    }
    if *attempts < MAX_ATTEMPTS
        && let Some(step) = shrink(state, budget, request.total, is_full)
    {
        return Ruling::Emit(vec![step]);
    }
    let cause = match overflow {
        Some(Overflow::Request(error)) => error.clone(),
        Some(Overflow::Reply) => "the reply filled the model's window".into(),
        None if request.total < request.window || !size::is_window_enforced(&turn.model) => {
            return Ruling::Pass;
        }
        None => format!(
            "the request holds about {} tokens and the model {}",
            request.total, request.window
        ),
    };
    let failure = if last_error.is_empty() { "" } else { ", and no summary could be made: " };
    let error = format!("{cause}{failure}{last_error}; send less, or use a larger model");
    Ruling::Emit(vec![stop(StopReason::ContextOverflow, error)])
}

fn stop_cell(turn: &Turn) -> Ruling {
    let mut events = calls::stop_cell(turn).unwrap_or_default();
    if !events.is_empty() {
        let why = "Your running cell was stopped, to make room in the conversation.";
        events.push(notice("compaction", why));
    }
    Ruling::Emit(events)
}

/// Prunes if that saves enough, or else starts a summary. Each attempt keeps half as much as the one
/// before.
fn shrink(state: &State, budget: i64, tokens: i64, is_full: bool) -> Option<Kind> {
    let Effort { attempts, overflow, last_error } = state.get();
    let wanted = state.agent.compaction.as_ref().and_then(|settings| settings.keep_tokens);
    // An overflow shows that the real limit is under the current size, whatever the settings say.
    let budget = if overflow.is_some() { budget.min(tokens) } else { budget };
    let keep = wanted.map_or(DEFAULT_KEEP_TOKENS, i64::from).min(budget / 3) >> attempts;
    let most = if *attempts < 2 { budget * 3 / 4 } else { 0 };
    let head = plan::head(state.conversation.messages(), keep, most);

    let pruned = pruning::through(head.last()?.sequence);
    let saved = pruning::tokens_saved(&pruned, head);
    if saved > 0 && (tokens - saved <= budget / 2 || (is_full && !last_error.is_empty())) {
        return Some(Kind::ResultsPruned(pruned));
    }
    if !is_full && summary::tokens_to_gain(state, head) < budget / 8 {
        return None;
    }
    summary::start(state, head)
}

//! Side calls: model calls outside the conversation, which features start and read.
//!
//! Each has a fresh context and no tools, and at most one is open for each purpose. The core retries
//! it, halves its material after an overflow or a rejection, and sends it again after a crash. It
//! stays open until its feature calls [`SideCalls::close`].

use std::collections::BTreeMap;
use std::sync::Arc;

use berth_api::v1::content_block::Block;
use berth_api::v1::event::Kind;
use berth_api::v1::{
    ContextOpened, Message, ModelFailure, ModelSettings, ModelStop, ModelWait, Role,
    SideCallFinished, SideCallPurpose, SideCallStarted, Usage,
};

use super::context::size;
use super::model::Prompt;
use super::retry::{self, Attempts};
use super::{Effect, EffectId, EffectResult, Entry, Events, State, Time, Work};
use super::{block, fallback, text_of};
use crate::usage;

const MAX_HALVINGS: i32 = 5;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct SideCalls(BTreeMap<SideCallPurpose, SideCall>);

#[derive(Clone, Debug, PartialEq)]
struct SideCall {
    /// Its latest event.
    id: EffectId,
    started: SideCallStarted,
    ended: Option<SideCallFinished>,
    /// The model of its first attempt.
    own_model: ModelSettings,
    attempts: Attempts,
}

#[derive(Default)]
pub struct Question {
    /// The system prompt.
    pub instructions: String,
    /// The only message, truncated to fit.
    pub material: String,
}

pub enum Status<'a> {
    None,
    /// In flight, or waiting for a retry.
    Running,
    Ended(Ended<'a>),
}

pub struct Ended<'a> {
    pub id: EffectId,
    pub started: &'a SideCallStarted,
    /// The reply's text, or the logged error.
    pub reply: Result<&'a str, &'a str>,
    pub usage: Option<Usage>,
}

/// How much material a side call may hold.
#[derive(Clone, Copy)]
pub struct Fit {
    max_bytes: usize,
    halvings: i32,
}

impl Fit {
    /// The bytes allowed for material that has `bytes` in all.
    pub fn allow(self, bytes: usize) -> usize {
        self.max_bytes.min(bytes) >> self.halvings
    }
}

impl SideCalls {
    pub(super) fn apply(&mut self, Entry { kind, id, time, .. }: Entry) {
        match kind {
            Kind::SideCallStarted(started) => {
                let (own_model, attempts) = match self.0.remove(&started.purpose()) {
                    Some(earlier) if started.attempt > 1 => (earlier.own_model, earlier.attempts),
                    _ => (started.model.clone().unwrap_or_default(), Attempts::default()),
                };
                let call =
                    SideCall { id, started: started.clone(), ended: None, own_model, attempts };
                self.0.insert(started.purpose(), call);
            }
            Kind::SideCallFinished(finished) => {
                let mut calls = self.0.values_mut();
                if let Some(call) = calls.find(|call| call.id.0 == finished.start_sequence) {
                    call.id = id;
                    call.ended = Some(finished.clone());
                    let (model, kind) = (call.model_name().to_owned(), finished.failure());
                    call.attempts.record(&model, kind, &finished.error, finished.retry, time);
                }
            }
            _ => {}
        }
    }

    /// Forgets the call, and cancels it if it is in flight.
    pub fn close(&mut self, purpose: SideCallPurpose) {
        self.0.remove(&purpose);
    }

    /// The effect of the call for `purpose`, if it is in flight.
    pub fn effect_id(&self, purpose: SideCallPurpose) -> Option<EffectId> {
        self.0.get(&purpose).filter(|call| call.ended.is_none()).map(|call| call.id)
    }

    /// The model of each call in flight.
    pub(super) fn models(&self) -> impl Iterator<Item = (EffectId, &ModelSettings)> {
        self.in_flight().filter_map(|call| Some((call.id, call.started.model.as_ref()?)))
    }

    pub(super) fn has(&self, id: EffectId) -> bool {
        self.in_flight().any(|call| call.id == id)
    }

    pub(super) fn are_in_flight(&self) -> bool {
        self.in_flight().next().is_some()
    }

    fn in_flight(&self) -> impl Iterator<Item = &SideCall> {
        self.0.values().filter(|call| call.ended.is_none())
    }
}

impl SideCall {
    fn model_name(&self) -> &str {
        self.started.model.as_ref().map_or("", |model| &model.name)
    }

    /// The next try, and when it is due.
    fn retry(&self, state: &State) -> Option<(SideCallStarted, Time)> {
        let finished = self.ended.as_ref().filter(|finished| !finished.error.is_empty())?;
        let mut next =
            SideCallStarted { attempt: self.started.attempt + 1, ..self.started.clone() };
        match finished.failure() {
            // The material is one text, so a rejection is of its size or of something in it.
            ModelFailure::ContextOverflow | ModelFailure::Rejected
                if next.halvings < MAX_HALVINGS =>
            {
                next.halvings += 1;
                Some((next, Time(0)))
            }
            kind if retry::handles(kind) => {
                let current = self.started.model.as_ref()?;
                let fallbacks =
                    fallback::for_side_call(state, &self.own_model, next.through_sequence);
                let (model, time) = self.attempts.next(current, &self.own_model, &fallbacks)?;
                next.model = Some(model.clone());
                Some((next, time))
            }
            _ => None,
        }
    }
}

impl State {
    /// What a pending [`Work::SideCall`] sends.
    pub fn side_prompt(&self, purpose: SideCallPurpose) -> Prompt {
        let call = self.session.side_calls.0.get(&purpose);
        let settings = call.and_then(|call| call.started.model.clone()).unwrap_or_default();
        let Question { instructions, material } = question(self, purpose).unwrap_or_default();
        let content = vec![block(Block::Text(material))];
        let message = Message { role: Role::User.into(), content, ..Default::default() };
        Prompt {
            context: Arc::new(ContextOpened {
                model_name: settings.name.clone(),
                system_prompt: instructions,
                tools: Vec::new(),
            }),
            context_sequence: 0,
            messages: vec![Arc::new(message)],
            is_live: false,
            waiting_since: call.and_then(|call| call.attempts.waiting_since(&settings.name)),
            settings,
        }
    }
}

/// What the open call for `purpose` asks.
pub fn question(state: &State, purpose: SideCallPurpose) -> Option<Question> {
    let started = &state.session.side_calls.0.get(&purpose)?.started;
    let budget = size::input_budget(&started.model.clone().unwrap_or_default());
    let max_bytes = budget as usize * size::BYTES_PER_TOKEN * 3 / 4;
    let fit = Fit { max_bytes, halvings: started.halvings };
    state.features().find_map(|feature| feature.side_question(state, started, fit))
}

pub fn start(purpose: SideCallPurpose, model: ModelSettings, through_sequence: i64) -> Kind {
    Kind::SideCallStarted(SideCallStarted {
        purpose: purpose.into(),
        model: Some(model),
        attempt: 1,
        halvings: 0,
        through_sequence,
    })
}

pub fn status(state: &State, purpose: SideCallPurpose) -> Status<'_> {
    let Some(call) = state.session.side_calls.0.get(&purpose) else { return Status::None };
    match &call.ended {
        Some(SideCallFinished { text, error, usage, .. }) if call.retry(state).is_none() => {
            let reply = if error.is_empty() { Ok(text.as_str()) } else { Err(error.as_str()) };
            Status::Ended(Ended { id: call.id, started: &call.started, reply, usage: *usage })
        }
        _ => Status::Running,
    }
}

pub(super) fn retries(state: &State) -> impl Iterator<Item = (SideCallStarted, Time)> {
    state.session.side_calls.0.values().filter_map(|call| call.retry(state))
}

pub(super) fn retry(state: &State, now: Time) -> Option<Events> {
    let (next, _) = retries(state).find(|(_, time)| *time <= now)?;
    Some(vec![Kind::SideCallStarted(next)])
}

pub(super) fn wait(state: &State) -> Option<ModelWait> {
    state.session.side_calls.0.values().find_map(|call| call.attempts.wait(call.model_name()))
}

pub(super) fn pending(state: &State) -> impl Iterator<Item = (EffectId, Effect)> {
    state.session.side_calls.in_flight().filter_map(|call| {
        let purpose = call.started.purpose();
        let goes_to_model = !state.features().any(|it| it.answers_side_calls(state, purpose));
        goes_to_model.then(|| (call.id, Effect::new(Work::SideCall(purpose))))
    })
}

pub(super) fn settle(state: &State, id: EffectId, result: EffectResult, now: Time) -> Events {
    let finished = match result {
        EffectResult::Replied(reply) => SideCallFinished {
            usage: reply.usage,
            address_id: reply.address_id,
            ..match reply.stop() {
                ModelStop::Refusal => {
                    failed(ModelFailure::Permanent, "the model declined to answer")
                }
                ModelStop::ContextFull => {
                    failed(ModelFailure::ContextOverflow, "the reply filled the model's window")
                }
                ModelStop::MaxOutputTokens => failed(
                    ModelFailure::Permanent,
                    "the reply was cut off; raise that model's max_output_tokens",
                ),
                ModelStop::Paused | ModelStop::Interrupted => {
                    failed(ModelFailure::Permanent, "the reply was not finished")
                }
                ModelStop::Finished | ModelStop::Unspecified => answered(&text_of(&reply.content)),
            }
        },
        EffectResult::ModelFailed(mut call) => {
            if let Some(open) = state.session.side_calls.in_flight().find(|open| open.id == id) {
                open.attempts.judge(state, open.model_name(), &mut call, now);
            }
            if call.failure() != ModelFailure::Queued {
                call.error.insert_str(0, "the model call failed: ");
            }
            SideCallFinished {
                usage: call.usage,
                retry_after: call.retry_after,
                retry: call.retry,
                address_id: call.address_id,
                ..failed(call.failure(), &call.error)
            }
        }
        _ => return Vec::new(),
    };
    finish(state, id, finished)
}

/// Ends the call in flight `id`, with the result of [`answered`] or [`failed`].
pub fn finish(state: &State, id: EffectId, mut finished: SideCallFinished) -> Events {
    let call = state.session.side_calls.in_flight().find(|call| call.id == id);
    usage::price(call.and_then(|call| call.started.model.as_ref()), &mut finished.usage);
    vec![Kind::SideCallFinished(SideCallFinished { start_sequence: id.0, ..finished })]
}

pub fn answered(text: &str) -> SideCallFinished {
    match text.trim() {
        "" => failed(ModelFailure::Permanent, "the reply was empty"),
        text => SideCallFinished { text: text.into(), ..Default::default() },
    }
}

pub fn failed(failure: ModelFailure, error: &str) -> SideCallFinished {
    SideCallFinished { failure: failure.into(), error: error.into(), ..Default::default() }
}

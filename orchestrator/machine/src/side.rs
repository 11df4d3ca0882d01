//! Model calls outside the conversation: summaries, grades and learning. Each has a fresh context
//! and no tools, and shares these retries. One that a crash cuts short is simply sent again.

use std::collections::BTreeMap;
use std::sync::Arc;

use berth_api::v1::content_block::Block;
use berth_api::v1::event::Kind;
use berth_api::v1::{
    ContextOpened, DecideRequest, Decision, HookPoint, Message, ModelFailure, ModelSettings,
    ModelStop, RewindScope, Role, SideCallFinished, SideCallPurpose, SideCallStarted, Usage,
};

use crate::context::size;
use crate::{Effect, EffectId, Events, Outcome, Prompt, State, Time, Work};
use crate::{block, compaction, hooks, learning, limits, model, outcome, text_of, usage};

const MAX_HALVINGS: i32 = 5;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct SideCalls(BTreeMap<SideCallPurpose, SideCall>);

#[derive(Clone, Debug, PartialEq)]
struct SideCall {
    /// Its latest event.
    id: EffectId,
    started: SideCallStarted,
    ended: Option<(SideCallFinished, Time)>,
}

pub enum Status<'a> {
    None,
    Running,
    Ended(Ended<'a>),
}

pub struct Ended<'a> {
    pub id: EffectId,
    pub started: &'a SideCallStarted,
    pub reply: Result<&'a str, &'a str>,
    pub usage: Option<Usage>,
}

/// How much material a side call may hold.
#[derive(Clone, Copy)]
pub struct Fit {
    room: usize,
    halvings: i32,
}

impl Fit {
    /// The bytes allowed for material that has `bytes` in all.
    pub fn allow(self, bytes: usize) -> usize {
        self.room.min(bytes) >> self.halvings
    }
}

impl SideCalls {
    pub fn apply(&mut self, kind: &Kind, id: EffectId, time: Time) {
        let settled = match kind {
            Kind::SideCallStarted(started) => {
                let call = SideCall { id, started: started.clone(), ended: None };
                return drop(self.0.insert(started.purpose(), call));
            }
            Kind::SideCallFinished(finished) => {
                for call in self.0.values_mut().filter(|call| call.id.0 == finished.start_sequence)
                {
                    (call.id, call.ended) = (id, Some((finished.clone(), time)));
                }
                return;
            }
            Kind::ContextCompacted(_) => SideCallPurpose::Summary,
            Kind::SessionRewound(rewound) if rewound.scope() != RewindScope::Files => {
                self.0.remove(&SideCallPurpose::Skill);
                SideCallPurpose::Summary
            }
            Kind::EvaluationStarted(_) | Kind::EvaluationFinished(_) | Kind::TurnStopping(_) => {
                SideCallPurpose::Grade
            }
            Kind::SkillProposed(_) => SideCallPurpose::Skill,
            _ => return,
        };
        self.0.remove(&settled);
    }

    fn in_flight(&self) -> impl Iterator<Item = &SideCall> {
        self.0.values().filter(|call| call.ended.is_none())
    }

    pub fn has(&self, id: EffectId) -> bool {
        self.in_flight().any(|call| call.id == id)
    }
}

impl SideCall {
    /// The next try, and when it is due.
    fn retry(&self, state: &State) -> Option<(SideCallStarted, Time)> {
        let (finished, time) = self.ended.as_ref()?;
        let SideCallStarted { attempt, halvings, .. } = self.started;
        let next =
            |halvings| SideCallStarted { attempt: attempt + 1, halvings, ..self.started.clone() };
        match finished.failure() {
            ModelFailure::ContextOverflow if halvings < MAX_HALVINGS => {
                Some((next(halvings + 1), Time(0)))
            }
            ModelFailure::Transient if attempt - halvings <= limits::model_retries(state) => {
                Some((next(halvings), model::retry_time(finished.retry_after, attempt - 1, *time)))
            }
            _ => None,
        }
    }

    /// The instructions, and the material cut to fit.
    fn question(&self, state: &State) -> (String, String) {
        let model = self.started.model.clone().unwrap_or_default();
        let fit = Fit {
            room: size::room(&model) as usize * size::BYTES_PER_TOKEN * 3 / 4,
            halvings: self.started.halvings,
        };
        match self.started.purpose() {
            SideCallPurpose::Summary => {
                compaction::question(state, self.started.through_sequence, fit)
            }
            SideCallPurpose::Grade => outcome::question(state, fit),
            SideCallPurpose::Skill => learning::question(state, self.started.through_sequence, fit),
            SideCallPurpose::Unspecified => Default::default(),
        }
    }
}

impl State {
    /// What a pending [`Work::AskAside`] sends.
    pub fn side_prompt(&self, purpose: SideCallPurpose) -> Prompt {
        let call = self.side_calls.0.get(&purpose);
        let (system_prompt, text) = call.map(|call| call.question(self)).unwrap_or_default();
        let settings = call.and_then(|call| call.started.model.clone()).unwrap_or_default();
        let content = vec![block(Block::Text(text))];
        Prompt {
            context: Arc::new(ContextOpened {
                model_name: settings.name.clone(),
                system_prompt,
                tools: Vec::new(),
            }),
            context_sequence: 0,
            messages: vec![Arc::new(Message {
                role: Role::User.into(),
                content,
                ..Default::default()
            })],
            is_live: false,
            settings,
        }
    }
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
    let Some(call) = state.side_calls.0.get(&purpose) else { return Status::None };
    let Some((finished, _)) = call.ended.as_ref().filter(|_| call.retry(state).is_none()) else {
        return Status::Running;
    };
    let SideCallFinished { text, error, usage, .. } = finished;
    let reply = if error.is_empty() { Ok(text.as_str()) } else { Err(error.as_str()) };
    Status::Ended(Ended { id: call.id, started: &call.started, reply, usage: *usage })
}

pub fn retries(state: &State) -> impl Iterator<Item = (SideCallStarted, Time)> {
    state.side_calls.0.values().filter_map(|call| call.retry(state))
}

pub fn retry(state: &State, now: Time) -> Option<Events> {
    let (next, _) = retries(state).find(|(_, time)| *time <= now)?;
    Some(vec![Kind::SideCallStarted(next)])
}

pub fn pending(state: &State) -> impl Iterator<Item = (EffectId, Effect)> {
    state.side_calls.in_flight().map(|call| {
        let (purpose, point) = (call.started.purpose(), HookPoint::Summary);
        let hook = state.agent.hooks.iter().find(|hook| hook.points.contains(&point.into()));
        let work = match hook.filter(|_| purpose == SideCallPurpose::Summary) {
            Some(hook) => {
                let (instructions, material) = call.question(state);
                let request = DecideRequest {
                    caller: Some(hooks::caller(state, call.id.0)),
                    point: point.into(),
                    text: format!("{instructions}\n\n{material}"),
                    ..Default::default()
                };
                Work::Decide { hook: hook.clone(), request: Box::new(request) }
            }
            None => Work::AskAside(purpose),
        };
        (call.id, work.into())
    })
}

pub fn settle(state: &State, id: EffectId, outcome: Outcome) -> Events {
    let failed = |failure: ModelFailure, error: &str| SideCallFinished {
        failure: failure.into(),
        error: error.into(),
        ..Default::default()
    };
    let answered = |text: String| match text.trim() {
        "" => failed(ModelFailure::Permanent, "the reply was empty"),
        text => SideCallFinished { text: text.into(), ..Default::default() },
    };
    let mut finished = match outcome {
        Outcome::Replied(reply) => SideCallFinished {
            usage: reply.usage,
            ..match reply.stop() {
                ModelStop::Refusal => {
                    failed(ModelFailure::Permanent, "the model declined to answer")
                }
                ModelStop::ContextFull => {
                    failed(ModelFailure::ContextOverflow, "the reply filled the model's window")
                }
                _ => answered(text_of(&reply.content)),
            }
        },
        Outcome::ModelFailed(call) => SideCallFinished {
            usage: call.usage,
            retry_after: call.retry_after,
            ..failed(call.failure(), &format!("the model call failed: {}", call.error))
        },
        Outcome::HookAnswered(answer) if answer.decision() == Decision::Allow => {
            answered(answer.replacement.unwrap_or_default())
        }
        Outcome::HookAnswered(answer) => failed(
            ModelFailure::Permanent,
            &format!("the hook gave no summary: {}{}", answer.error, answer.reason),
        ),
        _ => return Vec::new(),
    };
    let call = state.side_calls.in_flight().find(|call| call.id == id);
    usage::price(call.and_then(|call| call.started.model.as_ref()), &mut finished.usage);
    vec![Kind::SideCallFinished(SideCallFinished { start_sequence: id.0, ..finished })]
}

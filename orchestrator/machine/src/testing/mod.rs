//! A harness for scenario tests: one session, with the test playing the client, the model and the
//! tools.
//!
//! It drives the session through the crate's public API, and names no feature. After every step it checks that
//! replaying the stored log gives the same state.
//!
//! Events, and the effects that they start, are selected by their [`Kind`] constructor, as in
//! `session.count(Kind::TurnStarted)`.

mod arguments;
mod client;
mod history;
mod interactions;
mod known_models;
mod log;
mod model;
mod sandbox;
mod side_call_outages;
mod tools;

use std::sync::Arc;
pub use std::time::Duration;

pub use berth_api::v1::event::Kind;
pub use berth_api::v1::{ToolOutcome as CallStatus, *};
use prost::Message as _;
pub use serde_json::json;

pub use self::client::{message, text};
pub use self::model::{DEFAULT_MODEL, tokens, tool_call};
pub use self::sandbox::started;
pub use self::tools::{
    UNCONFIRMED_RESULT, UNKNOWN_RESULT, agent_with, bash_invocation, client_tool,
};
use crate::core::effect::Recoverable;
use crate::{Cipher, Effect, EffectId, EffectResult, Input, Prompt, Rejection, State, Time, Work};

/// The constructor of one kind of event, such as `Kind::TurnStarted`.
pub type EventKind<T> = fn(T) -> Kind;

/// A whole second, so that back-off has no jitter.
const START: Time = Time(1_700_000_000_000_000);
/// More events than this in one step mean that the machine is looping.
const MAX_EVENTS_PER_STEP: usize = 200;

/// A session under test. Its id is `s1`, and its agent's is `agent`, unless the test sets them.
pub struct Scenario {
    id: String,
    state: State,
    log: Vec<Event>,
    now: Time,
    cipher: Option<Arc<dyn Cipher>>,
    last_prompt: Option<Prompt>,
    is_sandbox_paused: bool,
}

impl Scenario {
    pub fn new(agent: Agent) -> Self {
        Self::create(SessionCreated { agent: Some(agent), ..Default::default() })
    }

    pub fn create(mut created: SessionCreated) -> Self {
        if created.session_id.is_empty() {
            created.session_id = "s1".into();
        }
        let agent = created.agent.get_or_insert_default();
        if agent.agent_id.is_empty() {
            agent.agent_id = "agent".into();
        }
        let mut session = Self::load(created.session_id.clone(), Vec::new(), START);
        session.commit(vec![Kind::SessionCreated(created)]);
        session
    }

    fn load(id: String, log: Vec<Event>, now: Time) -> Self {
        let mut session = Self {
            state: State::new(&id),
            id,
            log,
            now,
            cipher: None,
            last_prompt: None,
            is_sandbox_paused: false,
        };
        session.state = session.replay();
        session
    }

    pub fn state(&self) -> &State {
        &self.state
    }

    pub fn now(&self) -> Time {
        self.now
    }

    /// Lets time pass. As under a real driver, the machine runs only when it asked to be woken.
    pub fn wait(&mut self, span: Duration) -> &mut Self {
        let end = self.now + span;
        while let Some(time) = self.state.wake_at()
            && time <= end
        {
            let head = self.state.head();
            self.now = self.now.max(time);
            self.commit(Vec::new());
            assert!(self.state.head() > head, "the machine woke up with nothing to do");
        }
        self.now = end;
        self
    }

    /// Drops the state, and resumes from the log as a new driver does.
    pub fn crash(&mut self) -> &mut Self {
        self.state = self.replay();
        self.admit(Input::Resumed).unwrap();
        self
    }

    /// Resumes on a server that has this key for sealed text.
    pub fn restart_with_cipher(&mut self, cipher: impl Cipher + 'static) -> &mut Self {
        self.cipher = Some(Arc::new(cipher));
        self.crash()
    }

    /// Resumes from a log that another build might have written.
    pub fn restart_with_rewritten_log(&mut self, rewrite: impl Fn(&mut Kind)) -> &mut Self {
        self.log.iter_mut().filter_map(|event| event.kind.as_mut()).for_each(rewrite);
        self.crash()
    }

    pub fn panic_in_driver(&mut self) -> &mut Self {
        self.admit(Input::Panicked).unwrap();
        self
    }

    /// Checks that after a crash the same work is pending under the same id.
    #[track_caller]
    pub fn assert_resumes_after_crash<T: Default>(&mut self, start: EventKind<T>) -> &mut Self {
        let before = self.first_effect(start);
        assert_eq!(self.crash().first_effect(start), before);
        self
    }

    /// The pending effects that events of this kind started, oldest first.
    pub fn effects<T: Default>(&self, start: EventKind<T>) -> Vec<(EffectId, Effect)> {
        let pending = self.state.pending().into_iter();
        pending.filter(|(id, _)| log::is_kind(self.start_of(*id), start)).collect()
    }

    pub fn is_pending<T: Default>(&self, start: EventKind<T>) -> bool {
        !self.effects(start).is_empty()
    }

    /// The feature's work in the oldest pending effect that an event of this kind started.
    #[track_caller]
    pub fn work<W: Recoverable + Clone>(&self, start: EventKind<impl Default>) -> W {
        let work = self.first_effect(start).1.work;
        let Some(typed) = work.get::<W>() else { panic!("{work:?} is another kind of work") };
        typed.clone()
    }

    #[track_caller]
    pub fn is_cancelled<T: Default>(&self, start: EventKind<T>) -> bool {
        self.first_effect(start).1.cancelled
    }

    /// Ends the oldest pending effect that an event of this kind started.
    #[track_caller]
    pub fn finish<T: Default>(
        &mut self,
        start: EventKind<T>,
        result: impl Into<EffectResult>,
    ) -> &mut Self {
        let (id, _) = self.first_effect(start);
        self.finish_effect(id, result)
    }

    /// Also checks that the effect cannot end twice.
    #[track_caller]
    pub fn finish_effect(&mut self, id: EffectId, result: impl Into<EffectResult>) -> &mut Self {
        let input = Input::Result(id, result.into());
        self.admit(input.clone()).unwrap();
        assert_eq!(self.state.admit(input, self.now), Err(Rejection::Late), "{id:?} can end twice");
        self
    }

    #[track_caller]
    fn first_effect<T: Default>(&self, start: EventKind<T>) -> (EffectId, Effect) {
        let Some(first) = self.effects(start).into_iter().next() else {
            panic!("no {} is pending after {:?}", log::name_of(start), self.event_names());
        };
        first
    }

    fn start_of(&self, id: EffectId) -> &Kind {
        self.log[id.0 as usize - 1].kind.as_ref().unwrap()
    }

    fn admit(&mut self, input: Input) -> Result<(), Rejection> {
        let events = self.state.admit(input, self.now)?;
        self.commit(events);
        Ok(())
    }

    /// Records `events` and all that follows from them with no input from the test.
    fn commit(&mut self, mut events: Vec<Kind>) {
        let limit = self.log.len() + MAX_EVENTS_PER_STEP;
        loop {
            self.state.record(events, self.now, &mut self.log);
            assert!(self.log.len() < limit, "the machine is looping: {:?}", self.event_names());
            events = self.state.decide(self.now);
            if events.is_empty() {
                let Some(answer) = self.next_sandbox_answer() else { break };
                events = self.state.admit(answer, self.now).unwrap();
            }
        }
        if self.is_model_called() {
            self.last_prompt = Some(self.state.prompt());
        }
        assert_eq!(self.replay(), self.state, "replaying the log gives another state");
    }

    /// The state that a driver would load, from events that have been stored as bytes.
    fn replay(&self) -> State {
        let mut state = State::new(&self.id);
        if let Some(cipher) = &self.cipher {
            state = state.with_cipher(cipher.clone());
        }
        for event in &self.log {
            state.apply(&Event::decode(event.encode_to_vec().as_slice()).unwrap());
        }
        state
    }
}

pub fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

/// The value of a protobuf duration field.
pub fn proto_seconds(count: u64) -> Option<prost_types::Duration> {
    seconds(count).try_into().ok()
}

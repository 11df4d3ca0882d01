//! A session's state, and the five functions that a driver calls on it: [`State::apply`],
//! [`State::admit`], [`State::decide`], [`State::pending`] and [`State::wake_at`].
//!
//! `apply` is the only one that is replayed, and it only records. Whatever needs the tool catalog, a
//! schema or a default is decided once and written in the event, so an upgrade cannot change what
//! an old log means. A few rules do run on replay, and so are part of the stored format: how model
//! settings combine, and any excerpt of the log that a feature keeps.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use berth_api::v1::event::Kind;
use berth_api::v1::{
    Agent, CloseReason, ContextOpened, Environment, Event, Message, ModelChangeReason, ModelFacts,
    ModelSettings, RewindScope, SessionCreated, StopReason, Usage,
};

use super::calls::OpenCall;
use super::calls::job::Jobs;
use super::calls::sealed::{self, Sealing};
use super::conversation::{Conversation, text_of};
use super::derived::Derived;
use super::feature::Priority;
use super::inbox::{self, Queue};
use super::known_models::{self, KnownModels};
use super::side_calls::{self, SideCalls};
use super::slots::{Lifetime, Slot, Slots};
use super::workspace::{self, Workspace, checkpoints};
use super::{Effect, EffectId, EffectResult, Feature, Time, Turn};
use super::{calls, commands, held, limits, model, retry, settings, turn, updates};
use crate::command::{Command, Rejection};
use crate::usage;

/// The `format` of the events that this build writes.
const FORMAT: i32 = 2;

/// Events that have no sequence or time yet.
pub type Events = Vec<Kind>;

/// An event that is being applied.
#[derive(Clone, Copy)]
pub struct Entry<'a> {
    pub event: &'a Event,
    pub kind: &'a Kind,
    /// The event's sequence, which is the id of any effect that it starts.
    pub id: EffectId,
    pub time: Time,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Input {
    /// A command from the session's inbox.
    Command(Command),
    /// An effect has ended.
    Result(EffectId, EffectResult),
    /// What the catalog says of [`State::models_to_describe`].
    ModelsDescribed(BTreeMap<String, ModelFacts>),
    /// A driver has claimed the session. Any tasks of the previous driver are gone.
    Resumed,
    /// The driver, or one of its tasks, panicked.
    Panicked,
}

/// The code that a session runs on top of the core.
pub struct Machine {
    pub features: &'static [&'static dyn Feature],
    /// Sees every event first, and returns a replacement for one in an older format.
    pub upgrade: fn(&mut State, &Event) -> Option<Event>,
}

impl fmt::Debug for Machine {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("Machine")
    }
}

impl PartialEq for Machine {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
    }
}

/// The fields from `lineage` to `turn` are the core's share of each [`Lifetime`].
#[derive(Clone, Debug, PartialEq)]
pub struct State {
    machine: &'static Machine,
    pub(super) sealing: Sealing,
    /// The id that the store generated. Unlike the name that clients see, it is never reused.
    pub(crate) id: String,
    /// The sequence of the last event.
    pub(crate) head: i64,
    /// The first event with any updates, and without its agent and environment.
    pub(crate) created: SessionCreated,
    pub(crate) agent: Agent,
    pub(crate) environment: Environment,
    /// Values that depend only on the three fields above, such as compiled patterns.
    pub(crate) compiled: Derived,
    pub(crate) lineage: Lineage,
    pub(crate) session: Session,
    pub(crate) conversation: Conversation,
    pub(crate) workspace: Workspace,
    pub(crate) turn: Option<Turn>,
    slots: Slots,
}

/// What survives a rewind, and what a fork inherits.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Lineage {
    /// The number of the latest turn.
    pub turns: i32,
    pub last_stop_reason: StopReason,
    /// The last turn's model, with any change since.
    pub last_model: ModelSettings,
    /// What clients have changed of the agent's model.
    pub chosen_model: ModelSettings,
    pub known_models: KnownModels,
    /// The last event that changed the agent.
    pub agent_sequence: i64,
    /// The system prompt and tools of the current context epoch.
    pub context: Arc<ContextOpened>,
    pub has_held_replies: bool,
    /// The ids of the models' addresses that have answered.
    pub addresses: BTreeSet<u64>,
    /// A fork inherits these so that its model can be told that it has lost them.
    pub jobs: Jobs,
}

/// What belongs to this session alone. A fork starts with none of it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Session {
    pub create_time: Time,
    pub active_time: Time,
    /// When a client last updated it.
    pub update_time: Time,
    pub closed: Option<CloseReason>,
    pub close_time: Option<Time>,
    /// The time on the clocks of the turns that have ended.
    pub worked: Duration,
    pub usage: Usage,
    pub queue: Queue,
    pub side_calls: SideCalls,
}

impl State {
    pub(crate) fn empty(machine: &'static Machine, id: String) -> Self {
        Self {
            machine,
            sealing: Sealing::default(),
            id,
            head: 0,
            created: SessionCreated::default(),
            agent: Agent::default(),
            environment: Environment::default(),
            compiled: Derived::default(),
            lineage: Lineage::default(),
            session: Session::default(),
            conversation: Conversation::default(),
            workspace: Workspace::default(),
            turn: None,
            slots: Slots::default(),
        }
    }

    /// Records the next event of the log.
    pub fn apply(&mut self, event: &Event) {
        let upgraded = (self.machine.upgrade)(self, event);
        let event = upgraded.as_ref().unwrap_or(event);
        self.head = event.sequence;
        let Some(kind) = &event.kind else { return };
        let time = Time::from(event.time.unwrap_or_default());
        let entry = Entry { event, kind, id: EffectId(event.sequence), time };

        self.end_lifetimes(entry);
        for feature in self.features() {
            feature.apply(self, entry);
        }
        self.apply_to_core(entry);
        known_models::apply(self, kind);
        if self.turn.is_none() {
            self.slots.reset(Lifetime::Turn);
        }
        turn::mark_clock(self, time);
    }

    /// Replaces the groups of state that a fork or rewind ends. The workspace replaces itself,
    /// since it has to remember what the model must be told it lost.
    fn end_lifetimes(&mut self, Entry { kind, id, time, .. }: Entry) {
        match kind {
            Kind::SessionForked(_) => {
                self.session = Session::starting_at(time);
                self.slots.reset(Lifetime::Session);
                self.slots.reset(Lifetime::Workspace);
            }
            Kind::SessionRewound(rewound) => {
                if rewound.scope() != RewindScope::Files {
                    self.conversation = Conversation::restored(&rewound.messages, id);
                    // They ask about messages that are now gone.
                    self.session.side_calls = SideCalls::default();
                    self.slots.reset(Lifetime::Conversation);
                }
                if rewound.scope() != RewindScope::Conversation {
                    self.slots.reset(Lifetime::Workspace);
                }
            }
            _ => {}
        }
    }

    fn apply_to_core(&mut self, entry: Entry) {
        let Entry { kind, time, .. } = entry;
        match kind {
            Kind::SessionCreated(created) => {
                self.created = created.clone();
                self.agent = self.created.agent.take().unwrap_or_default();
                self.environment = self.created.environment.take().unwrap_or_default();
                self.compiled = Derived::default();
                self.session = Session::starting_at(time);
            }
            Kind::SessionUpdated(updated) => updates::apply(self, updated, entry),
            Kind::SessionClosed(closed) => {
                self.session.closed = Some(closed.reason());
                self.session.close_time = Some(time);
            }
            Kind::TurnStarted(started) => {
                let message = self.session.queue.get(&started.request_id);
                self.turn = message.map(|message| Turn::new(started.turn, message, time));
                self.lineage.turns = started.turn;
                self.session.active_time = time;
            }
            Kind::TurnEnded(result) => {
                let mut turn = self.turn.take();
                if let Some(turn) = &mut turn {
                    turn.clock.mark(time, false);
                    self.session.worked = self.session.worked.saturating_add(turn.clock.worked());
                }
                self.lineage.last_model = turn.map(|turn| turn.own_model).unwrap_or_default();
                self.lineage.last_stop_reason = result.stop_reason();
                self.session.active_time = time;
            }
            Kind::ModelChanged(changed) if changed.reason() == ModelChangeReason::Unspecified => {
                let change = changed.model.clone().unwrap_or_default();
                let Lineage { last_model, chosen_model, .. } = &mut self.lineage;
                *last_model = settings::overlay(change.clone(), last_model.clone());
                *chosen_model = settings::overlay(change, chosen_model.clone());
            }
            Kind::ContextOpened(opened) => self.lineage.context = Arc::new(opened.clone()),
            Kind::ModelCallFinished(reply) => self.lineage.has_held_replies |= reply.held,
            Kind::SandboxRequested(_)
            | Kind::WorkspaceChanged(_)
            | Kind::WorkspaceHeld(_)
            | Kind::WorkspaceReleased(_)
            | Kind::SessionRewound(_)
            | Kind::ApprovalRequested(_)
            | Kind::InputRequested(_)
            | Kind::ToolCallDeferred(_) => self.session.active_time = time,
            _ => {}
        }
        usage::add(&mut self.session.usage, kind);
        self.lineage.addresses.extend(retry::address_that_answered(kind));
        if let Some(turn) = &mut self.turn {
            turn.apply(entry, &self.workspace);
        }
        if let Kind::ModelCallFinished(_) | Kind::CellCalledTool(_) = kind {
            sealed::open_calls(self);
        }
        self.session.side_calls.apply(entry);
        self.workspace.apply(entry, self.lineage.turns);
        self.lineage.jobs.apply(entry, self.lineage.turns, &self.workspace);
        let delivered = self.session.queue.apply(kind);
        let author = author(&self.agent, self.turn.as_ref());
        self.conversation.apply(entry, self.lineage.turns, author, delivered);
    }

    /// The events that an input gives rise to.
    pub fn admit(&self, input: Input, now: Time) -> Result<Events, Rejection> {
        match input {
            Input::Command(command) => commands::handle(self, command),
            Input::Result(id, result) => self.settle(id, result, now).ok_or(Rejection::Late),
            Input::ModelsDescribed(models) => Ok(known_models::described(self, models)),
            Input::Resumed => {
                Ok([model::abandon(self, now), calls::abandon_unrunnable(self)].concat())
            }
            Input::Panicked => Ok(turn::abort(self, now)),
        }
    }

    /// The next events that need no input. Empty when the session can only wait.
    pub fn decide(&self, now: Time) -> Events {
        let background =
            |priority| self.features().find_map(|feature| feature.background(priority, self));
        let advance = || match &self.turn {
            Some(turn) => turn::advance(self, turn, now).filter(|events| !events.is_empty()),
            None => background(Priority::BetweenTurns).or_else(|| inbox::start_turn(self)),
        };
        inbox::review_queue(self)
            .or_else(|| background(Priority::First))
            .or_else(advance)
            .or_else(|| side_calls::retry(self, now))
            .or_else(|| workspace::maintain(self, now))
            .or_else(|| background(Priority::Last))
            .unwrap_or_default()
    }

    /// The effects that have started and not ended.
    pub fn pending(&self) -> BTreeMap<EffectId, Effect> {
        let mut effects = Vec::from_iter(self.pending_in_core());
        for feature in self.features() {
            feature.pending(self, &mut effects);
        }
        effects.into_iter().collect()
    }

    fn pending_in_core(&self) -> impl Iterator<Item = (EffectId, Effect)> {
        model::pending(self)
            .into_iter()
            .chain(calls::pending(self))
            .chain(workspace::pending(self))
            .chain(side_calls::pending(self))
    }

    /// When `decide` will next have events without further input.
    pub fn wake_at(&self) -> Option<Time> {
        let is_working = |turn: &&Turn| {
            turn.stopping.is_none() && !turn.is_waiting(self) && !self.awaits_delegates()
        };
        let of_turn = self
            .turn
            .iter()
            .filter(is_working)
            .flat_map(|turn| [limits::deadline(self, turn), turn::retry_at(self, turn)]);
        let retries = side_calls::retries(self).map(|(_, time)| time);
        of_turn.flatten().chain(retries).chain(workspace::wake_at(self)).min()
    }

    /// Numbers and applies new events, and adds them to `batch`.
    pub fn record(&mut self, events: Events, now: Time, batch: &mut Vec<Event>) {
        for mut kind in events {
            for feature in self.features() {
                feature.annotate(self, &mut kind);
            }
            self.lineage.known_models.annotate(&mut kind);
            let event = Event {
                sequence: self.head + 1,
                time: Some(now.into()),
                kind: Some(kind),
                format: FORMAT,
            };
            self.apply(&event);
            batch.push(event);
        }
    }

    /// Records decisions until there are none left, or `may` refuses one.
    pub(super) fn run(&mut self, now: Time, batch: &mut Vec<Event>, may: impl Fn(&Kind) -> bool) {
        loop {
            let events = self.decide(now);
            if events.is_empty() || !events.iter().all(&may) {
                return;
            }
            self.record(events, now, batch);
        }
    }

    /// Passes a result to whichever module started the effect. `None` if it is not pending.
    pub(super) fn settle(
        &self,
        id: EffectId,
        mut result: EffectResult,
        now: Time,
    ) -> Option<Events> {
        if let EffectResult::WithFinding(result, finding) = result {
            let observed = self.features().flat_map(|feature| feature.observe(self, &finding));
            return Some([self.settle(id, *result, now)?, observed.collect()].concat());
        }
        if let EffectResult::ModelFailed(failed) = &mut result {
            held::scrub(self, &mut failed.error);
        }
        let mut effects = Vec::new();
        for feature in self.features() {
            feature.pending(self, &mut effects);
            if effects.drain(..).any(|(pending, _)| pending == id) {
                return Some(feature.settle(self, id, result));
            }
        }
        self.pending_in_core().find(|(pending, _)| *pending == id)?;
        Some(match result {
            _ if self.session.side_calls.has(id) => side_calls::settle(self, id, result, now),
            EffectResult::Replied(reply) => model::replied(self, id, reply),
            EffectResult::ModelFailed(failed) => model::failed(self, id, failed, now),
            EffectResult::ToolEnded { end, fault } => {
                calls::ended(self, id, end, fault.map(|fault| self.workspace.classify(fault)))
            }
            EffectResult::CellStopped { confirmed } => calls::cell_stopped(confirmed),
            EffectResult::Placed(placed) => vec![Kind::SandboxPlaced(placed)],
            EffectResult::Started(ready) => vec![Kind::SandboxReady(ready)],
            EffectResult::NotStarted(fault) => {
                workspace::not_started(self, self.workspace.classify(fault))
            }
            EffectResult::Parked { confirmed, lost_paths } => {
                workspace::parked(confirmed, lost_paths)
            }
            EffectResult::Checkpointed(result) => checkpoints::finished(self, result),
            // No effect of the core's ends this way.
            EffectResult::Feature(_) | EffectResult::WithFinding(..) => Vec::new(),
        })
    }

    pub fn head(&self) -> i64 {
        self.head
    }

    /// What the session was created with, apart from its agent and environment.
    pub fn created(&self) -> &SessionCreated {
        &self.created
    }

    pub fn environment(&self) -> &Environment {
        &self.environment
    }

    pub(super) fn features(&self) -> impl Iterator<Item = &'static dyn Feature> + use<> {
        self.machine.features.iter().copied()
    }

    pub(super) fn feature_list(&self) -> &'static [&'static dyn Feature] {
        self.machine.features
    }

    /// A feature's private state.
    pub(crate) fn get<T: Slot>(&self) -> &T {
        self.slots.get()
    }

    pub(crate) fn get_mut<T: Slot>(&mut self) -> &mut T {
        self.slots.get_mut()
    }

    pub(crate) fn open_call(&self, call_id: &str) -> Option<&OpenCall> {
        self.turn.as_ref()?.calls.get(call_id)
    }

    /// While applying an event: if it is the result of a call to `tool`, what that tool's handler
    /// recorded.
    pub(crate) fn record_of<'a>(&self, kind: &'a Kind, tool: &str) -> Option<&'a str> {
        let Kind::ToolCallFinished(finished) = kind else { return None };
        let open = self.open_call(&finished.result.as_ref()?.call_id)?;
        (open.call.name == tool && !finished.record.is_empty()).then_some(&finished.record)
    }

    /// Notes that the running turn's tools or system prompt may have changed.
    pub(crate) fn refresh_tools(&mut self) {
        if let Some(turn) = &mut self.turn {
            turn.refresh_tools();
        }
    }

    /// If the event is a notice on this topic, has it repeated beside any summary in this turn.
    pub(crate) fn keep_for_turn(&mut self, kind: &Kind, topic: &str) {
        if let (Kind::NoticeAdded(notice), Some(turn)) = (kind, &mut self.turn)
            && notice.topic == topic
        {
            turn.standing_notices.push(notice.text.clone());
        }
    }

    /// The running turn's model, or else the last one's.
    pub(crate) fn model(&self) -> &ModelSettings {
        self.turn.as_ref().map_or(&self.lineage.last_model, |turn| &turn.model)
    }

    /// The name under which the model's next reply joins the conversation.
    pub(crate) fn author(&self) -> &str {
        author(&self.agent, self.turn.as_ref())
    }

    /// The user's messages in the running turn.
    pub(crate) fn requests(&self) -> impl Iterator<Item = &Arc<Message>> {
        self.turn.iter().flat_map(|turn| self.conversation.requests(turn.number))
    }

    /// The text that began the running turn.
    pub(crate) fn request(&self) -> String {
        self.requests().next().map(|message| text_of(&message.content)).unwrap_or_default()
    }

    /// An id for something that the next event starts in a sandbox. The time keeps it unique even
    /// when a database restored from a backup reuses a sequence.
    pub(crate) fn unique_id(&self, now: Time) -> String {
        format!("{}-{}-{:x}", self.id, self.head + 1, now.0)
    }
}

impl Session {
    fn starting_at(time: Time) -> Self {
        Self { create_time: time, active_time: time, ..Self::default() }
    }
}

fn author<'a>(agent: &'a Agent, turn: Option<&'a Turn>) -> &'a str {
    turn.and_then(|turn| turn.author.as_deref()).unwrap_or(&agent.agent_id)
}

//! Everything that outlives a driver: the store, the services, the audit and the random numbers.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use berth_api::v1::event::Kind;
use berth_api::v1::{Event, SessionCreated};
use berth_machine::{State, Time};
use fastrand::Rng;

use crate::coverage::Reached;
use crate::flaws::Flaw;
use crate::invariants::Audit;
use crate::outages::Outages;
use crate::sandboxes::Sandboxes;
use crate::store::Store;
use crate::subagents::Subagents;
use crate::{agent, parent, secrets, skills};

pub const SESSION: &str = "session";
const PADDING: &str = " blah";

pub struct World {
    pub rng: Rng,
    pub now: Time,
    pub flaw: Option<Flaw>,
    /// Nothing goes wrong any more, so the session has to settle.
    pub is_calm: bool,
    /// While this is set, every checkpoint fails.
    pub is_store_down: bool,
    /// The turn of which the provider rejects every request.
    pub rejected_turn: Option<i32>,
    /// How often a service fails a request.
    failure_rate: f64,
    /// How often a message or a result is long.
    verbosity: f64,
    /// How often a call is to a sub-agent.
    pub delegation: f64,
    /// The context window that the provider enforces, whatever the agent is configured with.
    pub window: i64,
    /// How often a call contains the secret or its placeholder.
    pub secrecy: f64,
    pub has_memory: bool,
    pub has_skills: bool,
    pub is_subagent: bool,
    /// The ids of the writes to memory.
    pub memories: BTreeSet<String>,
    pub subagents: Subagents,
    pub outages: Outages,
    pub store: Store,
    pub sandboxes: Sandboxes,
    pub audit: Audit,
    pub reached: Reached,
    /// After a fork, the log and the story of the session that was forked.
    source_log: Vec<Event>,
    source_story: String,
    names: u32,
    /// Incidents that the log does not show, by the length of the log at the time.
    notes: BTreeMap<usize, Vec<&'static str>>,
}

impl World {
    pub fn new(seed: u64, flaw: Option<Flaw>) -> Self {
        let (mut rng, now) = (Rng::with_seed(seed), Time(1_800_000_000_000_000));
        let agent = agent::random(&mut rng);
        let has_skills = rng.f64() < 0.25;
        let mut sandboxes = Sandboxes::default();
        let parent = (rng.f64() < 0.08).then(|| parent::random(&mut rng, &mut sandboxes));
        let created = SessionCreated {
            agent: Some(agent.clone()),
            environment: Some(agent::environment()),
            skills: if has_skills { skills::pinned() } else { Vec::new() },
            memory_stores: vec![Default::default(); usize::from(seed.is_multiple_of(5))],
            budget: (parent.is_none() && rng.f64() < 0.1)
                .then(|| crate::updates::budget(&mut rng, 0.0)),
            parent,
            ..Default::default()
        };
        let (mut state, mut log) = (blank_state(), Vec::new());
        let mut logged = created.clone();
        if flaw == Some(Flaw::RetriesTwice) {
            logged.agent.get_or_insert_default().limits.get_or_insert_default().max_model_retries =
                Some(2);
        }
        state.record(vec![Kind::SessionCreated(logged)], now, &mut log);
        let mut audit = Audit::new(created.clone());
        audit.committed(&log, &mut sandboxes);
        Self {
            failure_rate: pick(&mut rng, [0.0, 0.03, 0.2]),
            verbosity: pick(&mut rng, [0.0, 0.2, 0.7]),
            delegation: pick(&mut rng, [0.0, 0.0, 0.05, 0.4]),
            window: pick(&mut rng, [3_500, 5_000, 32_000, 32_000]),
            secrecy: pick(&mut rng, [0.0, 0.0, 0.3]),
            has_skills,
            is_subagent: created.parent.is_some(),
            reached: Reached::default(),
            has_memory: agent.memory.is_some(),
            memories: BTreeSet::new(),
            subagents: Subagents::default(),
            outages: Outages::default(),
            store: Store::new(log, state.summary()),
            audit,
            sandboxes,
            source_log: Vec::new(),
            source_story: String::new(),
            notes: BTreeMap::new(),
            is_calm: false,
            is_store_down: false,
            rejected_turn: None,
            names: 0,
            rng,
            now,
            flaw,
        }
    }

    pub fn chance(&mut self, probability: f64) -> bool {
        self.rng.f64() < probability
    }

    /// The chance of a fault. It is always false once the world is calm.
    pub fn risk(&mut self, probability: f64) -> bool {
        !self.is_calm && self.chance(probability)
    }

    pub fn fails(&mut self) -> bool {
        self.risk(self.failure_rate)
    }

    pub fn padding(&mut self) -> String {
        let is_long = self.chance(self.verbosity);
        PADDING.repeat(if is_long { self.rng.usize(50..500) } else { 0 })
    }

    /// A unique name, which is not a substring of any other.
    pub fn name(&mut self, kind: &str) -> String {
        self.names += 1;
        format!("{kind}-{:04}", self.names)
    }

    pub fn note(&mut self, what: &'static str) {
        self.notes.entry(self.store.log.len()).or_default().push(what);
    }

    /// Continues with the store of a fork.
    pub fn replace_store(&mut self, store: Store) {
        self.source_story = self.story() + "\nThe fork:\n";
        self.source_log = std::mem::replace(&mut self.store, store).log;
        self.notes.clear();
    }

    /// Every committed event. A fork's log follows that of its source.
    pub fn events(&self) -> impl Iterator<Item = &Event> {
        self.source_log.iter().chain(&self.store.log)
    }

    /// The log, with the notes between its lines.
    pub fn story(&self) -> String {
        let line = |(index, event): (usize, &Event)| {
            let kind = match &event.kind {
                Some(Kind::ContextOpened(_)) => "ContextOpened".into(),
                kind => kind.iter().map(|kind| format!("{kind:?}")).collect::<String>(),
            };
            let notes = self.notes.get(&(index + 1)).into_iter().flatten();
            let notes: String = notes.map(|note| format!("     -- {note}\n")).collect();
            format!("{:4} {kind}\n{notes}", event.sequence).replace(PADDING, "")
        };
        self.source_story.clone() + &self.store.log.iter().enumerate().map(line).collect::<String>()
    }
}

/// The session's state before its first event.
pub fn blank_state() -> State {
    State::new(SESSION).with_cipher(Arc::new(secrets::KEY))
}

pub fn pick<T, const N: usize>(rng: &mut Rng, options: [T; N]) -> T {
    rng.choice(options).expect("there is an option")
}

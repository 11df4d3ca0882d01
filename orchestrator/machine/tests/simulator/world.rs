//! Everything that outlives a driver, and the dice.

use std::collections::BTreeMap;

use berth_api::v1::event::Kind;
use berth_api::v1::{Event, SessionCreated};
use berth_machine::{State, Time};
use fastrand::Rng;

use crate::agent;
use crate::invariants::Audit;
use crate::sandboxes::Sandboxes;
use crate::store::Store;

pub const SESSION: &str = "session";

/// A mistake made on purpose, to show that the simulator would find it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Flaw {
    NoFence,
    NoReattach,
    InheritedAsUnsent,
    ApprovesOnResume,
    ApprovesForCells,
    RereadsInbox,
    IgnoresInherited,
}

pub struct World {
    pub rng: Rng,
    pub now: Time,
    pub flaw: Option<Flaw>,
    /// Nothing goes wrong any more, so the session has to settle.
    pub is_calm: bool,
    /// How often a service fails a request.
    failure_rate: f64,
    pub store: Store,
    pub sandboxes: Sandboxes,
    pub audit: Audit,
    names: u32,
    /// What the log does not show, by the length of the log at the time.
    notes: BTreeMap<usize, Vec<&'static str>>,
}

impl World {
    pub fn new(seed: u64, flaw: Option<Flaw>) -> Self {
        let (mut rng, now) = (Rng::with_seed(seed), Time(1_800_000_000_000_000));
        let agent = agent::random(&mut rng);
        let created = Kind::SessionCreated(SessionCreated {
            agent: Some(agent.clone()),
            environment: Some(agent::environment()),
            ..Default::default()
        });
        let (mut state, mut log) = (State::new(SESSION), Vec::new());
        state.record(vec![created], now, &mut log);
        Self {
            failure_rate: pick(&mut rng, [0.0, 0.03, 0.2]),
            store: Store::new(log, state.summary()),
            audit: Audit::new(agent, state),
            sandboxes: Sandboxes::default(),
            notes: BTreeMap::new(),
            is_calm: false,
            names: 0,
            rng,
            now,
            flaw,
        }
    }

    pub fn chance(&mut self, probability: f64) -> bool {
        self.rng.f64() < probability
    }

    /// A chance of trouble, which is none once the world is calm.
    pub fn risk(&mut self, probability: f64) -> bool {
        !self.is_calm && self.chance(probability)
    }

    pub fn fails(&mut self) -> bool {
        self.risk(self.failure_rate)
    }

    /// A name that nothing else has, and that is part of no other.
    pub fn name(&mut self, kind: &str) -> String {
        self.names += 1;
        format!("{kind}-{:04}", self.names)
    }

    pub fn note(&mut self, what: &'static str) {
        self.notes.entry(self.store.log.len()).or_default().push(what);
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
            format!("{:4} {kind}\n{notes}", event.sequence)
        };
        self.store.log.iter().enumerate().map(line).collect()
    }
}

pub fn pick<T, const N: usize>(rng: &mut Rng, options: [T; N]) -> T {
    rng.choice(options).expect("there is an option")
}

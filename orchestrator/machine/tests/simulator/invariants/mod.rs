//! What must hold under any schedule. The audit hears of each commit and of each effect on the
//! world, and keeps its own books: it asks the machine nothing that it is there to check.

mod calls;
mod gate;
mod input;
mod requests;
mod workspace;

use berth_api::v1::event::Kind;
use berth_api::v1::{Agent, Event, SessionState};
use berth_machine::{State, Time, Work};

use crate::sandboxes::Sandboxes;
use crate::store::Store;
use crate::world::SESSION;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Invariant {
    StateIsTheFold,
    InputIsConsumedOnce,
    OneResultPerCall,
    /// A call that is said to have run has, and one that is said not to have run never does.
    ResultsAreTrue,
    NothingRunsTwice,
    NothingRunsUnapproved,
    /// A turn leaves nothing running, unless the log says that it may have.
    TurnsCleanUp,
    /// A message, a result or an answer goes on only if its hooks have allowed it.
    NothingSkipsItsHooks,
    HooksAreAskedOnce,
    FilesAreSaved,
    ResetsAreTold,
    RequestsAreWellFormed,
    /// Within an epoch, each request starts with the one before.
    RequestsOnlyGrow,
    SessionSettles,
    NothingPanics,
}

pub struct Audit {
    findings: Findings,
    /// The fold of the log as it is stored.
    fold: State,
    input: input::Input,
    calls: calls::Calls,
    gate: gate::Gate,
    requests: requests::Requests,
    workspace: workspace::Workspace,
}

/// The first violation. Later ones may only follow from it.
#[derive(Default)]
struct Findings(Option<(Invariant, String)>);

impl Findings {
    fn require(&mut self, invariant: Invariant, holds: bool, detail: impl FnOnce() -> String) {
        if !holds && self.0.is_none() {
            self.0 = Some((invariant, detail()));
        }
    }
}

impl Audit {
    pub fn new(agent: Agent, fold: State) -> Self {
        Self {
            findings: Findings::default(),
            input: input::Input::default(),
            calls: calls::Calls::default(),
            gate: gate::Gate::new(agent),
            requests: requests::Requests::default(),
            workspace: workspace::Workspace::default(),
            fold,
        }
    }

    pub fn violation(&self) -> Option<&(Invariant, String)> {
        self.findings.0.as_ref()
    }

    pub fn require(&mut self, invariant: Invariant, holds: bool, detail: impl FnOnce() -> String) {
        self.findings.require(invariant, holds, detail);
    }

    pub fn committed(&mut self, events: &[Event], live: &State, sandboxes: &mut Sandboxes) {
        events.iter().for_each(|event| self.fold.apply(event));
        self.require(Invariant::StateIsTheFold, self.fold == *live, || {
            format!("a driver at event {} holds another state than the log gives", live.head())
        });
        for event in events {
            let Some(kind) = &event.kind else { continue };
            self.input.logged(kind, &mut self.findings);
            self.gate.logged(kind, event.sequence, &mut self.findings);
            self.calls.logged(kind, sandboxes, &mut self.findings);
            self.requests.logged(kind);
            self.workspace.logged(kind, event.sequence, &mut self.findings);
            // A client's tool runs once the client can see the call.
            if let Kind::ToolCallDeferred(call) = kind {
                let label = crate::jobs::label(&call.arguments_json).unwrap_or_default();
                self.ran(&call.call_id, &call.name, &label);
            }
        }
    }

    /// The owner has committed all that it could decide at `now`. Something must wake it if there
    /// is more to do, and nothing may be left to do if it lets the session go.
    pub fn waits(&mut self, state: &State, now: Time) {
        let (has_work, alarm) = (!state.pending().is_empty(), state.wake_at());
        let is_busy = state.is_busy();
        self.require(Invariant::SessionSettles, is_busy == (has_work || alarm.is_some()), || {
            format!("busy is {is_busy} with the alarm {alarm:?} and work {:?}", state.pending())
        });
        self.require(Invariant::SessionSettles, alarm.is_none_or(|time| time > now), || {
            "its alarm is in the past and it decides nothing, so its driver spins".into()
        });
    }

    /// The owner has started a task.
    pub fn dispatched(&mut self, work: &Work, state: &State) {
        match work {
            Work::CallModel => self.requests.sent(state.prompt(), &mut self.findings),
            Work::Decide { request, .. } => self.gate.consulted(request, &mut self.findings),
            _ => {}
        }
    }

    /// A call has begun to act on the world. Returns whether it needed a person's consent.
    pub fn ran(&mut self, call_id: &str, tool: &str, label: &str) -> bool {
        self.calls.ran(tool, label, &mut self.findings);
        self.gate.passed(call_id, tool, label, &mut self.findings)
    }

    pub fn settled(&mut self, store: &Store) {
        let mut fresh = State::new(SESSION);
        store.log.iter().for_each(|event| fresh.apply(event));
        self.require(Invariant::StateIsTheFold, fresh == self.fold, || {
            "folding the log again gives another state".into()
        });
        let state = fresh.summary().state();
        let is_at_rest = !matches!(state, SessionState::Running | SessionState::Waiting);
        self.require(Invariant::SessionSettles, is_at_rest && !fresh.is_busy(), || {
            format!("it is left {state:?} with no driver")
        });
        self.input.settled(store.inbox.len(), &mut self.findings);
    }
}

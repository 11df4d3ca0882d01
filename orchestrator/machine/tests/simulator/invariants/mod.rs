//! What must hold under any schedule. The [`Audit`] is told of each commit and of each effect on the
//! world. It keeps its own records, and does not ask the machine for anything that it checks.

mod budget;
mod calls;
mod compaction;
mod context;
mod deliveries;
mod driver;
mod gate;
mod input;
mod memory;
mod memory_stores;
mod outages;
mod parent;
mod repairs;
mod requests;
mod rewinds;
mod secrets;
mod skills;
mod subagents;
mod turns;
mod workspace;

use berth_api::v1::event::Kind;
use berth_api::v1::{Event, HookPoint, RewindScope, SessionCreated, SessionState};
use berth_machine::features::hooks;
use berth_machine::{Cipher, FeatureWork, State, Time, Work, text_of};

use crate::sandboxes::Sandboxes;
use crate::store::Store;
use crate::world::blank_state;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Invariant {
    StateMatchesReplay,
    InputIsConsumedOnce,
    OneResultPerCall,
    /// A call that is said to have run has, and one that is said not to have run never does.
    ResultsAreTrue,
    NothingRunsTwice,
    NothingRunsUnapproved,
    /// A turn leaves nothing running, unless the log says that it may have.
    TurnsCleanUp,
    /// A message, a result or an answer is passed on only if its hooks have allowed it.
    NothingSkipsItsHooks,
    HooksAreAskedOnce,
    FilesAreSaved,
    ResetsAreTold,
    RequestsAreWellFormed,
    /// Within an epoch, each request starts with the one before.
    RequestsOnlyGrow,
    /// Every request contains the turn's first message and its latest steer, word for word.
    TheRequestSurvives,
    ContextIsCurrent,
    /// Nothing is pruned or summarised away while a call is open or a cell is live.
    CompactionIsSafe,
    CompactionCannotSpin,
    OutagesAreSurvived,
    WaitsAreObeyed,
    /// No turn fails because of a rejected history, or a refused turn in it.
    NoHistoryWedges,
    FailedRepairsAreUndone,
    RewindsAreExact,
    ResultsAreDelivered,
    GoalsArePursued,
    BudgetsAreKept,
    /// A turn with an outcome completes only if its last answer has passed every check and the grader.
    OutcomesAreJudged,
    SpeakersTakeTurns,
    SubagentsStartOnce,
    SubagentsEndOnce,
    ParentIsTold,
    /// A fork has the conversation and the files of its turn, and no work of its source's.
    ForksAreExact,
    MemoryIsUsedOnce,
    MemoryStoresAreSynced,
    SkillsAreDelivered,
    SkillsAreLearnedOnce,
    SecretsStayMasked,
    CallsRunAsWritten,
    /// A panic stops the running turn, and rejects the command that caused it and no other.
    PanicsAreContained,
    /// A driver that is stopping starts no step, and gives up no work that is worth finishing.
    ShutdownIsGraceful,
    /// Every task has a pending effect, and is cancelled if its effect is.
    TasksMatchEffects,
    SessionSettles,
    NothingPanics,
}

pub struct Audit {
    findings: Findings,
    created: SessionCreated,
    /// The state that replaying the stored log gives.
    replayed: State,
    input: input::Input,
    budget: budget::Budget,
    calls: calls::Calls,
    gate: gate::Gate,
    repairs: repairs::Repairs,
    requests: requests::Requests,
    workspace: workspace::Workspace,
    compaction: compaction::Compaction,
    context: context::Context,
    deliveries: deliveries::Deliveries,
    memory: memory::Memory,
    memory_stores: Option<memory_stores::MemoryStores>,
    outages: outages::Outages,
    rewinds: rewinds::Rewinds,
    parent: parent::Parent,
    skills: skills::Skills,
    progress: driver::Progress,
    subagents: subagents::Subagents,
    turn: turns::Turn,
}

/// The first violation. Later ones may be mere consequences of it.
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
    /// The log's first event, which holds `created`, is given to it like any other.
    pub fn new(created: SessionCreated) -> Self {
        let shared_sandbox = created.parent.as_ref().and_then(|parent| parent.sandbox.as_ref());
        Self {
            findings: Findings::default(),
            input: input::Input::default(),
            budget: budget::Budget::default(),
            calls: calls::Calls::new(shared_sandbox),
            gate: gate::Gate::new(created.agent.clone().unwrap_or_default()),
            repairs: repairs::Repairs::default(),
            requests: requests::Requests::default(),
            workspace: workspace::Workspace::new(shared_sandbox.is_some()),
            compaction: compaction::Compaction::default(),
            context: context::Context::default(),
            deliveries: deliveries::Deliveries::default(),
            memory: memory::Memory::default(),
            memory_stores: (!created.memory_stores.is_empty() && shared_sandbox.is_none())
                .then(Default::default),
            outages: outages::Outages::default(),
            rewinds: rewinds::Rewinds::new(),
            skills: skills::Skills::default(),
            progress: driver::Progress::default(),
            subagents: subagents::Subagents::default(),
            turn: turns::Turn::default(),
            parent: parent::Parent::default(),
            replayed: blank_state(),
            created,
        }
    }

    pub fn violation(&self) -> Option<&(Invariant, String)> {
        self.findings.0.as_ref()
    }

    pub fn require(&mut self, invariant: Invariant, holds: bool, detail: impl FnOnce() -> String) {
        self.findings.require(invariant, holds, detail);
    }

    pub fn committed(&mut self, events: &[Event], sandboxes: &mut Sandboxes) {
        let is_next = events.first().is_none_or(|event| event.sequence == self.replayed.head() + 1);
        self.require(Invariant::StateMatchesReplay, is_next, || {
            "the log has a gap or a repeat".into()
        });
        for (index, event) in events.iter().enumerate() {
            // A rewind of the files gives the sandbox up first.
            if let Some(Event { kind: Some(Kind::SessionRewound(next)), .. }) =
                events.get(index + 1)
                && next.scope() != RewindScope::Conversation
            {
                self.workspace.discard();
            }
            self.logged(event, sandboxes);
        }
    }

    /// Starts again with the log of a fork, whose last event is `SessionForked`.
    pub fn forked(&mut self, log: &[Event], sandboxes: &mut Sandboxes) {
        let (forked, copied) = log.split_last().expect("a fork has events");
        let source = std::mem::replace(self, Self::new(self.created.clone()));
        // The copied events have been checked. What was known beside the log is not replayed with
        // them, so any finding here is false.
        self.committed(copied, sandboxes);
        self.findings = Findings::default();
        self.input = input::Input::default();
        self.compaction = compaction::Compaction::default();
        self.committed(std::slice::from_ref(forked), sandboxes);
        source.rewinds.check_fork(forked, &self.replayed, &mut self.findings);
    }

    /// `live` is the state of the driver that has just committed.
    pub fn compare_state(&mut self, live: &State) {
        self.require(Invariant::StateMatchesReplay, self.replayed == *live, || {
            format!("a driver at event {} holds another state than the log gives", live.head())
        });
    }

    fn logged(&mut self, event: &Event, sandboxes: &mut Sandboxes) {
        let (Some(kind), sequence, findings) = (&event.kind, event.sequence, &mut self.findings)
        else {
            return;
        };
        if matches!(kind, Kind::SessionRewound(_)) {
            self.rewinds.prepare(&self.replayed);
        }
        self.repairs.prepare(kind, &self.replayed);
        self.replayed.apply(event);
        self.repairs.logged(kind, &self.replayed, findings);
        self.input.logged(kind, findings);
        self.budget.logged(kind, findings);
        self.gate.logged(kind, sequence, findings);
        self.calls.logged(kind, sandboxes, findings);
        self.requests.logged(kind);
        self.workspace.logged(kind, sequence, findings);
        self.compaction.logged(kind, sequence, findings);
        if self.deliveries.starts_execution(kind) {
            self.skills.execution_started(findings);
        }
        if let Some(stores) = &mut self.memory_stores {
            stores.logged(kind, self.deliveries.starts_execution(kind), findings);
        }
        self.skills.logged(kind, sequence, &self.gate.agent, findings);
        if self.budget.is_spent() {
            self.skills.forgo_learning();
        }
        self.progress.logged(kind);
        self.outages.logged(event, &self.gate.agent, findings);
        if self.created.parent.is_some() {
            self.parent.logged(kind, findings);
        }
        secrets::logged(event, findings);
        self.deliveries.logged(kind, sequence, findings);
        self.rewinds.logged(event, &self.replayed, findings);
        self.turn.logged(kind, sequence, findings);
        self.context.logged(kind, &self.turn);
        if self.subagents.ends_writer(kind) {
            self.workspace.written_by_subagent(sequence);
        }
        self.subagents.logged(kind, findings);
        if let Some(settings) = &self.gate.agent.memory {
            self.memory.logged(kind, settings.save(), findings);
        }
        // A client's tool runs once the client can see the call, and a sub-agent once its start
        // is logged.
        let (call_id, tool, arguments_json) = match kind {
            Kind::ToolCallDeferred(call) => {
                let exact = crate::secrets::KEY.open(&call.sealed_arguments);
                (&call.call_id, &*call.name, exact.unwrap_or_else(|| call.arguments_json.clone()))
            }
            Kind::ThreadStarted(started) => {
                (&started.call_id, "spawn_agent", started.arguments_json.clone())
            }
            _ => return,
        };
        self.ran(call_id, tool, &crate::jobs::label(&arguments_json).unwrap_or_default());
    }

    /// The driver has committed all that it could decide at `now`. Something must wake it if there
    /// is more to do, and nothing may be left to do if it releases the lease.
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

    /// The driver has started a task.
    pub fn dispatched(&mut self, work: &Work, state: &State) {
        match work {
            Work::CallModel => {
                let prompt = state.prompt();
                self.skills.prompted(&prompt, &mut self.findings);
                self.context.sent(&prompt, &mut self.findings);
                self.repairs.sent(&prompt, &mut self.findings);
                self.requests.sent(prompt, &mut self.findings);
            }
            Work::SideCall(purpose) => {
                let prompt = state.side_prompt(*purpose);
                self.check_side_call(&text_of(&prompt.messages[0].content));
            }
            Work::Feature(work) => self.dispatched_for_feature(&work.into()),
            _ => {}
        }
    }

    fn dispatched_for_feature(&mut self, work: &FeatureWork) {
        match work {
            FeatureWork::Hooks(hooks::Work::Decide { request, .. }) => match request.point() {
                HookPoint::Summary => self.check_side_call(&request.text),
                _ => self.gate.consulted(request, &mut self.findings),
            },
            FeatureWork::Resources(work) => {
                self.deliveries.mounted(&work.changes, &mut self.findings)
            }
            FeatureWork::FileDelivery(work) => {
                self.deliveries.sent(&work.files, &mut self.findings);
                self.skills.delivering(&work.files, &mut self.findings);
            }
            _ => {}
        }
    }

    fn check_side_call(&mut self, question: &str) {
        let has_material = !question.is_empty() && !question.contains("<transcript>\n\n<");
        self.require(Invariant::RequestsAreWellFormed, has_material, || {
            format!("a side call is given nothing to read: {question:?}")
        });
    }

    /// A call has begun to act on the world. Returns whether it needed a person's consent.
    pub fn ran(&mut self, call_id: &str, tool: &str, label: &str) -> bool {
        self.calls.ran(tool, label, &mut self.findings);
        secrets::ran(tool, label, &mut self.findings);
        // People are asked about the masked arguments.
        self.gate.passed(call_id, tool, &crate::secrets::mask(label), &mut self.findings)
    }

    pub fn settled(&mut self, store: &Store) {
        let mut fresh = blank_state();
        store.log.iter().for_each(|event| fresh.apply(event));
        self.require(Invariant::StateMatchesReplay, fresh == self.replayed, || {
            "replaying the log again gives another state".into()
        });
        let state = fresh.summary().state();
        let is_at_rest = !matches!(state, SessionState::Running | SessionState::Waiting);
        self.require(Invariant::SessionSettles, is_at_rest && !fresh.is_busy(), || {
            format!("it is left {state:?} with no driver")
        });
        self.compaction.settled(&mut self.findings);
        self.skills.settled(&mut self.findings);
        self.parent.settled(&mut self.findings);
        self.input.settled(store.inbox.len(), &mut self.findings);
    }
}

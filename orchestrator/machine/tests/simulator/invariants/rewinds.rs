//! A rewind or a fork restores the state at the end of its turn, and a rewind changes nothing outside
//! its scope.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use berth_api::v1::event::Kind;
use berth_api::v1::{Event, Goal, Message, RewindScope, SessionRewound, TaskFrame};
use berth_machine::State;
use berth_machine::projection::History;

use super::Findings;
use super::Invariant::{ForksAreExact, RewindsAreExact};
use crate::jobs;

pub struct Rewinds {
    shown: History,
    /// The snapshot that a new sandbox has to start from.
    snapshot_id: String,
    has_sandbox: bool,
    ends: BTreeMap<i32, View>,
    /// How many calls and clients may have written so far, and by the start of the last checkpoint.
    writes: u32,
    writes_in_flight: u32,
    /// For each snapshot and for the end of each turn, the write counts whose files it holds.
    snapshots: BTreeMap<String, BTreeSet<u32>>,
    writes_by_turn: BTreeMap<i32, u32>,
    before: Option<View>,
}

#[derive(Clone, Debug, PartialEq)]
struct View {
    for_the_model: Vec<Arc<Message>>,
    for_clients: Vec<Arc<Message>>,
    goal: Option<Goal>,
    task: TaskFrame,
}

impl Rewinds {
    pub fn new() -> Self {
        Self {
            shown: History::default(),
            snapshot_id: String::new(),
            has_sandbox: false,
            ends: BTreeMap::new(),
            before: None,
            writes: 0,
            writes_in_flight: 0,
            snapshots: BTreeMap::from([(String::new(), BTreeSet::from([0]))]),
            writes_by_turn: BTreeMap::new(),
        }
    }

    /// The next event is a rewind.
    pub fn prepare(&mut self, replayed: &State) {
        self.before = Some(self.view(replayed));
    }

    pub fn logged(&mut self, event: &Event, replayed: &State, findings: &mut Findings) {
        self.shown.apply(event);
        match &event.kind {
            Some(Kind::TurnEnded(result)) => {
                self.ends.insert(result.turn, self.view(replayed));
                self.writes_by_turn.insert(result.turn, self.writes);
            }
            Some(Kind::ToolCallStarted(call))
                if !call.boot_id.is_empty() && !jobs::is_read_only(&call.name) =>
            {
                self.writes += 1
            }
            Some(
                Kind::WorkspaceChanged(_) | Kind::FilesDelivering(_) | Kind::ResourcesMounting(_),
            ) => self.writes += 1,
            Some(Kind::CheckpointStarted(_)) => self.writes_in_flight = self.writes,
            Some(Kind::CheckpointFinished(done)) if done.error.is_empty() => {
                if !done.unchanged {
                    self.snapshot_id.clone_from(&done.snapshot_id);
                }
                self.stands_for(self.writes_in_flight);
            }
            Some(Kind::SandboxPlaced(placed)) => {
                self.has_sandbox = true;
                findings.require(RewindsAreExact, placed.snapshot_id == self.snapshot_id, || {
                    format!("{placed:?} does not start from {:?}", self.snapshot_id)
                });
            }
            Some(Kind::SandboxReleased(_)) => {
                self.has_sandbox = false;
                self.start_afresh();
            }
            Some(Kind::SessionForked(forked)) => {
                self.has_sandbox = false;
                self.snapshot_id = forked.checkpoint.clone().unwrap_or_default().snapshot_id;
                self.stands_for(self.writes);
                self.start_afresh();
            }
            Some(Kind::SessionRewound(rewound)) => self.rewound(rewound, replayed, findings),
            _ => {}
        }
    }

    /// Compares a new fork with what these records, which are its source's, have for its turn.
    pub fn check_fork(&self, event: &Event, fork: &State, findings: &mut Findings) {
        let Some(Kind::SessionForked(forked)) = &event.kind else { panic!("{event:?} is no fork") };
        let end = &self.ends[&forked.turn];
        let is_exact = fork.prompt().messages == end.for_the_model
            && fork.goal() == end.goal.as_ref()
            && *fork.task_frame() == end.task;
        findings.require(ForksAreExact, is_exact, || format!("the fork is not at {end:?}"));

        let snapshot_id = forked.checkpoint.clone().unwrap_or_default().snapshot_id;
        let has_files = self.snapshots[&snapshot_id].contains(&self.writes_by_turn[&forked.turn]);
        findings.require(ForksAreExact, has_files, || {
            format!("{snapshot_id:?} does not hold the files of turn {}", forked.turn)
        });

        let is_idle = !fork.is_busy() && fork.pending().is_empty();
        findings.require(ForksAreExact, is_idle && fork.summary().sandbox.is_none(), || {
            format!("the fork has its source's sandbox, or its work: {:?}", fork.pending())
        });
    }

    fn rewound(&mut self, rewound: &SessionRewound, replayed: &State, findings: &mut Findings) {
        let (now, end) = (self.view(replayed), self.ends.get(&rewound.turn));
        let expected = match rewound.scope() {
            RewindScope::Files => self.before.as_ref(),
            _ => end,
        };
        // Before the first turn, the only messages are Berth's notices.
        let is_blank = || now.for_the_model.iter().all(|message| message.author == "berth");
        let is_exact = expected.map_or_else(is_blank, |view| *view == now);
        findings.require(RewindsAreExact, is_exact, || format!("{now:?} is not {expected:?}"));
        if rewound.scope() != RewindScope::Conversation {
            findings.require(RewindsAreExact, !self.has_sandbox, || "the sandbox stays".into());
            self.snapshot_id = rewound.checkpoint.clone().unwrap_or_default().snapshot_id;
            let (held, wanted) =
                (&self.snapshots[&self.snapshot_id], self.writes_by_turn.get(&rewound.turn));
            findings.require(RewindsAreExact, wanted.is_none_or(|it| held.contains(it)), || {
                format!("{:?} holds the writes {held:?}, not {wanted:?}", self.snapshot_id)
            });
            self.start_afresh();
        }
    }

    /// The files are now exactly those of the last snapshot.
    fn start_afresh(&mut self) {
        self.writes += 1;
        self.stands_for(self.writes);
    }

    fn stands_for(&mut self, writes: u32) {
        self.snapshots.entry(self.snapshot_id.clone()).or_default().insert(writes);
    }

    fn view(&self, replayed: &State) -> View {
        View {
            for_the_model: replayed.prompt().messages,
            for_clients: self.shown.messages().to_vec(),
            goal: replayed.goal().cloned(),
            task: replayed.task_frame().clone(),
        }
    }
}

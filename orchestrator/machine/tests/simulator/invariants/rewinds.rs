//! A rewind gives back what there was at the end of its turn, and touches nothing outside its scope.

use std::collections::BTreeMap;
use std::sync::Arc;

use berth_api::v1::event::Kind;
use berth_api::v1::{Event, Goal, Message, RewindScope, SessionRewound, TaskFrame};
use berth_machine::{Conversation, State, for_clients};

use super::Findings;
use super::Invariant::RewindsAreExact;

pub struct Rewinds {
    shown: Conversation,
    /// The snapshot that a new sandbox has to start from.
    snapshot_id: String,
    has_sandbox: bool,
    /// By turn, with its snapshot.
    ends: BTreeMap<i32, (View, String)>,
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
            shown: Conversation::for_clients(),
            snapshot_id: String::new(),
            has_sandbox: false,
            ends: BTreeMap::new(),
            before: None,
        }
    }

    /// The next event is a rewind.
    pub fn prepare(&mut self, fold: &State) {
        self.before = Some(self.view(fold));
    }

    pub fn logged(&mut self, event: &Event, fold: &State, findings: &mut Findings) {
        self.shown.apply(&for_clients(event.clone()));
        match &event.kind {
            Some(Kind::TurnEnded(result)) => {
                self.ends.insert(result.turn, (self.view(fold), self.snapshot_id.clone()));
            }
            Some(Kind::CheckpointFinished(done)) if done.error.is_empty() => {
                self.snapshot_id.clone_from(&done.snapshot_id)
            }
            Some(Kind::SandboxPlaced(placed)) => {
                self.has_sandbox = true;
                findings.require(RewindsAreExact, placed.snapshot_id == self.snapshot_id, || {
                    format!("{placed:?} does not start from {:?}", self.snapshot_id)
                });
            }
            Some(Kind::SandboxReleased(_)) => self.has_sandbox = false,
            Some(Kind::SessionRewound(rewound)) => self.rewound(rewound, fold, findings),
            _ => {}
        }
    }

    fn rewound(&mut self, rewound: &SessionRewound, fold: &State, findings: &mut Findings) {
        let (now, end) = (self.view(fold), self.ends.get(&rewound.turn));
        let expected = match rewound.scope() {
            RewindScope::Files => self.before.as_ref(),
            _ => end.map(|(view, _)| view),
        };
        // Before the first turn, nobody but Berth has spoken.
        let is_blank = || now.for_the_model.iter().all(|message| message.author == "berth");
        let is_exact = expected.map_or_else(is_blank, |view| *view == now);
        findings.require(RewindsAreExact, is_exact, || format!("{now:?} is not {expected:?}"));
        if rewound.scope() != RewindScope::Conversation {
            findings.require(RewindsAreExact, !self.has_sandbox, || "the sandbox stays".into());
            let uploads = || rewound.checkpoint.clone().unwrap_or_default().snapshot_id;
            self.snapshot_id = end.map_or_else(uploads, |(_, snapshot_id)| snapshot_id.clone());
        }
    }

    fn view(&self, fold: &State) -> View {
        View {
            for_the_model: fold.prompt().messages,
            for_clients: self.shown.messages().to_vec(),
            goal: fold.goal().cloned(),
            task: fold.task_frame().clone(),
        }
    }
}

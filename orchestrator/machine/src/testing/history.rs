//! Fork and rewind in a scenario, built on [`crate::history`] as the API's operations are.

use super::*;
use crate::Command;
use crate::history::{Moment, Search, Target};

impl Scenario {
    /// `None` if the log has no such moment.
    pub fn moment(&self, target: Target) -> Option<Moment> {
        let mut search = Search::new(target);
        for event in &self.log {
            search.apply(event);
        }
        search.moment()
    }

    /// A new session named `fork`: this one as it is now, without any turn in flight.
    #[track_caller]
    pub fn fork(&self) -> Self {
        self.fork_from(Target::Present)
    }

    /// A new session named `fork`: this one as it was at the end of `turn`.
    #[track_caller]
    pub fn fork_at(&self, turn: i32) -> Self {
        self.fork_from(Target::Turn(turn))
    }

    /// Takes the conversation and the files back to the end of `turn`.
    #[track_caller]
    pub fn rewind(&mut self, turn: i32) -> &mut Self {
        self.rewind_only(RewindScope::Both, turn)
    }

    #[track_caller]
    pub fn rewind_only(&mut self, scope: RewindScope, turn: i32) -> &mut Self {
        self.rewind_to(Target::TurnAsLeft(turn), scope)
    }

    /// Goes back to just before the latest rewind.
    #[track_caller]
    pub fn undo_rewind(&mut self) -> &mut Self {
        let rewind = self.log.iter().rfind(|it| matches!(it.kind, Some(Kind::SessionRewound(_))));
        self.rewind_to(Target::BeforeRewind(rewind.unwrap().sequence), RewindScope::Both)
    }

    #[track_caller]
    fn rewind_to(&mut self, target: Target, scope: RewindScope) -> &mut Self {
        let rewound = self.moment(target).unwrap().rewind(scope);
        if scope != RewindScope::Conversation {
            let purpose = CheckpointPurpose::Release.into();
            self.command(Command::Save(CheckpointRequested { purpose }));
        }
        self.command(Command::Rewind(Box::new(rewound)))
    }

    #[track_caller]
    fn fork_from(&self, target: Target) -> Self {
        let point = self.moment(target).unwrap().rewind(RewindScope::Files);
        let mut log = self.log[..point.through_sequence as usize].to_vec();
        if let Some(Kind::SessionCreated(created)) = &mut log[0].kind {
            created.session_id = "fork".into();
        }
        let mut fork = Self::load("fork".into(), log, self.now);
        fork.commit(vec![Kind::SessionForked(SessionForked {
            source_session_id: self.id.clone(),
            turn: point.turn,
            checkpoint: point.checkpoint,
            keeps_baseline: true,
        })]);
        fork
    }
}

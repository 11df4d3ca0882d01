//! Corner cases of saving that need the workspace's private state, or events from older logs.

use berth_api::v1::event::Kind;
use berth_api::v1::*;

use crate::{
    Archive, ChangeWorkspace, Command, EffectResult, HoldWorkspace, IdleSince, Input, Move,
    Rejection, Saved, State, Time, Work,
};

const NOW: Time = Time(1);

struct Session {
    state: State,
    log: Vec<Event>,
}

impl Session {
    fn with_sandbox() -> Self {
        let placed =
            SandboxPlaced { node: "n".into(), sandbox_id: "s".into(), ..Default::default() };
        let mut session = Self { state: State::new("id"), log: Vec::new() };
        session.record(vec![
            Kind::SessionCreated(SessionCreated::default()),
            Kind::SandboxRequested(SandboxRequested {}),
            Kind::SandboxPlaced(placed),
            Kind::SandboxReady(SandboxReady { boot_id: "b".into(), ..Default::default() }),
        ]);
        session
    }

    fn record(&mut self, events: Vec<Kind>) {
        self.state.record(events, NOW, &mut self.log);
        self.state.run(NOW, &mut self.log, |_| true);
    }

    fn send(&mut self, command: Command) -> Result<(), Rejection> {
        self.state.admit(Input::Command(command), NOW).map(|events| self.record(events))
    }

    fn client_writes(&mut self) {
        let change = ChangeWorkspace { sandbox_id: "s".into(), ..Default::default() };
        self.send(Command::ChangeWorkspace(change)).unwrap();
    }

    fn finish_checkpoint(&mut self, saved: Saved) {
        let mut pending = self.state.pending().into_iter();
        let (id, _) = pending.find(|(_, it)| matches!(it.work, Work::Checkpoint { .. })).unwrap();
        let events =
            self.state.admit(Input::Result(id, EffectResult::Checkpointed(Ok(saved))), NOW);
        self.record(events.unwrap());
    }
}

#[test]
fn a_client_that_keeps_writing_does_not_delay_a_turn() {
    let mut session = Session::with_sandbox();
    session.client_writes();
    session.record(vec![
        Kind::MessageReceived(MessageReceived::default()),
        Kind::TurnStarted(TurnStarted { turn: 1, ..Default::default() }),
        crate::core::turn::stop(StopReason::Completed, ""),
    ]);
    assert_eq!(
        (session.state.running_turn(), session.state.workspace.usable_boot(false)),
        (Some(1), None)
    );
    session.client_writes();
    session.finish_checkpoint(Saved::default());
    assert!(session.state.workspace.files.is_saving());
    assert_eq!(
        (session.state.running_turn(), session.state.workspace.usable_boot(false)),
        (None, Some("b"))
    );
}

#[test]
fn a_move_waits_for_a_clients_command_and_the_agent_does_not() {
    let hold = Command::HoldWorkspace(HoldWorkspace::default());
    let drain = Command::Move(Move { node: "n".into() });
    for commands in [[hold.clone(), drain.clone()], [drain, hold]] {
        let mut session = Session::with_sandbox();
        commands.into_iter().for_each(|command| session.send(command).unwrap());
        assert_eq!(session.state.workspace.usable_boot(false), Some("b"));
    }
}

#[test]
fn a_failure_that_was_logged_with_no_retry_is_retried_by_a_sweep() {
    let idle = IdleSince { micros: NOW.0 };
    for sweep in [Command::Park(idle.clone()), Command::Expire(idle)] {
        let mut session = Session::with_sandbox();
        session.client_writes();
        let failed = CheckpointFinished { error: "away".into(), ..Default::default() };
        session.record(vec![Kind::CheckpointFinished(failed)]);
        assert!(!session.state.is_busy());
        session.send(sweep).unwrap();
        assert!(
            session.state.session.closed.is_none() && session.state.workspace.files.is_saving()
        );
    }
}

#[test]
fn a_turn_retries_a_failed_checkpoint_before_it_changes_the_files() {
    let mut session = Session::with_sandbox();
    session.client_writes();
    let failed = CheckpointFinished { error: "away".into(), ..Default::default() };
    session.record(vec![
        Kind::CheckpointFinished(failed),
        Kind::MessageReceived(MessageReceived::default()),
        Kind::TurnStarted(TurnStarted { turn: 1, ..Default::default() }),
    ]);
    assert_eq!(session.state.workspace.usable_boot(false), None);
    session.finish_checkpoint(Saved::default());
    assert!(session.state.workspace.files.are_saved());
    assert_eq!(session.state.workspace.usable_boot(false), Some("b"));
}

#[test]
fn a_session_is_not_closed_over_a_file_that_was_left_out() {
    let mut session = Session::with_sandbox();
    session.client_writes();
    session.finish_checkpoint(Saved { left_out: vec!["f".into()], ..Default::default() });
    for close in [Command::Archive(Archive {}), Command::Expire(IdleSince { micros: NOW.0 })] {
        assert_eq!(session.send(close), Err(Rejection::Unsaved));
    }
}

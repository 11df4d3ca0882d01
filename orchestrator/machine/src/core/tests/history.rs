//! Fork and rewind: the conversation and the files as they were at the end of a turn.

use crate::history::Target;
use crate::testing::*;
use crate::{Archive, Command, Rejection, SandboxFault};

fn two_turns() -> Scenario {
    let mut session = Scenario::new(Agent::default());
    session.turn("One", "1").turn("Two", "2");
    session
}

/// With the snapshot of each turn.
fn two_turns_with_files() -> (Scenario, [String; 2]) {
    let mut session = Scenario::new(agent_with(&["bash"]));
    let snapshots =
        ["One", "Two"].map(|request| session.turn_with_command(request).last_snapshot());
    (session, snapshots)
}

/// The snapshot that the session's next command runs on.
fn restored_snapshot(session: &mut Scenario) -> String {
    session.send("Look").call_bash("ls").last(Kind::SandboxPlaced).snapshot_id
}

#[test]
fn a_fork_has_the_conversation_up_to_its_turn() {
    let session = two_turns();
    assert_eq!(session.fork_at(1).send("Other").sent(), ["user: One", "agent: 1", "user: Other"]);
    assert_eq!(session.fork_at(0).send("Other").sent(), ["user: Other"]);
    assert!(session.moment(Target::Turn(3)).is_none());
}

#[test]
fn a_fork_of_the_present_leaves_out_the_running_turn_and_queued_messages() {
    let mut session = two_turns();
    let mut fork = session.send("Three").send("Four").fork();
    assert_eq!(fork.status(), SessionState::Idle);
    assert_eq!(fork.send("Other").last_sent(2), ["agent: 2", "user: Other"]);
}

#[test]
fn a_fork_of_an_archived_session_is_open_and_has_no_usage() {
    let mut session = Scenario::new(Agent::default());
    session.send("Hi").reply_with(vec![text("Hello.")], tokens(10));
    let fork = session.command(Command::Archive(Archive {})).fork();
    assert_eq!(fork.status(), SessionState::Idle);
    assert_eq!(fork.state().summary().usage, Some(Usage::default()));
}

#[test]
fn a_fork_restores_the_files_of_its_turn_in_a_sandbox_of_its_own() {
    let (session, [first, _]) = two_turns_with_files();
    let mut fork = session.fork_at(1);
    assert_eq!(fork.state().summary().sandbox, None);
    assert_eq!(restored_snapshot(&mut fork), first);
}

#[test]
fn a_rewind_drops_later_messages_and_turn_numbers_go_on() {
    let mut session = two_turns();
    assert_eq!(session.rewind(1).send("Other").sent(), ["user: One", "agent: 1", "user: Other"]);
    assert_eq!(session.state().running_turn(), Some(3));
}

#[test]
fn a_rewind_gives_up_the_sandbox_and_the_next_one_has_the_files_of_that_turn() {
    let (mut session, [first, _]) = two_turns_with_files();
    assert_eq!(session.rewind(1).state().summary().sandbox, None);
    assert_eq!(restored_snapshot(session.crash()), first);
}

#[test]
fn rewinding_only_the_conversation_keeps_the_sandbox_and_warns_the_model() {
    let (mut session, _) = two_turns_with_files();
    session.rewind_only(RewindScope::Conversation, 0).send("Other");
    assert_eq!(
        session.sent(),
        [
            "berth: [The files may hold changes that this conversation does not show.]",
            "user: Other"
        ]
    );
    assert!(session.state().summary().sandbox.is_some());
}

#[test]
fn rewinding_only_the_files_keeps_the_conversation_and_warns_the_model() {
    let (mut session, [first, _]) = two_turns_with_files();
    assert_eq!(restored_snapshot(session.rewind_only(RewindScope::Files, 1)), first);
    assert!(session.sent().contains(&"user: Two".into()));
    assert_eq!(
        session.notices("rewind"),
        ["[The files have been put back as they were after turn 1; later changes are gone.]"]
    );
}

#[test]
fn rewinding_to_the_turn_that_was_left_restores_later_uploads_too() {
    let (mut session, [_, second]) = two_turns_with_files();
    let as_left = session.upload(&["/workspace/a"]).rewind(1).last_snapshot();
    assert_ne!(as_left, second);
    assert_eq!(restored_snapshot(session.rewind(2)), as_left);
}

#[test]
fn a_rewind_can_be_undone_after_further_turns() {
    let mut session = two_turns();
    session.rewind(1).turn("Other", "?").undo_rewind().send("Three");
    assert_eq!(session.sent(), ["user: One", "agent: 1", "user: Two", "agent: 2", "user: Three"]);
}

#[test]
fn a_session_cannot_be_rewound_during_a_turn() {
    let mut session = two_turns();
    assert_eq!(session.send("Three").rejection(Command::Rewind(Box::default())), Rejection::Busy);
}

#[test]
fn the_chosen_model_does_not_go_back() {
    let mut session = two_turns();
    let model = Some(ModelSettings { name: "test/large".into(), ..Default::default() });
    session
        .command(Command::SetModel(Box::new(ModelChanged { model, ..Default::default() })))
        .rewind(1);
    assert_eq!(session.send("Other").prompt().settings.name, "test/large");
}

#[test]
fn a_stopped_turn_has_files_only_if_its_late_checkpoint_succeeds() {
    let stopped = || {
        let mut session = Scenario::new(agent_with(&["bash"]));
        session.send("Work").call_bash("make").tool_returns("ok").pause_sandbox().interrupt();
        session
    };
    let has_files = |session: &Scenario| session.moment(Target::Turn(1)).unwrap().has_files();
    assert!(has_files(stopped().resume_sandbox()));
    assert!(!has_files(stopped().end_checkpoint(Err(SandboxFault::Gone("lost".into())))));
}

//! The session's sandbox: when it is started, saved, parked and replaced, and what the model is
//! told of that.

use crate::testing::*;
use crate::{Archive, CallEnd, ChangeWorkspace, Command, HoldWorkspace, Move};
use crate::{OpenWorkspace, Rejection, SandboxFault, SandboxStatus, Saved, SendMessage};

const FILES_KEPT: &str = "Your files are still there.";

fn session() -> Scenario {
    Scenario::new(agent_with(&["bash"]))
}

/// A turn that has run a command and answered, with its checkpoint in flight.
fn saving() -> Scenario {
    let mut session = session();
    session.send("Work").call_bash("make").tool_returns("ok").pause_sandbox().reply("Done.");
    session
}

fn reset_notice(files: &str) -> String {
    format!(
        "[Your sandbox was reset: the shell and Python interpreter are new, so the working \
         directory, variables and background processes are gone. {files}]"
    )
}

fn store_is_down() -> Result<Saved, SandboxFault> {
    Err(SandboxFault::Broken("the store is down".into()))
}

fn archive() -> Command {
    Command::Archive(Archive {})
}

#[test]
fn the_sandbox_starts_at_the_first_call_that_needs_it_and_is_then_reused() {
    let mut session = session();
    assert_eq!(session.turn("Hi", "Hello.").count(Kind::SandboxRequested), 0);
    session.turn_with_command("One").turn_with_command("Two");
    assert_eq!(session.count(Kind::SandboxRequested), 1);
}

#[test]
fn starting_a_sandbox_is_retried_after_a_crash() {
    let mut session = session();
    session.pause_sandbox().send("Work").call_bash("make");
    session.assert_resumes_after_crash(Kind::SandboxRequested).resume_sandbox();
    assert_eq!(session.running_tools(), ["bash"]);
}

#[test]
fn a_sandbox_that_cannot_start_fails_the_turn() {
    let mut session = session();
    session.pause_sandbox().send("Work").call_bash("make");
    session.fail_to_start_sandbox(SandboxFault::Broken("no such image".into()));
    session.assert_stopped(StopReason::SandboxError, "no such image");
    session.assert_tool_result(CallStatus::NotRun, "Not run: no such image.");
}

#[test]
fn a_turn_succeeds_only_once_its_files_are_saved() {
    let mut session = saving();
    assert!(session.assert_resumes_after_crash(Kind::CheckpointStarted).is_turn_running());
    session.resume_sandbox().assert_completed("Done.");
    assert_eq!(session.turn("Thanks", "Welcome.").count(Kind::CheckpointStarted), 1);
}

#[test]
fn an_interrupt_does_not_wait_for_the_checkpoint_but_the_next_command_does() {
    let mut session = saving();
    session.interrupt().assert_stopped(StopReason::Interrupted, "the turn was interrupted");
    assert!(session.send("Go on").call_bash("make").running_tools().is_empty());
    assert_eq!(session.resume_sandbox().running_tools(), ["bash"]);
}

#[test]
fn a_turn_waits_for_three_tries_at_its_checkpoint_and_retries_go_on_after_it() {
    let mut session = saving();
    session.end_checkpoint(store_is_down()).wait(Duration::from_millis(500));
    session.end_checkpoint(store_is_down()).wait(seconds(1)).end_checkpoint(store_is_down());
    let error = "the turn's files were not saved: the store is down";
    session.assert_stopped(StopReason::CleanupUnconfirmed, error);
    assert_eq!(session.rejection(archive()), Rejection::Unsaved);
    session.resume_sandbox().wait(seconds(2)).command(archive());
    assert_eq!(session.status(), SessionState::Archived);
}

#[test]
fn a_file_that_could_not_be_saved_is_named_in_the_turns_error() {
    let mut session = saving();
    session.end_checkpoint(Ok(Saved { left_out: vec!["a: denied".into()], ..Default::default() }));
    let error = "some files were not saved; move or remove them: a: denied";
    session.assert_stopped(StopReason::CleanupUnconfirmed, error);
}

#[test]
fn parking_saves_first_and_the_model_is_told_once_that_its_shell_was_reset() {
    let mut session = session();
    session.turn_with_command("One").pause_sandbox().park();
    assert_eq!(session.count(Kind::SandboxParking), 0);
    assert!(!session.resume_sandbox().state().summary().sandbox.unwrap().running);
    let notice = format!("berth: {}", reset_notice(FILES_KEPT));
    assert_eq!(session.send("Two").last_sent(2), [notice.as_str(), "user: Two"]);
    session.call_bash("ls").tool_returns("a").assert_tool_result(CallStatus::Ran, "a");
    assert_eq!(session.count(Kind::SandboxPlaced), 1);
}

#[test]
fn a_message_that_finds_the_boot_over_tells_the_model_before_it_acts() {
    for (is_same_boot, is_stale, resets) in [(false, false, 1), (true, false, 0), (false, true, 0)]
    {
        let mut session = session();
        session.turn_with_command("One");
        let known = session.last(Kind::SandboxReady).boot_id.clone();
        let boot_id = if is_same_boot { known } else { String::new() };
        let last_sequence = if is_stale { 1 } else { session.state().summary().last_sequence };
        let sandbox_status = Some(Box::new(SandboxStatus { boot_id, last_sequence }));
        session.command(Command::Send(SendMessage { sandbox_status, ..message("Two") }));
        assert_eq!(session.count(Kind::SandboxStopped), resets);
        let files =
            "Your files are probably still there. If some are not, your next tool result says so.";
        let notice = format!("berth: {}", reset_notice(files));
        assert_eq!(session.last_sent(2) == [notice.as_str(), "user: Two"], resets == 1);
        session.call_bash("ls").tool_returns("a").assert_tool_result(CallStatus::Ran, "a");
    }
}

#[test]
fn a_sandbox_stays_awake_if_the_checkpoint_before_parking_fails() {
    let mut session = session();
    session.turn_with_command("One").pause_sandbox().park().end_checkpoint(store_is_down());
    assert_eq!(session.count(Kind::SandboxParking), 0);
}

#[test]
fn a_lost_sandbox_is_replaced_from_the_last_checkpoint() {
    let mut session = session();
    let snapshot = session.turn_with_command("One").last_snapshot();
    session.send("Two").call_bash("make");
    session.end_tool_with_fault(CallEnd::Unknown, SandboxFault::Gone("the node is gone".into()));
    let notice = reset_notice(
        "Its machine was lost, so its files were restored from the checkpoint of turn 1; later \
         changes are gone.",
    );
    session.assert_tool_result(CallStatus::Unknown, &format!("{UNKNOWN_RESULT}\n\n{notice}"));
    assert_eq!(session.call_bash("ls").last(Kind::SandboxPlaced).snapshot_id, snapshot);
    assert_eq!(session.count(Kind::SandboxPlaced), 2);
}

#[test]
fn a_session_leaves_a_draining_node_once_its_command_has_ended_and_its_files_are_saved() {
    let mut session = session();
    session.send("Work").call_bash("make").command(Command::Move(Move { node: "node".into() }));
    assert_eq!(session.count(Kind::CheckpointStarted), 0);
    assert_eq!(
        session.tool_returns("ok").last(Kind::SandboxReleased).reason(),
        ReleaseReason::Saved
    );
    session.call_bash("ls").tool_returns("a");
    session.assert_tool_result(CallStatus::Ran, &format!("a\n\n{}", reset_notice(FILES_KEPT)));
    assert_eq!(session.last(Kind::SandboxPlaced).snapshot_id, session.last_snapshot());
}

#[test]
fn archiving_saves_the_files_again_before_it_gives_up_the_sandbox() {
    let mut session = session();
    session.turn_with_command("One").pause_sandbox().command(archive());
    assert_eq!(session.last(Kind::CheckpointStarted).purpose(), CheckpointPurpose::Release);
    assert_eq!(session.count(Kind::SandboxReleased), 0);
    assert_eq!(session.resume_sandbox().state().summary().sandbox, None);
}

#[test]
fn an_upload_is_saved_and_one_to_a_replaced_sandbox_is_rejected() {
    let mut session = session();
    session.turn_with_command("One").upload(&["/workspace/a"]);
    assert_eq!(session.count(Kind::CheckpointFinished), 2);
    let stale = ChangeWorkspace { sandbox_id: "old".into(), ..Default::default() };
    assert_eq!(session.rejection(Command::ChangeWorkspace(stale)), Rejection::SandboxReplaced);
}

#[test]
fn a_clients_hold_keeps_the_sandbox_until_it_lapses_and_its_writes_are_then_saved() {
    let mut session = session();
    let hold = HoldWorkspace { hold_id: "exec".into(), writes: true, is_long: false };
    session.turn_with_command("One").command(Command::HoldWorkspace(hold));
    assert_eq!(session.rejection(archive()), Rejection::WorkspaceInUse);
    assert_eq!(
        session.crash().wait(HoldWorkspace::default().lifetime()).count(Kind::CheckpointFinished),
        2
    );
    assert_eq!(session.command(archive()).status(), SessionState::Archived);
}

#[test]
fn a_clients_write_waits_for_the_checkpoint_of_a_stopped_turn() {
    let open = |writes| {
        let hold = Some(HoldWorkspace { hold_id: "h".into(), writes, is_long: false });
        Command::OpenWorkspace(OpenWorkspace { hold })
    };
    let mut session = session();
    session.send("Work").call_bash("touch a").tool_returns("ok").pause_sandbox().interrupt();
    assert!(!session.is_turn_running());
    assert_eq!(session.rejection(open(true)), Rejection::Busy);
    session.command(open(false)).resume_sandbox().command(open(true));
    assert_eq!(session.count(Kind::WorkspaceHeld), 2);
}

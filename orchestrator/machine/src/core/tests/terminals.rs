//! What a client's terminal does to parking and to checkpoints.

use berth_api::v1::CheckpointPurpose;

use crate::testing::*;
use crate::{ChangeWorkspace, Command, HoldWorkspace, IdleSince, Rejection};

/// Returns the checkpoint that the terminal's own replaces.
fn type_in_terminal(session: &mut Scenario) -> String {
    let sandbox_id = session.last(Kind::SandboxPlaced).sandbox_id;
    let change = ChangeWorkspace { sandbox_id, interim: true, ..Default::default() };
    session.wait(seconds(1)).command(Command::ChangeWorkspace(change));
    replaced(session)
}

fn replaced(session: &Scenario) -> String {
    session.last(Kind::CheckpointFinished).replaced_snapshot_id
}

#[test]
fn a_terminals_checkpoints_replace_each_other_and_no_other() {
    let mut session = Scenario::new(agent_with(&["bash"]));
    session.turn_with_command("One");
    assert_eq!(type_in_terminal(&mut session), "");
    let first = session.last_snapshot();
    assert_eq!(type_in_terminal(&mut session), first);
    let second = session.last_snapshot();
    assert_eq!(replaced(session.upload(&[])), second);
    assert_eq!(type_in_terminal(&mut session), "");
}

#[test]
fn the_files_that_a_turn_starts_from_are_kept() {
    let mut session = Scenario::new(agent_with(&["bash"]));
    session.turn_with_command("One");
    type_in_terminal(&mut session);
    assert_eq!(replaced(session.turn_with_command("Two")), "");

    type_in_terminal(session.pause_sandbox());
    session.send("Three").resume_sandbox().reply("Done.");
    assert_eq!(type_in_terminal(&mut session), "");
}

#[test]
fn during_a_turn_a_terminal_only_saves_progress_and_the_turn_ends_with_its_own_checkpoint() {
    let mut session = Scenario::new(agent_with(&["bash"]));
    session.turn_with_command("One");
    let first_turns = session.last_snapshot();
    session.send("Two");
    type_in_terminal(&mut session);
    assert_eq!(session.last_snapshot(), first_turns);
    session.wait(seconds(60));
    assert_eq!(session.last(Kind::CheckpointFinished).purpose(), CheckpointPurpose::Progress);
    let progress = session.last_snapshot();
    session.reply("Done.");
    assert_eq!(session.last(Kind::CheckpointFinished).purpose(), CheckpointPurpose::Unspecified);
    assert_eq!(replaced(&session), progress);
}

#[test]
fn a_sandbox_that_is_held_is_not_even_saved_for_parking() {
    let mut session = Scenario::new(agent_with(&["bash"]));
    session.turn_with_command("One").command(Command::HoldWorkspace(HoldWorkspace::default()));
    assert_eq!(session.rejection(Command::Park(IdleSince { micros: i64::MAX })), Rejection::Busy);
}

#[test]
fn a_pin_that_turns_jobs_off_turns_the_models_terminal_off() {
    let mut agent = agent_with(&["bash"]);
    let overrides = &mut agent.toolset.as_mut().unwrap().overrides;
    overrides.iter_mut().find(|it| it.name == "bash").unwrap().pinned_arguments_json =
        json!({ "run_in_background": false }).to_string();
    let mut session = Scenario::new(agent);
    session.send("Go").call("bash", json!({ "command": "top", "tty": true }));
    assert!(session.tool_result().text.contains("`tty` starts a job, which is turned off"));
}

//! Checkpoints in the middle of a long turn, and what the model is told when files go back to one.

use crate::testing::*;
use crate::{CallEnd, EffectResult, SandboxFault, Saved};

/// A turn whose second command has taken a minute, so that a checkpoint of it is in flight.
fn saving_progress() -> Scenario {
    let mut session = Scenario::new(agent_with(&["bash"]));
    session.send("Work").call_bash("quick").tool_returns("ok").call_bash("slow");
    assert_eq!(session.wait(seconds(60)).count(Kind::CheckpointStarted), 0);
    session.pause_sandbox().tool_returns("ok");
    let started = session.last(Kind::CheckpointStarted);
    assert_eq!((started.purpose(), started.step), (CheckpointPurpose::Progress, 2));
    session
}

#[test]
fn nothing_waits_for_a_checkpoint_of_progress_and_the_turns_own_replaces_it() {
    let mut session = saving_progress();
    assert_eq!(session.call_bash("next").running_tools(), ["bash"]);
    let progress = session.resume_sandbox().last_snapshot();
    session.tool_returns("ok").reply("Done.").assert_completed("Done.");
    let last = session.last(Kind::CheckpointFinished);
    assert_eq!(
        (last.purpose(), last.replaced_snapshot_id),
        (CheckpointPurpose::Unspecified, progress)
    );
    assert_eq!(session.count(Kind::CheckpointStarted), 2);
}

#[test]
fn a_turn_ends_with_a_checkpoint_of_its_own_even_if_it_wrote_nothing_more() {
    let mut session = saving_progress();
    session.resume_sandbox().wait(seconds(600)).pause_sandbox().reply("Done.");
    assert!(session.count(Kind::CheckpointStarted) == 2 && session.is_turn_running());
    // The turn now stands for that snapshot, so nothing may replace it.
    session.end_checkpoint(Ok(Saved { unchanged: true, ..Default::default() })).resume_sandbox();
    session.turn_with_command("Two");
    assert_eq!(session.last(Kind::CheckpointFinished).replaced_snapshot_id, "");
}

#[test]
fn a_turn_that_only_follows_a_background_job_is_saved_too() {
    let mut session = Scenario::new(agent_with(&["read"]));
    session.send("Watch the build");
    for saved in 1..=2 {
        session.call("read", json!({ "file_path": "build.log" })).tool_returns("ok");
        assert_eq!(
            session.wait(seconds(60)).wait(seconds(60)).count(Kind::CheckpointStarted),
            saved
        );
    }
}

#[test]
fn the_model_is_told_once_that_its_setup_was_run_again() {
    let mut session = Scenario::new(agent_with(&["bash"]));
    session.turn_with_command("One").park().send("Two").pause_sandbox().call_bash("ls");
    let ready = SandboxReady { boot_id: "new".into(), setup_rebuilt: true, ..Default::default() };
    session.finish(Kind::SandboxRequested, EffectResult::Started(ready)).resume_sandbox();
    assert!(session.tool_returns("ok").tool_result().text.contains("setup had to be run again"));
    assert_eq!(session.call_bash("ls").tool_returns("ok").tool_result().text, "ok");
}

#[test]
fn a_failed_checkpoint_of_progress_does_not_fail_the_turn() {
    let mut session = saving_progress();
    session.end_checkpoint(Err(SandboxFault::Broken("the store is down".into())));
    assert_eq!(session.resume_sandbox().wait(seconds(59)).count(Kind::CheckpointStarted), 1);
    assert_eq!(session.wait(seconds(1)).count(Kind::CheckpointStarted), 2);
    session.reply("Done.").assert_completed("Done.");
}

#[test]
fn the_model_is_told_which_step_its_files_are_from() {
    let mut session = saving_progress();
    let progress = session.resume_sandbox().last_snapshot();
    session.call_bash("later").tool_returns("ok").call_bash("last");
    session.end_tool_with_fault(CallEnd::Unknown, SandboxFault::Gone("the node is gone".into()));
    let told = session.last(Kind::ToolCallFinished).result.unwrap().text;
    let expected = "after step 2 of turn 1. Your own calls that could change files since then: 2.";
    assert!(told.contains(expected), "{told}");
    assert_eq!(session.call_bash("ls").last(Kind::SandboxPlaced).snapshot_id, progress);
    session.tool_returns("ok").reply("Done.");
    assert_eq!(session.last(Kind::CheckpointFinished).replaced_snapshot_id, "");
}

#[test]
fn a_turn_whose_container_is_removed_before_its_checkpoint_does_not_claim_its_files() {
    let environment = Environment { user: "root".into(), ..Default::default() };
    let agent = Some(agent_with(&["bash"]));
    let mut session = Scenario::create(SessionCreated {
        agent,
        environment: Some(environment),
        ..Default::default()
    });
    session.send("Work").call_bash("make").tool_returns("ok").pause_sandbox().reply("Done.");
    session.end_checkpoint(Ok(Saved { replacement_boot_id: "new".into(), ..Default::default() }));
    let error = "the sandbox's container was removed, so the turn's latest changes outside \
                 /workspace and /home/user are gone";
    session.assert_stopped(StopReason::CleanupUnconfirmed, error);
    let told = session.send("Two").last_sent(3).concat();
    assert!(told.contains("all others are as they were at the start"), "{told}");
}

//! Runs the real driver and machine through seeded schedules of crashes, panics, failing services
//! and interfering clients, and checks the [`invariants`] after every commit.
//!
//! | Variable | Meaning |
//! |---|---|
//! | `SCHEDULES` | How many schedules to run |
//! | `FIRST_SEED` | The seed of the first |
//! | `LOG_DIR` | A folder to write each schedule's committed events to, as `SEED.log` |
//!
//! A seed always gives the same log, written one event to a line. To show that a change to the
//! machine keeps its behaviour, run `every_schedule_keeps_every_invariant` with `LOG_DIR` before
//! and after the change, and compare the folders with `diff -r`.
//!
//! To add a feature, switch it on in [`agent`], do its work in [`tasks`], send its commands in
//! [`client`] and check its guarantees in [`invariants`]. [`coverage`] fails until its events, work
//! and commands all occur.

#![allow(clippy::needless_update, reason = "messages gain fields")]

mod agent;
mod client;
mod coverage;
mod flaws;
mod forks;
mod hooks;
mod invariants;
mod jobs;
mod mcp;
mod memory;
mod model;
mod options;
mod outages;
mod outcomes;
mod parent;
mod rejections;
mod sandboxes;
mod schedule;
mod secrets;
mod shell;
mod skills;
mod store;
mod subagents;
mod surveys;
mod tasks;
mod tools;
mod updates;
mod world;

use std::path::Path;

use crate::coverage::Unreached;
use crate::flaws::Flaw;
use crate::invariants::Invariant;
use crate::world::World;

const SCHEDULES: u64 = 2_000;

/// Situations that the schedules must reach, as text that appears in [`World::story`].
const LANDMARKS: &[&str] = &[
    "crash before a commit",
    "crash after a commit",
    "crash after dispatch",
    "crash before a result is logged",
    "a stale owner is fenced",
    "a driver hands over",
    "a commit fails",
    "a commit's acknowledgement is lost",
    "a driver panics",
    "a task panics",
    "a command causes a panic",
    "a sealed call runs",
    "is a stand-in for a secret",
    "encrypted under a key that this server lacks",
    "There is no skill",
    "You had loaded these skills",
    "candidate_id: \"session",
    "a request is repeated",
    "a command is re-attached",
    "an approved call runs",
    "an approved call runs from a cell",
    "MessageSteered",
    "reason: Withdrawn",
    "reason: MissedTurn",
    "failure: Abandoned",
    "failure: Unreachable",
    "failure: BadReply",
    "failure: Queued",
    "Berth gave up after",
    "reason: Fallback",
    "reason: Return",
    "stop_reason: Completed",
    "stop_reason: Interrupted",
    "stop_reason: InternalError",
    "stop_reason: Timeout",
    "the session reached its budget",
    "The budget has been raised",
    "stop_reason: CleanupUnconfirmed",
    "outcome: Cancelled",
    "outcome: Unknown",
    "outcome: PolicyViolation",
    "ToolCallCancelling",
    "ToolCallRequeued",
    "ToolCallDeferred",
    "ToolCallReturned",
    "CellResumed",
    "CellYielded",
    "CellStopped",
    "a job is typed into",
    "was stopped when its turn was cut short",
    "was lost when your sandbox was reset",
    "were running when last seen",
    "McpListingFinished",
    "a call runs with its answer",
    "a call that was held open is answered",
    "a call that was held open is lost",
    "input: Some(InputAnswered",
    "OutputReleased",
    "reason: Parked",
    "reason: Reset",
    "reason: Abandoned",
    "SandboxMoving",
    "WorkspaceReleased",
    "purpose: Park",
    "purpose: Release",
    "unchanged: true",
    "retry_after: Some(Duration { seconds: 2",
    "SessionClosed",
    "failure: ContextOverflow",
    "stop_reason: ContextOverflow",
    "ResultsPruned",
    "repair: Named",
    "repair: Texts",
    "repair: Summary",
    "repair: FullSummary",
    "repair: RefusedTurn",
    "repair: Undone",
    "Earlier messages have given way",
    "error: \"\", requested: true",
    "halvings: 2",
    "a side call is sent again",
    "a hook summarises",
    "Your running cell was stopped",
    "ModelChanged",
    "no longer applies",
    "scope: Both",
    "scope: Conversation",
    "scope: Files",
    "FilesDelivered",
    "ResourcesMounted",
    "goal_continuation",
    "by_agent: true",
    "stop_reason: GoalSpent",
    "verdict: Satisfied",
    "stop_reason: OutcomeNotMet",
    "stop_reason: EvaluationError",
    "shares_workspace: true",
    "shares_workspace: false",
    "a sub-agent is spawned again",
    "ThreadAnswered",
    "ThreadStopping",
    "SpeechEnded",
    "stored_memory_id: \"session",
];

fn variable(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| {
        text.parse().unwrap_or_else(|_| panic!("{name} must be a whole number, not {text:?}"))
    })
}

fn write_log(folder: &Path, seed: u64, world: &World) {
    let lines: String = world.events().map(|event| format!("{event:?}\n")).collect();
    let written = std::fs::create_dir_all(folder)
        .and_then(|()| std::fs::write(folder.join(format!("{seed}.log")), lines));
    written.unwrap_or_else(|error| panic!("cannot write to LOG_DIR {folder:?}: {error}"));
}

#[test]
fn every_schedule_keeps_every_invariant() {
    let first = variable("FIRST_SEED", 0);
    for seed in (first..).take(variable("SCHEDULES", SCHEDULES) as usize) {
        let world = schedule::run(seed, None);
        if let Some(folder) = std::env::var_os("LOG_DIR") {
            write_log(folder.as_ref(), seed, &world);
        }
        if let Some((invariant, detail)) = world.audit.violation() {
            panic!(
                "{}\n{invariant:?} is broken: {detail}\nRepeat it with FIRST_SEED={seed} SCHEDULES=1",
                world.story()
            );
        }
    }
}

#[test]
fn a_seed_gives_the_same_story_each_time() {
    for seed in 0..10 {
        assert_eq!(schedule::run(seed, None).story(), schedule::run(seed, None).story());
    }
}

#[test]
fn the_schedules_reach_every_landmark() {
    let mut unseen = LANDMARKS.to_vec();
    let has_seen_all = (0..SCHEDULES).any(|seed| {
        let story = schedule::run(seed, None).story();
        unseen.retain(|landmark| !story.contains(landmark));
        unseen.is_empty()
    });
    assert!(has_seen_all, "no schedule reached {unseen:?}");
}

#[test]
fn the_schedules_reach_every_kind_of_event_work_and_command() {
    let mut unreached = Unreached::everything();
    let has_reached_all = (0..SCHEDULES).any(|seed| {
        unreached.remove_those_in(&schedule::run(seed, None));
        unreached.names().is_empty()
    });
    assert!(has_reached_all, "no schedule reached {:?}", unreached.names());
}

fn assert_caught(flaw: Flaw, expected: Invariant) {
    let is_caught = (0..SCHEDULES).any(|seed| {
        let world = schedule::run(seed, Some(flaw));
        world.audit.violation().is_some_and(|(invariant, _)| *invariant == expected)
    });
    assert!(is_caught, "no schedule with {flaw:?} broke {expected:?}");
}

#[test]
fn a_store_that_lets_a_stale_owner_commit_is_caught() {
    assert_caught(Flaw::NoFence, Invariant::StateMatchesReplay);
}

#[test]
fn a_new_driver_that_does_not_reattach_is_caught() {
    assert_caught(Flaw::NoReattach, Invariant::NothingRunsTwice);
}

#[test]
fn a_new_driver_that_takes_an_inherited_call_for_unsent_is_caught() {
    assert_caught(Flaw::InheritedAsUnsent, Invariant::ResultsAreTrue);
}

#[test]
fn a_new_driver_that_grants_approvals_is_caught() {
    assert_caught(Flaw::ApprovesOnResume, Invariant::NothingRunsUnapproved);
}

#[test]
fn a_driver_that_approves_the_calls_of_cells_is_caught() {
    assert_caught(Flaw::ApprovesForCells, Invariant::NothingRunsUnapproved);
}

#[test]
fn a_new_driver_that_rereads_the_inbox_is_caught() {
    assert_caught(Flaw::RereadsInbox, Invariant::InputIsConsumedOnce);
}

#[test]
fn a_new_driver_that_leaves_inherited_work_undone_is_caught() {
    assert_caught(Flaw::IgnoresInherited, Invariant::SessionSettles);
}

#[test]
fn a_rewind_that_loses_a_message_is_caught() {
    assert_caught(Flaw::RewindsTooFar, Invariant::RewindsAreExact);
}

#[test]
fn a_summary_that_keeps_no_request_is_caught() {
    assert_caught(Flaw::KeepsNoRequest, Invariant::TheRequestSurvives);
}

#[test]
fn a_driver_that_passes_failed_work_is_caught() {
    assert_caught(Flaw::PassesAnyWork, Invariant::OutcomesAreJudged);
}

#[test]
fn a_subagent_whose_reports_are_lost_is_caught() {
    assert_caught(Flaw::LosesReports, Invariant::SessionSettles);
}

#[test]
fn a_candidate_skill_that_is_stored_twice_is_caught() {
    assert_caught(Flaw::RenamesCandidates, Invariant::SkillsAreLearnedOnce);
}

#[test]
fn a_turn_that_is_lost_to_a_short_outage_is_caught() {
    assert_caught(Flaw::RetriesTwice, Invariant::OutagesAreSurvived);
}

#[test]
fn a_secret_in_the_log_is_caught() {
    assert_caught(Flaw::SkipsMasking, Invariant::SecretsStayMasked);
}

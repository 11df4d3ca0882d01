//! Mistakes made on purpose, to show that the invariants would catch them.

use berth_api::v1::EvaluationVerdict;
use berth_api::v1::event::Kind;
use berth_api::v1::pending_action::Action;
use berth_machine::driver::Batch;
use berth_machine::{Command, ResolveApproval};

use crate::jobs::NESTED;
use crate::store::Lease;
use crate::world::World;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Flaw {
    NoFence,
    NoReattach,
    InheritedAsUnsent,
    ApprovesOnResume,
    ApprovesForCells,
    RereadsInbox,
    IgnoresInherited,
    RewindsTooFar,
    KeepsNoRequest,
    PassesAnyWork,
    LosesReports,
    RenamesCandidates,
    SkipsMasking,
    /// A failed model call is retried twice, whatever the agent says.
    RetriesTwice,
}

pub fn on_resume(world: &mut World, lease: &mut Lease) {
    match world.flaw {
        Some(Flaw::RereadsInbox) => lease.inbox_done = lease.inbox_done.saturating_sub(1),
        Some(Flaw::ApprovesOnResume) => approve_unasked(world, ""),
        _ => {}
    }
}

pub fn before_deciding(world: &mut World) {
    if world.flaw == Some(Flaw::ApprovesForCells) {
        approve_unasked(world, NESTED);
    }
}

/// Approves the calls whose arguments contain `text`, although no client has.
fn approve_unasked(world: &mut World, text: &str) {
    for pending in world.store.summary.pending_actions.clone() {
        if let Some(Action::Approval(asked)) = pending.action
            && asked.arguments_json.contains(text)
        {
            let call_id = asked.call_id;
            let answer =
                ResolveApproval { call_id: call_id.clone(), approve: true, ..Default::default() };
            world.store.enqueue(&call_id, Command::ResolveApproval(answer));
        }
    }
}

/// Stands in for a machine that decides wrongly: changes a decision in the batch, and drops the
/// events that followed from the right one. Returns whether it did, and so the driver must reload.
pub fn tamper(world: &World, batch: &mut Batch) -> bool {
    let changed = batch.events.iter_mut().position(|event| match (&mut event.kind, world.flaw) {
        (Some(Kind::ContextCompacted(compacted)), Some(Flaw::KeepsNoRequest)) => {
            compacted.kept_sequences.clear();
            true
        }
        (Some(Kind::EvaluationFinished(evaluation)), Some(Flaw::PassesAnyWork)) => {
            evaluation.set_verdict(EvaluationVerdict::Satisfied);
            true
        }
        _ => false,
    });
    let Some(index) = changed else { return false };
    batch.events.truncate(index + 1);
    batch.is_busy = true;
    true
}

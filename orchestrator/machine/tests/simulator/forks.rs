//! Forks a settled session at the end of one of its turns. The schedule then continues on the fork.

use berth_api::v1::event::Kind;
use berth_api::v1::{RewindScope, SessionForked, SessionRewound};
use berth_machine::history::{Search, Target};

use crate::store::Store;
use crate::subagents::Subagents;
use crate::world::{SESSION, World, blank_state};

/// Returns whether the world now holds a fork. It does not if the turn's files were never saved.
pub fn fork(world: &mut World) -> bool {
    let Some(turn) = world.rng.choice(1..world.store.summary.turns + 1) else { return false };
    let mut search = Search::new(Target::Turn(turn));
    world.store.log.iter().for_each(|event| search.apply(event));
    let Some(moment) = search.moment().filter(|moment| moment.has_files()) else { return false };
    let SessionRewound { through_sequence, checkpoint, .. } = moment.rewind(RewindScope::Files);
    let forked =
        SessionForked { source_session_id: SESSION.into(), turn, checkpoint, keeps_baseline: true };

    let mut log = world.store.log[..through_sequence as usize].to_vec();
    let mut state = blank_state();
    log.iter().for_each(|event| state.apply(event));
    state.record(vec![Kind::SessionForked(forked)], world.now, &mut log);

    world.audit.forked(&log, &mut world.sandboxes);
    world.subagents = Subagents::default();
    world.replace_store(Store::new(log, state.summary()));
    true
}

//! Decides what a sweep does. It is pure: no engine, no disk and no clock.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, SystemTime};

use crate::engine::Container;
use crate::ids::{FilesId, Key};

/// What the service believes. It must be read after [`Observed`], so that whatever was being made
/// while the engine was listed is in here.
#[derive(Default)]
pub struct Wanted {
    pub sandboxes: BTreeMap<FilesId, Claim>,
    /// Spares, builds and creates under way.
    pub held: BTreeSet<FilesId>,
    /// Files whose removal has begun.
    pub doomed: BTreeSet<FilesId>,
    /// Files in quarantine, and since when.
    pub unclaimed: BTreeMap<FilesId, SystemTime>,
}

pub struct Claim {
    pub key: Key,
    pub parked: bool,
    pub ready: bool,
    pub expiry: Option<SystemTime>,
}

/// What the engine has under this instance's label. There is none if a listing failed.
#[derive(Default)]
pub struct Observed {
    pub containers: Vec<Container>,
    pub volumes: BTreeSet<FilesId>,
}

#[derive(Clone, Copy)]
pub struct Patience {
    pub orphan_grace: Duration,
    pub quarantine: Duration,
}

#[derive(Debug, PartialEq)]
pub enum Action {
    /// Delete a sandbox whose lifetime or quarantine has ended.
    Expire(Key),
    /// Reconnect to a sandbox that should be running, or give it a new container.
    Revive(Key),
    /// Remove the container of a parked sandbox.
    Stop(Key),
    /// Rename a sandbox's container that still has the name of a spare.
    MarkUsed(String, FilesId),
    /// Remove a container that nothing claims, and leave its volumes.
    RemoveOrphan(String),
    /// Remove files and their container.
    Purge(FilesId),
    Quarantine(FilesId),
    /// Lift the quarantine of files that have been claimed again, or have gone.
    Release(FilesId),
}

pub fn plan(
    wanted: &Wanted,
    observed: &Observed,
    patience: Patience,
    now: SystemTime,
) -> Vec<Action> {
    let is_wanted =
        |files: &FilesId| wanted.sandboxes.contains_key(files) || wanted.held.contains(files);
    let has_passed =
        |since: SystemTime, wait| now.duration_since(since).is_ok_and(|age| age >= wait);
    let mounted: BTreeSet<_> =
        observed.containers.iter().filter_map(|container| container.files).collect();
    let mut purges: BTreeSet<_> =
        wanted.doomed.iter().filter(|files| !is_wanted(files)).copied().collect();
    let mut spares = BTreeSet::new();
    let mut actions = Vec::new();

    for (files, claim) in &wanted.sandboxes {
        if claim.expiry.is_some_and(|expiry| expiry <= now) {
            actions.push(Action::Expire(claim.key.clone()));
        } else if claim.parked && mounted.contains(files) {
            actions.push(Action::Stop(claim.key.clone()));
        } else if !claim.parked && !claim.ready {
            actions.push(Action::Revive(claim.key.clone()));
        }
    }

    for container in &observed.containers {
        let old =
            patience.orphan_grace.is_zero() || has_passed(container.created, patience.orphan_grace);
        match container.files {
            Some(files) if wanted.sandboxes.contains_key(&files) && container.spare => {
                actions.push(Action::MarkUsed(container.id.clone(), files));
            }
            Some(files) if is_wanted(&files) || purges.contains(&files) => {}
            // Nobody has had a spare, so there is nothing in its volumes to lose.
            Some(files) if container.spare => {
                spares.insert(files);
                purges.extend(old.then_some(files));
            }
            _ => actions.extend(old.then(|| Action::RemoveOrphan(container.id.clone()))),
        }
    }

    for files in &observed.volumes {
        if is_wanted(files) || purges.contains(files) || spares.contains(files) {
            continue;
        }
        match wanted.unclaimed.get(files) {
            None => actions.push(Action::Quarantine(*files)),
            Some(since) => purges.extend(has_passed(*since, patience.quarantine).then_some(*files)),
        }
    }
    let released = wanted
        .unclaimed
        .keys()
        .filter(|files| is_wanted(files) || !observed.volumes.contains(files));
    actions.extend(released.copied().map(Action::Release));
    actions.extend(purges.into_iter().map(Action::Purge));
    actions
}

#[cfg(test)]
mod tests {
    use super::*;

    const DAY: u64 = 86_400;

    fn at(seconds: u64) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_secs(seconds)
    }

    fn key() -> Key {
        Key { tenant: "default".into(), id: "one".into() }
    }

    /// A container and its volumes, made at time zero, of which the service knows nothing.
    fn strangers() -> (FilesId, Wanted, Observed) {
        let files = FilesId::mint();
        let container = Container {
            id: "c".into(),
            files: Some(files),
            spare: false,
            running: true,
            network: None,
            created: at(0),
        };
        (
            files,
            Wanted::default(),
            Observed { containers: vec![container], volumes: [files].into() },
        )
    }

    fn claim(wanted: &mut Wanted, files: FilesId) -> &mut Claim {
        wanted.sandboxes.entry(files).or_insert(Claim {
            key: key(),
            parked: false,
            ready: true,
            expiry: None,
        })
    }

    fn plan_at(seconds: u64, wanted: &Wanted, observed: &Observed) -> Vec<Action> {
        let patience = Patience {
            orphan_grace: Duration::from_secs(60),
            quarantine: Duration::from_secs(7 * DAY),
        };
        plan(wanted, observed, patience, at(seconds))
    }

    #[test]
    fn an_orphan_goes_after_its_grace_and_its_files_after_their_quarantine() {
        let (files, mut wanted, mut observed) = strangers();
        assert_eq!(plan_at(59, &wanted, &observed), [Action::Quarantine(files)]);
        wanted.unclaimed.insert(files, at(59));
        assert_eq!(plan_at(60, &wanted, &observed), [Action::RemoveOrphan("c".into())]);
        observed.containers.clear();
        assert_eq!(plan_at(7 * DAY + 58, &wanted, &observed), []);
        assert_eq!(plan_at(7 * DAY + 59, &wanted, &observed), [Action::Purge(files)]);
    }

    #[test]
    fn the_quarantine_counts_from_when_files_were_first_missed_however_old_they_are() {
        let (files, wanted, mut observed) = strangers();
        observed.containers.clear();
        assert_eq!(plan_at(1000 * DAY, &wanted, &observed), [Action::Quarantine(files)]);
    }

    #[test]
    fn files_that_are_claimed_again_leave_quarantine() {
        let (files, mut wanted, observed) = strangers();
        wanted.unclaimed.insert(files, at(0));
        wanted.doomed.insert(files);
        claim(&mut wanted, files);
        assert_eq!(plan_at(8 * DAY, &wanted, &observed), [Action::Release(files)]);
    }

    #[test]
    fn a_spare_goes_with_its_volumes_unless_it_is_young_held_or_claimed() {
        let (files, mut wanted, mut observed) = strangers();
        observed.containers[0].spare = true;
        assert_eq!(plan_at(59, &wanted, &observed), []);
        assert_eq!(plan_at(60, &wanted, &observed), [Action::Purge(files)]);
        wanted.held.insert(files);
        assert_eq!(plan_at(DAY, &wanted, &observed), []);
        claim(&mut wanted, files);
        assert_eq!(plan_at(DAY, &wanted, &observed), [Action::MarkUsed("c".into(), files)]);
    }

    #[test]
    fn a_removal_that_was_cut_short_is_finished_at_once() {
        let (files, mut wanted, observed) = strangers();
        wanted.doomed.insert(files);
        assert_eq!(plan_at(1, &wanted, &observed), [Action::Purge(files)]);
    }

    #[test]
    fn a_sandbox_is_brought_to_the_state_of_its_record() {
        let (files, mut wanted, observed) = strangers();
        claim(&mut wanted, files).expiry = Some(at(100));
        assert_eq!(plan_at(99, &wanted, &observed), []);
        assert_eq!(plan_at(100, &wanted, &observed), [Action::Expire(key())]);
        claim(&mut wanted, files).ready = false;
        assert_eq!(plan_at(1, &wanted, &Observed::default()), [Action::Revive(key())]);
        claim(&mut wanted, files).parked = true;
        assert_eq!(plan_at(1, &wanted, &observed), [Action::Stop(key())]);
        assert_eq!(plan_at(1, &wanted, &Observed::default()), []);
    }

    #[test]
    fn a_clock_that_went_back_removes_nothing() {
        let (files, mut wanted, mut observed) = strangers();
        observed.containers[0].created = at(100 * DAY);
        wanted.unclaimed.insert(files, at(100 * DAY));
        assert_eq!(plan_at(0, &wanted, &observed), []);
    }
}

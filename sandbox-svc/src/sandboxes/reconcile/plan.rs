//! Decides what a sweep does, as a pure function of the records, the backend's inventory and the
//! time.
//!
//! Files that may hold a user's data are never deleted just because no record claims them. They are
//! quarantined first.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, SystemTime};

use crate::backend::{ContainerId, Inventory};
use crate::ids::{FilesId, Key};

/// What the service's records say should exist. It must be read after the [`Inventory`], so that it
/// includes whatever was being created during the listing.
#[derive(Default)]
pub struct Wanted {
    pub sandboxes: BTreeMap<FilesId, Claim>,
    /// The files of spares, builds and creates in progress.
    pub held: BTreeSet<FilesId>,
    /// Files whose removal has begun.
    pub pending_delete: BTreeSet<FilesId>,
    /// Files in quarantine, and since when.
    pub unclaimed: BTreeMap<FilesId, SystemTime>,
}

pub struct Claim {
    pub key: Key,
    pub parked: bool,
    /// Whether its container has files that no snapshot has, and so stays while it is parked.
    pub keeps_container: bool,
    pub ready: bool,
    pub expiry: Option<SystemTime>,
}

/// How long things that nothing claims are kept.
#[derive(Clone, Copy)]
pub struct GracePeriods {
    /// For containers.
    pub orphan_grace: Duration,
    /// For files and built images.
    pub quarantine: Duration,
}

#[derive(Debug, PartialEq)]
pub enum Action {
    /// Delete a sandbox whose lifetime or quarantine has ended.
    Expire(Key),
    /// Reconnect to a sandbox that should be running, or give it a new container.
    Revive(Key),
    /// Stop the container of a parked sandbox, and remove it unless it is to be kept.
    Stop(Key),
    /// Mark a sandbox's container as used, if it is still marked as a spare.
    MarkUsed(ContainerId, FilesId),
    /// Remove a container that nothing claims, and keep its files.
    RemoveOrphan(ContainerId),
    /// Remove files and their container.
    Purge(FilesId),
    Quarantine(FilesId),
    /// End the quarantine of files that have been claimed again, or no longer exist.
    Release(FilesId),
}

pub fn plan(
    wanted: &Wanted,
    observed: &Inventory,
    grace_periods: GracePeriods,
    now: SystemTime,
) -> Vec<Action> {
    let is_wanted =
        |files: &FilesId| wanted.sandboxes.contains_key(files) || wanted.held.contains(files);
    let has_passed =
        |since: SystemTime, wait| now.duration_since(since).is_ok_and(|age| age >= wait);
    let is_running: BTreeMap<_, _> =
        observed.containers.iter().filter_map(|it| Some((it.files?, it.running))).collect();
    let mut purges: BTreeSet<_> =
        wanted.pending_delete.iter().filter(|files| !is_wanted(files)).copied().collect();
    let mut spares = BTreeSet::new();
    let mut actions = Vec::new();

    for (files, claim) in &wanted.sandboxes {
        if claim.expiry.is_some_and(|expiry| expiry <= now) {
            actions.push(Action::Expire(claim.key.clone()));
        } else if claim.parked
            && is_running.get(files).is_some_and(|runs| *runs || !claim.keeps_container)
        {
            actions.push(Action::Stop(claim.key.clone()));
        } else if !claim.parked && !claim.ready {
            actions.push(Action::Revive(claim.key.clone()));
        }
    }

    for container in &observed.containers {
        let old = grace_periods.orphan_grace.is_zero()
            || has_passed(container.created, grace_periods.orphan_grace);
        match container.files {
            Some(files) if wanted.sandboxes.contains_key(&files) && container.spare => {
                actions.push(Action::MarkUsed(container.id.clone(), files));
            }
            Some(files) if is_wanted(&files) || purges.contains(&files) => {}
            // No user has had a spare, so its files need no quarantine.
            Some(files) if container.spare => {
                spares.insert(files);
                if old {
                    purges.insert(files);
                }
            }
            _ if old => actions.push(Action::RemoveOrphan(container.id.clone())),
            _ => {}
        }
    }

    for files in &observed.files {
        if is_wanted(files) || purges.contains(files) || spares.contains(files) {
            continue;
        }
        match wanted.unclaimed.get(files) {
            None => actions.push(Action::Quarantine(*files)),
            Some(since) if has_passed(*since, grace_periods.quarantine) => {
                purges.insert(*files);
            }
            Some(_) => {}
        }
    }
    let released =
        wanted.unclaimed.keys().filter(|files| is_wanted(files) || !observed.files.contains(files));
    actions.extend(released.copied().map(Action::Release));
    actions.extend(purges.into_iter().map(Action::Purge));
    actions
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::Container;

    const DAY: u64 = 86_400;

    fn at(seconds: u64) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_secs(seconds)
    }

    fn container_id() -> ContainerId {
        String::from("c").into()
    }

    fn key() -> Key {
        Key { tenant: "default".into(), id: "one".into() }
    }

    /// A container and its files, created at time zero, for which the service has no record.
    fn unknown_container() -> (FilesId, Wanted, Inventory) {
        let files = FilesId::generate();
        let container = Container {
            id: container_id(),
            files: Some(files),
            spare: false,
            running: true,
            created: at(0),
        };
        (files, Wanted::default(), Inventory { containers: vec![container], files: [files].into() })
    }

    fn claim(wanted: &mut Wanted, files: FilesId) -> &mut Claim {
        wanted.sandboxes.entry(files).or_insert(Claim {
            key: key(),
            parked: false,
            keeps_container: false,
            ready: true,
            expiry: None,
        })
    }

    fn plan_at(seconds: u64, wanted: &Wanted, observed: &Inventory) -> Vec<Action> {
        let grace_periods = GracePeriods {
            orphan_grace: Duration::from_secs(60),
            quarantine: Duration::from_secs(7 * DAY),
        };
        plan(wanted, observed, grace_periods, at(seconds))
    }

    #[test]
    fn an_orphan_is_removed_after_the_grace_period_and_its_files_after_quarantine() {
        let (files, mut wanted, mut observed) = unknown_container();
        assert_eq!(plan_at(59, &wanted, &observed), [Action::Quarantine(files)]);
        wanted.unclaimed.insert(files, at(59));
        assert_eq!(plan_at(60, &wanted, &observed), [Action::RemoveOrphan(container_id())]);
        observed.containers.clear();
        assert_eq!(plan_at(7 * DAY + 58, &wanted, &observed), []);
        assert_eq!(plan_at(7 * DAY + 59, &wanted, &observed), [Action::Purge(files)]);
    }

    #[test]
    fn quarantine_starts_when_files_are_first_seen_unclaimed() {
        let (files, wanted, mut observed) = unknown_container();
        observed.containers.clear();
        assert_eq!(plan_at(1000 * DAY, &wanted, &observed), [Action::Quarantine(files)]);
    }

    #[test]
    fn files_that_are_claimed_again_leave_quarantine() {
        let (files, mut wanted, observed) = unknown_container();
        wanted.unclaimed.insert(files, at(0));
        wanted.pending_delete.insert(files);
        claim(&mut wanted, files);
        assert_eq!(plan_at(8 * DAY, &wanted, &observed), [Action::Release(files)]);
    }

    #[test]
    fn a_spare_is_deleted_with_its_files_unless_it_is_new_held_or_claimed() {
        let (files, mut wanted, mut observed) = unknown_container();
        observed.containers[0].spare = true;
        assert_eq!(plan_at(59, &wanted, &observed), []);
        assert_eq!(plan_at(60, &wanted, &observed), [Action::Purge(files)]);
        wanted.held.insert(files);
        assert_eq!(plan_at(DAY, &wanted, &observed), []);
        claim(&mut wanted, files);
        assert_eq!(plan_at(DAY, &wanted, &observed), [Action::MarkUsed(container_id(), files)]);
    }

    #[test]
    fn an_interrupted_delete_is_finished_at_once() {
        let (files, mut wanted, observed) = unknown_container();
        wanted.pending_delete.insert(files);
        assert_eq!(plan_at(1, &wanted, &observed), [Action::Purge(files)]);
    }

    #[test]
    fn a_sandbox_is_brought_to_the_state_of_its_record() {
        let (files, mut wanted, observed) = unknown_container();
        claim(&mut wanted, files).expiry = Some(at(100));
        assert_eq!(plan_at(99, &wanted, &observed), []);
        assert_eq!(plan_at(100, &wanted, &observed), [Action::Expire(key())]);
        claim(&mut wanted, files).ready = false;
        assert_eq!(plan_at(1, &wanted, &Inventory::default()), [Action::Revive(key())]);
        claim(&mut wanted, files).parked = true;
        assert_eq!(plan_at(1, &wanted, &observed), [Action::Stop(key())]);
        assert_eq!(plan_at(1, &wanted, &Inventory::default()), []);
    }

    #[test]
    fn a_parked_sandbox_keeps_a_stopped_container_that_has_its_only_layer() {
        let (files, mut wanted, mut observed) = unknown_container();
        claim(&mut wanted, files).parked = true;
        claim(&mut wanted, files).keeps_container = true;
        assert_eq!(plan_at(1, &wanted, &observed), [Action::Stop(key())]);
        observed.containers[0].running = false;
        assert_eq!(plan_at(1, &wanted, &observed), []);
    }

    #[test]
    fn a_clock_that_went_back_removes_nothing() {
        let (files, mut wanted, mut observed) = unknown_container();
        observed.containers[0].created = at(100 * DAY);
        wanted.unclaimed.insert(files, at(100 * DAY));
        assert_eq!(plan_at(0, &wanted, &observed), []);
    }
}

//! Enforces each sandbox's disk limit, and the minimum free space on the node's disk, by
//! monitoring.
//!
//! Most container engines cannot enforce a quota, and walking every sandbox's files is expensive.
//! Free space is cheap to read. So a sandbox is walked only when the disk as a whole has lost
//! enough space that the sandbox could have reached its limit.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytesize::ByteSize;
use futures::future::join_all;
use parking_lot::Mutex;
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::error::{Error, Result};
use super::{Sandbox, Sandboxes};
use crate::ids::FilesId;
use crate::link::Link;
use crate::link::tree::{GuestFailure, Tree, TreeError};

const TICK: Duration = Duration::from_secs(1);
const WALK_TIMEOUT: Duration = Duration::from_secs(60);
const CONCURRENT_WALKS: usize = 8;

/// Growth below this is allowed, so a sandbox over its limit can still run commands to clean up.
const TOLERATED_BYTES: u64 = 1 << 20;

/// The free space on the disk that holds sandboxes' files, as guests report it.
pub struct FreeSpace {
    floor: u64,
    known: Mutex<Option<u64>>,
}

impl FreeSpace {
    pub fn new(floor: u64) -> Self {
        Self { floor, known: Mutex::new(None) }
    }

    pub fn check(&self) -> Result<()> {
        match *self.known.lock() {
            Some(free) if free < self.floor => {
                Err(Error::DiskLow { free: ByteSize(free), floor: ByteSize(self.floor) })
            }
            _ => Ok(()),
        }
    }

    pub fn known(&self) -> Option<u64> {
        *self.known.lock()
    }

    pub async fn measure_if_unknown(&self, link: &Link) {
        if self.known().is_none() {
            self.measure(std::slice::from_ref(link)).await;
        }
    }

    /// Takes the highest answer, so that one guest cannot block all creates by reporting a full
    /// disk.
    async fn measure(&self, links: &[Link]) -> Option<u64> {
        let ask = async |link: &Link| Tree::open(link).await.ok()?.bytes_free().await.ok();
        let answers = join_all(links.iter().map(|link| timeout(2 * TICK, ask(link)))).await;
        let free = answers.into_iter().flatten().flatten().max();
        *self.known.lock() = free;
        free
    }
}

/// The last measurement of one sandbox.
struct Reading {
    used: Option<u64>,
    /// The disk's total consumption when `used` was measured.
    consumed: u64,
    taken: Instant,
    walking: bool,
}

/// Runs forever. Space that one sandbox frees can hide what another takes, so every sandbox is also
/// walked at least once in each `max_interval`.
pub async fn watch(sandboxes: &Sandboxes, max_interval: Duration) {
    let free_space = &sandboxes.parts.free_space;
    let mut readings = HashMap::<FilesId, Reading>::new();
    let mut walks = JoinSet::new();
    let mut consumed = 0_u64;
    let mut last_free = None::<u64>;
    loop {
        tokio::time::sleep(TICK).await;
        let live =
            sandboxes.all().into_iter().filter_map(|sandbox| Some((sandbox.link()?, sandbox)));
        let mut live: Vec<_> = live.collect();
        fastrand::shuffle(&mut live);

        // A spare has run no user's code, so its answer alone can be trusted.
        let reporters = match sandboxes.parts.pools.links().pop() {
            Some(spare) => vec![spare],
            None => live.iter().take(2).map(|(link, _)| link.clone()).collect(),
        };
        if let Some(free) = free_space.measure(&reporters).await {
            let lost = last_free.replace(free).map_or(0, |last| last.saturating_sub(free));
            consumed = consumed.wrapping_add(lost);
        }
        let low = free_space.check().is_err();

        while let Some(Ok((files, used))) = walks.try_join_next() {
            readings.entry(files).and_modify(|last| {
                last.used = used;
                last.walking = false;
            });
        }
        let mut previous = std::mem::take(&mut readings);
        for (link, sandbox) in live {
            let unseen = Reading { used: None, consumed, taken: Instant::now(), walking: false };
            let mut reading = previous.remove(&sandbox.files).unwrap_or(unseen);
            let limit = sandbox.record().spec.resources.disk_bytes.unsigned_abs();
            let due = reading.used.is_none_or(|used| {
                let headroom = if low { 0 } else { limit.saturating_sub(used) };
                consumed.wrapping_sub(reading.consumed) > headroom.max(TOLERATED_BYTES)
                    || reading.taken.elapsed() > max_interval
            });
            if due && !reading.walking && walks.len() < CONCURRENT_WALKS {
                reading = Reading { consumed, taken: Instant::now(), walking: true, ..reading };
                walks.spawn(walk(sandbox.clone(), link, reading.used, limit, low));
            }
            readings.insert(sandbox.files, reading);
        }
    }
}

async fn walk(
    sandbox: Arc<Sandbox>,
    link: Link,
    before: Option<u64>,
    limit: u64,
    low: bool,
) -> (FilesId, Option<u64>) {
    let measure = async { Tree::open(&link).await?.bytes_used().await };
    let timed_out = Err(TreeError::Guest(GuestFailure::TooSlow));
    let used = timeout(WALK_TIMEOUT, measure).await.unwrap_or(timed_out);
    let tenant = &sandbox.key.tenant;
    let sandbox_id = &sandbox.key.id;
    if let Err(error) = &used
        && !link.is_closed()
    {
        tracing::warn!(tenant, sandbox_id, %error, "cannot measure a sandbox's files");
    }
    let used = used.ok();
    if let Some(cause) = violation(before, used, limit, low)
        && link.stop_writers().await.is_ok()
    {
        tracing::warn!(tenant, sandbox_id, used, limit, cause, "stopped a sandbox's writers");
        metrics::counter!("berth_sandbox_disk_stops_total", "cause" => cause).increment(1);
    }
    (sandbox.files, used.or(before).or(Some(0)))
}

/// Why the sandbox's writers must be stopped, if they must. The first measurement is never over the
/// limit, since existing files do not show that anything is still writing.
fn violation(
    before: Option<u64>,
    used: Option<u64>,
    limit: u64,
    low: bool,
) -> Option<&'static str> {
    let Some(used) = used else { return low.then_some("unmeasurable") };
    let growth = used.saturating_sub(before?);
    if used > limit && (growth > TOLERATED_BYTES || before? <= limit) {
        Some("limit")
    } else {
        (low && growth > TOLERATED_BYTES).then_some("floor")
    }
}

#[cfg(test)]
mod tests {
    use super::violation;

    const MIB: u64 = 1 << 20;

    fn violation_in_mib(before: u64, used: u64, low: bool) -> Option<&'static str> {
        violation(Some(before * MIB), Some(used * MIB), 100 * MIB, low)
    }

    #[test]
    fn only_growth_is_a_violation() {
        assert_eq!(violation_in_mib(10, 100, false), None);
        assert_eq!(violation_in_mib(100, 101, false), Some("limit"));
        assert_eq!(violation_in_mib(150, 160, false), Some("limit"));
        assert_eq!(violation_in_mib(150, 150, false), None);
        assert_eq!(violation(None, Some(150 * MIB), 100 * MIB, true), None);
    }

    #[test]
    fn on_a_low_disk_growing_or_being_unmeasurable_is_a_violation() {
        assert_eq!(violation_in_mib(10, 20, true), Some("floor"));
        assert_eq!(violation_in_mib(20, 20, true), None);
        assert_eq!(violation(Some(0), None, 100 * MIB, true), Some("unmeasurable"));
        assert_eq!(violation(Some(0), None, 100 * MIB, false), None);
    }
}

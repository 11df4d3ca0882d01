//! Holds sandboxes to their disk limit and the engine's disk to its floor, by watching.
//!
//! Most engines cannot enforce a quota, and walking every sandbox's files is dear. But free space
//! is cheap to read, so a sandbox is walked only once enough space has gone, to whomever, that it
//! could have reached its limit.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytesize::ByteSize;
use futures::future::join_all;
use parking_lot::Mutex;
use tokio::task::JoinSet;
use tokio::time::timeout;

use crate::error::{Error, Result};
use crate::ids::FilesId;
use crate::link::Link;
use crate::sandboxes::{Sandbox, Sandboxes};
use crate::tree::{Tree, TreeError};

const TICK: Duration = Duration::from_secs(1);
const WALK_TIMEOUT: Duration = Duration::from_secs(60);
const CONCURRENT_WALKS: usize = 8;

/// Growth below this is no offence, so an offender can still look around and tidy up.
const TOLERATED_BYTES: u64 = 1 << 20;

/// The free space on the engine's disk, as its guests report it.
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

    /// Takes the highest answer, so that one guest cannot close the service by lying.
    async fn measure(&self, links: &[Link]) -> Option<u64> {
        let ask = async |link: &Link| Tree::open(link).await.ok()?.bytes_free().await.ok();
        let answers = join_all(links.iter().map(|link| timeout(2 * TICK, ask(link)))).await;
        let free = answers.into_iter().flatten().flatten().max();
        *self.known.lock() = free;
        free
    }
}

/// What was last seen of one sandbox.
struct Reading {
    used: Option<u64>,
    /// The disk's total consumption when `used` was measured.
    consumed: u64,
    taken: Instant,
    walking: bool,
}

/// Runs for ever. Space freed by one sandbox can hide what another takes, so every sandbox is also
/// walked once in each `longest_gap`.
pub async fn watch(sandboxes: &Sandboxes, longest_gap: Duration) {
    let free_space = &sandboxes.parts.free_space;
    let mut readings = HashMap::<FilesId, Reading>::new();
    let mut walks = JoinSet::new();
    let (mut consumed, mut last_free) = (0_u64, None::<u64>);
    loop {
        tokio::time::sleep(TICK).await;
        let live =
            sandboxes.all().into_iter().filter_map(|sandbox| Some((sandbox.link()?, sandbox)));
        let mut live: Vec<_> = live.collect();
        fastrand::shuffle(&mut live);

        // A spare has run no user's code, so its word is enough.
        let witnesses = match sandboxes.parts.pool.links().pop() {
            Some(spare) => vec![spare],
            None => live.iter().take(2).map(|(link, _)| link.clone()).collect(),
        };
        if let Some(free) = free_space.measure(&witnesses).await {
            let lost = last_free.replace(free).map_or(0, |last| last.saturating_sub(free));
            consumed = consumed.wrapping_add(lost);
        }
        let low = free_space.check().is_err();

        while let Some(Ok((files, used))) = walks.try_join_next() {
            readings.entry(files).and_modify(|last| (last.used, last.walking) = (used, false));
        }
        let mut previous = std::mem::take(&mut readings);
        for (link, sandbox) in live {
            let unseen = Reading { used: None, consumed, taken: Instant::now(), walking: false };
            let mut reading = previous.remove(&sandbox.files).unwrap_or(unseen);
            let limit = sandbox.record().spec.resources.disk_bytes.unsigned_abs();
            let due = reading.used.is_none_or(|used| {
                let headroom = if low { 0 } else { limit.saturating_sub(used) };
                consumed.wrapping_sub(reading.consumed) > headroom.max(TOLERATED_BYTES)
                    || reading.taken.elapsed() > longest_gap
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
    let late = Err(TreeError::Lost("took too long"));
    let used = timeout(WALK_TIMEOUT, measure).await.unwrap_or(late);
    let (tenant, sandbox_id) = (&sandbox.key.tenant, &sandbox.key.id);
    if let Err(error) = &used
        && !link.is_closed()
    {
        tracing::warn!(tenant, sandbox_id, %error, "cannot measure a sandbox's files");
    }
    let used = used.ok();
    if let Some(cause) = offence(before, used, limit, low)
        && link.stop_writers().await.is_ok()
    {
        tracing::warn!(tenant, sandbox_id, used, limit, cause, "stopped a sandbox's writers");
        metrics::counter!("berth_sandbox_disk_stops_total", "cause" => cause).increment(1);
    }
    (sandbox.files, used.or(before).or(Some(0)))
}

/// The first reading is never an offence: files that were there before do not show who is writing.
fn offence(before: Option<u64>, used: Option<u64>, limit: u64, low: bool) -> Option<&'static str> {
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
    use super::offence;

    const MIB: u64 = 1 << 20;

    fn judge(before: u64, used: u64, low: bool) -> Option<&'static str> {
        offence(Some(before * MIB), Some(used * MIB), 100 * MIB, low)
    }

    #[test]
    fn only_growth_is_an_offence() {
        assert_eq!(judge(10, 100, false), None);
        assert_eq!(judge(100, 101, false), Some("limit"));
        assert_eq!(judge(150, 160, false), Some("limit"));
        assert_eq!(judge(150, 150, false), None);
        assert_eq!(offence(None, Some(150 * MIB), 100 * MIB, true), None);
    }

    #[test]
    fn below_the_floor_nobody_may_grow_or_hide() {
        assert_eq!(judge(10, 20, true), Some("floor"));
        assert_eq!(judge(20, 20, true), None);
        assert_eq!(offence(Some(0), None, 100 * MIB, true), Some("unmeasurable"));
        assert_eq!(offence(Some(0), None, 100 * MIB, false), None);
    }
}

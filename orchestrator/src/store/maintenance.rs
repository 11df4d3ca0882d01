//! The background task that finishes deletes which a crash, a failure or a long read interrupted,
//! and counts the usage of sessions from before an upgrade.

use std::time::{Duration, Instant};

use tokio_util::task::AbortOnDropHandle;

use super::{Database, MemoryStores, ModelUsage, Sessions};

const MIN_INTERVAL: Duration = Duration::from_secs(2);
/// The wait after a scrub, as a multiple of its duration. This limits scrubbing a large file to a
/// tenth of the time.
const WAIT_PER_SCRUB: u32 = 9;

#[derive(Clone)]
pub struct Maintenance {
    pub(super) db: Database,
    pub(super) sessions: Sessions,
    pub(super) usage: ModelUsage,
}

impl Maintenance {
    /// Starts the task, which runs until the result is dropped.
    pub async fn start(&self) -> AbortOnDropHandle<()> {
        self.db.start_serving().await;
        AbortOnDropHandle::new(tokio::spawn(self.clone().run()))
    }

    async fn run(self) {
        tokio::join!(self.count_older_usage(), self.finish_deletes());
    }

    async fn count_older_usage(&self) {
        while let Err(error) = self.usage.backfill().await {
            tracing::debug!(%error, "could not count the usage of older sessions");
            tokio::time::sleep(MIN_INTERVAL).await;
        }
    }

    async fn finish_deletes(&self) {
        loop {
            if let Err(error) = self.sessions.purge_deleted().await {
                tracing::debug!(%error, "could not finish deleting sessions");
            }
            if let Err(error) = (MemoryStores { db: self.db.clone() }).purge_deleted().await {
                tracing::debug!(%error, "could not finish deleting memory stores");
            }
            let start = Instant::now();
            self.db.scrub_pending().await;
            tokio::time::sleep(MIN_INTERVAL.max(start.elapsed() * WAIT_PER_SCRUB)).await;
        }
    }
}

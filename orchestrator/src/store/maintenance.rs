//! A background task that finishes interrupted deletes.

use std::time::{Duration, Instant};

use tokio_util::task::AbortOnDropHandle;

use super::erasing::{report, with_room};
use super::{Database, Sessions};

const UPKEEP_PAUSE: Duration = Duration::from_secs(2);
/// Searching a large file for stray copies may take a tenth of the time.
const PAUSE_PER_SCRUB: u32 = 9;

#[derive(Clone)]
pub struct Maintenance {
    pub(super) db: Database,
    pub(super) sessions: Sessions,
}

impl Maintenance {
    /// Finishes the deletes that a crash, a failure or a long read cut short, until it is dropped.
    pub async fn start(&self) -> AbortOnDropHandle<()> {
        if let Some(files) = &self.db.files {
            files.start_serving().await;
        }
        let this = self.clone();
        AbortOnDropHandle::new(tokio::spawn(async move {
            loop {
                if let Err(error) = this.sessions.purge_deleted().await {
                    tracing::debug!(%error, "could not finish deleting sessions");
                }
                let start = Instant::now();
                if let Some(files) = &this.db.files {
                    files.fill_reserve().await;
                    report(with_room(files, || files.scrub()).await);
                }
                tokio::time::sleep(UPKEEP_PAUSE.max(start.elapsed() * PAUSE_PER_SCRUB)).await;
            }
        }))
    }
}

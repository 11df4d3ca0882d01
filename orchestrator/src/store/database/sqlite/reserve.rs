//! Disk space that is reserved in a file beside the database.
//!
//! Deleting rows uses space in the write-ahead log before it frees any, so without a reserve
//! nothing could be deleted from a full disk.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

const RESERVE_BYTES: u64 = 8 << 20;
/// Enough to open the database and start a server.
const BLOCK_BYTES: usize = 1 << 20;

#[derive(Clone)]
pub struct Reserve(PathBuf);

impl Reserve {
    pub fn beside(database: &Path) -> Self {
        Self(database.with_added_extension("reserve"))
    }

    /// Creates the empty file. Only `berth serve` does, and the other methods do nothing without
    /// it.
    pub fn create(&self) -> io::Result<()> {
        File::options().append(true).create(true).mode(0o600).open(&self.0).map(drop)
    }

    /// Grows the file to its full size, or as far as the disk allows.
    pub async fn fill(&self) {
        let reserve = self.clone();
        let filled = tokio::task::spawn_blocking(move || {
            let mut file = reserve.open()?;
            while let missing @ 1.. = RESERVE_BYTES.saturating_sub(file.metadata()?.len()) {
                file.write_all(&noise(BLOCK_BYTES.min(missing as usize)))?;
            }
            io::Result::Ok(())
        });
        if let Ok(Err(error)) = filled.await {
            tracing::debug!(%error, "the database's reserve of disk space is incomplete");
        }
    }

    pub fn release(&self) {
        drop(self.open().and_then(|file| file.set_len(0)));
    }

    pub fn release_if_disk_is_full(&self) {
        drop(self.open().and_then(|mut file| {
            let length = file.metadata()?.len();
            let has_space = file.write_all(&noise(BLOCK_BYTES)).is_ok();
            file.set_len(if has_space { length.min(RESERVE_BYTES) } else { 0 })
        }));
    }

    fn open(&self) -> io::Result<File> {
        File::options().append(true).open(&self.0)
    }
}

/// Incompressible bytes. Zeros would take no space on a file system that compresses.
fn noise(bytes: usize) -> Vec<u8> {
    let mut noise = vec![0; bytes];
    blake3::Hasher::new().finalize_xof().fill(&mut noise);
    noise
}

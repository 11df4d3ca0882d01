//! Disk space set aside in a file beside the database. Deleting rows takes space in the write-ahead
//! log before it frees any, so without this a full disk could never be emptied.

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

    /// Only a server creates it.
    pub fn create(&self) -> io::Result<()> {
        File::options().append(true).create(true).mode(0o600).open(&self.0).map(drop)
    }

    /// Takes back as much of its space as is free.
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
            tracing::debug!(%error, "the database's reserve of disk space is not whole");
        }
    }

    pub fn release(&self) {
        drop(self.open().and_then(|file| file.set_len(0)));
    }

    pub fn release_if_disk_is_full(&self) {
        drop(self.open().and_then(|mut file| {
            let length = file.metadata()?.len();
            let has_room = file.write_all(&noise(BLOCK_BYTES)).is_ok();
            file.set_len(if has_room { length.min(RESERVE_BYTES) } else { 0 })
        }));
    }

    fn open(&self) -> io::Result<File> {
        File::options().append(true).open(&self.0)
    }
}

/// Zeros would take no space on a file system that compresses.
fn noise(bytes: usize) -> Vec<u8> {
    let mut noise = vec![0; bytes];
    blake3::Hasher::new().finalize_xof().fill(&mut noise);
    noise
}

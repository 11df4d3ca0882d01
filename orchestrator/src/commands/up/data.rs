//! The data folder of `berth up`. The database and the sandbox service's records are where
//! `berth serve` and `berth-sandbox serve` put them by default.
//!
//! ```text
//! berth.db, berth.db.vault-key    sessions, and the key to their secrets
//! sandbox/                        the sandbox service's records and snapshots
//! berth.log, berth-sandbox.log    each is locked for as long as its service runs
//! berth-up.lock                   locked by `berth up`; holds the path that it last ran at
//! ```

use std::ffi::OsString;
use std::fs::{self, DirBuilder, File, Permissions, TryLockError};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use backon::{ConstantBuilder, Retryable};

const LOCK: &str = "berth-up.lock";
const SANDBOX: &str = "sandbox";
/// A log over this size is emptied at the next start.
const MAX_LOG_BYTES: u64 = 16 << 20;
const TAIL_BYTES: u64 = 4 << 10;
/// Gives the services of a `berth up` that was killed 30 seconds to stop.
const LOG_LOCK_RETRY: ConstantBuilder =
    ConstantBuilder::new().with_delay(Duration::from_millis(50)).with_max_times(600);

pub struct DataDir {
    path: PathBuf,
    _lock: File,
}

impl DataDir {
    /// Creates the folder if it is missing, and locks it.
    pub fn open(chosen: Option<PathBuf>) -> Result<Self> {
        let named = chosen.or_else(|| Some(dirs::data_dir()?.join("berth")));
        let named = named.context("there is no home directory; name a folder with --data-dir")?;
        let unusable = || format!("cannot use {} for the data (--data-dir)", named.display());
        let path = create_private(&named).with_context(unusable)?;
        let mut lock = open_private(&path.join(LOCK)).with_context(unusable)?;
        match lock.try_lock() {
            Ok(()) => {}
            Err(TryLockError::Error(error)) => return Err(error).with_context(unusable),
            Err(TryLockError::WouldBlock) => bail!(
                "another `berth up` is using {}; use that one, stop it, or give this one its own \
                 --data-dir and --listen",
                path.display()
            ),
        }
        let mut last_path = Vec::new();
        lock.read_to_end(&mut last_path).with_context(unusable)?;
        let last_path = PathBuf::from(OsString::from_vec(last_path));
        if last_path != path {
            check_is_not_a_copy(&path, &last_path)?;
            let noted = lock.set_len(0).and_then(|()| lock.write_all(path.as_os_str().as_bytes()));
            noted.with_context(unusable)?;
        }
        Ok(Self { path, _lock: lock })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn sandbox_dir(&self) -> PathBuf {
        self.path.join(SANDBOX)
    }

    pub fn database_url(&self) -> OsString {
        OsString::from_iter(["sqlite://".as_ref(), self.path.join("berth.db").as_os_str()])
    }

    /// Opens a service's log, once the last service to write it has exited.
    pub async fn log(&self, service: &str) -> Result<Log> {
        let path = self.path.join(format!("{service}.log"));
        let file =
            open_private(&path).with_context(|| format!("cannot open {}", path.display()))?;
        (|| async { file.try_lock() })
            .retry(LOG_LOCK_RETRY)
            .when(|error| matches!(error, TryLockError::WouldBlock))
            .await
            .with_context(|| {
                format!("an earlier {service} still has {} open; stop it", path.display())
            })?;
        if file.metadata()?.len() > MAX_LOG_BYTES {
            file.set_len(0)?;
        }
        Ok(Log { path, file })
    }
}

pub struct Log {
    path: PathBuf,
    file: File,
}

impl Log {
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// A process that is given this also holds the lock, until it exits.
    pub fn writer(&self) -> io::Result<File> {
        self.file.try_clone()
    }

    pub fn size(&self) -> io::Result<u64> {
        Ok(self.file.metadata()?.len())
    }

    /// The end of what was written after `start`.
    pub fn tail(&self, start: u64) -> io::Result<String> {
        let mut file = File::open(&self.path)?;
        file.seek(SeekFrom::Start(start.max(self.size()?.saturating_sub(TAIL_BYTES))))?;
        let mut tail = Vec::new();
        file.read_to_end(&mut tail)?;
        Ok(String::from_utf8_lossy(&tail).into_owned())
    }
}

/// Returns the folder's canonical path.
fn create_private(path: &Path) -> io::Result<PathBuf> {
    DirBuilder::new().recursive(true).mode(0o700).create(path.join(SANDBOX))?;
    // Leave the mode of a folder that also holds other things. Berth's files in it are private.
    let is_ours = |name: OsString| name == SANDBOX || name.as_bytes().starts_with(b"berth");
    if fs::read_dir(path)?.all(|entry| entry.is_ok_and(|entry| is_ours(entry.file_name()))) {
        // This fails for a folder that another user owns, such as a mounted volume.
        let _ = fs::set_permissions(path, Permissions::from_mode(0o700));
    }
    path.canonicalize()
}

fn open_private(path: &Path) -> io::Result<File> {
    File::options().read(true).append(true).create(true).mode(0o600).open(path)
}

/// A copy has the instance name of its original, so each would remove the other's containers.
fn check_is_not_a_copy(path: &Path, last_path: &Path) -> Result<()> {
    let instance = |folder: &Path| fs::read(folder.join(SANDBOX).join("instance")).ok();
    let is_elsewhere = last_path.canonicalize().is_ok_and(|last_path| last_path != path);
    ensure!(
        !is_elsewhere || instance(path).is_none() || instance(path) != instance(last_path),
        "{} is a copy of {}, and the two would remove each other's containers; \
         use the original, or move it away first",
        path.display(),
        last_path.display()
    );
    Ok(())
}

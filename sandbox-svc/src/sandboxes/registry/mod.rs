//! The data directory: the state that must survive `kill -9` or a power cut.
//!
//! ```text
//! lock, instance, draining
//! proxy/key         the key of the proxy's certificate authority
//! sandboxes/FILES   a sandbox's record
//! doomed/FILES      marks files that are pending delete, until they are gone
//! unclaimed/FILES   marks files that no record claims; its modification time is when that began
//! baselines/FILES   a cache that makes the sandbox's next snapshot incremental
//! ```
//!
//! Every change is one atomic step, and is on disk when its method returns.

mod record;

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use anyhow::{Context, bail};
use prost::Message;

pub use record::{Record, Spec};

use crate::ids::FilesId;

const SANDBOXES: &str = "sandboxes";
const PENDING_DELETE: &str = "doomed";
const UNCLAIMED: &str = "unclaimed";
const BASELINES: &str = "baselines";
const PROXY: &str = "proxy";
const TEMPORARY_EXTENSION: &str = "draft";

/// The data directory, locked against other processes. Its methods block, so async code calls them
/// through [`Registry::with`].
pub struct Registry {
    root: PathBuf,
    _lock: File,
}

impl Registry {
    pub fn open(root: &Path) -> anyhow::Result<Arc<Self>> {
        let unusable =
            || format!("cannot use {} as the data directory (--data-dir)", root.display());
        for directory in [SANDBOXES, PENDING_DELETE, UNCLAIMED, BASELINES] {
            // Private, because records hold the sandboxes' variables.
            let mut private = DirBuilder::new();
            private
                .recursive(true)
                .mode(0o700)
                .create(root.join(directory))
                .with_context(unusable)?;
        }
        let lock = File::create(root.join("lock")).with_context(unusable)?;
        match lock.try_lock() {
            Ok(()) => {
                remove_temporary_files(&root.join(SANDBOXES)).with_context(unusable)?;
                Ok(Arc::new(Self { root: root.into(), _lock: lock }))
            }
            Err(TryLockError::Error(error)) => Err(error).with_context(unusable),
            Err(TryLockError::WouldBlock) => bail!(
                "another berth-sandbox is using the data directory {}; \
                 stop it, or give this one its own --data-dir",
                root.display()
            ),
        }
    }

    pub async fn with<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let registry = self.clone();
        tokio::task::spawn_blocking(move || work(&registry)).await?
    }

    /// The instance's name: the requested one, or else the stored one, or else a new one.
    pub fn instance(&self, requested: Option<&str>) -> anyhow::Result<String> {
        let path = self.root.join("instance");
        let stored = unless_missing(fs::read_to_string(&path))?.map(|name| name.trim().to_owned());
        let name = match (requested, stored) {
            // Nothing is written here, so the service can start on a full disk and free some space.
            (_, Some(stored)) if requested.is_none_or(|requested| requested == stored) => {
                return Ok(stored);
            }
            (Some(requested), Some(stored)) if !self.entries(SANDBOXES)?.is_empty() => {
                bail!(
                    "the sandboxes in {} belong to the instance '{stored}', not '{requested}'; \
                 start with --instance {stored}, or with another --data-dir",
                    self.root.display()
                )
            }
            (Some(requested), _) => requested.to_owned(),
            (None, _) => format!("berth-{}", &uuid::Uuid::new_v4().simple().to_string()[..12]),
        };
        write_atomically(&path, name.as_bytes())?;
        Ok(name)
    }

    /// The stored key of the proxy's certificate authority, or else `new`, which is then stored.
    pub fn authority_key(&self, new: String) -> io::Result<String> {
        let folder = self.root.join(PROXY);
        if let Some(stored) = unless_missing(fs::read_to_string(folder.join("key")))? {
            return Ok(stored);
        }
        let created = DirBuilder::new().recursive(true).mode(0o700).create(&folder);
        // The service must start on a full disk, to free some space.
        if let Err(error) =
            created.and_then(|()| write_atomically(&folder.join("key"), new.as_bytes()))
        {
            tracing::warn!(%error, "cannot store the proxy's key, so the next start makes another");
        }
        Ok(new)
    }

    pub fn records(&self) -> anyhow::Result<Vec<(FilesId, Record)>> {
        let read = |files| {
            let path = self.path(SANDBOXES, files);
            let record = Record::decode(&fs::read(&path)?[..]).ok();
            let record =
                record.filter(|record| !record.sandbox_id.is_empty()).with_context(|| {
                    format!(
                        "{} is damaged; put it back from a backup, or remove it to give that \
                     sandbox up and have its files quarantined",
                        path.display()
                    )
                })?;
            Ok((files, record))
        };
        self.entries(SANDBOXES)?.into_keys().map(read).collect()
    }

    pub fn save(&self, files: FilesId, record: &Record) -> io::Result<()> {
        write_atomically(&self.path(SANDBOXES, files), &record.encode_to_vec())
    }

    /// Marks these files as pending delete, and removes their record in the same step if they have
    /// one.
    pub fn mark_pending_delete(&self, files: FilesId) -> io::Result<()> {
        let marker = self.path(PENDING_DELETE, files);
        if unless_missing(fs::rename(self.path(SANDBOXES, files), &marker))?.is_none() {
            File::create(&marker)?;
        }
        sync_parent(&marker)
    }

    pub fn pending_deletes(&self) -> io::Result<BTreeSet<FilesId>> {
        Ok(self.entries(PENDING_DELETE)?.into_keys().collect())
    }

    /// Removes every marker and cache for files that have been deleted.
    pub fn forget(&self, files: FilesId) -> io::Result<()> {
        for directory in [BASELINES, UNCLAIMED, PENDING_DELETE] {
            unless_missing(fs::remove_file(self.path(directory, files)))?;
        }
        Ok(())
    }

    pub fn unclaimed(&self) -> io::Result<BTreeMap<FilesId, SystemTime>> {
        self.entries(UNCLAIMED)
    }

    pub fn set_unclaimed(&self, files: FilesId, unclaimed: bool) -> io::Result<()> {
        set_marker(&self.path(UNCLAIMED, files), unclaimed)
    }

    pub fn is_draining(&self) -> bool {
        self.root.join("draining").exists()
    }

    pub fn set_draining(&self, draining: bool) -> io::Result<()> {
        set_marker(&self.root.join("draining"), draining)
    }

    pub fn baseline_path(&self, files: FilesId) -> PathBuf {
        self.path(BASELINES, files)
    }

    fn path(&self, directory: &str, files: FilesId) -> PathBuf {
        self.root.join(directory).join(files.to_string())
    }

    fn entries(&self, directory: &str) -> io::Result<BTreeMap<FilesId, SystemTime>> {
        let mut entries = BTreeMap::new();
        for entry in fs::read_dir(self.root.join(directory))? {
            let entry = entry?;
            if let Some(files) = entry.file_name().to_str().and_then(FilesId::parse)
                && let Some(metadata) = unless_missing(entry.metadata())?
            {
                entries.insert(files, metadata.modified()?);
            }
        }
        Ok(entries)
    }
}

fn write_atomically(path: &Path, content: &[u8]) -> io::Result<()> {
    let temporary = path.with_extension(TEMPORARY_EXTENSION);
    let mut file = File::create(&temporary)?;
    let written = file.write_all(content).and_then(|()| file.sync_data());
    if let Err(error) = written.and_then(|()| fs::rename(&temporary, path)) {
        let _ = fs::remove_file(&temporary);
        return Err(error);
    }
    sync_parent(path)
}

/// Removes what a crash left of unfinished writes.
fn remove_temporary_files(directory: &Path) -> io::Result<()> {
    for entry in fs::read_dir(directory)? {
        let path = entry?.path();
        if path.extension().is_some_and(|extension| extension == TEMPORARY_EXTENSION) {
            fs::remove_file(path)?;
        }
    }
    Ok(())
}

fn set_marker(path: &Path, present: bool) -> io::Result<()> {
    if present {
        File::create(path)?;
    } else {
        unless_missing(fs::remove_file(path))?;
    }
    sync_parent(path)
}

fn sync_parent(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), |parent| File::open(parent)?.sync_all())
}

fn unless_missing<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}

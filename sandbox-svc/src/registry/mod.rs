//! The data directory: what this service must still know after `kill -9` or a power cut.
//!
//! ```text
//! lock, instance, draining
//! sandboxes/FILES   a sandbox's record
//! doomed/FILES      volumes that are to be removed, until they have been
//! unclaimed/FILES   volumes that no record claims; the file's time is when that was first seen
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
const DOOMED: &str = "doomed";
const UNCLAIMED: &str = "unclaimed";
const BASELINES: &str = "baselines";
const DRAFT: &str = "draft";

/// Its methods block; [`Registry::with`] calls them from a task.
pub struct Registry {
    root: PathBuf,
    _lock: File,
}

impl Registry {
    pub fn open(root: &Path) -> anyhow::Result<Arc<Self>> {
        let unusable =
            || format!("cannot use {} as the data directory (--data-dir)", root.display());
        for directory in [SANDBOXES, DOOMED, UNCLAIMED, BASELINES] {
            // Records hold the sandboxes' variables.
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
                remove_drafts(&root.join(SANDBOXES)).with_context(unusable)?;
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

    /// The name to go by: the one asked for, else the one kept here, else a new one.
    pub fn instance(&self, asked: Option<&str>) -> anyhow::Result<String> {
        let path = self.root.join("instance");
        let kept = unless_missing(fs::read_to_string(&path))?.map(|name| name.trim().to_owned());
        let name = match (asked, kept) {
            // Nothing is written, so the service starts on a full disk and can free it.
            (_, Some(kept)) if asked.is_none_or(|asked| asked == kept) => return Ok(kept),
            (Some(asked), Some(kept)) if !self.entries(SANDBOXES)?.is_empty() => {
                bail!(
                    "the sandboxes in {} belong to the instance '{kept}', not '{asked}'; \
                 start with --instance {kept}, or with another --data-dir",
                    self.root.display()
                )
            }
            (Some(asked), _) => asked.to_owned(),
            (None, _) => format!("berth-{}", &uuid::Uuid::new_v4().simple().to_string()[..12]),
        };
        replace(&path, name.as_bytes())?;
        Ok(name)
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
        replace(&self.path(SANDBOXES, files), &record.encode_to_vec())
    }

    /// Drops the record of these files, if they have one, and notes that they are to be removed.
    pub fn doom(&self, files: FilesId) -> io::Result<()> {
        let doomed = self.path(DOOMED, files);
        if unless_missing(fs::rename(self.path(SANDBOXES, files), &doomed))?.is_none() {
            File::create(&doomed)?;
        }
        sync_parent(&doomed)
    }

    pub fn doomed(&self) -> io::Result<BTreeSet<FilesId>> {
        Ok(self.entries(DOOMED)?.into_keys().collect())
    }

    /// Drops every trace of files that are gone.
    pub fn forget(&self, files: FilesId) -> io::Result<()> {
        for directory in [BASELINES, UNCLAIMED, DOOMED] {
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

fn replace(path: &Path, content: &[u8]) -> io::Result<()> {
    let draft = path.with_extension(DRAFT);
    let mut file = File::create(&draft)?;
    let written = file.write_all(content).and_then(|()| file.sync_data());
    if let Err(error) = written.and_then(|()| fs::rename(&draft, path)) {
        let _ = fs::remove_file(&draft);
        return Err(error);
    }
    sync_parent(path)
}

/// Clears away the writes that a crash cut short.
fn remove_drafts(directory: &Path) -> io::Result<()> {
    for entry in fs::read_dir(directory)? {
        let path = entry?.path();
        if path.extension().is_some_and(|extension| extension == DRAFT) {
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

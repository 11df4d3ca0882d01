//! Syncs a sandbox's folders with their memory stores.
//!
//! Each folder has a [`Manifest`] of the versions that it was last given. A sync compares the two to
//! find the session's edits, merges those into the store, brings the folder up to date, and only
//! then writes a new manifest. It can be cut short anywhere and run again.

mod folder;
mod permits;
mod plan;
mod scan;

use std::time::Duration;

use berth_api::v1::{MemoryStoreMount, MemoryStoresSynced};
use berth_machine::features::memory_stores::{Work, WorkResult};
use berth_machine::{EffectResult, Location};

use self::folder::Folder;
use self::permits::SessionPermits;
use self::plan::{Manifest, Plan};
use super::sandbox::SandboxClient;
use super::{Job, retry};
use crate::clock;
use crate::fleet::CallError;
use crate::store::{self, MemoryStores};

/// How long a turn that has been stopped still waits for its changes to be stored.
const CANCEL_GRACE: Duration = Duration::from_secs(10);
/// Keeps each transaction short.
const EDITS_PER_MERGE: usize = 32;
const MAX_PROBLEMS_PER_STORE: usize = 20;

pub struct MemorySync {
    sandboxes: SandboxClient,
    stores: MemoryStores,
}

#[derive(Debug, thiserror::Error)]
enum SyncError {
    #[error(transparent)]
    Sandbox(#[from] CallError),
    #[error(transparent)]
    Store(#[from] store::Error),
    #[error(transparent)]
    Archive(#[from] std::io::Error),
    #[error("it is not a folder; remove it, and the folder is restored")]
    NotAFolder,
    #[error("the turn was stopped first")]
    Cancelled,
    #[error("a file was redacted while it was being fetched")]
    Redacted,
}

impl MemorySync {
    pub fn new(sandboxes: &SandboxClient, stores: &MemoryStores) -> Self {
        Self { sandboxes: sandboxes.clone(), stores: stores.clone() }
    }

    pub async fn perform(&self, job: &Job, Work { sandbox, mounts }: Work) -> EffectResult {
        let permits = SessionPermits::default();
        let syncs = mounts.iter().map(|mount| self.sync_and_report(job, &sandbox, mount, &permits));
        let mut all = MemoryStoresSynced::default();
        for one in futures::future::join_all(syncs).await {
            all.stored_versions += one.stored_versions;
            all.problems.extend(one.problems);
        }
        WorkResult(all).into()
    }

    async fn sync_and_report(
        &self,
        job: &Job,
        sandbox: &Location,
        mount: &MemoryStoreMount,
        permits: &SessionPermits,
    ) -> MemoryStoresSynced {
        let mut report = MemoryStoresSynced::default();
        let folder = Folder { sandboxes: &self.sandboxes, job, sandbox, path: &mount.path };
        let result = tokio::select! {
            result = self.sync(&folder, mount, permits, &mut report) => result,
            () = job.cancelled_for(CANCEL_GRACE) => Err(SyncError::Cancelled),
        };
        if report.problems.len() > MAX_PROBLEMS_PER_STORE {
            let more = report.problems.split_off(MAX_PROBLEMS_PER_STORE).len();
            report.problems.push(format!("{}: {more} more files have problems", mount.path));
        }
        if let Err(error) = result {
            let mut problem = format!(
                "{} could not be synced, so it may be out of date, and changes in it may not be stored yet: {error}",
                mount.path
            );
            job.secrets.mask.text(&mut problem);
            tracing::warn!(%problem, "a memory store was not synced");
            report.problems.push(problem);
        }
        report
    }

    async fn sync(
        &self,
        folder: &Folder<'_>,
        mount: &MemoryStoreMount,
        permits: &SessionPermits,
        report: &mut MemoryStoresSynced,
    ) -> Result<(), SyncError> {
        let Folder { job, sandbox, .. } = *folder;
        // The manifest is read first. Files that are newer than it are recognised, unlike older ones.
        let mut manifest = folder.manifest().await?;
        let _permit = permits.acquire().await;
        let find = || self.stores.find(&job.session.tenant, &mount.memory_store_id);
        let found = retry::until_cancelled(&job.cancel, find).await?;
        let Some(store) = found else {
            report.problems.push(format!("{} is gone: its store was deleted", mount.path));
            return folder.remove("").await;
        };
        if manifest.take_if(|it| it.store != store.id).is_some() {
            // Another store had this id before, and its files must not go into this one.
            folder.remove("").await?;
            folder.remove_manifest().await?;
        }

        let scan = folder.scan(manifest.as_ref()).await?;
        if scan.is_none() && manifest.take().is_some() {
            folder.remove_manifest().await?;
            report.problems.push(format!(
                "{} was missing, and is restored. To delete files, delete them inside it",
                mount.path
            ));
        }
        let is_missing = scan.is_none();
        let old = manifest.unwrap_or_default();
        let is_writable = !mount.read_only && !store.is_archived();
        let mut plan = Plan::new(&mount.path, &old, scan.unwrap_or_default(), &mut report.problems);

        let edits = plan.edits(is_writable, &sandbox.sandbox_id, &job.secrets.mask);
        for batch in edits.chunks(EDITS_PER_MERGE) {
            let name = &job.session.name;
            let merge = || self.stores.merge(&store, old.head, batch.to_vec(), name, clock::now());
            let merged = retry::until_cancelled(&job.cancel, merge).await?;
            for (edit, merged) in batch.iter().zip(merged) {
                report.stored_versions += i32::from(plan.note_merged(edit, merged));
            }
        }

        // The head is read before the files, so that it claims no version that the folder lacks.
        let head = retry::until_cancelled(&job.cancel, find).await?.map_or(0, |it| it.head);
        let files = retry::until_cancelled(&job.cancel, || self.stores.files(&store)).await?;
        let mut update = plan.update(files);
        self.stores.load_content(&store, &mut Vec::from_iter(&mut update.fetched)).await?;
        for path in &update.removed {
            folder.remove(path).await?;
        }
        if is_missing || !update.fetched.is_empty() {
            folder.write(&update.fetched, is_writable).await?;
        }
        let sandbox_id = sandbox.sandbox_id.clone();
        let new = Manifest { store: store.id, head, sandbox_id, files: update.files };
        if new != old {
            folder.write_manifest(&new).await?;
        }
        Ok(())
    }
}

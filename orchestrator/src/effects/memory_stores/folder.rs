//! Reads and writes a memory store's folder in a sandbox.

use std::io;
use std::time::Duration;

use berth_api::sandbox::v1::{
    DownloadRequest, FileType, ReadFileRequest, RemoveFileRequest, StatFileRequest, UploadRequest,
    WriteFileRequest,
};
use berth_machine::Location;
use berth_machine::features::memory_stores::ROOT;
use bytes::Bytes;
use tokio::sync::mpsc;
use tokio_util::io::{StreamReader, SyncIoBridge};
use tonic::{Code, Status};

use super::SyncError;
use super::plan::Manifest;
use super::scan::Scan;
use crate::effects::Job;
use crate::effects::sandbox::SandboxClient;
use crate::fleet::{CallError, Client, reason};
use crate::store::memory_stores::Version;

/// Files that are too large to store are sent too, so this is far above a store's limit.
const MAX_DOWNLOAD_BYTES: usize = 256 << 20;
const DOWNLOAD_TIMEOUT: Duration = Duration::from_secs(60);

pub struct Folder<'a> {
    pub sandboxes: &'a SandboxClient,
    pub job: &'a Job,
    pub sandbox: &'a Location,
    pub path: &'a str,
}

impl Folder<'_> {
    /// `None` if it is missing or damaged.
    pub async fn manifest(&self) -> Result<Option<Manifest>, SyncError> {
        let request = ReadFileRequest {
            sandbox_id: self.sandbox.sandbox_id.clone(),
            path: self.manifest_path(),
            ..Default::default()
        };
        let read = self.sandboxes.call(
            self.job,
            &self.sandbox.node,
            request,
            |mut client, it| async move { client.read_file(it).await },
        );
        Ok(if_exists(read.await)?.and_then(|file| Manifest::parse(&file.data)))
    }

    pub async fn write_manifest(&self, manifest: &Manifest) -> Result<(), SyncError> {
        let request = WriteFileRequest {
            sandbox_id: self.sandbox.sandbox_id.clone(),
            path: self.manifest_path(),
            data: serde_json::to_vec(manifest).map_err(io::Error::from)?.into(),
            lease: self.job.lease(),
            ..Default::default()
        };
        let write = self.sandboxes.call(
            self.job,
            &self.sandbox.node,
            request,
            |mut client, it| async move { client.write_file(it).await },
        );
        Ok(write.await.map(drop)?)
    }

    pub async fn remove_manifest(&self) -> Result<(), SyncError> {
        self.remove_absolute(self.manifest_path()).await
    }

    /// Removes whatever is at a path of the store. The empty path is the folder itself.
    pub async fn remove(&self, path: &str) -> Result<(), SyncError> {
        self.remove_absolute(format!("{}{path}", self.path)).await
    }

    /// Creates the folder if need be, and writes these versions, which must have their content.
    pub async fn write(&self, files: &[Version], is_writable: bool) -> Result<(), SyncError> {
        let mut archive = tar::Builder::new(Vec::new());
        for Version { record, .. } in files {
            let content = record.content.as_ref().ok_or(SyncError::Redacted)?;
            let mut header = tar::Header::new_gnu();
            header.set_size(content.len() as u64);
            header.set_mode(if is_writable { 0o644 } else { 0o444 });
            header.set_mtime(record.create_time.unwrap_or_default().seconds.unsigned_abs());
            archive.append_data(&mut header, &record.path[1..], content.as_bytes())?;
        }
        let header = UploadRequest {
            sandbox_id: self.sandbox.sandbox_id.clone(),
            path: self.path.into(),
            archive: true,
            ..Default::default()
        };
        let data = archive.into_inner()?.into();
        Ok(self.sandboxes.upload(self.job, &self.sandbox.node, header, &data).await?)
    }

    /// `None` if the folder does not exist.
    pub async fn scan(&self, manifest: Option<&Manifest>) -> Result<Option<Scan>, SyncError> {
        let request =
            StatFileRequest { sandbox_id: self.sandbox.sandbox_id.clone(), path: self.path.into() };
        let stat = self.sandboxes.call(
            self.job,
            &self.sandbox.node,
            request,
            |mut client, it| async move { client.stat_file(it).await },
        );
        let Some(stat) = if_exists(stat.await)? else { return Ok(None) };
        // A download would follow a link, and other files would be taken for the store's.
        if stat.file.unwrap_or_default().r#type() != FileType::Directory {
            return Err(SyncError::NotAFolder);
        }
        let download = self.sandboxes.fleet().call(&self.sandbox.node, |client| {
            let download = self.download(client, manifest.cloned().unwrap_or_default());
            async {
                let late = || Ok(Err(io::Error::other("the sandbox did not send it in time")));
                tokio::time::timeout(DOWNLOAD_TIMEOUT, download).await.unwrap_or_else(|_| late())
            }
        });
        Ok(if_exists(download.await)?.transpose()?)
    }

    /// Scans the archive as it arrives, so that only changed files are held in memory.
    async fn download(
        &self,
        mut client: Client,
        manifest: Manifest,
    ) -> Result<io::Result<Scan>, Status> {
        let request = DownloadRequest {
            sandbox_id: self.sandbox.sandbox_id.clone(),
            path: self.path.into(),
            archive: true,
            blank_unreadable: true,
        };
        let mut responses = client.download(self.job.request(request)).await?.into_inner();
        let (sender, mut chunks) = mpsc::channel::<io::Result<Bytes>>(2);
        let chunks = futures::stream::poll_fn(move |context| chunks.poll_recv(context));
        let archive = SyncIoBridge::new(StreamReader::new(chunks));
        let scanning = tokio::task::spawn_blocking(move || Scan::read(archive, &manifest));
        let (mut warnings, mut bytes) = (Vec::new(), 0);
        while let Some(response) = responses.message().await? {
            bytes += response.data.len();
            if bytes > MAX_DOWNLOAD_BYTES {
                let limit = MAX_DOWNLOAD_BYTES >> 20;
                let problem = format!("it holds over {limit} MiB; move large files out of it");
                return Ok(Err(io::Error::other(problem)));
            }
            if !response.warnings.is_empty() {
                warnings = response.warnings;
            }
            // The scan may end first, and then its result says why.
            drop(sender.send(Ok(response.data)).await);
        }
        drop(sender);
        let scan = scanning.await.unwrap_or_else(|error| Err(error.into()));
        Ok(scan.map(|scan| Scan { warnings, ..scan }))
    }

    /// Outside the folder, where the model's commands do not come across it. The name sorts before
    /// every folder's, so a checkpoint also reads it before the files.
    fn manifest_path(&self) -> String {
        format!("{ROOT}/.berth{}.json", self.path.trim_start_matches(ROOT))
    }

    async fn remove_absolute(&self, path: String) -> Result<(), SyncError> {
        let sandbox_id = self.sandbox.sandbox_id.clone();
        let request =
            RemoveFileRequest { sandbox_id, path, recursive: true, lease: self.job.lease() };
        let remove = self.sandboxes.call(
            self.job,
            &self.sandbox.node,
            request,
            |mut client, it| async move { client.remove_file(it).await },
        );
        Ok(if_exists(remove.await).map(drop)?)
    }
}

/// `None` if the file is missing. A missing sandbox is an error.
fn if_exists<T>(result: Result<T, CallError>) -> Result<Option<T>, CallError> {
    match result {
        Err(error) if error.has_reason(reason::SANDBOX_NOT_FOUND) => Err(error),
        Err(CallError::Refused(status)) if status.code() == Code::NotFound => Ok(None),
        result => result.map(Some),
    }
}

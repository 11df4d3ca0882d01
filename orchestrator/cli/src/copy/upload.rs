//! Uploads a local file or folder to a sandbox as a tar archive. The upload starts again after an
//! outage, and a failure to read is never sent as a complete upload.

use std::{
    ffi::{OsStr, OsString},
    io::{self, BufWriter, Write},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use berth_api::v1::{UploadRequest, UploadResponse};
use berth_archive::Report;
use futures::{StreamExt, stream};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::Status;

use super::{ignored::Ignored, names_contents};
use crate::{client::Client, view};

const CHUNK_BYTES: usize = 256 << 10;

#[derive(Clone)]
pub struct Source {
    path: PathBuf,
    name: OsString,
    skips_ignored: bool,
}

impl Source {
    pub fn new(given: &Path) -> Result<Self> {
        let shown = given.display();
        let path = given.canonicalize().with_context(|| format!("cannot read {shown}"))?;
        ensure!(path.is_file() || path.is_dir(), "{shown} is neither a file nor a folder");
        let name = match given.file_name() {
            Some(name) if !names_contents(given) => name,
            _ => OsStr::new("."),
        };
        Ok(Self { path, name: name.into(), skips_ignored: false })
    }

    /// Leaves out what git ignores in a folder. A file that is named explicitly is always sent.
    pub fn without_ignored(self) -> Self {
        Self { skips_ignored: self.path.is_dir(), ..self }
    }

    /// Its canonical path.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// What it is called at its destination, unless renamed. A folder's contents are called `.`.
    pub fn name(&self) -> &OsStr {
        &self.name
    }

    /// Uploads the source as `folder/name` in the sandbox, and tells the user about any file that
    /// changed or was left out.
    pub async fn upload(
        &self,
        client: &Client,
        session_id: &str,
        folder: &str,
        name: &OsStr,
    ) -> Result<(Report, UploadResponse)> {
        let first = UploadRequest {
            session_id: session_id.into(),
            path: folder.into(),
            archive: true,
            ..Default::default()
        };
        let attempt = async || self.upload_once(client, first.clone(), name).await;
        let (Packed { report, notes }, response) = client.retry(attempt).await??;
        for note in notes.into_iter().chain(report.warnings()) {
            view::note(format!("[{note}]"));
        }
        Ok((report, response))
    }

    /// The outer error is the call's, and may be retried. The inner one is final.
    async fn upload_once(
        &self,
        client: &Client,
        first: UploadRequest,
        name: &OsStr,
    ) -> Result<Result<(Packed, UploadResponse)>, Status> {
        let (sender, receiver) = mpsc::channel(4);
        let chunks = stream::iter([first]).chain(ReceiverStream::new(receiver));
        let mut workspace = client.workspace();
        // Ending the stream says that the upload is complete, so a failure must not end it.
        let open = sender.clone();
        let source = self.clone();
        let name = name.to_owned();
        let packing = tokio::task::spawn_blocking(move || source.pack(&name, Chunks(sender)));
        let mut packed = None;
        let failure = async {
            match packing.await.unwrap_or_else(|panic| Err(panic.into())) {
                Err(error) if !open.is_closed() => return error,
                result => packed = result.ok(),
            }
            drop(open);
            std::future::pending().await
        };
        let response = tokio::select! {
            error = failure => {
                return Ok(Err(error).context(format!("cannot read {}", self.path.display())));
            }
            response = workspace.upload(chunks) => response?.into_inner(),
        };
        Ok(packed.map(|packed| (packed, response)).context("the server ended the upload early"))
    }

    fn pack(&self, name: &OsStr, chunks: Chunks) -> io::Result<Packed> {
        let mut ignored = self.skips_ignored.then(|| Ignored::below(&self.path)).transpose()?;
        let output = BufWriter::with_capacity(CHUNK_BYTES, chunks);
        let report = berth_archive::pack(&self.path, name.as_ref(), output, |path, is_folder| {
            ignored.as_mut().map_or(Ok(true), |ignored| ignored.should_send(path, is_folder))
        })?;
        Ok(Packed { report, notes: ignored.map(Ignored::notes).unwrap_or_default() })
    }
}

struct Packed {
    report: Report,
    /// What to tell the user about ignored files.
    notes: Vec<String>,
}

/// Sends what is written to it as the upload's messages.
struct Chunks(mpsc::Sender<UploadRequest>);

impl Write for Chunks {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let bytes = &bytes[..bytes.len().min(CHUNK_BYTES)];
        let chunk = UploadRequest { data: bytes.to_vec().into(), ..Default::default() };
        self.0.blocking_send(chunk).map_err(|_| io::ErrorKind::BrokenPipe)?;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

//! Sends a local file or folder.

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

use super::{ignored::Ignored, names_contents};
use crate::{client::Client, view};

const PIECE_BYTES: usize = 256 << 10;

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
        let name = given.file_name().filter(|_| !names_contents(given));
        Ok(Self { path, name: name.unwrap_or(OsStr::new(".")).into(), skips_ignored: false })
    }

    /// Leaves out what git ignores in a folder. A file that is named outright is always sent.
    pub fn without_ignored(self) -> Self {
        Self { skips_ignored: self.path.is_dir(), ..self }
    }

    /// What it is called at its destination, unless renamed. A folder's contents are called `.`.
    pub fn name(&self) -> &OsStr {
        &self.name
    }

    /// Makes it `folder/name` in the sandbox. That is safe to repeat. Tells the user of any file
    /// that changed or was left out.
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
        let mut outage = None;
        loop {
            let (sender, receiver) = mpsc::channel(4);
            let pieces = stream::iter([first.clone()]).chain(ReceiverStream::new(receiver));
            let mut workspace = client.workspace();
            // Ending the stream says that the upload is complete, so a failure must not end it.
            let open = sender.clone();
            let (source, name) = (self.clone(), name.to_owned());
            let packing = tokio::task::spawn_blocking(move || source.pack(&name, Pieces(sender)));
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
                    return Err(error).context(format!("cannot read {}", self.path.display()));
                }
                response = workspace.upload(pieces) => response,
            };
            let response = match response {
                Ok(response) => response.into_inner(),
                Err(status) => {
                    client.wait_out(status, &mut outage).await?;
                    continue;
                }
            };
            let (report, notes) = packed.context("the server ended the upload early")?;
            for note in notes.into_iter().chain(report.warnings()) {
                view::note(format!("[{note}]"));
            }
            return Ok((report, response));
        }
    }

    /// Also returns what there is to say about ignored files.
    fn pack(&self, name: &OsStr, pieces: Pieces) -> io::Result<(Report, Vec<String>)> {
        let mut ignored = self.skips_ignored.then(|| Ignored::below(&self.path)).transpose()?;
        let output = BufWriter::with_capacity(PIECE_BYTES, pieces);
        let report = berth_archive::pack(&self.path, name.as_ref(), output, |path, is_folder| {
            ignored.as_mut().map_or(Ok(true), |ignored| ignored.admit(path, is_folder))
        })?;
        Ok((report, ignored.map(Ignored::notes).unwrap_or_default()))
    }
}

struct Pieces(mpsc::Sender<UploadRequest>);

impl Write for Pieces {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let bytes = &bytes[..bytes.len().min(PIECE_BYTES)];
        let piece = UploadRequest { data: bytes.to_vec().into(), ..Default::default() };
        self.0.blocking_send(piece).map_err(|_| io::ErrorKind::BrokenPipe)?;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

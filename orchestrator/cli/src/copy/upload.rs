//! Sends a local file or folder.

use std::{
    ffi::{OsStr, OsString},
    io::{self, BufWriter, Write},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use berth_api::v1::UploadRequest;
use futures::{StreamExt, stream};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;

use super::names_contents;
use crate::client::Client;

const PIECE_BYTES: usize = 256 << 10;

pub struct Source {
    path: PathBuf,
    name: OsString,
}

impl Source {
    pub fn new(given: &Path) -> Result<Self> {
        let shown = given.display();
        let path = given.canonicalize().with_context(|| format!("cannot read {shown}"))?;
        ensure!(path.is_file() || path.is_dir(), "{shown} is neither a file nor a folder");
        let name = given.file_name().filter(|_| !names_contents(given));
        Ok(Self { path, name: name.unwrap_or(OsStr::new(".")).into() })
    }

    /// What it is called at its destination, unless renamed. A folder's contents are called `.`.
    pub fn name(&self) -> &OsStr {
        &self.name
    }

    /// Makes it `folder/name` in the sandbox. That is safe to repeat.
    pub async fn upload(
        &self,
        client: &Client,
        session_id: &str,
        folder: &str,
        name: &OsStr,
    ) -> Result<()> {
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
            let (path, name) = (self.path.clone(), name.to_owned());
            let packing = tokio::task::spawn_blocking(move || pack(&path, &name, Pieces(sender)));
            let failure = async {
                match packing.await.unwrap_or_else(|panic| Err(panic.into())) {
                    Err(error) if !open.is_closed() => return error,
                    _ => drop(open),
                }
                std::future::pending().await
            };
            tokio::select! {
                error = failure => {
                    return Err(error).context(format!("cannot read {}", self.path.display()));
                }
                response = workspace.upload(pieces) => match response {
                    Ok(_) => return Ok(()),
                    Err(status) => client.wait_out(status, &mut outage).await?,
                },
            }
        }
    }
}

fn pack(path: &Path, name: &OsStr, pieces: Pieces) -> io::Result<()> {
    let mut archive = tar::Builder::new(BufWriter::with_capacity(PIECE_BYTES, pieces));
    archive.follow_symlinks(false);
    archive.sparse(false);
    match path.is_dir() {
        true => archive.append_dir_all(name, path)?,
        false => archive.append_path_with_name(path, name)?,
    }
    archive.into_inner()?.flush()
}

struct Pieces(mpsc::Sender<UploadRequest>);

impl Write for Pieces {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let piece = UploadRequest { data: bytes.to_vec().into(), ..Default::default() };
        self.0.blocking_send(piece).map_err(|_| io::ErrorKind::BrokenPipe)?;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

//! `--output`: brings the files that a turn made or changed into a local folder.
//!
//! They are all downloaded to a staging folder first, so a broken download changes nothing.

pub mod left_out;
mod place;
mod report;
#[cfg(test)]
mod tests;

use std::{
    fs::{self, File},
    io::Write,
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use berth_api::{
    sandbox::v1::{FileChange, LeftOut},
    v1::{GetChangesRequest, GetChangesResponse},
};
use tonic::Status;

use self::report::Report;
use crate::{
    client::Client,
    copy::{Source, Staging},
};

pub struct Output {
    folder: PathBuf,
    /// The folder in the workspace that stands for this one, if there is such a folder.
    uploaded_as: Option<PathBuf>,
    include_ignored: bool,
}

/// The changes that have arrived. Each one's data is in a file named after its index.
struct Download {
    staging: Staging,
    changes: Vec<FileChange>,
    left_out: Vec<LeftOut>,
    latest: Option<File>,
}

impl Output {
    /// Creates the folder, so that one that cannot be written is found before the turn runs.
    pub fn new(folder: PathBuf, uploads: &[PathBuf], include_ignored: bool) -> Result<Self> {
        // This comes first, or a misspelt `--file` could be created as the folder.
        let sources = uploads.iter().map(|path| Source::new(path)).collect::<Result<Vec<_>>>()?;
        let prepare = || {
            fs::create_dir_all(&folder)?;
            tempfile::tempfile_in(&folder)?;
            folder.canonicalize()
        };
        let real = prepare().with_context(|| format!("cannot write in {}", folder.display()))?;
        let uploaded_as = match sources.iter().find(|source| source.path() == real) {
            Some(source) => (source.name() != ".").then(|| source.name().into()),
            // An earlier command may have sent it, and nobody wants `project/project`.
            None => folder.file_name().filter(|name| !real.join(name).exists()).map(PathBuf::from),
        };
        Ok(Self { folder, uploaded_as, include_ignored })
    }

    /// A failure is part of the report, since the turn's result is to be printed either way.
    pub async fn fetch(&self, client: &Client, session_id: &str, turn: i32) -> Report {
        let request = GetChangesRequest {
            session_id: session_id.into(),
            turn,
            include_ignored: self.include_ignored,
            ..Default::default()
        };
        let attempt = async || self.download(client, request.clone()).await;
        match client.retry(attempt).await.unwrap_or_else(|error| Err(error.into())) {
            Ok(download) => self.place(download),
            Err(error) => Report { error: Some(format!("{error:#}")), ..Default::default() },
        }
    }

    /// The outer error is the call's, and may be retried. The inner one is final.
    async fn download(
        &self,
        client: &Client,
        request: GetChangesRequest,
    ) -> Result<Result<Download>, Status> {
        let mut responses = client.workspace().get_changes(request).await?.into_inner();
        let mut download = match Download::new(&self.folder) {
            Ok(download) => download,
            Err(error) => return Ok(Err(error)),
        };
        while let Some(response) = responses.message().await? {
            if let Err(error) = download.add(response) {
                return Ok(Err(error));
            }
        }
        Ok(Ok(download))
    }

    fn place(&self, download: Download) -> Report {
        let changes = download.changes.iter().enumerate();
        let staged = changes.map(|(index, change)| (change, download.path(index)));
        let files = place::all(&self.folder, self.uploaded_as.as_deref(), staged);
        Report { files, left_out: download.left_out, error: None }
    }
}

impl Download {
    fn new(folder: &Path) -> Result<Self> {
        let staging = Staging::new(&folder.canonicalize()?)?;
        Ok(Self { staging, changes: Vec::new(), left_out: Vec::new(), latest: None })
    }

    fn path(&self, index: usize) -> PathBuf {
        self.staging.path().join(index.to_string())
    }

    fn add(
        &mut self,
        GetChangesResponse { change, data, left_out }: GetChangesResponse,
    ) -> Result<()> {
        self.left_out.extend(left_out);
        if let Some(change) = change {
            let mode = if change.executable { 0o777 } else { 0o666 };
            let path = self.path(self.changes.len());
            self.latest = Some(File::options().write(true).create_new(true).mode(mode).open(path)?);
            self.changes.push(change);
        }
        match &mut self.latest {
            Some(file) => file.write_all(&data)?,
            None => ensure!(data.is_empty(), "the server sent data before naming a file"),
        }
        Ok(())
    }
}

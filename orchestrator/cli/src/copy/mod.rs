//! `berth cp`: copies a file or folder into or out of a sandbox, to where `cp -r` would put it.
//! Both directions stream a tar archive.

mod download;
mod ignored;
mod staging;
mod unpack;
mod upload;

use std::{
    ffi::OsStr,
    path::{Path, PathBuf},
};

use anyhow::{Result, bail, ensure};

pub use self::{staging::Staging, upload::Source};
use crate::client::Connection;

#[derive(clap::Args)]
pub struct Cp {
    /// A local path, or SESSION:PATH. Ending in /. means a folder's contents
    source: PathBuf,
    /// A local path, or SESSION:PATH. A relative PATH starts at the work folder
    destination: PathBuf,
    #[command(flatten)]
    connection: Connection,
}

impl Cp {
    pub async fn run(self) -> Result<()> {
        let client = self.connection.open()?;
        match (remote(&self.source), remote(&self.destination)) {
            (None, Some((session_id, path))) => {
                let source = Source::new(&self.source)?;
                let is_folder = path.ends_with('/')
                    || names_contents(Path::new(path))
                    || download::is_folder(&client, session_id, path).await?;
                let (folder, name) = match path.rsplit_once('/') {
                    _ if is_folder => (path, source.name()),
                    Some((folder, name)) => (&path[..=folder.len()], OsStr::new(name)),
                    None => (".", OsStr::new(path)),
                };
                let (report, _) = source.upload(&client, session_id, folder, name).await?;
                report.failure().map_or(Ok(()), |failure| bail!(failure))
            }
            (Some((session_id, path)), None) => {
                let mut target = self.destination;
                ensure!(!target.as_os_str().is_empty(), "the destination is empty; . means here");
                if (target.is_dir() || target.to_string_lossy().ends_with('/'))
                    && !names_contents(Path::new(path))
                {
                    target.extend(Path::new(path).file_name());
                }
                download::download(&client, session_id, path, target).await
            }
            _ => bail!(
                "write exactly one of the two paths as SESSION:PATH; \
                 begin a local name that has a colon with ./"
            ),
        }
    }
}

/// The session and path of `SESSION:PATH`.
fn remote(argument: &Path) -> Option<(&str, &str)> {
    let (session_id, path) = argument.to_str()?.split_once(':')?;
    (!session_id.contains(['/', '.']))
        .then_some((session_id, if path.is_empty() { "." } else { path }))
}

/// Whether a path means a folder's contents, as `.` and `data/.` do.
fn names_contents(path: &Path) -> bool {
    path.file_name().is_none() || path.to_string_lossy().trim_end_matches('/').ends_with("/.")
}

//! `berth backup`: copies the database to one new file, while servers keep using it. The file is
//! complete or absent, and never replaces another.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, bail};
use tokio::signal::unix::{SignalKind, signal};

use super::database::DatabaseArgs;
use crate::ids;
use crate::store::backup::Source;

#[derive(Clone, Debug, clap::Args)]
pub struct Args {
    /// The file to write, which must not exist
    file: PathBuf,
    #[command(flatten)]
    database: DatabaseArgs,
}

pub async fn run(Args { file, database }: Args) -> anyhow::Result<()> {
    let (source, file) = (Source::new(&database.database)?, std::path::absolute(file)?);
    let (mut interrupt, mut terminate) =
        (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let written = tokio::select! {
        written = write(&source, &file) => written,
        _ = interrupt.recv() => Err(anyhow!("interrupted")),
        _ = terminate.recv() => Err(anyhow!("interrupted")),
    };
    written
        .with_context(|| format!("cannot back up {} to {}", source.describe(), file.display()))?;

    let key_file = source.sqlite_path().map(|path| path.with_added_extension("vault-key"));
    let key = match key_file.filter(|file| file.exists()) {
        Some(file) => format!("{} (or your --vault-key)", file.display()),
        None => "your --vault-key".into(),
    };
    eprintln!(
        "Backed up {} to {}.
A restore also needs two things that are not in that file:
  - the vault key, without which no secret opens: {key}. Keep it apart from the backup.
  - the sessions' files: copy the sandbox service's snapshot store now, after the database.",
        source.describe(),
        file.display()
    );
    Ok(())
}

/// Writes to a temporary name, and gives the file its own only once it is complete and on disk.
async fn write(source: &Source, file: &Path) -> anyhow::Result<()> {
    check_absent(file)?;
    let temporary =
        TemporaryFile(file.with_added_extension(format!("{}.partial", ids::generate())));
    let written = File::options().write(true).create_new(true).mode(0o600).open(&temporary.0)?;
    source.copy_to(&temporary.0).await?;
    written.sync_all()?;
    // Unlike a rename, a link never replaces a file. Some file systems have no links.
    if fs::hard_link(&temporary.0, file).is_err() {
        check_absent(file)?;
        fs::rename(&temporary.0, file)?;
    }
    drop(temporary);
    File::open(file.parent().unwrap_or(file))?.sync_all()?;
    Ok(())
}

fn check_absent(file: &Path) -> anyhow::Result<()> {
    match fs::symlink_metadata(file) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        Err(error) => Err(error.into()),
        Ok(_) => bail!("it exists, and a backup replaces nothing; name a new file"),
    }
}

/// A file that is removed when this is dropped.
struct TemporaryFile(PathBuf);

impl Drop for TemporaryFile {
    fn drop(&mut self) {
        drop(fs::remove_file(&self.0));
    }
}

//! Unpacks an archive from a sandbox, which cannot be trusted.
//!
//! The archive is unpacked into a new staging folder, and moved into place only when it is
//! complete. So a broken download replaces nothing, nothing is written through a link, and no link
//! points outside the copy.

use std::{
    fs::{self, Permissions},
    io::{self, Read},
    os::unix::fs::PermissionsExt,
    path::{Component, Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use berth_archive::MustNotEnd;

use super::staging::Staging;

/// Makes the archive's top entry `target`, merging folders. Returns the links that it left out.
pub fn unpack(archive: impl Read, target: &Path) -> Result<Vec<PathBuf>> {
    let mut target = std::path::absolute(target)?.components().collect::<PathBuf>();
    let staging_parent = if target.is_dir() {
        target = target.canonicalize()?;
        &target
    } else {
        target.parent().unwrap_or(&target)
    };
    fs::create_dir_all(staging_parent)?;
    let staging = Staging::new(&staging_parent.canonicalize()?)?;
    let staging_path = staging.path();
    let unpacked = staging_path.join("unpacked");
    fs::create_dir(&unpacked)?;
    let top = extract(archive, &unpacked)?;

    // The copy gets a name that cannot be guessed, so that a link cannot leave it and come back in.
    let copy = staging_path.join(staging_path.file_name().unwrap_or_default());
    fs::rename(top, &copy)?;
    ensure!(!copy.is_symlink(), "the source is a link; copy what it points to");
    let mut skipped = Vec::new();
    remove_escaping_links(&copy, &copy, &mut skipped)?;
    let mut failures = Vec::new();
    let is_one_move = !copy.is_dir() || !target.is_dir();
    merge(&copy, &target, &mut failures)?;
    match &failures[..] {
        [] => Ok(skipped),
        [only] if is_one_move => bail!("{only}"),
        [only] => bail!("{only}; everything else was copied"),
        [first, others @ ..] => {
            bail!("{first}; {} more could not be written; everything else was copied", others.len())
        }
    }
}

/// Returns where the top entry is.
fn extract(archive: impl Read, folder: &Path) -> Result<PathBuf> {
    let mut archive = tar::Archive::new(MustNotEnd(archive));
    let mut top = None;
    for entry in archive.entries()? {
        let mut entry = entry?;
        let name = entry.path()?.into_owned();
        let plain = |part| matches!(part, Component::Normal(_) | Component::CurDir);
        let path = folder.join(&name).components().collect::<PathBuf>();
        ensure!(
            name.components().all(plain) && path.starts_with(top.get_or_insert(path.clone())),
            "the archive has an entry outside its folder: {}",
            name.display()
        );
        entry.set_mask(0o022);
        entry.unpack_in(folder)?;
        // A read-only folder could be neither filled nor moved.
        let metadata = path.symlink_metadata()?;
        if metadata.is_dir() {
            fs::set_permissions(
                path,
                Permissions::from_mode(metadata.permissions().mode() | 0o700),
            )?;
        }
    }
    // The server may still report a failure after the last entry.
    io::copy(&mut archive.into_inner().0, &mut io::sink())?;
    top.context("the archive is empty")
}

fn remove_escaping_links(copy: &Path, path: &Path, removed: &mut Vec<PathBuf>) -> Result<()> {
    if path.is_symlink() {
        if !path.canonicalize().is_ok_and(|end| end.starts_with(copy)) {
            fs::remove_file(path)?;
            removed.push(path.strip_prefix(copy)?.into());
        }
    } else if path.is_dir() {
        for child in fs::read_dir(path)? {
            remove_escaping_links(copy, &child?.path(), removed)?;
        }
    }
    Ok(())
}

/// Moves `from` over `to`. A path that cannot be written is added to `failures`, and the rest are
/// still moved.
fn merge(from: &Path, to: &Path, failures: &mut Vec<String>) -> Result<()> {
    let is_folder = |path: &Path| path.symlink_metadata().map(|metadata| metadata.is_dir());
    let shown = to.display();
    match (is_folder(from)?, is_folder(to)) {
        (true, Ok(true)) => {
            for child in fs::read_dir(from)? {
                let child = child?;
                merge(&child.path(), &to.join(child.file_name()), failures)?;
            }
        }
        (true, Ok(false)) => failures.push(format!("{shown} is in the way of a folder; move it")),
        (false, Ok(true)) => {
            failures.push(format!("the folder {shown} is in the way of a file; move it"))
        }
        _ => {
            if let Err(error) = fs::rename(from, to) {
                failures.push(format!("cannot write {shown}: {error}"));
            }
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests;

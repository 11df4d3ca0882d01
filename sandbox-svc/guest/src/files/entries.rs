//! Describes, lists, moves and removes directory entries. Symlinks are not followed.

use std::collections::BinaryHeap;
use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::{MetadataExt, fchown, symlink};
use std::path::Path;

use berth_tree::VOLUMES;
use berth_wire::message::{Cause, Fault, FileInfo, FileKind, List, Move, Remove};
use walkdir::WalkDir;

use super::At;

pub fn stat(path: &Path) -> Result<FileInfo, Fault> {
    let metadata = path.symlink_metadata().at(path)?;
    let kind = match metadata.file_type() {
        kind if kind.is_file() => FileKind::File,
        kind if kind.is_dir() => FileKind::Directory,
        kind if kind.is_symlink() => FileKind::Symlink,
        _ => FileKind::Other,
    };
    Ok(FileInfo {
        path: path.to_string_lossy().into(),
        kind: kind.into(),
        size: metadata.len(),
        mode: metadata.mode() & 0o7777,
        modified_seconds: metadata.mtime(),
        modified_nanos: metadata.mtime_nsec() as u32,
        link_target: path.read_link().unwrap_or_default().to_string_lossy().into(),
    })
}

pub fn list(request: &List) -> Result<Vec<FileInfo>, Fault> {
    // Only one page of names is held, however large the folder.
    let mut first = BinaryHeap::new();
    for entry in fs::read_dir(&request.path).at(&request.path)? {
        let name = entry.at(&request.path)?.file_name();
        let text = name.to_string_lossy().into_owned();
        if text > request.page.after {
            first.push((text, name));
        }
        if first.len() > request.page.size as usize {
            first.pop();
        }
    }
    let folder = Path::new(&request.path);
    let described = first.into_sorted_vec().into_iter().map(|(_, name)| stat(&folder.join(name)));
    described.filter(|info| !matches!(info, Err(gone) if gone.cause() == Cause::NotFound)).collect()
}

pub fn rename(request: &Move) -> Result<(), Fault> {
    let from = Path::new(&request.from);
    let to = Path::new(&request.to);
    refuse_mount(from, "source")?;
    from.symlink_metadata().at(from)?;
    if !request.overwrite && to.symlink_metadata().is_ok() {
        let problem = format!("{} exists; set overwrite to replace it", request.to);
        return Err(Fault::new(Cause::Exists, problem));
    }
    fs::create_dir_all(to.parent().unwrap_or(to)).at(to)?;
    match fs::rename(from, to) {
        // The workspace, the home and /tmp are separate mounts.
        Err(error) if error.kind() == ErrorKind::CrossesDevices => {
            let draft = to.with_added_extension("berth-part");
            draft
                .symlink_metadata()
                .map_or(Ok(()), |_| Err(ErrorKind::AlreadyExists.into()))
                .at(&draft)?;
            let moved = copy_tree(from, &draft).and_then(|()| fs::rename(&draft, to));
            moved.inspect_err(|_| drop(remove_tree(&draft))).at(to)?;
            remove_tree(from).at(from)
        }
        renamed => renamed.at(to),
    }
}

pub fn remove(request: &Remove) -> Result<(), Fault> {
    let path = Path::new(&request.path);
    refuse_mount(path, "path")?;
    if request.recursive || !path.symlink_metadata().at(path)?.is_dir() {
        return remove_tree(path).at(path);
    }
    match fs::remove_dir(path) {
        Err(error) if error.kind() == ErrorKind::DirectoryNotEmpty => {
            let problem = format!("{} is not empty; set recursive to remove it all", request.path);
            Err(Fault::new(Cause::Unready, problem))
        }
        removed => removed.at(path),
    }
}

/// Refuses the work folder, the volumes and their ancestors. A mount cannot be removed, and trying
/// would empty it before failing.
fn refuse_mount(path: &Path, field: &str) -> Result<(), Fault> {
    let real = if path.is_symlink() { None } else { path.canonicalize().ok() };
    let mut kept = VOLUMES.into_iter().map(Path::new).chain([crate::container::workdir()]);
    if real.is_some_and(|real| kept.any(|folder| folder.starts_with(&real))) {
        let problem = format!("{} cannot be moved or removed; name what is in it", path.display());
        return Err(Fault::invalid(field, problem));
    }
    Ok(())
}

fn remove_tree(path: &Path) -> io::Result<()> {
    if path.symlink_metadata()?.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) }
}

fn copy_tree(from: &Path, to: &Path) -> io::Result<()> {
    // Contents come first, so that a folder gets its mode and time after it is filled.
    for entry in WalkDir::new(from).follow_root_links(false).contents_first(true) {
        let entry = entry?;
        let copy: std::path::PathBuf =
            to.iter().chain(entry.path().iter().skip(from.iter().count())).collect();
        fs::create_dir_all(copy.parent().unwrap_or(to))?;
        let metadata = entry.metadata()?;
        if metadata.is_symlink() {
            symlink(entry.path().read_link()?, &copy)?;
            continue;
        } else if metadata.is_dir() {
            fs::create_dir_all(&copy)?;
        } else if metadata.is_file() {
            let mut original = super::open(entry.path(), fs::OpenOptions::new().read(true))?;
            io::copy(&mut original, &mut fs::File::create_new(&copy)?)?;
        } else {
            let special = entry.path().display();
            return Err(io::Error::other(format!("{special} cannot be copied to another mount")));
        }
        let copy = fs::File::open(copy)?;
        let _ = fchown(&copy, Some(metadata.uid()), Some(metadata.gid()));
        copy.set_modified(metadata.modified()?)?;
        copy.set_permissions(metadata.permissions())?;
    }
    Ok(())
}

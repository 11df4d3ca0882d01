//! Moves downloaded files into the output folder. Their names and links cannot be trusted.
//!
//! Nothing is written through a link, outside the folder or into `.git`, and no link points out of
//! the folder. A local file is replaced only if the session has had that same content.

use std::{
    ffi::OsStr,
    fs::{self, File, Metadata, Permissions},
    io::{self, BufRead, BufReader, ErrorKind},
    os::unix::{
        ffi::OsStrExt,
        fs::{PermissionsExt, symlink},
    },
    path::{Component, Path, PathBuf},
};

use anyhow::{Result, ensure};
use berth_api::sandbox::v1::{ChangeKind, FileChange};
use sha2::{Digest, Sha256};

/// Holds the agent's version of each file that could not go in its place.
const CONFLICTS: &str = "berth-conflicts";

pub struct Placed {
    /// In the workspace.
    pub path: String,
    pub kind: ChangeKind,
    pub place: Place,
}

pub enum Place {
    Written(PathBuf),
    /// The file at `local` was kept.
    Conflict {
        local: PathBuf,
        saved: PathBuf,
    },
    /// A deletion, which is never applied.
    Nowhere,
    Refused(String),
}

/// Each change comes with the file that holds its data. `top` is removed from the paths below it.
pub fn all<'a>(
    folder: &Path,
    top: Option<&Path>,
    changes: impl Iterator<Item = (&'a FileChange, PathBuf)>,
) -> Vec<Placed> {
    let refused = |error: anyhow::Error| Place::Refused(format!("{error:#}"));
    let mut placed = Vec::new();
    let mut conflicts = Vec::new();
    for (change, staged) in changes {
        let name = local_name(change, top);
        let mut place = Place::Nowhere;
        if change.kind() != ChangeKind::Deleted {
            match prepare(change, name, &staged).and_then(|()| put(folder, name, change, &staged)) {
                Ok(true) => place = Place::Written(folder.join(name)),
                Ok(false) => conflicts.push((placed.len(), name, change, staged)),
                Err(error) => place = refused(error),
            }
        }
        placed.push(Placed { path: change.path.clone(), kind: change.kind(), place });
    }

    // Chosen last, since the turn's own files may have taken a name.
    let mut aside = PathBuf::from(CONFLICTS);
    for number in 2.. {
        if folder.join(&aside).symlink_metadata().is_err() {
            break;
        }
        aside = format!("{CONFLICTS}-{number}").into();
    }
    for (index, name, change, staged) in conflicts {
        let saved = aside.join(name);
        placed[index].place = match put(folder, &saved, change, &staged) {
            Ok(true) => Place::Conflict { local: folder.join(name), saved: folder.join(saved) },
            Ok(false) => Place::Refused("another file has the same local name".into()),
            Err(error) => refused(error),
        };
    }
    placed
}

fn local_name<'a>(change: &'a FileChange, top: Option<&Path>) -> &'a Path {
    let path = match &change.exact_path[..] {
        [] => Path::new(&change.path),
        exact => Path::new(OsStr::from_bytes(exact)),
    };
    match top.map(|top| path.strip_prefix(top)) {
        Some(Ok(inside)) if inside != Path::new("") => inside,
        _ => path,
    }
}

/// Checks the name, and turns the staged target of a link into that link.
fn prepare(change: &FileChange, name: &Path, staged: &Path) -> Result<()> {
    let is_plain = |part: Component| matches!(part, Component::Normal(name) if !is_git(name));
    ensure!(name.file_name().is_some() && name.components().all(is_plain), "its name is not safe");
    if change.link {
        let target = fs::read(staged)?;
        let target = Path::new(OsStr::from_bytes(&target));
        // A `..` after a name could follow another link, so only leading ones are allowed.
        let mut parts = target.components().filter(|part| *part != Component::CurDir).peekable();
        for _ in 1..name.iter().count() {
            parts.next_if_eq(&Component::ParentDir);
        }
        ensure!(
            parts.all(is_plain),
            "it links to {}, outside the folder's files",
            target.display()
        );
        fs::remove_file(staged)?;
        symlink(target, staged)?;
    }
    Ok(())
}

/// Some file systems ignore case, and the invisible characters in a name.
fn is_git(name: &OsStr) -> bool {
    let is_invisible = |character: char| matches!(character, '\u{200c}'..='\u{200f}' | '\u{202a}'..='\u{202e}' | '\u{206a}'..='\u{206f}' | '\u{feff}');
    name.to_string_lossy().replace(is_invisible, "").eq_ignore_ascii_case(".git")
}

/// Returns false if something of the user's is in the way.
fn put(folder: &Path, name: &Path, change: &FileChange, staged: &Path) -> Result<bool> {
    let mut parent = folder.to_owned();
    for part in name.parent().into_iter().flatten() {
        parent.push(part);
        match metadata(&parent)? {
            None => fs::create_dir(&parent)?,
            Some(found) if found.is_dir() => {}
            Some(_) => return Ok(false),
        }
    }
    let target = folder.join(name);
    if let Some(local) = metadata(&target)? {
        let Ok(Some(found)) = digest(&target) else { return Ok(false) };
        if !change.earlier_digests.contains(&found) && digest(staged)? != Some(found) {
            return Ok(false);
        }
        if local.is_file() && !change.link {
            fs::set_permissions(staged, permissions(&local, change.executable))?;
        }
    }
    fs::rename(staged, target)?;
    Ok(true)
}

/// A replaced file keeps its permissions, apart from a change in whether it is executable.
fn permissions(local: &Metadata, is_executable: bool) -> Permissions {
    let mode = local.permissions().mode() & 0o777;
    Permissions::from_mode(match (mode & 0o100 != 0, is_executable) {
        (false, true) => mode | ((mode & 0o444) >> 2),
        (true, false) => mode & !0o111,
        _ => mode,
    })
}

fn metadata(path: &Path) -> io::Result<Option<Metadata>> {
    match path.symlink_metadata() {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        found => found.map(Some),
    }
}

/// As the API reports it. `None` for anything but a file or a link.
pub(super) fn digest(path: &Path) -> io::Result<Option<String>> {
    let metadata = path.symlink_metadata()?;
    if metadata.is_symlink() {
        let hash = Sha256::digest(path.read_link()?.as_os_str().as_bytes());
        return Ok(Some(format!("link:{}", hex::encode(hash))));
    }
    if !metadata.is_file() {
        return Ok(None);
    }
    let mut file = BufReader::with_capacity(1 << 16, File::open(path)?);
    let mut hasher = Sha256::new();
    loop {
        let bytes = file.fill_buf()?;
        let length = bytes.len();
        if length == 0 {
            return Ok(Some(hex::encode(hasher.finalize())));
        }
        hasher.update(bytes);
        file.consume(length);
    }
}

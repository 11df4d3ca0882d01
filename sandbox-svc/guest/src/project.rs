//! Reads the files that apply to a folder and all below it, such as `AGENTS.md`.
//!
//! This runs after each of an agent's calls, so it never walks the tree. What cannot be read is
//! treated as absent.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use berth_wire::message::{
    Fault, MAX_PROJECT_FILE_BYTES, MAX_PROJECT_FILES, ProjectFile, ProjectSearch,
};

use crate::blocking::as_user;
use crate::container::workdir;
use crate::{Guest, files};

/// What is in these is not the project's own.
const FOREIGN_FOLDERS: [&str; 3] = [".git", "node_modules", "site-packages"];
const MAX_TOP_ENTRIES: usize = 256;

pub async fn read(guest: &Guest, search: ProjectSearch) -> Result<Vec<ProjectFile>, Fault> {
    let shell_folder = shell_folder(&guest.interpreters.saved_state(&search.shell));
    as_user(move || Ok(find(&search, shell_folder.as_deref()))).await
}

fn find(search: &ProjectSearch, shell_folder: Option<&Path>) -> Vec<ProjectFile> {
    let workspace = workdir();
    let pick = |folder: &Path| search.names.iter().find_map(|name| read_start(&folder.join(name)));
    let top = pick(workspace);

    let bases = [Some(workspace), shell_folder.filter(|folder| *folder != workspace)];
    let named =
        search.paths.iter().flat_map(|path| bases.iter().flatten().map(move |it| it.join(path)));
    let reached = named.chain(shell_folder.map(Path::to_owned)).flat_map(|it| folders_above(&it));
    // A workspace that is not a project itself holds projects: uploaded, cloned or unpacked.
    let is_project = top.is_some() || workspace.join(".git").exists();
    let projects = if is_project { Vec::new() } else { subfolders(workspace) };

    let mut seen = HashSet::new();
    let folders = reached.chain(projects).filter(|folder| seen.insert(folder.clone()));
    top.into_iter().chain(folders.filter_map(|it| pick(&it))).take(MAX_PROJECT_FILES).collect()
}

/// The folders from just below the workspace down to `path`.
fn folders_above(path: &Path) -> Vec<PathBuf> {
    // Most paths name nothing, and this finds that out in one system call.
    let real = if path.exists() { path.canonicalize().unwrap_or_default() } else { PathBuf::new() };
    let Ok(relative) = real.strip_prefix(workdir()) else { return Vec::new() };
    let own = relative.iter().take_while(|name| !FOREIGN_FOLDERS.iter().any(|it| it == name));
    let descend = |folder: &mut PathBuf, name| {
        folder.push(name);
        Some(folder.clone())
    };
    own.scan(PathBuf::from(workdir()), descend).collect()
}

fn subfolders(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten().take(MAX_TOP_ENTRIES);
    let visible = entries.filter(|entry| {
        entry.file_type().is_ok_and(|kind| kind.is_dir())
            && !entry.file_name().as_encoded_bytes().starts_with(b".")
    });
    let mut folders = Vec::from_iter(visible.flat_map(|entry| folders_above(&entry.path())));
    folders.sort();
    folders
}

fn read_start(path: &Path) -> Option<ProjectFile> {
    let file = files::open(path, File::options().read(true)).ok()?;
    // A link may lead to another document of the project's, but not to something like `.env`.
    let real = path.canonicalize().ok()?;
    let is_alike = real.starts_with(workdir()) && real.extension() == path.extension();
    if !is_alike {
        return None;
    }
    let mut data = Vec::new();
    file.take(MAX_PROJECT_FILE_BYTES as u64 + 1).read_to_end(&mut data).ok()?;
    let truncated = data.len() > MAX_PROJECT_FILE_BYTES;
    data.truncate(MAX_PROJECT_FILE_BYTES);
    let path = path.to_string_lossy().into();
    (!data.is_empty()).then(|| ProjectFile { path, data: data.into(), truncated })
}

/// Finds `PWD` in the output of `export -p`. A name that the shell had to escape matches no folder.
fn shell_folder(state: &[u8]) -> Option<PathBuf> {
    let state = String::from_utf8_lossy(state);
    let quoted = state.lines().find_map(|line| {
        line.strip_prefix("declare -x PWD=").or_else(|| line.strip_prefix("export PWD="))
    })?;
    Some(quoted.trim_matches(['"', '\'']).into())
}

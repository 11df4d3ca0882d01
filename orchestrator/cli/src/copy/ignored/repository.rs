//! Asks git for what only it knows about a repository: the tracked files and the configuration.

use std::{
    collections::BTreeSet,
    ffi::OsStr,
    io,
    ops::Bound,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use ignore::gitignore::{Gitignore, gitconfig_excludes_path};

use super::rules;

pub struct Repository {
    pub top: PathBuf,
    /// The user's global file, and `info/exclude`.
    pub excludes: Gitignore,
    pub ignores_case: bool,
    tracked: BTreeSet<PathBuf>,
}

impl Repository {
    pub fn is_top(folder: &Path) -> bool {
        folder.join(".git").exists()
    }

    pub fn open(top: &Path, notes: &mut Vec<String>) -> io::Result<Self> {
        let path = |bytes: &[u8]| top.join(OsStr::from_bytes(bytes));
        let ask_path = |arguments| Some(path(git(top, arguments)?.trim_ascii_end()));
        let index = git(top, &["ls-files", "-z"]).unwrap_or_else(|| {
            notes.push(format!(
                "`git ls-files` fails in {}, so the ignore rules apply to tracked files too",
                top.display()
            ));
            Vec::new()
        });
        let tracked = index.split(|byte| *byte == 0).map(path).collect();
        let ignores_case = git(top, &["config", "--bool", "core.ignoreCase"])
            .is_some_and(|answer| answer.starts_with(b"true"));
        let global =
            ask_path(&["config", "--path", "core.excludesFile"]).or_else(gitconfig_excludes_path);
        let own = ask_path(&["rev-parse", "--git-path", "info/exclude"])
            .unwrap_or_else(|| top.join(".git/info/exclude"));
        let files = Vec::from_iter(global.into_iter().chain([own]));
        let excludes = rules::read(top, &files, ignores_case, notes)?;
        Ok(Self { top: top.into(), excludes, ignores_case, tracked })
    }

    /// Whether the path, or anything below it, is tracked.
    pub fn tracks(&self, path: &Path) -> bool {
        let mut from_path =
            self.tracked.range::<Path, _>((Bound::Included(path), Bound::Unbounded));
        from_path.next().is_some_and(|next| next.starts_with(path))
    }
}

/// The output of a command that succeeds.
fn git(top: &Path, arguments: &[&str]) -> Option<Vec<u8>> {
    let mut git = Command::new("git");
    // A repository's configuration can name a program for git to run when it reads the index.
    git.args(["-c", "core.fsmonitor="]).args(arguments).current_dir(top).stdin(Stdio::null());
    // In a hook, these name the hook's repository.
    for name in ["GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR"] {
        git.env_remove(name);
    }
    let output = git.output().ok()?;
    output.status.success().then_some(output.stdout)
}

//! Applies ignore files during a walk, whether or not the folder is in a repository.
//!
//! The `ignore` crate's own walker does not fit: it would wait for ever on a `.gitignore` that is a
//! pipe, and when it needs no repository it lets outer rules into an inner one.

use std::fs::OpenOptions;
use std::io::Read;
use std::path::{Path, PathBuf};

use berth_text::TextFile;
use ignore::gitignore::{Gitignore, GitignoreBuilder};

use crate::files::content;

/// A later one overrides an earlier one.
const FILES: [&str; 3] = [".git/info/exclude", ".gitignore", ".ignore"];
const MAX_FILE_BYTES: u64 = 1 << 20;
/// A name that only a rule for everything matches.
const ANY_NAME: &str = "\0";

pub struct IgnoreRules {
    /// Where the walk starts, with symlinks resolved.
    root: PathBuf,
    /// From `/` down to the folder that the walk is in.
    folders: Vec<Folder>,
}

struct Folder {
    rules: Gitignore,
    is_repository: bool,
}

impl IgnoreRules {
    /// `None` if `root` is ignored itself, or all that is in it is. The caller named it, so it is
    /// searched whole.
    pub fn below(root: &Path) -> Option<Self> {
        let root = root.canonicalize().ok()?;
        let mut rules = Self { root: root.clone(), folders: Vec::new() };
        let mut is_ignored = false;
        let mut is_project = false;
        for path in Vec::from_iter(root.ancestors()).into_iter().rev() {
            let folder = Folder::load(path);
            is_project = folder.is_repository || path == crate::container::workdir();
            is_ignored = !is_project && (is_ignored || rules.match_path(path, true));
            rules.folders.push(folder);
        }
        // A project may ignore everything and then list its exceptions.
        is_ignored |= !is_project && rules.match_path(&root.join(ANY_NAME), true);
        (!is_ignored).then_some(rules)
    }

    /// Whether the walk's next entry is ignored. If it is a folder that is not, its rules are added.
    pub fn ignore(&mut self, relative: &Path, depth: usize, is_folder: bool) -> bool {
        self.folders.truncate(self.root.iter().count() + depth - 1);
        let path = self.root.join(relative);
        let is_ignored = self.match_path(&path, is_folder);
        if is_folder && !is_ignored {
            self.folders.push(Folder::load(&path));
        }
        is_ignored
    }

    /// The innermost folder that has a rule for the path decides.
    fn match_path(&self, path: &Path, is_folder: bool) -> bool {
        for folder in self.folders.iter().rev() {
            let verdict = folder.rules.matched(path, is_folder);
            if !verdict.is_none() || folder.is_repository {
                return verdict.is_ignore();
            }
        }
        false
    }
}

impl Folder {
    /// Like git, this goes on without a file or a line that it cannot read.
    fn load(path: &Path) -> Self {
        let mut builder = GitignoreBuilder::new(path);
        for name in FILES {
            let mut bytes = Vec::new();
            let _ = content::open(&path.join(name), OpenOptions::new().read(true))
                .and_then(|file| file.take(MAX_FILE_BYTES).read_to_end(&mut bytes));
            for line in TextFile::decode(&bytes).shown().lines() {
                let _ = builder.add_line(None, line);
            }
        }
        let rules = builder.build().unwrap_or_else(|_| Gitignore::empty());
        Self { rules, is_repository: path.join(".git").exists() }
    }
}

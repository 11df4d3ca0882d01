//! Decides what `--file` leaves out of a folder: what git ignores.
//!
//! In a repository, the rules are each `.gitignore` from its top down, `info/exclude` and the user's
//! global file, and a tracked file is never ignored. Outside one, as in a source archive, they are the
//! `.gitignore` files in the folder itself. A nested repository has only its own rules.

mod repository;
mod rules;

use std::{
    io,
    path::{Path, PathBuf},
    rc::Rc,
};

use ignore::{Match, gitignore::Gitignore};

use self::repository::Repository;

const MAX_NAMED: usize = 10;

pub struct Ignored {
    root: PathBuf,
    /// The ancestors of the most recent path, outermost first.
    folders: Vec<Folder>,
    left_out: usize,
    named: Vec<String>,
    notes: Vec<String>,
}

struct Folder {
    path: PathBuf,
    repository: Option<Rc<Repository>>,
    rules: Gitignore,
    /// Whether the folder is ignored, and was entered only for the tracked files in it.
    is_ignored: bool,
}

impl Ignored {
    /// `root` is a canonical path.
    pub fn below(root: &Path) -> io::Result<Self> {
        let mut ignored = Self {
            root: root.into(),
            folders: Vec::new(),
            left_out: 0,
            named: Vec::new(),
            notes: Vec::new(),
        };
        let above_top = root.ancestors().position(Repository::is_top).unwrap_or(0);
        let mut ancestors = Vec::from_iter(root.ancestors().take(above_top + 1));
        while let Some(folder) = ancestors.pop() {
            if ignored.matches(folder, true) {
                // The user named an ignored folder explicitly, so the rules above it do not apply.
                ignored.folders.clear();
                ignored.enter(root, false)?;
                break;
            }
            ignored.enter(folder, false)?;
        }
        Ok(ignored)
    }

    /// Whether to send a path. Paths must come depth first, and none from a folder that was left
    /// out.
    pub fn should_send(&mut self, path: &Path, is_folder: bool) -> io::Result<bool> {
        let name = path.strip_prefix(&self.root).unwrap_or(path);
        if name.iter().any(|part| part == ".git") {
            return Ok(true);
        }
        while self.folders.pop_if(|folder| !path.starts_with(&folder.path)).is_some() {}
        let is_ignored = self.matches(path, is_folder);
        if is_ignored && !self.repository().is_some_and(|repository| repository.tracks(path)) {
            self.left_out += 1;
            if self.named.len() < MAX_NAMED {
                self.named.push(format!("{}{}", name.display(), if is_folder { "/" } else { "" }));
            }
            return Ok(false);
        }
        if is_folder {
            self.enter(path, is_ignored)?;
        }
        Ok(true)
    }

    /// What to tell the user.
    pub fn notes(mut self) -> Vec<String> {
        if self.left_out > 0 {
            let more = match self.left_out - self.named.len() {
                0 => String::new(),
                more => format!(" and {more} more"),
            };
            self.notes.push(format!(
                "left out of {} what git ignores: {}{more}; --no-ignore sends it all",
                self.root.display(),
                self.named.join(", ")
            ));
        }
        self.notes
    }

    fn enter(&mut self, path: &Path, mut is_ignored: bool) -> io::Result<()> {
        let mut repository = self.repository().cloned();
        if Repository::is_top(path) {
            repository = Some(Rc::new(Repository::open(path, &mut self.notes)?));
            is_ignored = false;
        }
        let ignores_case = repository.as_ref().is_some_and(|it| it.ignores_case);
        let rules = rules::read(path, &[path.join(".gitignore")], ignores_case, &mut self.notes)?;
        self.folders.push(Folder { path: path.into(), repository, rules, is_ignored });
        Ok(())
    }

    fn repository(&self) -> Option<&Rc<Repository>> {
        self.folders.last()?.repository.as_ref()
    }

    /// Whether the rules ignore a child of the innermost folder. The nearest rule wins.
    fn matches(&self, path: &Path, is_folder: bool) -> bool {
        if self.folders.last().is_some_and(|parent| parent.is_ignored) {
            return true;
        }
        let repository = self.repository();
        let applies =
            |folder: &&Folder| repository.is_none_or(|it| folder.path.starts_with(&it.top));
        let nested = self.folders.iter().rev().take_while(applies).map(|folder| &folder.rules);
        let mut verdicts = nested
            .chain(repository.map(|repository| &repository.excludes))
            .map(|rules| rules.matched(path, is_folder));
        matches!(verdicts.find(|verdict| !verdict.is_none()), Some(Match::Ignore(_)))
    }
}

#[cfg(test)]
mod tests;

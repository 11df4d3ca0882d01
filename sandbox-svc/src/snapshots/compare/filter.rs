//! Decides which changes are not part of the work: tools' own files, and what git ignores.

use std::collections::{BTreeSet, HashMap};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;

use berth_api::sandbox::v1::LeftOutReason;
use berth_shared::text::escape_braces;
use ignore::gitignore::{Gitignore, GitignoreBuilder};

use super::content::{length, mode};
use super::patch::Mode;
use super::plan::Change;
use super::tree::{Earlier, Tree, folders_of};
use crate::snapshots::format::Item;

const TOOL_FOLDERS: [&str; 11] = [
    ".hg",
    ".hypothesis",
    ".ipynb_checkpoints",
    ".mypy_cache",
    ".nox",
    ".pytest_cache",
    ".ruff_cache",
    ".svn",
    ".tox",
    "__pycache__",
    "node_modules",
];
/// These mark a virtual environment, and a cache such as Cargo's `target`.
const MARKERS: [&str; 2] = ["pyvenv.cfg", "CACHEDIR.TAG"];
/// Ignore files beyond this total are not applied, so their files are sent.
const MAX_RULES_BYTES: u64 = 1 << 20;

pub struct IgnoreFile {
    /// The folder that its patterns are relative to.
    pub scope: Vec<u8>,
    pub text: Vec<u8>,
}

pub struct Filter<'a> {
    /// The caller asked for this folder, so it is never excluded itself.
    pub folder: &'a [u8],
    pub before: &'a Earlier,
    pub now: &'a Tree,
    rules: HashMap<Vec<u8>, Gitignore>,
    /// If there are any, they replace the usual ways to recognise tools' files.
    tool_names: &'a [String],
}

/// The ignore files that may apply to `changes`, each with its scope. Within a scope, later ones win.
pub fn ignore_files(now: &Tree, changes: &[Change]) -> Vec<(Vec<u8>, Arc<Item>)> {
    let mut scopes = BTreeSet::new();
    for change in changes.iter().filter(|change| change.original.is_none()) {
        scopes.extend(folders_of(&change.path).take_while(|folder| !has_tool_name(folder)));
    }
    let mut budget = MAX_RULES_BYTES;
    let mut found = Vec::new();
    for scope in scopes {
        for name in [".git/info/exclude", ".gitignore"] {
            if let Some(item) = now.files.get(&[scope, name.as_bytes()].concat())
                && mode(item) != Mode::Link
                && let Some(left) = budget.checked_sub(length(item))
            {
                budget = left;
                found.push((scope.to_vec(), item.clone()));
            }
        }
    }
    found
}

/// `.git` may also be a file, and some file systems ignore its case.
fn has_tool_name(path: &[u8]) -> bool {
    let name = last_name(path);
    let is_listed = TOOL_FOLDERS.iter().any(|listed| listed.as_bytes() == name);
    name.eq_ignore_ascii_case(b".git")
        || (path.ends_with(b"/") && (is_listed || name.ends_with(b".egg-info")))
}

fn last_name(path: &[u8]) -> &[u8] {
    let path = path.strip_suffix(b"/").unwrap_or(path);
    path.rsplit(|byte| *byte == b'/').next().unwrap_or_default()
}

impl<'a> Filter<'a> {
    pub fn new(
        folder: &'a [u8],
        before: &'a Earlier,
        now: &'a Tree,
        files: Vec<IgnoreFile>,
        tool_names: &'a [String],
    ) -> Self {
        let mut builders = HashMap::new();
        for IgnoreFile { scope, text } in files {
            let builder = builders.entry(scope).or_insert_with(|| GitignoreBuilder::new("."));
            for line in encoding_rs::UTF_8.decode(&text).0.lines() {
                // Git also skips a pattern that it cannot parse.
                drop(builder.add_line(None, &escape_braces(line)));
            }
        }
        let built = builders.into_iter().map(|(scope, builder)| (scope, builder.build()));
        let rules = built.filter_map(|(scope, rules)| Some((scope, rules.ok()?))).collect();
        Self { folder, before, now, rules, tool_names }
    }

    /// The path or its outermost folder that is excluded, and why. Like a file that git tracks, an
    /// original one is never ignored.
    pub fn excludes<'p>(
        &self,
        path: &'p [u8],
        is_original: bool,
    ) -> Option<(&'p [u8], LeftOutReason)> {
        let steps = folders_of(path).chain([path]).filter(|step| step.len() > self.folder.len());
        for step in steps {
            if self.is_tools_own(step) {
                return Some((step, LeftOutReason::ToolFiles));
            }
            if !is_original && self.is_ignored(step) {
                return Some((step, LeftOutReason::Ignored));
            }
        }
        None
    }

    fn is_tools_own(&self, path: &[u8]) -> bool {
        if self.tool_names.is_empty() {
            return has_tool_name(path) || self.has_marker(path);
        }
        self.tool_names.iter().any(|name| name.as_bytes() == last_name(path))
    }

    fn has_marker(&self, path: &[u8]) -> bool {
        let mut markers = MARKERS.iter().map(|name| [path, name.as_bytes()].concat());
        path.ends_with(b"/")
            && markers
                .any(|it| self.now.files.contains_key(&it) || self.before.files.contains_key(&it))
    }

    /// The nearest rule wins, and a nested repository has only its own.
    fn is_ignored(&self, path: &[u8]) -> bool {
        if self.rules.is_empty() {
            return false;
        }
        let is_folder = path.ends_with(b"/");
        let path = path.strip_suffix(b"/").unwrap_or(path);
        for scope in folders_of(path).rev() {
            if let Some(rules) = self.rules.get(scope) {
                let verdict = rules.matched(OsStr::from_bytes(&path[scope.len()..]), is_folder);
                if !verdict.is_none() {
                    return verdict.is_ignore();
                }
            }
            if self.now.folders.contains(&[scope, b".git/"].concat())
                || self.now.files.contains_key(&[scope, b".git"].concat())
            {
                return false;
            }
        }
        false
    }
}

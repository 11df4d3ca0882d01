//! Visits the files under a folder, in path order. Symlinks below it are not followed.

use std::fs::FileType;
use std::io::ErrorKind;
use std::path::Path;
use std::time::Duration;

use berth_wire::message::Problem;
use walkdir::{DirEntry, WalkDir};

use super::findings::Findings;
use super::ignored::IgnoreRules;

const VIRTUAL_FILE_SYSTEMS: [&str; 3] = ["/proc", "/sys", "/dev"];
/// How long a search that found nothing looks at ignored files, and at how many of them.
const PROBE_TIME: Duration = Duration::from_secs(1);
const MAX_PROBED_ENTRIES: usize = 10_000;

type Visit<'a> = &'a dyn Fn(&Path, FileType, &mut Findings);

/// Calls `visit` for everything but folders, down to `depth`.
pub fn tree(root: &Path, depth: usize, skip_ignored: bool, findings: &mut Findings, visit: Visit) {
    let rules = if skip_ignored { IgnoreRules::below(root) } else { None };
    let ignored = walk(root, depth, rules, findings, visit);
    if findings.is_empty() {
        probe(&ignored, depth, findings, visit);
    }
}

/// Returns the first entries that `rules` left out.
fn walk(
    root: &Path,
    depth: usize,
    mut rules: Option<IgnoreRules>,
    findings: &mut Findings,
    visit: Visit,
) -> Vec<DirEntry> {
    let mut ignored = Vec::new();
    let mut entries = WalkDir::new(root).max_depth(depth).sort_by_file_name().into_iter();
    while !findings.should_stop()
        && let Some(entry) = entries.next()
    {
        let entry = match entry {
            Ok(entry) if entry.depth() == 0 => continue,
            Ok(entry) => entry,
            Err(error) => {
                let kind = error.io_error().map(std::io::Error::kind);
                if !matches!(kind, Some(ErrorKind::NotFound | ErrorKind::NotADirectory)) {
                    findings.note(Problem::Unreadable, error.path().unwrap_or(root));
                }
                continue;
            }
        };
        let (path, kind) = (entry.path(), entry.file_type());
        let is_hidden =
            entry.file_name() == ".git" || VIRTUAL_FILE_SYSTEMS.iter().any(|skip| path == *skip);
        let relative = path.strip_prefix(root).unwrap_or(path);
        let is_ignored = !is_hidden
            && rules.as_mut().is_some_and(|it| it.ignore(relative, entry.depth(), kind.is_dir()));
        match (is_hidden || is_ignored, kind.is_dir()) {
            (true, true) => entries.skip_current_dir(),
            (false, false) => visit(path, kind, findings),
            _ => {}
        }
        if is_ignored && ignored.len() <= MAX_PROBED_ENTRIES {
            ignored.push(entry);
        }
    }
    ignored
}

/// Notes whether an ignored file would have matched, so that "no matches" does not mislead.
fn probe(ignored: &[DirEntry], depth: usize, findings: &mut Findings, visit: Visit) {
    let mut probe = findings.probe(PROBE_TIME);
    for (index, entry) in ignored.iter().enumerate() {
        if entry.file_type().is_dir() {
            walk(entry.path(), depth - entry.depth(), None, &mut probe, visit);
        } else {
            visit(entry.path(), entry.file_type(), &mut probe);
        }
        if let Some(path) = probe.first_path() {
            return findings.note(Problem::IgnoredMatch, path);
        }
        if probe.should_stop() || index == MAX_PROBED_ENTRIES {
            ignored[index..].iter().for_each(|left| findings.note(Problem::Ignored, left.path()));
            return;
        }
    }
}

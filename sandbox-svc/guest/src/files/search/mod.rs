//! Finds files by name and lines by content, in path order. A search ends at its time limit, or
//! when its caller disconnects.

mod findings;
mod ignored;
mod lines;
mod names;
mod walk;

use std::fs::FileType;
use std::path::{Path, PathBuf};

use berth_wire::Sender;
use berth_wire::message::{Cause, Fault, Hit, Problem, Search};

use self::findings::Findings;
use self::lines::{Grep, Searched};
use self::names::{FileFilter, Pattern};
use super::At;

pub fn glob(search: &Search, caller: &Sender) -> Result<Vec<Hit>, Fault> {
    Path::new(&search.path).metadata().at(&search.path)?;
    // The walk starts below the pattern's literal folders, which may be absolute or contain `..`.
    let wildcard = search.pattern.find(['*', '?', '[', '{', '\\']);
    let literal = &search.pattern[..wildcard.unwrap_or(search.pattern.len())];
    let (folders, rest) = search.pattern.split_at(literal.rfind('/').map_or(0, |slash| slash + 1));
    let root: PathBuf = Path::new(&search.path).join(folders).components().collect();
    let pattern = Pattern::new(rest).map_err(|error| Fault::invalid("pattern", error))?;
    let depth = if rest.contains("**") { usize::MAX } else { rest.split('/').count() };

    let mut findings = Findings::new(search.limit, caller);
    let skip_ignored = search.skip_ignored && wildcard.is_some();
    walk::tree(&root, depth, skip_ignored, &mut findings, &|path, _, findings| {
        if pattern.matches(path.strip_prefix(&root).unwrap_or(path)) {
            findings.add(path, Hit::default());
        }
    });
    match pattern.syntax_error {
        Some(error) if findings.is_empty() => Err(Fault::invalid("pattern", error)),
        _ => findings.finish(),
    }
}

pub fn grep(search: &Search, caller: &Sender) -> Result<Vec<Hit>, Fault> {
    let grep = Grep::new(search)?;
    let filter = FileFilter::new(&search.options)?;
    let root = Path::new(&search.path);
    let mut findings = Findings::new(search.limit, caller);
    if !root.metadata().at(root)?.is_dir() {
        if grep.file(root, &mut findings).at(root)? == Searched::Binary {
            let problem = "it is binary, or UTF-16 with no byte order mark; search it with \
                           `grep -a` in a shell";
            return Err(Fault::new(Cause::Unready, format!("{}: {problem}", search.path)));
        }
        return findings.finish();
    }
    let visit = |path: &Path, kind: FileType, findings: &mut Findings| {
        if !filter.wants(path, root) {
            return;
        }
        if !kind.is_file() {
            return findings.note(Problem::Special, path);
        }
        match grep.file(path, findings) {
            Ok(Searched::Text) => {}
            Ok(Searched::Binary) => findings.note(Problem::Binary, path),
            Err(_) => findings.note(Problem::Unreadable, path),
        }
    };
    walk::tree(root, usize::MAX, search.skip_ignored, &mut findings, &visit);
    findings.finish()
}

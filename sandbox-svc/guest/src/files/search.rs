//! Finds files by name and lines by content, in path order. A search ends at its time limit, or
//! when its caller disconnects.

use std::fs::OpenOptions;
use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use berth_wire::Sender;
use berth_wire::message::{Cause, Fault, Hit, Search};
use globset::GlobBuilder;
use regex::bytes::Regex;
use walkdir::{DirEntry, WalkDir};

use super::{At, content};

const TIME_LIMIT: Duration = Duration::from_secs(60);
/// A longer line is searched in pieces of this size.
const MAX_LINE: u64 = 4 << 20;
const MAX_SHOWN_LINE: usize = 1000;
const VIRTUAL_FILE_SYSTEMS: [&str; 3] = ["/proc", "/sys", "/dev"];

pub fn glob(search: &Search, caller: &Sender) -> Result<Vec<Hit>, Fault> {
    Path::new(&search.path).metadata().at(&search.path)?;
    // The walk starts below the pattern's literal folders, which may be absolute or contain `..`.
    let wildcard = search.pattern.find(['*', '?', '[', '{', '\\']).unwrap_or(search.pattern.len());
    let split = search.pattern[..wildcard].rfind('/').map_or(0, |slash| slash + 1);
    let (folders, pattern) = search.pattern.split_at(split);
    let root: PathBuf = Path::new(&search.path).join(folders).components().collect();
    let glob = GlobBuilder::new(pattern).literal_separator(true).empty_alternates(true).build();
    let glob = glob.map_err(|error| Fault::invalid("pattern", error))?;
    let mut set = globset::GlobSetBuilder::new();
    let matcher = set.add(glob).build().map_err(|error| Fault::invalid("pattern", error))?;
    let depth = if pattern.contains("**") { usize::MAX } else { pattern.split('/').count() };

    let mut hits = Vec::new();
    let deadline = Deadline::new(caller);
    for entry in walk(&root, depth) {
        deadline.check()?;
        let relative = entry.path().strip_prefix(&root).unwrap_or(entry.path());
        if entry.depth() > 0 && !entry.file_type().is_dir() && matcher.is_match(relative) {
            hits.push(Hit { path: entry.path().to_string_lossy().into(), ..Hit::default() });
        }
        if hits.len() >= search.limit as usize {
            break;
        }
    }
    Ok(hits)
}

pub fn grep(search: &Search, caller: &Sender) -> Result<Vec<Hit>, Fault> {
    let regex = Regex::new(&search.pattern).map_err(|error| Fault::invalid("pattern", error))?;
    let root = Path::new(&search.path);
    let mut grep = Grep {
        regex,
        hits: Vec::new(),
        limit: search.limit as usize,
        deadline: Deadline::new(caller),
    };
    if !root.metadata().at(root)?.is_dir() {
        grep.file(root).at(root)?;
    } else {
        for entry in walk(root, usize::MAX).filter(|entry| entry.file_type().is_file()) {
            grep.deadline.check()?;
            // An unreadable file is skipped, like an unreadable folder.
            let _ = grep.file(entry.path());
            if grep.hits.len() >= grep.limit {
                break;
            }
        }
    }
    grep.deadline.check()?;
    Ok(grep.hits)
}

struct Grep<'a> {
    regex: Regex,
    hits: Vec<Hit>,
    limit: usize,
    deadline: Deadline<'a>,
}

impl Grep<'_> {
    fn file(&mut self, path: &Path) -> io::Result<()> {
        let mut file = BufReader::new(content::open(path, OpenOptions::new().read(true))?);
        let start = file.fill_buf()?;
        if start.contains(&0) {
            return Err(io::Error::other(
                "it is binary or UTF-16, and only UTF-8 text is searched",
            ));
        }
        // Skip a byte order mark, so that `^` matches on the first line. The file is searched as
        // bytes and never decoded.
        if start.starts_with("\u{feff}".as_bytes()) {
            file.consume(3);
        }
        let mut piece = Vec::new();
        let mut line_number = 1;
        while self.hits.len() < self.limit
            && self.deadline.check().is_ok()
            && (&mut file).take(MAX_LINE).read_until(b'\n', &mut piece)? > 0
        {
            let line = piece.strip_suffix(b"\n").unwrap_or(&piece);
            let line = line.strip_suffix(b"\r").unwrap_or(line);
            if let Some(found) = self.regex.find(line) {
                let path = path.to_string_lossy().into();
                self.hits.push(Hit { path, line_number, line: around(line, found.start()) });
            }
            line_number += u64::from(piece.ends_with(b"\n"));
            piece.clear();
        }
        Ok(())
    }
}

/// The line, or the part of a long one that shows the match.
fn around(line: &[u8], position: usize) -> String {
    let latest_start = line.len().saturating_sub(MAX_SHOWN_LINE);
    let start = position.saturating_sub(MAX_SHOWN_LINE / 4).min(latest_start);
    let end = line.len().min(start + MAX_SHOWN_LINE);
    let mark = |cut| if cut { "…" } else { "" };
    let text = String::from_utf8_lossy(&line[start..end]);
    format!("{}{text}{}", mark(start > 0), mark(end < line.len()))
}

fn walk(root: &Path, depth: usize) -> impl Iterator<Item = DirEntry> {
    let wanted = |entry: &DirEntry| {
        entry.depth() == 0
            || (entry.file_name() != ".git"
                && !VIRTUAL_FILE_SYSTEMS.iter().any(|skip| entry.path() == *skip))
    };
    WalkDir::new(root)
        .max_depth(depth)
        .sort_by_file_name()
        .into_iter()
        .filter_entry(wanted)
        .flatten()
}

struct Deadline<'a> {
    caller: &'a Sender,
    at: Instant,
}

impl<'a> Deadline<'a> {
    fn new(caller: &'a Sender) -> Self {
        Self { caller, at: Instant::now() + TIME_LIMIT }
    }

    fn check(&self) -> Result<(), Fault> {
        if self.caller.is_abandoned() || Instant::now() > self.at {
            let problem = format!("the search took over {TIME_LIMIT:?}; give a narrower path");
            return Err(Fault::new(Cause::Exhausted, problem));
        }
        Ok(())
    }
}

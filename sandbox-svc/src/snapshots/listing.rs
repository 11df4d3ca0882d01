//! Reads a listing as the state of a whole file system. A listing is sorted by path, and leaves out
//! most of what is as the image has it.

use berth_tree::{Entry, Kind, VOLUMES, is_in_volumes, is_within};

use super::format::Item;
use crate::link::Layout;

/// What a listing says of one path.
#[derive(Clone, Copy, PartialEq)]
pub enum State<'a> {
    Listed(&'a Entry),
    /// As the image has it, which may not have it.
    Inherited,
    Absent,
}

/// `find` returns the listing's entry for a path.
pub fn state<'a>(path: &[u8], find: impl Fn(&[u8]) -> Option<&'a Entry>) -> State<'a> {
    match find(path) {
        Some(entry) if entry.kind() == Kind::Inherited => State::Inherited,
        Some(entry) => State::Listed(entry),
        None => match ancestors(path).rev().find_map(find) {
            Some(above) if above.kind() != Kind::Inherited && !above.is_partial => State::Absent,
            _ => State::Inherited,
        },
    }
}

pub fn state_in<'a>(sorted: &'a [Item], path: &[u8]) -> State<'a> {
    state(path, |path| super::baseline::find(sorted, path).map(|item| &item.entry))
}

/// The directories that hold an absolute path, from `/` inwards.
pub fn ancestors(path: &[u8]) -> impl DoubleEndedIterator<Item = &[u8]> {
    let slashes = (0..path.len().saturating_sub(1)).filter(|at| path[*at] == b'/');
    slashes.map(|at| &path[..at.max(1)])
}

pub fn join(folder: &[u8], relative: &[u8]) -> Vec<u8> {
    [folder.strip_suffix(b"/").unwrap_or(folder), b"/", relative].concat()
}

/// Moves what is in a portable snapshot's two volumes into another sandbox's work folder and home.
/// Each name there replaces the image's, and the image's other names stay.
pub fn lay_over(items: Vec<Item>, layout: &Layout) -> Vec<Item> {
    let folders = [&layout.workdir, &layout.home];
    let moved = |path: &[u8]| {
        let mut volumes = VOLUMES.iter().zip(folders);
        let (volume, folder) = volumes.find(|(it, _)| is_within(path, it.as_bytes()))?;
        Some(join(folder.as_bytes(), path.get(volume.len() + 1..)?))
    };
    let mut laid = Vec::new();
    for mut item in items.into_iter().filter(|item| item.entry.kind() != Kind::Inherited) {
        if !is_in_volumes(&item.entry.path) {
            item.entry.is_partial = item.entry.kind() == Kind::Directory;
        } else if let Some(path) = moved(&item.entry.path) {
            item.entry.path = path;
            if item.is_hard_link() {
                item.entry.target = moved(&item.entry.target).unwrap_or_default();
            }
        } else {
            continue;
        }
        laid.push(item);
    }
    // If the two folders are one, the work wins. It came last.
    laid.reverse();
    laid.sort_by(|a, b| a.entry.path.cmp(&b.entry.path));
    laid.dedup_by(|a, b| a.entry.path == b.entry.path);
    laid
}

#[cfg(test)]
pub mod tests {
    use super::*;

    /// A listing from words such as `/dir/`, `/partial/+`, `(/inherited)`, `/link>target` and `/file`.
    pub fn parse(text: &str) -> Vec<Item> {
        let item = |word: &str| {
            let mut entry = Entry { is_partial: word.ends_with('+'), ..Entry::default() };
            let word = word.trim_end_matches('+');
            let (kind, path) = if let Some((path, target)) = word.split_once('>') {
                entry.target = target.into();
                (Kind::Link, path)
            } else if word.starts_with('(') {
                (Kind::Inherited, word.trim_matches(['(', ')']))
            } else if word.ends_with('/') {
                (Kind::Directory, &word[..(word.len() - 1).max(1)])
            } else {
                (Kind::File, word)
            };
            Item::without_content(Entry { path: path.into(), kind: kind.into(), ..entry })
        };
        let mut items = Vec::from_iter(text.split_whitespace().map(item));
        items.sort_by(|a, b| a.entry.path.cmp(&b.entry.path));
        items
    }

    #[test]
    fn an_unlisted_path_is_absent_only_below_something_complete() {
        let items = parse("/etc/passwd /opt/ (/opt/a) /opt/a/new /opt/file /srv/+");
        for inherited in ["/", "/etc", "/etc/group", "/opt/a", "/opt/a/b/c", "/srv/a", "/optional"]
        {
            assert!(state_in(&items, inherited.as_bytes()) == State::Inherited, "{inherited}");
        }
        for absent in ["/opt/b", "/opt/b/c", "/opt/file/a", "/etc/passwd/a"] {
            assert!(state_in(&items, absent.as_bytes()) == State::Absent, "{absent}");
        }
    }

    #[test]
    fn a_portable_snapshot_is_laid_over_other_folders() {
        let items = parse("/home/user/ /home/user/.rc /tmp/ /tmp/a /workspace/ /workspace/src/");
        let layout = Layout { workdir: "/app".into(), home: "/root".into(), ..Layout::default() };
        assert_eq!(lay_over(items, &layout), parse("/app/src/ /root/.rc /tmp/+ /tmp/a"));
    }
}

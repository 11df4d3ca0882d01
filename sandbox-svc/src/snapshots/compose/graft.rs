//! Replaces paths in one listing with those of another.

use std::collections::hash_map::{self, HashMap};
use std::collections::{BTreeMap, HashSet};
use std::ops::Bound;

use berth_tree::{Entry, Kind, MAX_PATH_BYTES, Owner, is_in_volumes, is_within};

use crate::snapshots::error::FilesProblem;
use crate::snapshots::format::Item;
use crate::snapshots::listing::{State, ancestors, join, state};

/// The kernel's limit on links in one path.
const MAX_LINKS: usize = 40;
/// In all of the taken paths that the source does not list. Each name may add a folder.
const MAX_UNLISTED_NAMES: usize = 10_000;

/// By path. Each name of a file has its content, and all have the same `inode`.
type Listing = BTreeMap<Vec<u8>, Item>;

pub struct Graft {
    result: Listing,
    source: Listing,
    taken: HashSet<Vec<u8>>,
    unlisted_names: usize,
}

impl Graft {
    pub fn new(base: Vec<Item>, source: Vec<Item>) -> Self {
        let first_of_source = base.len() as u64 + 1;
        Self {
            result: index(base, 1),
            source: index(source, first_of_source),
            taken: HashSet::new(),
            unlisted_names: 0,
        }
    }

    pub fn in_source(&self, path: &[u8]) -> Option<&Item> {
        self.source.get(&normalize(path))
    }

    /// Takes each path, but leaves `kept` as it is even if one of them holds it.
    pub fn take_all(&mut self, paths: &[String], kept: Option<&[u8]>) -> Result<(), FilesProblem> {
        let holds_kept = |path: &&[u8]| kept.is_some_and(|kept| is_within(kept, &normalize(path)));
        let (outer, others): (Vec<_>, Vec<_>) =
            paths.iter().map(String::as_bytes).partition(holds_kept);
        if let Some(kept) = kept
            && !outer.is_empty()
        {
            let base = self.result.clone();
            outer.into_iter().try_for_each(|path| self.take(path))?;
            let source = std::mem::replace(&mut self.source, base);
            self.taken.clear();
            self.take_exactly(kept)?;
            self.source = source;
        }
        others.into_iter().try_for_each(|path| self.take(path))
    }

    /// Makes `path` as it is in the source. If it leads through a link there, that link and the
    /// path that it leads to are taken.
    fn take(&mut self, path: &[u8]) -> Result<(), FilesProblem> {
        let mut path = normalize(path);
        for _ in 0..MAX_LINKS {
            let entry_at = |path: &[u8]| Some(&self.source.get(path)?.entry);
            let link = ancestors(&path).filter_map(entry_at).find(|it| it.kind() == Kind::Link);
            let Some(Entry { path: link, target, .. }) = link.cloned() else {
                return self.take_exactly(&path);
            };
            self.take_exactly(&link)?;
            let start = if target.starts_with(b"/") {
                target
            } else {
                [&link, &b"/../"[..], &target].concat()
            };
            path = normalize(&join(&start, &path[link.len()..]));
        }
        Ok(())
    }

    fn take_exactly(&mut self, path: &[u8]) -> Result<(), FilesProblem> {
        if path.len() > MAX_PATH_BYTES || !self.taken.insert(path.into()) {
            return Ok(());
        }
        if !self.source.contains_key(path) {
            self.unlisted_names += ancestors(path).count();
            if self.unlisted_names > MAX_UNLISTED_NAMES {
                return Err(FilesProblem::TooManyUnlisted { limit: MAX_UNLISTED_NAMES });
            }
        }
        // The image may have a link here too, which a folder made in its place would hide.
        let is_replaced = |folder: &&[u8]| {
            state_of(&self.source, folder) == State::Inherited
                && matches!(state_of(&self.result, folder), State::Listed(it) if it.kind() == Kind::Link)
        };
        let path = ancestors(path).find(is_replaced).unwrap_or(path);
        let wanted = state_of(&self.source, path);
        let (is_absent, is_inherited) = (wanted == State::Absent, wanted == State::Inherited);
        for folder in ancestors(path) {
            self.open_folder(folder, is_absent);
        }
        for path in Vec::from_iter(subtree(&self.result, path).map(|(path, _)| path.clone())) {
            self.result.remove(&path);
        }
        if is_inherited {
            let kind = Kind::Inherited.into();
            let entry = Entry { path: path.into(), kind, is_partial: true, ..Entry::default() };
            self.result.insert(path.into(), Item::without_content(entry));
        }
        self.result
            .extend(subtree(&self.source, path).map(|(path, item)| (path.clone(), item.clone())));
        Ok(())
    }

    /// Makes sure that a folder above a taken path is a real one that its owner can enter.
    /// Otherwise the base could hide that path, or redirect it with a link.
    fn open_folder(&mut self, folder: &[u8], is_path_absent: bool) {
        let in_source = match state_of(&self.source, folder) {
            State::Listed(entry) if entry.kind() == Kind::Directory => Some(entry.clone()),
            _ => None,
        };
        let mut entry = match (state_of(&self.result, folder), in_source) {
            (State::Listed(entry), _) if entry.kind() == Kind::Directory => entry.clone(),
            (State::Absent | State::Inherited, _) if is_path_absent => return,
            (State::Inherited, None) => return,
            (State::Inherited, Some(entry)) => Entry { is_partial: true, ..entry },
            (_, Some(entry)) => Entry { is_partial: false, ..entry },
            (_, None) => Entry {
                path: folder.into(),
                kind: Kind::Directory.into(),
                mode: 0o755,
                owner: (!is_in_volumes(folder)).then_some(Owner::ROOT),
                ..Entry::default()
            },
        };
        entry.mode |= 0o500;
        self.result.insert(folder.into(), Item::without_content(entry));
    }

    /// The listing, in which only a file's first name has its content again.
    pub fn finish(self) -> Vec<Item> {
        let mut first_names = HashMap::<u64, Vec<u8>>::new();
        let mut items = Vec::from_iter(self.result.into_values());
        for item in items.iter_mut().filter(|item| item.entry.kind() == Kind::File) {
            match first_names.entry(std::mem::take(&mut item.entry.inode)) {
                hash_map::Entry::Occupied(first) => {
                    *item = Item::without_content(Entry {
                        target: first.get().clone(),
                        ..item.entry.clone()
                    });
                }
                hash_map::Entry::Vacant(first) => _ = first.insert(item.entry.path.clone()),
            }
        }
        items
    }
}

fn index(items: Vec<Item>, first_inode: u64) -> Listing {
    let mut listing = Listing::new();
    for (inode, mut item) in (first_inode..).zip(items) {
        let path = item.entry.path.clone();
        match listing.get(&item.entry.target) {
            Some(first) if item.is_hard_link() => item = first.clone(),
            _ if item.entry.kind() == Kind::File => item.entry.inode = inode,
            _ => {}
        }
        item.entry.path.clone_from(&path);
        listing.insert(path, item);
    }
    listing
}

fn state_of<'a>(listing: &'a Listing, path: &[u8]) -> State<'a> {
    state(path, |path| listing.get(path).map(|item| &item.entry))
}

/// The path's own item, and those below it.
fn subtree<'a>(
    listing: &'a Listing,
    path: &[u8],
) -> impl Iterator<Item = (&'a Vec<u8>, &'a Item)> + use<'a> {
    let start = join(path, b"");
    let below = listing.range::<[u8], _>((Bound::Excluded(&start[..]), Bound::Unbounded));
    let below = below.take_while(move |(path, _)| path.starts_with(&start));
    listing.get_key_value(path).into_iter().chain(below)
}

fn normalize(path: &[u8]) -> Vec<u8> {
    let mut names = Vec::new();
    for name in path.split(|&byte| byte == b'/') {
        match name {
            b"" | b"." => {}
            b".." => _ = names.pop(),
            name => names.push(name),
        }
    }
    join(b"/", &names.join(&b'/'))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::snapshots::listing::tests::parse;

    #[track_caller]
    fn assert_takes(base: &str, source: &str, path: &str, expected: &str) {
        let mut graft = Graft::new(parse(base), parse(source));
        let paths = Vec::from_iter(path.split(' ').map(String::from));
        graft.take_all(&paths, Some(b"/home/work")).unwrap();
        let shape = |items: Vec<Item>| {
            let describe = |Item { entry: it, .. }: Item| {
                (it.kind(), it.is_partial, String::from_utf8(it.path), String::from_utf8(it.target))
            };
            Vec::from_iter(items.into_iter().map(describe))
        };
        assert_eq!(shape(graft.finish()), shape(parse(expected)));
    }

    #[test]
    fn a_path_becomes_what_the_source_has_there() {
        let base = "/a/ /a/t/ /a/t/new /a/t-other";
        assert_takes(base, "/a/ /a/t/ /a/t/old", "/a/t/", "/a/ /a/t/ /a/t/old /a/t-other");
        assert_takes(base, "/a/", "/a/./t", "/a/ /a/t-other");
        assert_takes(base, "", "/a/t", "/a/ (/a/t)+ /a/t-other");
        assert_takes("", "/a/ /a/new /a/other", "/a/new", "/a/+ /a/new");
    }

    #[test]
    fn the_base_cannot_redirect_or_hide_a_path() {
        assert_takes("/a/ /a/t>/b", "/a/ /a/t/ /a/t/x", "/a/t/x", "/a/ /a/t/ /a/t/x");
        assert_takes("/a/ /a/t>/b", "/a/", "/a/t/x", "/a/ /a/t/");
        assert_takes("/a/", "", "/a/t/x", "/a/ /a/t/ (/a/t/x)+");
        assert_takes("/a/ /a/t>/b", "", "/a/t/x /a/t/y", "/a/ (/a/t)+ (/a/t/y)+");
    }

    #[test]
    fn the_kept_folder_survives_a_path_that_holds_it_but_not_one_inside_it() {
        let base = "/home/ /home/rc /home/work/ /home/work/code /home/work/test";
        let source = "/home/ /home/old /home/work/";
        assert_takes(
            base,
            source,
            "/home/work/test /home",
            "/home/ /home/old /home/work/ /home/work/code",
        );
    }

    #[test]
    fn a_link_in_the_source_is_followed() {
        let source = "/a/ /a/real/ /a/real/x /a/t>real";
        assert_takes("/a/ /a/real/ /a/t>/b", source, "/a/t/x", source);
        assert_takes("/a/", "/a/ /a/t>t", "/a/t/x", "/a/ /a/t>t");
    }

    #[test]
    fn a_hard_link_keeps_its_content_when_its_first_name_goes() {
        let mut base = parse("/a/ /a/1 /a/2 /a/3");
        base[1].chunks.push(Default::default());
        base[2..].iter_mut().for_each(|item| item.entry.target = "/a/1".into());
        let mut graft = Graft::new(base, parse("/a/"));
        graft.take(b"/a/1").unwrap();
        let items = graft.finish();
        assert!(items[1].chunks.len() == 1 && !items[1].is_hard_link());
        assert_eq!(items[2].entry.target, b"/a/2");
    }
}

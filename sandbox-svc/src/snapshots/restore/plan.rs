//! Decides, from listings alone, what a restore must remove and write.

use std::collections::{HashMap, HashSet};

use berth_tree::{Entry, Keep, Kind, Owner, is_within};

use crate::snapshots::baseline::unchanged;
use crate::snapshots::format::Item;
use crate::snapshots::listing::{State, ancestors, state, state_in};

#[derive(Default)]
pub struct Plan<'a> {
    /// Children before their parents.
    pub remove: Vec<&'a [u8]>,
    /// Parents before their children, and a file's first name before its others.
    pub write: Vec<&'a Item>,
    /// The directories to be written whose present names are unknown, with the names to keep.
    pub prune: HashMap<&'a [u8], Vec<Keep>>,
    /// The directories whose metadata is set at the end.
    pub directories: Vec<Entry>,
    /// The paths that have changed, and are wanted as the image has them.
    pub needs_image: Vec<&'a [u8]>,
}

impl<'a> Plan<'a> {
    pub fn new(present: &'a [Entry], baseline: &[Item], wanted: &'a [Item]) -> Self {
        let mut plan = Self::default();
        plan.add_removals(present, wanted);
        plan.add_writes(present, baseline, wanted);
        plan
    }

    fn add_removals(&mut self, present: &'a [Entry], wanted: &[Item]) {
        let was_empty = Vec::from_iter(present.iter().filter(|entry| entry.was_empty));
        for now in present.iter().rev() {
            match state_in(wanted, &now.path) {
                State::Absent => self.remove.push(&now.path),
                State::Listed(entry) if entry.kind == now.kind => {}
                // Writing replaces anything but a directory with a directory.
                State::Listed(_) if now.kind() == Kind::Inherited => {}
                State::Listed(_) => self.remove.push(&now.path),
                State::Inherited if now.kind() == Kind::Inherited => {}
                State::Inherited if now.was_empty => self.directories.push(Entry {
                    mode: 0o1777,
                    owner: Some(Owner::ROOT),
                    attributes: Vec::new(),
                    ..now.clone()
                }),
                State::Inherited if was_empty.iter().any(|it| is_within(&now.path, &it.path)) => {
                    self.remove.push(&now.path);
                }
                State::Inherited => self.needs_image.push(&now.path),
            }
        }
    }

    fn add_writes(&mut self, present: &'a [Entry], baseline: &[Item], wanted: &'a [Item]) {
        let find = |path: &[u8]| {
            present.binary_search_by(|entry| entry.path[..].cmp(path)).ok().map(|at| &present[at])
        };
        let mut first_names = HashMap::new();
        for entry in present.iter().filter(|entry| entry.inode != 0) {
            first_names.entry(entry.inode).or_insert(&entry.path);
        }
        let mut written = HashSet::new();
        for item in wanted {
            let path = &item.entry.path[..];
            let kind = item.entry.kind();
            if let Some(parent) = ancestors(path).next_back()
                && let Some(names) = self.prune.get_mut(parent)
            {
                let name = path.rsplit(|&byte| byte == b'/').next().unwrap_or_default().into();
                let is_inherited = kind == Kind::Inherited && !item.entry.is_partial;
                names.push(Keep { name, is_inherited });
            }
            if kind == Kind::Directory {
                self.directories.push(item.entry.clone());
            }
            let is_present = match (kind, state(path, find)) {
                (Kind::Inherited, State::Absent) => {
                    self.needs_image.push(path);
                    true
                }
                (Kind::Inherited, _) => true,
                (Kind::Directory, State::Inherited) if !item.entry.is_partial => {
                    self.prune.insert(path, Vec::new());
                    false
                }
                (_, State::Listed(now)) if now.kind() == kind => {
                    match (kind, first_names.get(&now.inode).filter(|first| **first != path)) {
                        (Kind::Directory, _) => true,
                        (Kind::File, Some(first)) => {
                            item.entry.target == **first && !written.contains(&first[..])
                        }
                        (Kind::File, None) => {
                            unchanged(baseline, now).is_some_and(|last| last.is_same_as(item))
                        }
                        _ => item.is_same_as(&Item::without_content(now.clone())),
                    }
                }
                _ => false,
            };
            if !is_present {
                written.insert(path);
                self.write.push(item);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::snapshots::listing::tests::parse;

    /// The paths to remove, to write, to prune with how many names are kept, and that need the image.
    fn plan(present: &str, wanted: &str) -> [String; 4] {
        let mut present = Vec::from_iter(parse(present).into_iter().map(|item| item.entry));
        present.iter_mut().for_each(|entry| entry.was_empty = entry.path == b"/tmp");
        let wanted = parse(wanted);
        let plan = Plan::new(&present, &[], &wanted);
        let text = |path: &[u8]| String::from_utf8_lossy(path).into_owned();
        let mut pruned = Vec::from_iter(
            plan.prune.iter().map(|(path, kept)| format!("{}:{}", text(path), kept.len())),
        );
        pruned.sort();
        [
            Vec::from_iter(plan.remove.into_iter().map(text)).join(" "),
            Vec::from_iter(plan.write.iter().map(|item| text(&item.entry.path))).join(" "),
            pruned.join(" "),
            Vec::from_iter(plan.needs_image.into_iter().map(text)).join(" "),
        ]
    }

    #[test]
    fn a_new_container_has_its_changed_directories_pruned() {
        assert_eq!(
            plan("", "/opt/ (/opt/a) /opt/b /srv/+"),
            ["", "/opt /opt/b /srv", "/opt:2", ""]
        );
    }

    #[test]
    fn additions_are_undone_in_place() {
        assert_eq!(plan("/opt/ (/opt/a) /opt/b", "/opt/ (/opt/a)"), ["/opt/b", "", "", ""]);
        assert_eq!(plan("/tmp/ /tmp/a/ /tmp/a/b", ""), ["/tmp/a/b /tmp/a", "", "", ""]);
    }

    #[test]
    fn a_change_to_the_images_files_is_undone_only_by_the_image() {
        assert_eq!(plan("/opt/ /opt/a", "/opt/ (/opt/a)")[3], "/opt/a");
        assert_eq!(plan("/opt/", "/opt/ (/opt/a)")[3], "/opt/a");
        assert_eq!(plan("/opt/ (/opt/a)", "")[3], "/opt");
    }
}

//! Unpacks malicious and truncated archives, and checks that nothing outside the copy changes.

use tar::EntryType::{self, Directory, Link, Regular, Symlink};

use super::*;

/// Each entry is a kind, a name, and its content or link target. Names are written unchecked.
fn archive(entries: &[(EntryType, &str, &str)]) -> Vec<u8> {
    let mut builder = tar::Builder::new(Vec::new());
    for &(kind, name, text) in entries {
        let mut header = tar::Header::new_gnu();
        header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
        let content = if kind == Regular { text } else { "" };
        if matches!(kind, Symlink | Link) {
            header.set_link_name_literal(text).unwrap();
        }
        header.set_entry_type(kind);
        header.set_mode(0o6577);
        header.set_size(content.len() as u64);
        header.set_cksum();
        builder.append(&header, content.as_bytes()).unwrap();
    }
    builder.into_inner().unwrap()
}

fn names(folder: &Path) -> Vec<String> {
    let names = fs::read_dir(folder).unwrap().map(|it| it.unwrap().file_name().into_string());
    let mut names: Vec<_> = names.map(Result::unwrap).collect();
    names.sort();
    names
}

#[test]
fn an_archive_with_an_entry_outside_its_folder_is_refused() {
    let home = tempfile::tempdir().unwrap();
    let (outside, precious) = (home.path().to_str().unwrap(), home.path().join("precious"));
    fs::write(&precious, "mine").unwrap();
    let absolute = precious.to_str().unwrap();
    for entries in [
        &[(Regular, "top/../../../precious", "x")][..],
        &[(Regular, absolute, "x")],
        &[(Regular, "precious", "x")],
        &[(Symlink, "top/door", outside), (Regular, "top/door/precious", "x")],
        &[(Symlink, "top/door", "../../.."), (Regular, "top/door/new/file", "x")],
        &[(Link, "top/same", absolute)],
        &[(Link, "top/same", "../../precious")],
    ] {
        let archive = archive(&[&[(Directory, "top", "")], entries].concat());
        assert!(unpack(&archive[..], &home.path().join("top")).is_err(), "{entries:?}");
        assert_eq!(names(home.path()), ["precious"]);
        assert_eq!(fs::read_to_string(&precious).unwrap(), "mine");
    }
}

#[test]
fn only_links_that_stay_in_the_copy_are_kept() {
    let home = tempfile::tempdir().unwrap();
    let archive = archive(&[
        (Directory, "top", ""),
        (Regular, "top/file", "x"),
        (Symlink, "top/alias", "file"),
        (Symlink, "top/here", "."),
        (Symlink, "top/parent", "here/.."),
        (Symlink, "top/round", "../top/file"),
        (Symlink, "top/absolute", home.path().to_str().unwrap()),
    ]);
    let target = home.path().join("copy");
    let mut skipped = unpack(&archive[..], &target).unwrap();
    skipped.sort();
    assert_eq!(skipped, ["absolute", "parent", "round"].map(PathBuf::from));
    assert_eq!(names(&target), ["alias", "file", "here"]);
    assert_eq!(target.join("file").metadata().unwrap().permissions().mode() & 0o7777, 0o555);
}

#[test]
fn a_link_at_the_destination_is_never_written_through() {
    let home = tempfile::tempdir().unwrap();
    let (target, outside) = (home.path().join("top"), home.path().join("outside"));
    fs::create_dir(&target).unwrap();
    fs::create_dir(&outside).unwrap();
    std::os::unix::fs::symlink(&outside, target.join("door")).unwrap();
    let archive = archive(&[(Directory, "top", ""), (Regular, "top/door/file", "x")]);
    assert!(unpack(&archive[..], &target).unwrap_err().to_string().contains("in the way"));
    assert!(names(&outside).is_empty());
}

#[test]
fn a_truncated_download_replaces_nothing() {
    let home = tempfile::tempdir().unwrap();
    let target = home.path().join("report");
    fs::write(&target, "old").unwrap();
    let archive = archive(&[(Regular, "report", "new text")]);
    for length in [515, 1024] {
        assert!(unpack(&archive[..length], &target).is_err());
    }
    assert_eq!(fs::read_to_string(&target).unwrap(), "old");
    unpack(&archive[..], &target).unwrap();
    assert_eq!(fs::read_to_string(&target).unwrap(), "new text");
    assert_eq!(names(home.path()), ["report"]);
}

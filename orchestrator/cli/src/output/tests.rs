use std::os::unix::fs::{PermissionsExt, symlink};

use berth_api::sandbox::v1::ChangeKind;
use tempfile::TempDir;

use super::{
    place::{Place, digest},
    *,
};

fn file(path: &str) -> FileChange {
    FileChange { path: path.into(), kind: ChangeKind::Added.into(), ..Default::default() }
}

fn link(path: &str) -> FileChange {
    FileChange { link: true, ..file(path) }
}

fn bring(folder: &Path, changes: impl IntoIterator<Item = (FileChange, &'static str)>) -> Report {
    let output = Output::new(folder.into(), &[], false).unwrap();
    let mut download = Download::new(folder).unwrap();
    for (change, data) in changes {
        let change = Some(change);
        download.add(GetChangesResponse { change, data: data.into(), left_out: vec![] }).unwrap();
    }
    output.place(download)
}

fn names(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).unwrap();
    let mut names = Vec::from_iter(entries.map(|it| it.unwrap().file_name().display().to_string()));
    names.sort();
    names
}

#[test]
fn a_name_or_link_that_leaves_the_folder_or_enters_git_is_refused() {
    let home = TempDir::new().unwrap();
    let out = home.path().join("out");
    let absolute = home.path().join("x").display().to_string();
    let paths =
        ["../x", "a/../../x", &absolute, "", ".", ".git/config", "a/.GIT/x", ".g\u{200c}it"];
    let targets = ["/", "../..", "./../..", "b/..", "../a/../..", "../.git/hooks"];
    let files = paths.map(|path| (file(path), "data"));
    let report = bring(&out, files.into_iter().chain(targets.map(|target| (link("a/l"), target))));
    assert_eq!(report.files.len(), paths.len() + targets.len());
    assert!(report.files.iter().all(|it| matches!(it.place, Place::Refused(_))));
    assert_eq!((names(home.path()), names(&out)), (vec!["out".into()], vec![]));
}

#[test]
fn nothing_is_written_through_a_link() {
    let home = TempDir::new().unwrap();
    let [out, elsewhere] = ["out", "elsewhere"].map(|name| home.path().join(name));
    fs::create_dir(&out).unwrap();
    fs::create_dir(&elsewhere).unwrap();
    for name in ["mine", "berth-conflicts"] {
        symlink(&elsewhere, out.join(name)).unwrap();
    }
    symlink(elsewhere.join("x"), out.join("dangling")).unwrap();
    let changes = [
        (file("dangling"), "0"),
        (file("mine/x"), "1"),
        (link("theirs"), "mine"),
        (file("theirs/x"), "2"),
    ];
    assert!(!bring(&out, changes).is_complete());
    assert!(names(&elsewhere).is_empty());
    for (name, data) in [("dangling", "0"), ("mine/x", "1"), ("theirs/x", "2")] {
        assert_eq!(fs::read_to_string(out.join("berth-conflicts-2").join(name)).unwrap(), data);
    }
}

#[test]
fn a_replaced_file_keeps_its_permissions_and_one_that_is_already_right_is_no_conflict() {
    let out = TempDir::new().unwrap();
    let [private, same] = ["private", "same"].map(|name| out.path().join(name));
    fs::write(&private, "old").unwrap();
    fs::write(&same, "new").unwrap();
    fs::set_permissions(&private, fs::Permissions::from_mode(0o640)).unwrap();
    let earlier_digests = Vec::from_iter(digest(&private).unwrap());
    let script = FileChange { earlier_digests, executable: true, ..file("private") };
    assert!(bring(out.path(), [(script, "new"), (file("same"), "new")]).is_complete());
    assert_eq!(fs::read_to_string(&private).unwrap(), "new");
    assert_eq!(private.metadata().unwrap().permissions().mode() & 0o777, 0o750);
    assert_eq!(names(out.path()), ["private", "same"]);
}

#[test]
fn a_workspace_folder_with_the_outputs_name_stands_for_it_in_a_later_command() {
    let parent = tempfile::tempdir().unwrap();
    let folder = parent.path().join("project");
    let top = || super::Output::new(folder.clone(), &[], false).unwrap().uploaded_as;
    assert_eq!(top(), Some("project".into()));
    std::fs::create_dir(folder.join("project")).unwrap();
    assert_eq!(top(), None);
}

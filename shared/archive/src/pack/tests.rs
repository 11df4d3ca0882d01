//! Packs a folder while its files are being changed.

use std::collections::BTreeMap;

use super::*;
use crate::MustNotEnd;

const LARGE: usize = 3 << 20;

/// Calls `change` once, in the middle of the large file.
struct InterruptedOutput<F> {
    archive: Vec<u8>,
    change: Option<F>,
}

impl<F: FnOnce()> Write for InterruptedOutput<F> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if let Some(change) = self.change.take_if(|_| self.archive.len() > LARGE / 2) {
            change();
        }
        self.archive.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Packs `a`, `large`, `y` and `z`. Returns the files as a reader would leave them, and the warnings.
fn pack_while(change: impl FnOnce(&Path)) -> (BTreeMap<String, Vec<u8>>, String) {
    let folder = tempfile::tempdir().unwrap();
    let root = folder.path();
    fs::write(root.join("large"), vec![7; LARGE]).unwrap();
    for name in ["a", "y", "z"] {
        fs::write(root.join(name), name).unwrap();
    }
    let mut output = InterruptedOutput { archive: Vec::new(), change: Some(|| change(root)) };
    let report = pack(root, ".".as_ref(), &mut output, |_, _| Ok(true)).unwrap();
    assert_eq!(report.failure(), None);
    let mut files = BTreeMap::new();
    for entry in tar::Archive::new(MustNotEnd(&output.archive[..])).entries().unwrap().skip(1) {
        let (mut entry, mut content) = (entry.unwrap(), Vec::new());
        entry.read_to_end(&mut content).unwrap();
        files.insert(entry.path().unwrap().display().to_string(), content);
    }
    assert_eq!((&files["a"][..], &files["z"][..]), (&b"a"[..], &b"z"[..]));
    (files, report.warnings().join("\n"))
}

fn resize(length: usize) -> impl FnOnce(&Path) {
    move |root| {
        let file = File::options().write(true).open(root.join("large")).unwrap();
        file.set_len(length as u64).unwrap();
    }
}

#[test]
fn unchanged_files_get_no_warning() {
    let (files, warnings) = pack_while(|_| ());
    assert_eq!((files.len(), warnings.as_str()), (4, ""));
}

#[test]
fn a_file_that_grows_is_packed_at_its_original_size() {
    let (files, warnings) = pack_while(resize(2 * LARGE));
    assert!(files["large"] == vec![7; LARGE]);
    assert!(warnings.contains("/large changed"), "{warnings}");
}

#[test]
fn a_file_that_shrinks_is_packed_without_padding() {
    let (files, warnings) = pack_while(resize(10));
    assert_eq!(files["large"], [7; 10]);
    assert!(warnings.contains("/large changed"), "{warnings}");
}

#[test]
fn a_file_that_vanishes_or_becomes_a_pipe_is_left_out() {
    let (files, warnings) = pack_while(|root| fs::remove_file(root.join("y")).unwrap());
    assert!(!files.contains_key("y") && warnings.contains("/y was left out: it vanished"));
    let (files, warnings) = pack_while(|root| {
        fs::remove_file(root.join("y")).unwrap();
        nix::unistd::mkfifo(&root.join("y"), nix::sys::stat::Mode::S_IRWXU).unwrap();
    });
    assert!(!files.contains_key("y") && warnings.contains("/y was left out: it is a pipe"));
}

#[test]
fn a_failed_archive_has_no_end_marker() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("file"), "x").unwrap();
    let mut archive = Vec::new();
    pack(folder.path(), "top".as_ref(), &mut archive, |_, _| Err(ErrorKind::Other.into()))
        .unwrap_err();
    let mut archive = tar::Archive::new(MustNotEnd(&archive[..]));
    assert!(archive.entries().unwrap().last().unwrap().is_err());
}

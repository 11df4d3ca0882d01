//! Which files of a folder are sent, checked against real git repositories.

use std::{fs, process::Command};

use tempfile::TempDir;

use super::*;

fn made_by(script: &str) -> TempDir {
    let home = TempDir::new().unwrap();
    let status = Command::new("sh").args(["-ec", script]).current_dir(&home).status().unwrap();
    assert!(status.success());
    home
}

/// The files that are sent from `folder`, except git's own, and the notes.
fn sent(home: &TempDir, folder: &str) -> (String, String) {
    let root = home.path().join(folder).canonicalize().unwrap();
    let (mut ignored, mut files) = (Ignored::below(&root).unwrap(), Vec::new());
    let wanted = |path: &Path, is_folder: bool| {
        let (is_sent, name) =
            (ignored.should_send(path, is_folder)?, path.strip_prefix(&root).unwrap());
        let name = name.to_str().unwrap().to_owned();
        if is_sent && !is_folder && !name.contains(".git") {
            files.push(name);
        }
        Ok(is_sent)
    };
    berth_archive::pack(&root, ".".as_ref(), io::sink(), wanted).unwrap();
    (files.join(" "), ignored.notes().join("\n"))
}

#[test]
fn a_repository_is_sent_as_git_sees_it() {
    let home = made_by(
        r"git init -q; mkdir -p app/sub build/deep
        printf '*.log\nbuild/\n/top\n!wanted.tmp\n' > .gitignore; printf '!keep.log\n' > app/.gitignore
        echo '*.tmp' > .git/info/exclude; echo '*.bak' > .git/global
        git config core.excludesFile .git/global
        touch .hidden top old.bak x.tmp wanted.tmp tracked.log app/top app/a.log app/sub/keep.log
        touch build/out build/deep/tracked build/deep/other
        git add -f tracked.log build/deep/tracked",
    );
    let (files, notes) = sent(&home, ".");
    assert_eq!(files, ".hidden app/sub/keep.log app/top build/deep/tracked tracked.log wanted.tmp");
    let named = "app/a.log, build/deep/other, build/out, old.bak, top, x.tmp; --no-ignore";
    assert!(notes.contains(named), "{notes}");
    assert_eq!(sent(&home, "app").0, "sub/keep.log top");
    assert_eq!(sent(&home, "build"), ("deep/other deep/tracked out".into(), String::new()));
}

#[test]
fn a_nested_repository_has_only_its_own_rules() {
    let home = made_by(
        "git init -q; git init -q inner; echo a > .gitignore; echo b > inner/.gitignore
        touch a b inner/a inner/b",
    );
    assert_eq!(sent(&home, ".").0, "b inner/a");
}

#[test]
fn rules_apply_outside_a_repository_in_any_encoding() {
    let home = made_by("touch .env a '{a,b}' main.c");
    let text = ".env\r\n{a,b}\r\n";
    let utf16 = format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let latin1 = [b"# caf\xE9\n", text.as_bytes()].concat();
    for content in [text.into(), format!("\u{feff}{text}").into(), utf16, latin1] {
        fs::write::<_, Vec<u8>>(home.path().join(".gitignore"), content).unwrap();
        assert_eq!(sent(&home, ".").0, "a main.c");
    }
}

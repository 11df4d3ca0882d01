//! The arguments of `grep`, ignore files, and what a search leaves out.

use serde_json::json;

use super::{Project, assert_has};

#[tokio::test]
async fn grep_obeys_each_argument() {
    let files: [(_, &[u8]); 3] = [
        ("a.py", b"1\nhit\n3\n4\n5\nHIT\nhit\n"),
        ("src/[id]/b.rs", b"hit\n"),
        ("src/c.py", b"hit\n"),
    ];
    let project = Project::with(&files).await;
    let more = "[There are more matches; narrow the search, or raise any head_limit.]";
    for (mut arguments, expected) in [
        (json!({ "path": "a.py", "-i": true, "-n": false }), "a.py:hit\na.py:HIT\na.py:hit"),
        (json!({ "path": "a.py", "-B": 1 }), "1-1\na.py:2:hit\n--\n6-HIT\na.py:7:hit"),
        (json!({ "path": "a.py", "-A": 1 }), "a.py:2:hit\n3-3\n--\na.py:7:hit"),
        (
            json!({ "path": "a.py", "-C": 2, "-n": false }),
            "-1\na.py:hit\n-3\n-4\n-5\n-HIT\na.py:hit",
        ),
        (json!({ "-B": 1, "head_limit": 3 }), &format!("1-1\na.py:2:hit\n{more}")),
        (json!({ "output_mode": "count", "glob": "*.py" }), "a.py:2\nsrc/c.py:1"),
        (json!({ "output_mode": "files_with_matches", "type": "py" }), "a.py\nsrc/c.py"),
        (json!({ "output_mode": "files_with_matches", "glob": "!src" }), "a.py"),
        (json!({ "path": "src", "glob": "src/[id]/*" }), "src/[id]/b.rs:1:hit"),
        (json!({ "path": "src", "glob": "*.rs, *.c" }), "src/[id]/b.rs:1:hit"),
        (json!({ "head_limit": 1 }), &format!("a.py:2:hit\n{more}")),
        (json!({ "head_limit": 2, "path": "a.py" }), "a.py:2:hit\na.py:7:hit"),
    ] {
        arguments["pattern"] = json!("hit");
        assert_eq!(project.call("grep", arguments.clone()).await.unwrap(), expected, "{arguments}");
    }
    let found = project.call("glob", json!({ "pattern": "src/[id]/*.{rs,c}" })).await;
    assert_eq!(found.unwrap(), "src/[id]/b.rs");
}

#[tokio::test]
async fn ignored_files_are_left_out_unless_named_or_asked_for() {
    let project = Project::with(&[(".gitignore", b"\xef\xbb\xbfbuild/\r\n*.log\r\n")]).await;
    let make = "$ mkdir -p build/deep src venv clone/.git/info odd; mkfifo odd/.gitignore; \
                echo '!keep.log' > src/.ignore; echo '*' > venv/.gitignore; \
                echo own > clone/.git/info/exclude; echo rare > build/deep/rare; \
                echo hit | tee build/deep/a.log src/{keep,drop}.log venv/v clone/{c.log,own}";
    project.chat.ask(make).await;
    let all = "build/deep/a.log\nclone/c.log\nsrc/drop.log\nsrc/keep.log";
    for (arguments, expected) in [
        (json!({ "pattern": "**/*.log" }), "clone/c.log\nsrc/keep.log"),
        (json!({ "pattern": "**/*.log", "no_ignore": true }), all),
        (json!({ "pattern": "*.log", "path": "src" }), "src/keep.log"),
        (json!({ "pattern": "build/**/*.log" }), "build/deep/a.log"),
        (json!({ "pattern": "src/drop.log" }), "src/drop.log"),
    ] {
        assert_eq!(project.call("glob", arguments.clone()).await.unwrap(), expected, "{arguments}");
    }
    for (path, no_ignore, expected) in [
        ("clone", false, "clone/c.log"),
        ("clone", true, "clone/c.log\nclone/own"),
        ("build/deep", false, "build/deep/a.log"),
        ("venv", false, "venv/v"),
        ("src/drop.log", false, "src/drop.log"),
    ] {
        let mode = "files_with_matches";
        let arguments =
            json!({ "pattern": "hit", "path": path, "no_ignore": no_ignore, "output_mode": mode });
        assert_eq!(project.call("grep", arguments).await.unwrap(), expected, "{path}");
    }
    for (tool, pattern) in [("grep", "rare"), ("glob", "**/rare")] {
        let found = project.call(tool, json!({ "pattern": pattern })).await.unwrap();
        assert_has(&found, &["[No matches.]", "build/deep/rare", "no_ignore"]);
    }
    let found = project.call("glob", json!({ "pattern": "**/absent" })).await;
    assert_eq!(found.unwrap(), "[No matches.]");
}

#[tokio::test]
async fn what_grep_skips_is_named() {
    let project = Project::with(&[("text", b"hit\n")]).await;
    let make = r"$ for n in $(seq 10 69); do printf 'hit\0\1\2' > data$n; done; ln -s text link; mkdir closed; touch locked; chmod 0 closed locked";
    project.chat.ask(make).await;
    let found = project.call("grep", json!({ "pattern": "hit" })).await.unwrap();
    assert_has(&found, &["text:1:hit", "data19 and 50 more]", "unreadable: closed, locked]"]);
    assert_has(&found, &["(pass a link as path): link]"]);
    let found = project.call("grep", json!({ "pattern": "miss" })).await.unwrap();
    assert_has(&found, &["data59 and 10 more]"]);
}

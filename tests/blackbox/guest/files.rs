//! Tests the file operations that take a single request.

use super::*;

#[tokio::test]
async fn a_written_file_is_exact_and_owned_by_the_user() {
    let sandbox = Fixture::start().await;
    let mut api = sandbox.api();
    let path = "new folder/it's $(é).bin";
    api.write_file(request!(WriteFileRequest { path: path, data: &b"\0\xFFabc"[..] }))
        .await
        .unwrap();
    let part =
        api.read_file(request!(ReadFileRequest { path: path, offset: 1, limit: 2 })).await.unwrap();
    assert_eq!(part.into_inner(), ReadFileResponse { data: b"\xFFa"[..].into(), size_bytes: 5 });
    assert_eq!(
        sandbox.sh("stat -c '%U:%G %a' new* new*/*").await,
        "user:user 755\nuser:user 644\n"
    );

    sandbox.sh("echo old > ~/script; chmod 750 ~/script; ln -s ~/script link").await;
    api.write_file(request!(WriteFileRequest { path: "link", data: "new\n" })).await.unwrap();
    assert_eq!(
        sandbox.sh("cat ~/script; stat -c %a ~/script; stat -c %F link").await,
        "new\n750\nsymbolic link\n"
    );
    let script = api.stat_file(request!(StatFileRequest { path: "~/script" })).await.unwrap();
    let script = script.into_inner().file.unwrap();
    assert_eq!((script.r#type(), script.size_bytes, script.mode), (FileType::File, 4, 0o750));
    let modified = script.modify_time.unwrap().seconds;
    assert_eq!(sandbox.sh("stat -c %Y ~/script").await, format!("{modified}\n"));
}

#[tokio::test]
async fn a_path_that_the_user_could_not_use_is_refused_with_the_cause() {
    let sandbox = Fixture::start().await;
    sandbox
        .sh("mkdir folder; mkfifo pipe; ln -s loop loop; echo kept > locked; chmod 444 locked")
        .await;
    let reads = [
        ("", Code::InvalidArgument, "path: it is required"),
        ("a\0b", Code::InvalidArgument, "NUL"),
        ("missing", Code::NotFound, "/workspace/missing"),
        ("folder", Code::FailedPrecondition, "folder, not a file"),
        ("pipe", Code::FailedPrecondition, "pipe or a device"),
        ("/dev/zero", Code::FailedPrecondition, "pipe or a device"),
        ("loop", Code::FailedPrecondition, "symbolic links"),
        ("/etc/shadow", Code::PermissionDenied, "/etc/shadow"),
        ("/proc/self/environ", Code::PermissionDenied, "environ"),
    ];
    for (path, code, words) in reads {
        assert_refused(
            sandbox.api().read_file(request!(ReadFileRequest { path: path })).await,
            code,
            words,
        );
    }
    for path in ["/etc/passwd", "/etc/new", "locked", "/dev/stdout"] {
        let write =
            sandbox.api().write_file(request!(WriteFileRequest { path: path, data: "x" })).await;
        assert_refused(write, Code::PermissionDenied, path);
    }
    assert_eq!(sandbox.sh("cat locked; ls -A").await, "kept\nfolder\nlocked\nloop\npipe\n");
}

#[tokio::test]
async fn an_edit_is_unambiguous_and_like_a_write_happens_once_for_its_id() {
    let sandbox = Fixture::start().await;
    let mut api = sandbox.api();
    let write = request!(WriteFileRequest { path: "f", data: "a a b\n", execution_id: "write" });
    api.write_file(write.clone()).await.unwrap();
    let edit = |old: &str, all: bool, id: &str| {
        request!(EditFileRequest {
            path: "f",
            old_text: old,
            new_text: "aa",
            replace_all: all,
            execution_id: id
        })
    };
    assert_refused(
        api.edit_file(edit("a", false, "")).await,
        Code::InvalidArgument,
        "occurs 2 times",
    );
    assert_refused(
        api.edit_file(edit("c", true, "")).await,
        Code::InvalidArgument,
        "does not occur",
    );
    assert_refused(api.edit_file(edit("", true, "")).await, Code::InvalidArgument, "old_text");
    for _ in 0..2 {
        assert_eq!(
            api.edit_file(edit("a", true, "edit")).await.unwrap().into_inner().replacements,
            2
        );
        api.write_file(write.clone()).await.unwrap();
    }
    assert_eq!(sandbox.sh("cat f; echo a | iconv -t UTF-16 > f").await, "aa aa b\n");
    api.edit_file(edit("a", true, "")).await.unwrap();
    assert_eq!(sandbox.sh("iconv -f UTF-16 f").await, "aa\n");

    let more = |count| {
        let same = Replacement { old_text: "\n".into(), new_text: "\n".into(), replace_all: false };
        EditFileRequest { more_edits: vec![same; count], ..edit("aa", false, "") }
    };
    assert_eq!(api.edit_file(more(99)).await.unwrap().into_inner().replacements, 100);
    assert_refused(api.edit_file(more(100)).await, Code::InvalidArgument, "more_edits");
    let bytes = request!(WriteFileRequest { path: "f", data: &b"\xFF"[..], keep_style: true });
    assert_refused(api.write_file(bytes).await, Code::InvalidArgument, "keep_style needs UTF-8");
    api.write_file(request!(WriteFileRequest { path: "f", data: "exact\n" })).await.unwrap();
    assert_eq!(sandbox.sh("cat f").await, "exact\n");
}

#[tokio::test]
async fn folders_are_listed_in_pages_and_their_entries_moved_and_removed() {
    let sandbox = Fixture::start().await;
    let mut api = sandbox.api();
    sandbox.sh("mkdir -p d/sub; echo x > d/sub/f; chmod 500 d/sub/f; ln -s sub d/link; touch d/{a,b,.hidden}").await;
    let (mut listed, mut page_token) = (Vec::new(), String::new());
    for _ in 0..3 {
        let list = request!(ListFilesRequest { path: "d", page_size: 2, page_token: page_token });
        let page = api.list_files(list).await.unwrap().into_inner();
        listed.extend(
            page.files
                .iter()
                .map(|f| format!("{} {:?} {}", &f.path[13..], f.r#type(), f.link_target)),
        );
        page_token = page.next_page_token;
    }
    assert_eq!(
        listed,
        [".hidden File ", "a File ", "b File ", "link Symlink sub", "sub Directory "]
    );
    assert_eq!(page_token, "");

    let rename = |from: &str, to: &str, overwrite: bool| {
        request!(MoveFileRequest { source: from, destination: to, overwrite: overwrite })
    };
    assert_refused(
        api.move_file(rename("d/a", "d/b", false)).await,
        Code::AlreadyExists,
        "overwrite",
    );
    api.move_file(rename("d/a", "d/b", true)).await.unwrap();
    api.move_file(rename("d/b", "/tmp/b", false)).await.unwrap();
    api.move_file(rename("d", "~/other/mount", false)).await.unwrap();
    let moved =
        sandbox.sh("ls; ls /tmp/b; cd ~/other; find mount -printf '%p %y %m\n' | sort").await;
    assert_eq!(
        moved,
        "/tmp/b\nmount d 755\nmount/.hidden f 644\nmount/link l 777\nmount/sub d 755\nmount/sub/f f 500\n"
    );

    let remove = |path: &str, recursive: bool| {
        request!(RemoveFileRequest { path: path, recursive: recursive })
    };
    api.remove_file(remove("~/other/mount/link", true)).await.unwrap();
    assert_refused(
        api.remove_file(remove("~/other/mount/sub", false)).await,
        Code::FailedPrecondition,
        "recursive",
    );
    assert_refused(
        api.remove_file(remove("~/other/..", true)).await,
        Code::InvalidArgument,
        "cannot be",
    );
    api.remove_file(remove("~/other/mount", true)).await.unwrap();
    assert_refused(api.remove_file(remove("~/other/mount", true)).await, Code::NotFound, "mount");
}

#[tokio::test]
async fn files_are_found_by_name_and_lines_by_content() {
    let sandbox = Fixture::start().await;
    let make = r"mkdir -p src/deep .git; ln -s .. src/up; mkfifo src/pipe; seq 1500 > many
        printf '\xef\xbb\xbfneedle\r\nhay\r\nNeedle' > a.py; echo needle | tee src/deep/b.py src/c.rs .git/d.py
        printf 'needle\0' > binary; printf '%05000d needle\n' 0 > long";
    sandbox.sh(make).await;
    // Ignore files apply only on request.
    sandbox.sh("echo src > .gitignore").await;
    let globs: [(_, _, &[&str]); 6] = [
        ("*.py", "", &["a.py"]),
        ("**/*.py", "", &["a.py", "src/deep/b.py"]),
        ("./src/**/*.{py,rs}", "", &["src/c.rs", "src/deep/b.py"]),
        ("/workspace/*/?.rs", "/tmp", &["src/c.rs"]),
        ("*/b.py", "src", &["src/deep/b.py"]),
        ("absent/*", "", &[]),
    ];
    for (pattern, path, expected) in globs {
        let found = sandbox
            .api()
            .glob(request!(GlobRequest { pattern: pattern, path: path }))
            .await
            .unwrap();
        let expected: Vec<_> = expected.iter().map(|path| format!("/workspace/{path}")).collect();
        assert_eq!(found.into_inner().paths, expected, "{pattern}");
    }
    let unclosed = sandbox.api().glob(request!(GlobRequest { pattern: "[a" })).await;
    assert_refused(unclosed, Code::InvalidArgument, "pattern");

    let grep = async |pattern: &str, path: &str| {
        sandbox.api().grep(request!(GrepRequest { pattern: pattern, path: path })).await
    };
    let found = grep("(?i)^needle$", "").await.unwrap().into_inner().matches;
    let found: Vec<_> =
        found.iter().map(|m| format!("{}:{}:{}", &m.path[11..], m.line_number, m.line)).collect();
    assert_eq!(
        found,
        ["a.py:1:needle", "a.py:3:Needle", "src/c.rs:1:needle", "src/deep/b.py:1:needle"]
    );
    let long = grep("needle", "long").await.unwrap().into_inner().matches.remove(0).line;
    assert!(long.len() < 1010 && long.starts_with('…') && long.ends_with(" needle"));
    let many = grep(r"\d", "many").await.unwrap().into_inner();
    assert_eq!((many.matches.len(), many.truncated), (1000, true));
    let wide = request!(GrepRequest { pattern: "a", lines_after: 1001 });
    assert_refused(sandbox.api().grep(wide).await, Code::InvalidArgument, "lines_after");
    assert_refused(grep("(", "").await, Code::InvalidArgument, "unclosed group");
    assert_refused(grep("a", "absent").await, Code::NotFound, "absent");
    assert_refused(grep("a", "binary").await, Code::FailedPrecondition, "binary");
}

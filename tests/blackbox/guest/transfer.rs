//! Tests streamed uploads and downloads of files and folders.

use futures::{StreamExt, TryStreamExt, stream};

use super::*;

pub fn pieces(
    path: &str,
    archive: bool,
    content: &[u8],
) -> impl futures::Stream<Item = UploadRequest> + use<> {
    let data = content
        .chunks(700_001)
        .map(|data| UploadRequest { data: data.to_vec().into(), ..Default::default() });
    let first = request!(UploadRequest { path: path, archive: archive });
    stream::iter([first].into_iter().chain(data).collect::<Vec<_>>())
}

pub async fn download(
    sandbox: &Fixture,
    path: &str,
    archive: bool,
) -> Result<Response<Vec<u8>>, Status> {
    let pieces =
        sandbox.api().download(request!(DownloadRequest { path: path, archive: archive })).await?;
    pieces.into_inner().map_ok(|piece| Vec::from(piece.data)).try_concat().await.map(Response::new)
}

pub fn noise(length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(1).fill(&mut bytes);
    bytes
}

#[tokio::test]
async fn a_file_of_any_size_is_uploaded_and_downloaded_unchanged() {
    let sandbox = Fixture::start().await;
    for length in [0, 1, 40 << 20] {
        let content = noise(length);
        let stored = sandbox.api().upload(pieces("in/file", false, &content)).await.unwrap();
        assert_eq!(stored.into_inner().size_bytes as usize, length);
        assert_eq!(sandbox.sh("stat -c '%U %s' in/file").await, format!("user {length}\n"));
        assert!(download(&sandbox, "in/file", false).await.unwrap().into_inner() == content);
    }
    assert_refused(download(&sandbox, "absent", false).await, Code::NotFound, "absent");
    assert_refused(download(&sandbox, "in", false).await, Code::InvalidArgument, "archive");
    let forbidden = sandbox.api().upload(pieces("/etc/file", false, &noise(8 << 20))).await;
    assert_refused(forbidden, Code::PermissionDenied, "/etc/file");
}

#[tokio::test]
async fn an_upload_that_is_abandoned_blocks_nothing_and_leaves_the_old_file() {
    let sandbox = Fixture::start().await;
    sandbox.sh("echo old > file").await;
    sandbox.sh(&watch_drafts(".")).await;
    for _ in 0..10 {
        let (mut api, unfinished) =
            (sandbox.api(), pieces("file", false, b"half").chain(stream::pending()));
        let upload = tokio::spawn(async move { api.upload(unfinished).await });
        sandbox.until("grep -q w$ /tmp/drafts").await;
        // The partial file has no name, so a snapshot cannot save it and a kill cannot leave it
        // behind.
        assert_eq!(sandbox.sh("ls -A").await, "file\n");
        upload.abort();
        sandbox.until("grep -q c$ /tmp/drafts").await;
        assert_eq!(sandbox.sh("ls -A; cat file").await, "file\nold\n");
    }
}

#[tokio::test]
async fn a_folder_is_transferred_as_a_tar_archive() {
    let sandbox = Fixture::start().await;
    let make = "mkdir -p tree/{empty,locked}; cd tree; echo x > locked/$(printf 'long%.0s' {1..50})
        echo y > run; chmod 755 run; touch -d 2020-01-02 run; ln -s run link; chmod 555 locked; cd ..";
    sandbox.sh(make).await;
    let archive = download(&sandbox, "tree", true).await.unwrap().into_inner();
    sandbox.api().upload(pieces("copy", true, &archive)).await.unwrap();
    let describe = "find tree -printf '%p %y %m %u %l\n' -type f -printf '%Ts %s\n' | sort";
    assert_eq!(sandbox.sh(&format!("(cd copy; {describe})")).await, sandbox.sh(describe).await);
    let listed = sandbox
        .exec(request!(ExecRequest { command: "tar -t | head -2", stdin: archive.clone() }))
        .await;
    assert_eq!(listed.stdout.replace("/\n", "\n"), "tree\ntree/empty\n");

    let make = "tar -czf packed.tgz tree; tar -cPf climbs.tar --transform 's,^,../,' tree/run
        seq 10000 > lines; tar -c lines | head -c 5000 > cut.tar";
    sandbox.run(make).await;
    for (name, words) in [
        ("packed.tgz", "compressed"),
        ("climbs.tar", "leads out"),
        ("lines", "not a whole tar"),
        ("cut.tar", "not a whole tar"),
    ] {
        let bad = download(&sandbox, name, false).await.unwrap().into_inner();
        assert_refused(
            sandbox.api().upload(pieces("bad", true, &bad)).await,
            Code::InvalidArgument,
            words,
        );
    }
}

#[tokio::test]
async fn an_upload_says_what_it_wrote() {
    let sandbox = Fixture::start().await;
    let make = "mkdir -p a/empty many/deep; echo x > a/f; ln a/f a/same; ln -s f a/link
        touch many/top many/deep/{1..20001}; tar -cf a.tar a; tar -cf many.tar many; ln -s a/f alias";
    sandbox.sh(make).await;
    let files = async |path, archive, content: &[u8]| {
        let stored = sandbox.api().upload(pieces(path, archive, content)).await.unwrap();
        let files = stored.into_inner().files.into_iter();
        Vec::from_iter(files.map(|file| format!("{} {}", file.path, file.digest)))
    };
    let tar = async |name| download(&sandbox, name, false).await.unwrap().into_inner();
    let sum = |bytes: &str| hex::encode(<sha2::Sha256 as sha2::Digest>::digest(bytes));
    assert_eq!(files("alias", false, b"y").await, [format!("/workspace/a/f {}", sum("y"))]);
    let expected = [
        format!("/tmp/a/f {}", sum("x\n")),
        format!("/tmp/a/link link:{}", sum("f")),
        format!("/tmp/a/same {}", sum("x\n")),
    ];
    assert_eq!(files("/tmp", true, &tar("a.tar").await).await, expected);
    assert_eq!(sandbox.sh("stat -c %h /tmp/a/same").await, "2\n");
    let expected = ["/tmp/many/deep ".into(), format!("/tmp/many/top {}", sum(""))];
    assert_eq!(files("/tmp", true, &tar("many.tar").await).await, expected);
}

#[tokio::test]
async fn an_interrupted_or_truncated_archive_leaves_each_file_old_or_complete() {
    let sandbox = Fixture::start().await;
    let make = "mkdir new old; echo new > new/a; seq 100000 > new/b; tar -cf new.tar -C new a b
        echo old | tee old/a > old/b";
    sandbox.sh(make).await;
    let archive = download(&sandbox, "new.tar", false).await.unwrap().into_inner();
    let state = async || sandbox.sh("ls -A old; cat old/*").await.replace('\n', " ");
    // Cut inside a file, between two files, inside a header, and inside the second file.
    for (length, a) in [(514, "old"), (1024, "old"), (1100, "old"), (9000, "new")] {
        let cut = sandbox.api().upload(pieces("old", true, &archive[..length])).await;
        assert_refused(cut, Code::InvalidArgument, "cut short");
        assert_eq!(state().await, format!("a b {a} old "));
    }

    sandbox.sh(&watch_drafts("old")).await;
    let (mut api, half) = (sandbox.api(), pieces("old", true, &archive[..99_000]));
    let upload = tokio::spawn(async move { api.upload(half.chain(stream::pending())).await });
    // The first file is closed only once the second has begun.
    sandbox.until("grep -q c /tmp/drafts").await;
    assert_eq!(state().await, "a b new old ");
    upload.abort();
    sandbox.until("grep -q c.*c /tmp/drafts").await;
    assert_eq!(state().await, "a b new old ");
}

#[tokio::test]
async fn an_entry_that_is_superseded_never_replaces_the_old_file() {
    let sandbox = Fixture::start().await;
    let make =
        "echo void > f; tar -cf twice.tar f; seq 10000 > f; tar -rf twice.tar f; echo old > f";
    sandbox.sh(make).await;
    let archive = download(&sandbox, "twice.tar", false).await.unwrap().into_inner();
    sandbox.api().upload(pieces(".", true, &archive[..9000])).await.unwrap_err();
    assert_eq!(sandbox.sh("cat f").await, "old\n");
    sandbox.api().upload(pieces(".", true, &archive)).await.unwrap();
    assert_eq!(sandbox.sh("tail -1 f").await, "10000\n");
}

#[tokio::test]
async fn a_full_disk_leaves_the_old_file_and_nothing_else() {
    let sandbox = Fixture::start().await;
    let make = "seq 100000 > f; tar -cf new.tar f; echo old > /dev/shm/f
        cat /dev/zero > /dev/shm/filler 2>/dev/null; truncate -s -64K /dev/shm/filler";
    sandbox.sh(make).await;
    let archive = download(&sandbox, "new.tar", false).await.unwrap().into_inner();
    let (mut api, path, large) = (sandbox.api(), "/dev/shm/f", "x".repeat(1 << 20));
    let write = request!(WriteFileRequest { path: path, data: large.clone() });
    let add = WriteFileRequest { keep_existing: true, ..write.clone() };
    let edit = request!(EditFileRequest { path: path, old_text: "old", new_text: large });
    for error in [
        api.upload(pieces("/dev/shm", true, &archive)).await.unwrap_err(),
        api.upload(pieces(path, false, &archive)).await.unwrap_err(),
        api.write_file(write).await.unwrap_err(),
        api.write_file(add).await.unwrap_err(),
        api.edit_file(edit).await.unwrap_err(),
    ] {
        assert!(
            error.code() == Code::ResourceExhausted && error.message().contains(path),
            "{error}"
        );
    }
    assert_eq!(sandbox.sh("ls -A /dev/shm; cat /dev/shm/f").await, "f\nfiller\nold\n");
}

#[tokio::test]
async fn a_download_names_a_file_that_changes_while_it_is_read() {
    let sandbox = Fixture::start().await;
    for archive in [false, true] {
        sandbox.sh("truncate -s 30M log").await;
        let request = request!(DownloadRequest { path: "log", archive: archive });
        let pieces = sandbox.api().download(request).await.unwrap().into_inner();
        sandbox.sh("truncate -s 1 log").await;
        let warnings = pieces.map_ok(|piece| piece.warnings).try_concat().await.unwrap();
        assert!(warnings.len() == 1 && warnings[0].starts_with("/workspace/log changed"));
    }
}

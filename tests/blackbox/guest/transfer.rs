//! Streamed files and folders.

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
async fn a_file_of_any_size_goes_in_and_comes_out_the_same() {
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
    for _ in 0..10 {
        let (mut api, unfinished) =
            (sandbox.api(), pieces("file", false, b"half").chain(stream::pending()));
        let upload = tokio::spawn(async move { api.upload(unfinished).await });
        sandbox.until("grep -q half .berth-*").await;
        upload.abort();
        sandbox.until("[ \"$(ls -A)\" = file ]").await;
        assert_eq!(sandbox.sh("cat file").await, "old\n");
    }
}

#[tokio::test]
async fn a_folder_travels_as_a_tar_archive() {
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

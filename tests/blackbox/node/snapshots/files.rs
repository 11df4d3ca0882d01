//! Tests snapshots of files that are hard to copy.

use super::*;

fn with_disk(disk_bytes: i64) -> pb::CreateSandboxRequest {
    let resources = Some(pb::Resources { disk_bytes, ..Default::default() });
    pb::CreateSandboxRequest { resources, ..Default::default() }
}

async fn small_copy(service: &Service, snapshot_id: &str) -> Sandbox {
    let request =
        pb::CreateSandboxRequest { snapshot_id: snapshot_id.into(), ..with_disk(10 << 20) };
    service.sandbox("copy").create_with(request).await
}

async fn used_mib(sandbox: &Sandbox) -> u64 {
    sandbox.sh("du -sm . | cut -f1").await.parse().unwrap()
}

#[tokio::test]
async fn holes_in_sparse_files_take_no_space_in_the_store_or_in_a_copy() {
    let service = Launch::sandbox().start().await;
    let sandbox = service.sandbox("a").create_with(with_disk(10 << 20)).await;
    let make = "truncate -s 1T empty disk
        for mib in 0 7 8 500000; do
            head -c 300000 /dev/urandom | dd of=disk bs=1M seek=$mib conv=notrunc status=none
        done
        for mib in $(seq 50); do echo $mib | dd of=dots bs=1M seek=$mib status=none; done";
    sandbox.sh(make).await;
    let saved = snapshot(&sandbox, "s").await.unwrap();
    assert!(saved.added_bytes < 2 << 20 && saved.size_bytes > 2 << 40, "{saved:?}");

    let copy = small_copy(&service, "s").await;
    let look = "stat -c %s empty disk; md5sum dots
        for mib in 0 7 500000; do dd if=disk bs=1M skip=$mib count=2 status=none | md5sum; done";
    assert_eq!(copy.sh(look).await, sandbox.sh(look).await);
    assert!(used_mib(&copy).await <= 3);
    assert_eq!(snapshot_with(&copy, "again", "s", true).await.unwrap(), saved);
}

#[tokio::test]
async fn hard_links_count_once_and_come_back_as_links() {
    let service = Launch::sandbox().start().await;
    let sandbox = service.sandbox("a").create_with(with_disk(10 << 20)).await;
    sandbox.sh("head -c 3000000 /dev/urandom > 0; for n in $(seq 30); do ln 0 $n; done").await;
    snapshot(&sandbox, "s").await.unwrap();
    let copy = small_copy(&service, "s").await;
    assert_eq!(fingerprint(&copy).await, fingerprint(&sandbox).await);
    assert!(used_mib(&copy).await <= 4);

    copy.sh("echo through another name >> 17").await;
    restore(&copy, "s").await.unwrap();
    assert_eq!(fingerprint(&copy).await, fingerprint(&sandbox).await);
}

#[tokio::test]
async fn files_that_change_during_a_snapshot_affect_no_other_file() {
    let service = Launch::sandbox().start().await;
    let sandbox = service.sandbox("a").create().await;
    let make = "mkdir z-folder; echo moved > z-folder/file; seq 9999 > z-shrinks; echo 1 > z-grows
        touch z-vanishes z-pipe z-link; echo linked > z-name1; ln z-name1 z-name2; echo safe > zz";
    sandbox.sh(make).await;
    let pending = stalled_snapshot(&service, "a", "s").await;
    let change = "mv z-folder elsewhere; echo 1 > z-shrinks; echo 2 >> z-grows
        rm z-vanishes z-pipe z-link z-name1; mkfifo z-pipe; ln -s zz z-link";
    sandbox.sh(change).await;
    assert!(resume(&sandbox, pending).await.unwrap().left_out.is_empty());

    let copy = service.sandbox("b").create_with(from_snapshot("s")).await;
    let content = copy.sh("cat elsewhere/file z-shrinks z-grows z-name2 z-link | xargs").await;
    assert_eq!(content, "moved 1 1 2 linked safe");
}

#[tokio::test]
async fn a_write_through_mapped_memory_is_saved() {
    let service = Launch::sandbox().start().await;
    let sandbox = service.sandbox("a").create().await;
    // The second write is to a page that is dirty already, which changes none of the file's times.
    let writer = r#"echo 000 > mapped
python3 - > /dev/null 2>&1 <<'END' &
import mmap, os, time
file = open("mapped", "r+b")
memory = mmap.mmap(file.fileno(), 0)
memory[:3] = b"one"
while not os.path.exists("/tmp/go"):
    time.sleep(0.02)
memory[:3] = b"two"
END
until grep -q one mapped; do sleep 0.02; done
until [ $(( $(date +%s) - $(stat -c %Z mapped) )) -ge 2 ]; do sleep 0.1; done"#;
    sandbox.sh(writer).await;
    snapshot(&sandbox, "first").await.unwrap();
    sandbox.sh("touch /tmp/go; until grep -q two mapped; do sleep 0.02; done").await;
    snapshot(&sandbox, "second").await.unwrap();
    let copy = service.sandbox("b").create_with(from_snapshot("second")).await;
    assert_eq!(copy.sh("cat mapped").await, "two");
}

#[tokio::test]
async fn long_paths_are_kept_and_one_that_is_too_long_is_named() {
    let service = Launch::sandbox().start().await;
    let sandbox = service.sandbox("a").create().await;
    snapshot(&sandbox, "empty").await.unwrap();
    let descend = |levels: usize, then: &str| {
        format!(
            "python3 -c \"import os\nfor _ in range({levels}):\n \
             os.makedirs('d' * 200, exist_ok=True); os.chdir('d' * 200)\n{then}\""
        )
    };
    sandbox.sh(&descend(40, "open('deep', 'w').write('kept')")).await;
    assert!(snapshot_with(&sandbox, "long", "", true).await.unwrap().left_out.is_empty());

    sandbox.sh(&descend(62, "")).await;
    let left_out = snapshot(&sandbox, "longer").await.unwrap().left_out;
    assert!(left_out[0].starts_with("/workspace/ddd") && left_out[0].contains("12288 bytes"));
    assert_eq!(reason(snapshot_with(&sandbox, "last", "", true).await), "SNAPSHOT_REFUSED");

    restore(&sandbox, "empty").await.unwrap();
    assert_eq!(sandbox.sh("ls").await, "");
    restore(&sandbox, "longer").await.unwrap();
    assert_eq!(sandbox.sh(&descend(40, "print(open('deep').read())")).await, "kept");
}

#[tokio::test]
async fn a_verified_snapshot_misses_nothing_that_a_job_keeps_moving() {
    let service = Launch::sandbox().start().await;
    let sandbox = service.sandbox("a").create().await;
    let start = r#"mkdir -p left/out right; echo precious > left/out/result
for side in left right; do mkdir $side/{1..200}; done
sleep 1000 & asleep=$!; kill -STOP $asleep
python3 - > /dev/null 2>&1 <<'END' &
import itertools, os
places = ["left/out", "left/out.tmp", "right/out"]
for n in itertools.count():
    os.rename(places[n % 3], places[(n + 1) % 3])
    open(f"passing{n}", "w").close()
    os.remove(f"passing{n}")
    open("/tmp/alive", "w").close()
END"#;
    sandbox.sh(start).await;
    let copy = service.sandbox("b").create().await;
    for round in 0..8 {
        let id = format!("s{round}");
        sandbox.sh("rm -f /tmp/alive; until [ -e /tmp/alive ]; do sleep 0.02; done").await;
        snapshot_with(&sandbox, &id, "", true).await.unwrap();
        restore(&copy, &id).await.unwrap();
        assert_eq!(copy.sh("cat */out*/result").await, "precious");
    }
    assert_eq!(sandbox.sh("cut -d' ' -f3 /proc/$asleep/stat").await, "T");
}

#[tokio::test]
async fn a_snapshot_that_is_cancelled_in_its_last_pass_resumes_the_processes() {
    let service = Launch::sandbox().start().await;
    let sandbox = service.sandbox("a").create().await;
    sandbox.sh(HOLD_THE_MIDDLE).await;
    let source = service.sandbox("a");
    let pending = tokio::spawn(async move { snapshot_with(&source, "s", "", true).await });
    // The first pass does not see this file. The last pass waits for the file's lease, which a
    // paused process holds.
    sandbox.sh("until [ -e /tmp/reached ]; do sleep 0.02; done").await;
    sandbox.sh(&HOLD_THE_MIDDLE.replace("middle", "late").replace("/tmp/", "/tmp/late-")).await;
    let container = &service.containers()[0];
    // No process is started in the container from here on, since the pause would stop it too.
    let go = berth_api::sandbox::v1::WriteFileRequest {
        sandbox_id: "a".into(),
        path: "/tmp/go".into(),
        ..Default::default()
    };
    service.sandboxes().write_file(go).await.unwrap();
    let is_paused = || berth_tests::docker(&["top", container, "-o", "pid,s"]).contains('T');
    eventually("the pause", async || is_paused().then_some(())).await;
    delete(&service, "s").await;
    assert_eq!(reason(pending.await.unwrap()), "SNAPSHOT_CANCELLED");
    sandbox.sh("touch /tmp/late-go; wait").await;
}

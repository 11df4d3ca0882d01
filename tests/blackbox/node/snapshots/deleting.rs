//! Tests what is left in the snapshot store after a delete, a cancel or a failure.

use std::path::Path;

use super::*;

/// Enough for a pack to be written before the snapshot reaches `middle`.
const A_PACK_AND_MORE: &str = "head -c 12000000 /dev/urandom > data";

fn files_under(directory: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path());
    paths.flat_map(|path| if path.is_dir() { files_under(&path) } else { vec![path] }).collect()
}

async fn the_store_empties(service: &Service) {
    let is_empty = |directory| files_under(&service.data_dir().join(directory)).is_empty();
    let emptied = async || (is_empty("snapshots/tenants") && is_empty("baselines")).then_some(());
    eventually("the store to empty", emptied).await;
}

fn mentions(service: &Service, text: &str) -> bool {
    let mut contents = files_under(service.data_dir()).into_iter().flat_map(fs::read);
    contents.any(|content| String::from_utf8_lossy(&content).contains(text))
}

async fn stalled_after_a_pack(service: &Service, id: &str) -> Pending {
    let before = packs(service).len();
    service.sandbox("a").sh(A_PACK_AND_MORE).await;
    let pending = stalled_snapshot(service, "a", id).await;
    eventually("a pack", async || (packs(service).len() > before).then_some(())).await;
    pending
}

#[tokio::test]
async fn a_deleted_snapshot_leaves_no_content_or_name_even_in_a_shared_pack() {
    let service = Launch::sandbox().start().await;
    let sandbox = service.sandbox("a").create().await;
    sandbox.sh("echo PRIVATE-content > PRIVATE-name; echo KEPT-content > kept").await;
    snapshot(&sandbox, "old").await.unwrap();
    sandbox.sh("rm PRIVATE-name").await;
    snapshot(&sandbox, "new").await.unwrap();
    assert!(mentions(&service, "PRIVATE-content") && mentions(&service, "PRIVATE-name"));

    delete(&service, "old").await;
    eventually("it to go", async || (!mentions(&service, "PRIVATE-")).then_some(())).await;
    check(&service, "new").await.unwrap();
    delete(&service, "new").await;
    the_store_empties(&service).await;
}

#[tokio::test]
async fn deleting_a_sandbox_cancels_its_snapshots() {
    let service = Launch::sandbox().start().await;
    let sandbox = service.sandbox("a").create().await;
    let pending = stalled_after_a_pack(&service, "begun").await;
    let deleting = async {
        assert_eq!(sandbox.sh("echo commands go on").await, "commands go on");
        sandbox.delete().await;
    };
    let (queued, ()) = tokio::join!(snapshot(&sandbox, "queued"), deleting);
    assert!(queued.is_err());
    assert_eq!(reason(pending.await.unwrap()), "SNAPSHOT_CANCELLED");
    the_store_empties(&service).await;
}

#[tokio::test]
async fn deleting_a_snapshot_in_flight_cancels_it_on_any_service() {
    let service = Launch::sandbox().start().await;
    let store = service.data_dir().join("snapshots");
    let other = Launch::sandbox().flag("snapshot-store", store.display()).start().await;
    let sandbox = service.sandbox("a").create().await;
    for (id, deleter) in [("far", &other), ("near", &service)] {
        let pending = stalled_after_a_pack(&service, id).await;
        delete(deleter, id).await;
        assert_eq!(reason(resume(&sandbox, pending).await), "SNAPSHOT_CANCELLED");
        the_store_empties(&service).await;
        sandbox.sh("wait").await;
    }
}

#[tokio::test]
async fn a_snapshot_keeps_what_it_reuses_from_one_that_another_service_deletes() {
    let service = Launch::sandbox().start().await;
    let store = service.data_dir().join("snapshots");
    let other = Launch::sandbox().flag("snapshot-store", store.display()).start().await;
    let sandbox = service.sandbox("a").create().await;
    sandbox.sh("head -c 100000 /dev/urandom > reused").await;
    snapshot(&sandbox, "old").await.unwrap();
    let bystander = service.sandbox("b").create().await;
    bystander.sh("echo BYSTANDER > file").await;
    snapshot(&bystander, "unrelated").await.unwrap();

    let pending = stalled_snapshot(&service, "a", "new").await;
    delete(&other, "old").await;
    delete(&other, "unrelated").await;
    eventually("a collection", async || (!mentions(&service, "BYSTANDER")).then_some(())).await;
    assert!(resume(&sandbox, pending).await.unwrap().added_bytes < 10_000);
    check(&service, "new").await.unwrap();
}

#[tokio::test]
async fn a_snapshot_that_fails_or_crashes_leaves_nothing() {
    let mut service = Launch::sandbox().start().await;
    service.sandbox("a").create().await;
    let pending = stalled_after_a_pack(&service, "failed").await;
    berth_tests::docker(&["kill", &service.containers()[0]]);
    assert_eq!(reason(pending.await.unwrap()), "SNAPSHOT_INTERRUPTED");
    the_store_empties(&service).await;

    let _pending = stalled_after_a_pack(&service, "crashed").await;
    service.kill();
    service.restart().await;
    the_store_empties(&service).await;
}

#[tokio::test]
async fn the_snapshot_made_for_a_fork_is_deleted_with_the_copy() {
    let service = Launch::sandbox().start().await;
    service.sandbox("a").create().await.sh("echo content > file").await;
    let fork = pb::ForkSandboxRequest { sandbox_id: "a".into(), new_sandbox_id: "b".into() };
    service.sandboxes().fork_sandbox(fork).await.unwrap();
    assert!(!packs(&service).is_empty());
    service.sandbox("b").delete().await;
    the_store_empties(&service).await;
}

#[tokio::test]
async fn snapshots_stop_before_the_disk_is_full_and_a_full_disk_can_be_freed() {
    // The service runs in a mount namespace of its own, where its data directory is a small disk.
    let scratch = tempfile::tempdir().unwrap();
    let (program, at) = (scratch.path().join("start"), scratch.path().display());
    let script = format!(
        "#!/bin/sh\nmkdir {at}/disk; ln -s /proc/$$/root{at}/disk {at}/inside\n\
         exec unshare -rm sh -c 'mount -t tmpfs -o size=20m tmpfs {at}/disk && exec \"$@\"' - {} \"$@\"",
        berth_tests::binary("berth-sandbox").display()
    );
    // Another process writes the script. If this one did, a child forked meanwhile could hold the
    // file open and keep it from being executed.
    run(Command::new("sh")
        .args(["-c", r#"echo "$1" > "$0"; chmod +x "$0""#])
        .arg(&program)
        .arg(script));
    let launch = Launch::sandbox().program(&program).flag("data-dir", format!("{at}/disk"));
    let service = launch.start().await;
    let disk = scratch.path().join("inside");
    let packs = || files_under(&disk.join("snapshots/tenants/default/packs"));

    let sandbox = service.sandbox("a").create().await;
    sandbox.sh("head -c 19500000 /dev/urandom > data").await;
    assert_eq!(reason(snapshot(&sandbox, "large").await), "SNAPSHOT_STORE_FULL");
    eventually("its packs to go", async || packs().is_empty().then_some(())).await;
    sandbox.sh("truncate -s 3000000 data").await;
    snapshot(&sandbox, "small").await.unwrap();

    fs::write(disk.join("filler"), vec![1; 20 << 20]).unwrap_err();
    check(&service, "small").await.unwrap();
    assert_eq!(snapshot_with(&sandbox, "same", "small", true).await.unwrap().snapshot_id, "small");
    delete(&service, "small").await;
    eventually("its packs to go", async || packs().is_empty().then_some(())).await;
    fs::write(disk.join("more"), vec![1; 20 << 20]).unwrap_err();
    sandbox.delete().await;
    nothing_is_left(&service).await;
}

#[tokio::test]
async fn a_fork_that_is_abandoned_or_crashes_leaves_no_snapshot() {
    let mut service = Launch::sandbox().start().await;
    let sandbox = service.sandbox("a").create().await;
    sandbox.sh(&format!("{A_PACK_AND_MORE}{HOLD_THE_MIDDLE}")).await;
    let fork =
        |id: &str| pb::ForkSandboxRequest { sandbox_id: "a".into(), new_sandbox_id: id.into() };
    let mut api = service.sandboxes();
    tokio::select! {
        early = api.fork_sandbox(fork("abandoned")) => panic!("ended early: {early:?}"),
        _ = sandbox.sh("until [ -e /tmp/reached ]; do sleep 0.02; done") => {}
    }
    sandbox.sh("touch /tmp/go").await;
    the_store_empties(&service).await;

    // Simulates a crash just after a copy was deleted, by putting the copy's snapshot back.
    let folder = service.data_dir().join("snapshots/tenants/default/snapshots");
    api.fork_sandbox(fork("deleted")).await.unwrap();
    let left = files_under(&folder).remove(0);
    let root = fs::read(&left).unwrap();
    api.fork_sandbox(fork("kept")).await.unwrap();
    service.sandbox("deleted").delete().await;
    eventually("its snapshot to go", async || (!left.exists()).then_some(())).await;
    service.kill();
    fs::write(&left, root).unwrap();
    // A service that does not have the copy must leave its snapshot alone.
    let store = service.data_dir().join("snapshots");
    let _other = Launch::sandbox().flag("snapshot-store", store.display()).start().await;
    service.restart().await;
    eventually("it to go again", async || (!left.exists()).then_some(())).await;
    assert_eq!(files_under(&folder).len(), 1);
}

#[tokio::test]
async fn deleting_a_sandbox_waits_for_no_part_of_a_restore_or_a_create() {
    let service = Launch::sandbox().start().await;
    let sandbox = service.sandbox("a").create().await;
    snapshot(&sandbox, "s").await.unwrap();
    let hang = |path: &Path| {
        fs::remove_file(path).unwrap();
        run(Command::new("mkfifo").arg(path));
    };

    // The delete arrives between the restore's two reads, while it is starting a container.
    sandbox.park().await;
    hang(&files_under(&service.data_dir().join("baselines"))[0]);
    let deleting = async {
        eventually("a container", async || service.containers().pop()).await;
        sandbox.delete().await;
    };
    let (restored, ()) = tokio::join!(restore(&sandbox, "s"), deleting);
    assert_eq!(reason(restored), "SNAPSHOT_CANCELLED");

    let pins = || files_under(&service.data_dir().join("snapshots/tenants/default/pins"));
    eventually("its pin to go", async || pins().is_empty().then_some(())).await;
    hang(&packs(&service)[0]);
    let deleting = async {
        eventually("the create to begin", async || pins().pop()).await;
        sandbox.delete().await;
    };
    let (created, ()) = tokio::join!(sandbox.try_create(from_snapshot("s")), deleting);
    assert_eq!(reason(created), "SNAPSHOT_CANCELLED");
    nothing_is_left(&service).await;
}

//! Tests what becomes of files outside the volumes when their container stops, goes or moves.

use berth_api::sandbox::v1::BootCause;
use berth_tests::{docker, unique_name};
use tempfile::TempDir;

use super::*;

fn as_root() -> pb::CreateSandboxRequest {
    let image = "berth-test-alpine".into();
    pb::CreateSandboxRequest { image, user: "root".into(), ..Default::default() }
}

fn from(snapshot_id: &str) -> pb::CreateSandboxRequest {
    pb::CreateSandboxRequest { snapshot_id: snapshot_id.into(), ..Default::default() }
}

/// Runs a command once the service has noticed what happened to the container.
async fn sh_later(sandbox: &Sandbox, command: &str) -> String {
    let request = pb::ExecRequest { command: command.into(), ..Default::default() };
    eventually(command, async || sandbox.try_exec(request.clone()).await.ok()).await.stdout
}

fn stored(service: &Service) -> usize {
    let folder = service.data_dir().join("snapshots/tenants/default/snapshots");
    fs::read_dir(folder).map_or(0, Iterator::count)
}

#[tokio::test]
async fn a_killed_container_loses_nothing_and_a_removed_one_goes_back_to_its_snapshot() {
    let service = Launch::sandbox().start().await;
    let sandbox = service.sandbox("a").create_with(as_root()).await;
    let show = "cat /opt/a /workspace/a; ls /opt";
    sandbox.sh("echo 1 | tee /opt/a /workspace/a; rm -r /opt/tools").await;
    snapshot(&sandbox, "kept").await.unwrap();
    sandbox.sh("echo 2 | tee /opt/a /workspace/a").await;
    snapshot(&sandbox, "deleted").await.unwrap();
    delete(&service, "deleted").await;

    docker(&["kill", &service.containers()[0]]);
    assert_eq!(sh_later(&sandbox, show).await, "2\n2\na\n");
    assert!(!sandbox.get().await.container_lost);
    docker(&["rm", "--force", &service.containers()[0]]);
    assert_eq!(sh_later(&sandbox, show).await, "1\n2\na\n");
    let described = sandbox.get().await;
    assert_eq!((described.boot_cause(), described.container_lost), (BootCause::Reset, true));
}

#[tokio::test]
async fn parking_keeps_the_layer_in_a_private_snapshot_or_else_in_its_container() {
    let mut service = super::super::sweeping().start().await;
    let sandbox = service.sandbox("a").create_with(as_root()).await;
    sandbox.sh("touch /tmp/a; rm /tmp/a").await;
    sandbox.park().await;
    assert_eq!((stored(&service), service.containers().len()), (0, 0));

    sandbox.sh("echo 1 >/opt/a").await;
    sandbox.park().await;
    snapshot(&sandbox, "parked").await.unwrap();
    let listed = service.sandboxes().list_snapshots(pb::ListSnapshotsRequest::default()).await;
    assert_eq!((listed.unwrap().into_inner().snapshots.len(), service.containers().len()), (1, 0));
    assert_eq!(service.sandbox("b").create_with(from("parked")).await.sh("cat /opt/a").await, "1");
    service.sandbox("b").delete().await;
    delete(&service, "parked").await;
    assert_eq!(sandbox.sh("cat /opt/a; echo 2 >/opt/a").await, "1");

    // With a file in place of this folder, the store takes nothing.
    let packs = service.data_dir().join("snapshots/tenants/default/packs");
    let aside = packs.with_extension("aside");
    fs::rename(&packs, &aside).unwrap();
    fs::write(&packs, "").unwrap();
    sandbox.park().await;
    fs::remove_file(&packs).unwrap();
    fs::rename(&aside, &packs).unwrap();
    service.restart().await;
    super::super::wait_for_sweep(&service).await;
    assert_eq!(
        docker(&["inspect", "--format={{.State.Status}}", &service.containers()[0]]),
        "exited"
    );
    let sandbox = service.sandbox("a");
    assert_eq!(sandbox.sh("cat /opt/a").await, "2");
    assert!(!sandbox.get().await.container_lost);
    sandbox.delete().await;
    eventually("the private snapshot to go", async || (stored(&service) == 0).then_some(())).await;
}

#[tokio::test]
async fn a_parked_layer_that_is_lost_falls_back_to_the_latest_snapshot() {
    let service = Launch::sandbox().start().await;
    let sandbox = service.sandbox("a").create_with(as_root()).await;
    sandbox.sh("echo saved >/opt/a").await;
    snapshot(&sandbox, "s").await.unwrap();
    sandbox.park().await;
    let folder = service.data_dir().join("snapshots/tenants/default/snapshots");
    for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        if !path.ends_with("s") {
            fs::remove_file(path).unwrap();
        }
    }
    assert_eq!(sandbox.sh("cat /opt/a").await, "saved");
    assert!(sandbox.get().await.container_lost);
}

#[tokio::test]
async fn a_layer_found_damaged_while_it_is_written_leaves_nothing_of_itself() {
    let service = Launch::sandbox().start().await;
    let sandbox = service.sandbox("a").create_with(as_root()).await;
    sandbox.sh("echo saved >/opt/a").await;
    snapshot(&sandbox, "s").await.unwrap();
    sandbox.sh("touch /etc/later; head -c 300000 /dev/urandom >/opt/tools/tool").await;
    sandbox.park().await;
    let pack = packs(&service).into_iter().max_by_key(|it| it.metadata().unwrap().len()).unwrap();
    let mut content = fs::read(&pack).unwrap();
    content[200_000] ^= 1;
    fs::write(pack, content).unwrap();
    assert_eq!(sandbox.sh("test ! -e /etc/later && tool && cat /opt/a").await, "tool\nsaved");
    assert!(sandbox.get().await.container_lost);
}

#[tokio::test]
async fn a_repeated_snapshot_counts_only_if_a_crash_had_kept_it_out_of_the_record() {
    let mut service = Launch::sandbox().start().await;
    let sandbox = service.sandbox("a").create_with(as_root()).await;
    sandbox.sh("echo 1 >/opt/a").await;
    snapshot(&sandbox, "first").await.unwrap();
    let mut records = fs::read_dir(service.data_dir().join("sandboxes")).unwrap();
    let record = records.next().unwrap().unwrap().path();
    let before = fs::read(&record).unwrap();
    sandbox.sh("echo 2 >/opt/a").await;
    snapshot(&sandbox, "second").await.unwrap();
    service.kill();
    fs::write(record, before).unwrap();
    service.restart().await;

    let sandbox = service.sandbox("a");
    for id in ["second", "first"] {
        snapshot(&sandbox, id).await.unwrap();
    }
    docker(&["rm", "--force", &service.containers()[0]]);
    assert_eq!(sh_later(&sandbox, "cat /opt/a").await, "2\n");
}

#[tokio::test]
async fn holes_outside_the_volumes_stay_holes_and_count_for_nothing() {
    let service = Launch::sandbox().start().await;
    let resources = Some(pb::Resources { disk_bytes: 8 << 20, ..Default::default() });
    let request = pb::CreateSandboxRequest { resources, ..as_root() };
    let sandbox = service.sandbox("a").create_with(request).await;
    sandbox.sh("cd /opt; truncate -s 1000G empty; truncate -s 40M some; echo x >>some").await;
    let show = "cd /opt; stat -c %s empty; md5sum some; du -k empty some";
    let before = sandbox.sh(show).await;
    snapshot(&sandbox, "s").await.unwrap();
    sandbox.park().await;
    assert_eq!(sandbox.sh(show).await, before);
}

#[tokio::test]
async fn a_snapshot_gives_no_right_to_its_image() {
    let mut service = Launch::sandbox().start().await;
    snapshot(&service.sandbox("a").create_with(as_root()).await, "s").await.unwrap();
    service.set_flag("grant-image", "acme=berth-test-alpine");
    service.restart().await;
    assert_eq!(reason(service.sandbox("b").try_create(from("s")).await), "IMAGE_UNAVAILABLE");
}

#[tokio::test]
async fn a_restore_keeps_its_boot_unless_it_must_put_the_images_files_back() {
    let service = Launch::sandbox().start().await;
    let sandbox = service.sandbox("a").create_with(as_root()).await;
    let boot_id = sandbox.get().await.boot_id;
    snapshot(&sandbox, "start").await.unwrap();
    sandbox.sh("mkdir /tmp/a; touch /tmp/a/b /workspace/c").await;
    restore(&sandbox, "start").await.unwrap();
    assert_eq!(sandbox.sh("find /tmp /workspace -mindepth 1").await, "");
    assert_eq!(sandbox.get().await.boot_id, boot_id);

    sandbox.sh("rm /opt/tools/tool; touch /workspace/c").await;
    restore(&sandbox, "start").await.unwrap();
    assert_eq!(sandbox.sh("tool; ls /workspace").await, "tool");
    assert_eq!(sandbox.get().await.boot_cause(), BootCause::Restored);
}

/// Deletes its image when it is dropped.
struct Image(String);

impl Image {
    fn build(name: &str, note: &str) -> Self {
        let container = docker(&["create", "--memory=64m", "--pids-limit=16", "berth-test-alpine"]);
        let id = docker(&["commit", "--change", &format!("ENV NOTE={note}"), &container, name]);
        docker(&["rm", &container]);
        Self(id)
    }
}

impl Drop for Image {
    fn drop(&mut self) {
        let _ = Command::new("docker").args(["rmi", "--force", &self.0]).output();
    }
}

#[tokio::test]
async fn a_snapshot_moves_to_a_node_that_has_its_image_and_to_no_other() {
    let store = TempDir::new().unwrap();
    let launch = || Launch::sandbox().flag("snapshot-store", store.path().display());
    let name = unique_name();
    let first = Image::build(&name, "first");
    let _second;
    let (here, there) = tokio::join!(launch().start(), launch().start());
    let request = pb::CreateSandboxRequest { image: name.clone(), ..as_root() };
    let sandbox = here.sandbox("a").create_with(request.clone()).await;
    sandbox.sh("echo moved >/etc/note").await;
    assert_eq!(snapshot(&sandbox, "root").await.unwrap().image_digest, first.0);
    let plain = pb::CreateSandboxRequest { user: String::new(), ..request };
    let plain = here.sandbox("plain").create_with(plain).await;
    plain.sh("echo portable | tee note /tmp/note").await;
    snapshot(&plain, "portable").await.unwrap();

    _second = Image::build(&name, "second");
    let moved = there.sandbox("a").create_with(from("root")).await;
    assert_eq!(moved.sh("echo $NOTE $(id -un); cat /etc/note").await, "first root\nmoved");
    let other = pb::CreateSandboxRequest { image: "berth-base".into(), ..from("root") };
    assert_eq!(reason(there.sandbox("b").try_create(other).await), "SNAPSHOT_REFUSED");
    let other = pb::CreateSandboxRequest { user: "not-in-the-image".into(), ..from("root") };
    assert_eq!(reason(there.sandbox("b").try_create(other).await), "SNAPSHOT_REFUSED");

    tokio::join!(sandbox.delete(), plain.delete(), moved.delete());
    let digest = first.0.clone();
    drop(first);
    let refusal = there.sandbox("a").try_create(from("root")).await;
    assert!(refusal.as_ref().is_err_and(|it| it.message().contains(&digest)), "{refusal:?}");
    assert_eq!(reason(refusal), "IMAGE_UNAVAILABLE");
    let portable = there.sandbox("a").create_with(from("portable")).await;
    assert_eq!(portable.sh("echo $NOTE; cat note /tmp/note").await, "second\nportable\nportable");
}

#[tokio::test]
async fn another_node_runs_the_setup_again_and_keeps_what_came_out_differently() {
    let store = TempDir::new().unwrap();
    let launch = |version: &str| {
        let launch = Launch::sandbox().flag("snapshot-store", store.path().display());
        launch.flag("build-env", format!("VERSION={version}"))
    };
    let (here, there) = tokio::join!(launch("1").start(), launch("2").start());
    let script = "mkdir /lib /same; touch /lib/package-$VERSION /same/kept /same/deleted".into();
    let setup = Some(pb::Setup { script, ..Default::default() });
    let sandbox =
        here.sandbox("a").create_with(pb::CreateSandboxRequest { setup, ..as_root() }).await;
    sandbox.sh("touch /lib/mine; rm /same/deleted").await;
    snapshot(&sandbox, "s").await.unwrap();
    // The two nodes share an engine, so the second would otherwise use the first one's build.
    sandbox.delete().await;
    berth_tests::remove_instance(here.instance());
    let moved = there.sandbox("a").create_with(from("s")).await;
    assert_eq!(moved.sh("echo /lib/* /same/*").await, "/lib/mine /lib/package-2 /same/kept");
    assert!(moved.get().await.setup_rebuilt);
    moved.park().await;
    moved.sh("true").await;
    assert!(!moved.get().await.setup_rebuilt);
}

//! Tests taking and restoring snapshots, forking sandboxes, and collecting unused data.

mod deleting;
mod files;
mod layers;
mod property;

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use berth_api::sandbox::v1::{self as pb, SandboxState};
use berth_tests::{Launch, S3, Sandbox, Service, eventually, reason, run};
use tokio::task::JoinHandle;
use tonic::Status;

use super::{metric, node, nothing_is_left};

const AWKWARD_FILES: &str = r#"
mkdir -p src/deep empty locked becomes-file
head -c 3000000 /dev/urandom > big; : > nothing; echo one > src/deep/one; echo in > becomes-file/in
echo 'echo hi' > tool; chmod 4750 tool; echo s > locked/secret; chmod 0 locked/secret; chmod 500 locked
ln -s /etc/passwd outside; ln -s nowhere dangling; echo d > becomes-directory
echo odd > $'new\nline \xff'; touch -d '1969-07-20 20:17:40.5' old; echo home > ~/.profile
echo linked > first; ln first second; ln first src/third; echo start > sparse; truncate -s 3M sparse
"#;

const CHANGE_FILES: &str = r#"
rm -r becomes-file becomes-directory dangling ~/.profile; echo f > becomes-file
mkdir -p becomes-directory/sub extra; mkfifo extra/pipe dangling; chmod 644 tool; echo more >> big
cp -p src/deep/one /tmp/time; echo two > src/deep/one; touch -r /tmp/time src/deep/one
rmdir empty; ln -s /tmp empty
rm first; cp -p second first; ln -f old nothing; echo filled >> sparse
"#;

/// Every file's name, type, mode, link count, owner, time, link target and readable content, as the
/// user sees them.
async fn fingerprint(sandbox: &Sandbox) -> String {
    let list = r#"find /workspace ~ -printf '%p %y %m %n %u:%g %T@ %l\n' | sort
        find /workspace ~ -type f -readable -exec md5sum {} + | sort"#;
    sandbox.sh(list).await
}

async fn snapshot(sandbox: &Sandbox, id: &str) -> Result<pb::Snapshot, Status> {
    snapshot_with(sandbox, id, "", false).await
}

async fn snapshot_with(
    sandbox: &Sandbox,
    id: &str,
    unless_same_as: &str,
    verify: bool,
) -> Result<pb::Snapshot, Status> {
    let request = pb::SnapshotSandboxRequest {
        sandbox_id: sandbox.id.clone(),
        snapshot_id: id.into(),
        lifetime: None,
        unless_same_as: unless_same_as.into(),
        verify,
    };
    let response = sandbox.client().snapshot_sandbox(sandbox.request(request)).await?;
    Ok(response.into_inner().snapshot.unwrap())
}

async fn check(service: &Service, id: &str) -> Result<(), Status> {
    let request = pb::CheckSnapshotRequest { snapshot_id: id.into() };
    service.sandboxes().check_snapshot(request).await.map(drop)
}

async fn restore(sandbox: &Sandbox, id: &str) -> Result<(), Status> {
    let request = pb::RestoreSandboxRequest {
        sandbox_id: sandbox.id.clone(),
        snapshot_id: id.into(),
        lease: None,
    };
    sandbox.client().restore_sandbox(sandbox.request(request)).await.map(drop)
}

async fn delete(service: &Service, id: &str) {
    service
        .sandboxes()
        .delete_snapshot(pb::DeleteSnapshotRequest { snapshot_id: id.into() })
        .await
        .unwrap();
}

fn from_snapshot(id: &str) -> pb::CreateSandboxRequest {
    pb::CreateSandboxRequest { snapshot_id: id.into(), ..Default::default() }
}

/// The default tenant's packs, largest last.
pub fn packs(service: &Service) -> Vec<PathBuf> {
    let listed = fs::read_dir(service.data_dir().join("snapshots/tenants/default/packs"));
    let mut packs: Vec<_> =
        listed.into_iter().flatten().map(|entry| entry.unwrap().path()).collect();
    packs.sort_by_cached_key(|pack| pack.metadata().map_or(0, |pack| pack.len()));
    packs
}

/// Takes a file lease on `middle`. The kernel signals the script when the guest opens that file,
/// and blocks the guest until `/tmp/go` exists.
const HOLD_THE_MIDDLE: &str = r#"
rm -f /tmp/held /tmp/reached /tmp/go; echo m > middle
python3 - > /dev/null 2>&1 <<'END' &
import fcntl, os, signal, time
signal.signal(signal.SIGIO, lambda *_: open("/tmp/reached", "w").close())
file = open("middle", "r+")
fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK)
open("/tmp/held", "w").close()
while not os.path.exists("/tmp/go"):
    time.sleep(0.05)
END
until [ -e /tmp/held ]; do sleep 0.02; done
"#;

type Pending = JoinHandle<Result<pb::Snapshot, Status>>;

/// Starts a snapshot, and returns when it has read the files that sort before `middle`. It goes no
/// further until [`resume`].
async fn stalled_snapshot(service: &Service, sandbox_id: &str, id: &str) -> Pending {
    let sandbox = service.sandbox(sandbox_id);
    sandbox.sh(HOLD_THE_MIDDLE).await;
    let (source, id) = (service.sandbox(sandbox_id), id.to_owned());
    let pending = tokio::spawn(async move { snapshot(&source, &id).await });
    sandbox.sh("until [ -e /tmp/reached ]; do sleep 0.02; done").await;
    pending
}

async fn resume(sandbox: &Sandbox, pending: Pending) -> Result<pb::Snapshot, Status> {
    sandbox.sh("touch /tmp/go").await;
    pending.await.unwrap()
}

#[tokio::test]
async fn restore_and_fork_give_the_exact_files() {
    let service = Launch::sandbox().start().await;
    let sandbox = service.sandbox("a").create().await;
    sandbox.sh(AWKWARD_FILES).await;
    let original = fingerprint(&sandbox).await;
    let first = snapshot(&sandbox, "first").await.unwrap();

    sandbox.sh(CHANGE_FILES).await;
    sandbox.sh("(while :; do date > clock; sleep 0.01; done) > /dev/null 2>&1 &").await;
    assert_eq!(snapshot(&sandbox, "first").await.unwrap(), first);
    assert_eq!(reason(restore(&sandbox, "unknown").await), "SNAPSHOT_NOT_FOUND");
    snapshot(&sandbox, "second").await.unwrap();
    restore(&sandbox, "first").await.unwrap();
    assert_eq!(fingerprint(&sandbox).await, original);

    let fork =
        |id: &str| pb::ForkSandboxRequest { sandbox_id: "a".into(), new_sandbox_id: id.into() };
    sandbox.park().await;
    service.sandboxes().fork_sandbox(fork("b")).await.unwrap();
    assert_eq!(
        (sandbox.get().await.state(), service.containers().len()),
        (SandboxState::Parked, 1)
    );
    let copy = service.sandbox("b");
    assert_eq!(fingerprint(&copy).await, original);
    assert_eq!(copy.sh("chmod 400 locked/secret; cat locked/secret").await, "s");

    // The snapshot saw a change that kept the file's size and time, and a repeated fork undoes
    // nothing.
    restore(&copy, "second").await.unwrap();
    service.sandboxes().fork_sandbox(fork("b")).await.unwrap();
    assert_eq!(copy.sh("cat src/deep/one").await, "two");
    assert_eq!(fingerprint(&sandbox).await, original);
    assert_eq!(reason(service.sandboxes().fork_sandbox(fork("a")).await), "ID_TAKEN");
    assert_eq!(reason(snapshot(&copy, "first").await), "ID_TAKEN");
    let stranger = service.sandbox("c").of_tenant("other");
    assert_eq!(reason(stranger.try_create(from_snapshot("first")).await), "SNAPSHOT_NOT_FOUND");
}

#[tokio::test]
async fn a_snapshot_stores_only_what_changed_and_unreferenced_data_is_collected() {
    let service = Launch::sandbox().start().await;
    let sandbox = service.sandbox("a").create().await;
    sandbox.sh("head -c 6000000 /dev/urandom | split -b 3000 -d -a 4").await;
    assert!(snapshot(&sandbox, "s1").await.unwrap().added_bytes > 6_000_000);
    sandbox.sh("echo changed > x1000; mv x0001 renamed").await;
    let second = snapshot(&sandbox, "s2").await.unwrap();
    assert!(second.added_bytes < 200_000, "{second:?}");

    // The one file that is left must not keep the pack that it came in.
    sandbox.sh("rm x*").await;
    snapshot(&sandbox, "s3").await.unwrap();
    snapshot(&sandbox, "s4").await.unwrap();
    let list = pb::ListSnapshotsRequest { page_size: 3, ..Default::default() };
    let page = service.sandboxes().list_snapshots(list).await.unwrap().into_inner();
    assert_eq!((page.snapshots.len(), &page.snapshots[1]), (3, &second));
    let list = pb::ListSnapshotsRequest {
        page_size: 3,
        page_token: page.next_page_token,
        ..Default::default()
    };
    let rest = service.sandboxes().list_snapshots(list).await.unwrap().into_inner();
    assert_eq!((&*rest.snapshots[0].snapshot_id, &*rest.next_page_token), ("s4", ""));
    for id in ["s1", "s2", "s3"] {
        delete(&service, id).await;
    }
    eventually("the old packs to go", async || (packs(&service).len() == 1).then_some(())).await;
    assert!(packs(&service)[0].metadata().unwrap().len() < 10_000);

    // Its baseline has been collected, so this one must stand alone.
    delete(&service, "s4").await;
    eventually("every pack to go", async || packs(&service).is_empty().then_some(())).await;
    snapshot(&sandbox, "s5").await.unwrap();
    let copy = service.sandbox("b").create_with(from_snapshot("s5")).await;
    assert_eq!(fingerprint(&copy).await, fingerprint(&sandbox).await);
}

#[tokio::test]
async fn two_services_share_a_bucket_and_collect_it_while_they_use_it() {
    let s3 = S3::start().await;
    let launch = || {
        let launch = Launch::sandbox().envs(s3.variables());
        launch
            .flag("snapshot-store", "s3://berth/shared/place")
            .flag("snapshot-grace", "3s")
            .start()
    };
    let (here, there) = tokio::join!(launch(), launch());
    let sandbox = here.sandbox("a").create().await;
    sandbox.sh(AWKWARD_FILES).await;
    snapshot(&sandbox, "s0").await.unwrap();

    let collected = "berth_sandbox_snapshot_collected_bytes_total";
    let mut round = 0;
    eventually("a collection", async || {
        round += 1;
        sandbox.sh("head -c 1000 /dev/urandom > changing").await;
        snapshot(&sandbox, &format!("s{round}")).await.unwrap();
        delete(&there, &format!("s{}", round - 1)).await;
        (metric(&here, collected).await + metric(&there, collected).await > 0.0).then_some(())
    })
    .await;

    // All the snapshots shared the first pack, and its unreferenced parts have been blanked.
    check(&there, &format!("s{round}")).await.unwrap();
    let failures = "berth_sandbox_snapshot_collection_failures_total";
    assert_eq!(metric(&here, failures).await + metric(&there, failures).await, 0.0);
    let moved = there.sandbox("a").create_with(from_snapshot(&format!("s{round}"))).await;
    assert_eq!(fingerprint(&moved).await, fingerprint(&sandbox).await);
    let id =
        async |service| Some(node(service).await.snapshot_store_id).filter(|id| !id.is_empty());
    let ids = eventually("the store's id", async || id(&here).await.zip(id(&there).await)).await;
    assert_eq!(ids.0, ids.1);
}

#[tokio::test]
async fn a_copy_that_is_interrupted_is_finished_or_leaves_nothing() {
    let mut service = Launch::sandbox().start().await;
    let sandbox = service.sandbox("a").create().await;
    sandbox.sh("head -c 100000 /dev/urandom > data").await;
    snapshot(&sandbox, "content").await.unwrap();
    sandbox.sh("touch marker").await;
    snapshot(&sandbox, "wanted").await.unwrap();
    let wanted = fingerprint(&sandbox).await;
    sandbox.sh("rm data; touch unwanted").await;

    // The listing is in the second pack. Reading the content from the first now hangs.
    let pack = packs(&service).pop().unwrap();
    let content = fs::read(&pack).unwrap();
    fs::remove_file(&pack).unwrap();
    run(Command::new("mkfifo").arg(&pack));

    let cancelled = service.sandbox("cancelled");
    tokio::select! {
        early = cancelled.try_create(from_snapshot("wanted")) => panic!("ended early: {early:?}"),
        _ = eventually("the create to get far", async || cancelled.try_get().await.ok()) => {}
    }
    eventually("the create to be undone", async || (service.volumes().len() == 2).then_some(()))
        .await;
    assert_eq!(reason(cancelled.try_get().await), "SANDBOX_NOT_FOUND");

    // A restore ends the sandbox's commands, and then reads its baseline, which now hangs instead.
    fs::remove_file(&pack).unwrap();
    fs::write(&pack, &content).unwrap();
    let baselines = fs::read_dir(service.data_dir().join("baselines"));
    let baseline = baselines.unwrap().next().unwrap().unwrap().path();
    fs::remove_file(&baseline).unwrap();
    run(Command::new("mkfifo").arg(&baseline));
    let victim = pb::ExecRequest {
        command: "touch started; sleep 600".into(),
        shell: "victim".into(),
        ..Default::default()
    };
    let restoring = async {
        sandbox.sh("until [ -e started ]; do sleep 0.05; done").await;
        restore(&sandbox, "wanted").await
    };
    tokio::select! {
        early = restoring => panic!("ended early: {early:?}"),
        killed = sandbox.try_exec(victim) => assert_eq!(killed.unwrap().exit_code, 137),
    }
    service.kill();
    fs::remove_file(&baseline).unwrap();
    service.restart().await;
    let sandbox = service.sandbox("a");
    assert_eq!(fingerprint(&sandbox).await, wanted);

    sandbox.delete().await;
    fs::write(&pack, vec![0; content.len()]).unwrap();
    assert_eq!(reason(sandbox.try_create(from_snapshot("wanted")).await), "SNAPSHOT_DAMAGED");
    nothing_is_left(&service).await;
}

#[tokio::test]
async fn copies_of_very_many_files_all_finish() {
    let service = Launch::sandbox().start().await;
    let copy = async |id: &str| {
        let sandbox = service.sandbox(id).create().await;
        sandbox.sh("seq 20100 | xargs touch").await;
        snapshot(&sandbox, id).await.unwrap();
        sandbox.sh("rm 1 20100").await;
        restore(&sandbox, id).await.unwrap();
        assert_eq!(sandbox.sh("ls | wc -l").await, "20100");
    };
    tokio::join!(copy("a"), copy("b"));
}

#[tokio::test]
async fn files_that_equal_a_snapshot_are_not_stored_again() {
    let service = Launch::sandbox().start().await;
    let sandbox = service.sandbox("a").create().await;
    sandbox.sh(AWKWARD_FILES).await;
    let first = snapshot(&sandbox, "first").await.unwrap();
    let again = async |sandbox| snapshot_with(sandbox, "again", "first", false).await.unwrap();

    sandbox.sh("touch passing; rm passing").await;
    assert_eq!(again(&sandbox).await, first);
    for baseline in fs::read_dir(service.data_dir().join("baselines")).unwrap() {
        fs::remove_file(baseline.unwrap().path()).unwrap();
    }
    assert_eq!(again(&sandbox).await, first);
    let copy = service.sandbox("b").create_with(from_snapshot("first")).await;
    assert_eq!(again(&copy).await, first);
    assert_eq!(reason(check(&service, "again").await), "SNAPSHOT_NOT_FOUND");

    let same_size_and_time = "cp -p tool /tmp/t; echo 'echo ho' > tool; touch -r /tmp/t tool";
    let changes = ["chmod 700 empty", "ln -sf else dangling", "rm nothing", same_size_and_time];
    for (n, change) in changes.into_iter().enumerate() {
        sandbox.sh(change).await;
        let id = format!("s{n}");
        assert_eq!(snapshot_with(&sandbox, &id, "first", false).await.unwrap().snapshot_id, id);
        restore(&sandbox, "first").await.unwrap();
        assert_eq!(again(&sandbox).await, first, "{change}");
    }
}

#[tokio::test]
async fn damage_is_detected_loses_no_live_file_and_is_not_reused() {
    let service = Launch::sandbox().start().await;
    let sandbox = service.sandbox("a").create().await;
    let spoil = |spoil: fn(&mut Vec<u8>)| {
        for pack in packs(&service)
            .iter()
            .filter(|pack| pack.metadata().is_ok_and(|pack| pack.len() > 100_000))
        {
            let Ok(mut content) = fs::read(pack) else { continue };
            spoil(&mut content);
            fs::write(pack, content).unwrap();
        }
    };
    let flip: fn(&mut Vec<u8>) = |pack| pack[50_000] = pack[50_000].wrapping_add(1);
    sandbox.sh("head -c 100000 /dev/urandom > data").await;
    snapshot(&sandbox, "s1").await.unwrap();
    check(&service, "s1").await.unwrap();
    spoil(flip);

    sandbox.sh("echo work > report").await;
    let live = fingerprint(&sandbox).await;
    assert_eq!(reason(restore(&sandbox, "s1").await), "SNAPSHOT_DAMAGED");
    assert_eq!(fingerprint(&sandbox).await, live);
    assert_eq!(reason(check(&service, "s1").await), "SNAPSHOT_DAMAGED");
    snapshot(&sandbox, "s2").await.unwrap();
    check(&service, "s2").await.unwrap();

    // The damage has not been detected yet. The second round repeats the call.
    for damage in [flip, Vec::clear] {
        spoil(damage);
        assert_eq!(snapshot_with(&sandbox, "s3", "s2", true).await.unwrap().snapshot_id, "s3");
        check(&service, "s3").await.unwrap();
    }
    let copy = service.sandbox("b").create_with(from_snapshot("s3")).await;
    assert_eq!(fingerprint(&copy).await, live);
}

#[tokio::test]
async fn stalled_snapshots_block_no_other_sandbox() {
    let service = Launch::sandbox().start().await;
    let stall = async |n| {
        let id = format!("slow{n}");
        service.sandbox(&id).create().await.sh("head -c 2000000 /dev/urandom > data").await;
        let pending = stalled_snapshot(&service, &id, &id).await;
        (id, pending)
    };
    let stalled = futures::future::join_all((0..9).map(stall)).await;

    let neighbour = service.sandbox("neighbour").create().await;
    neighbour.sh("seq 3000 | xargs touch").await;
    snapshot(&neighbour, "mine").await.unwrap();
    restore(&neighbour, "mine").await.unwrap();
    assert!(stalled.iter().all(|(_, pending)| !pending.is_finished()));
    for (id, pending) in stalled {
        resume(&service.sandbox(&id), pending).await.unwrap();
    }
}

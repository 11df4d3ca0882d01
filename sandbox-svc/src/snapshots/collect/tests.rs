//! Tests of garbage collection, with two services that share an in-memory store.

use std::time::Duration;

use berth_api::sandbox::v1::Snapshot;
use object_store::ObjectStoreExt;
use object_store::memory::InMemory;

use super::super::format::Chunk;
use super::super::store::{pack_path, path};
use super::*;

const NOW: Duration = Duration::ZERO;
const SOON: Duration = Duration::from_secs(60);
const IN_TWO_HOURS: Duration = Duration::from_secs(7200);
const NONE: [&str; 0] = [];

/// Two services on one store, whose packs are numbered from 1.
async fn services(packs: &[&'static str]) -> (Store, Store) {
    let objects = Arc::new(InMemory::new());
    for (pack, content) in (1..).zip(packs) {
        objects.put(&pack_path("t", pack), (*content).into()).await.unwrap();
    }
    (Store::new(objects.clone(), "here"), Store::new(objects, "there"))
}

fn key(id: &str) -> Key {
    Key { tenant: "t".into(), id: id.into() }
}

/// A root that uses one byte at each of these packs and offsets.
fn root(id: &str, bytes: &[(u64, u32)]) -> Root {
    let chunk = |&(pack, offset)| Chunk { pack, offset, length: 1, ..Default::default() };
    Root {
        snapshot: Snapshot { snapshot_id: id.into(), ..Default::default() },
        nonce: id.into(),
        packs: bytes.iter().map(|(pack, _)| (*pack, 2)).collect(),
        extents: Some(Extents::of_chunks(&Vec::from_iter(bytes.iter().map(chunk)))),
        ..Default::default()
    }
}

async fn add(store: &Store, root: Root) -> Root {
    store.create(&path("t", SNAPSHOTS, &root.nonce), root.to_bytes()).await.unwrap();
    root
}

/// The content of the packs after a collection, with `_` for what was blanked.
async fn packs_after(store: &Store, wait: Duration) -> Vec<String> {
    // Let the tasks that remove dropped notes run.
    tokio::task::yield_now().await;
    store.collect("t", Scope::Everything, SystemTime::now() + wait).await.unwrap();
    let mut packs = Vec::new();
    for pack in store.list_objects("t", PACKS).await.unwrap() {
        let content = store.read(&pack.location).await.unwrap().unwrap();
        packs.push(String::from_utf8_lossy(&content).replace('\0', "_"));
    }
    packs
}

#[tokio::test]
async fn a_delete_frees_exactly_what_no_other_snapshot_needs() {
    let (here, there) = services(&["ab", "cd"]).await;
    add(&here, root("old", &[(1, 0), (1, 1), (2, 0), (2, 1)])).await;
    add(&here, root("new", &[(2, 1)])).await;
    here.delete(&key("old")).await.unwrap();
    // The other service knows of the delete only from the trash, as this one would after a crash.
    assert_eq!(packs_after(&there, NOW).await, ["_d"]);
    assert!(there.list_objects("t", TRASH).await.unwrap().is_empty());
}

#[tokio::test]
async fn a_root_without_extents_keeps_its_packs_whole() {
    let (here, _) = services(&["ab"]).await;
    add(&here, Root { extents: None, ..root("old", &[(1, 0)]) }).await;
    add(&here, root("new", &[(1, 1)])).await;
    here.delete(&key("new")).await.unwrap();
    assert_eq!(packs_after(&here, IN_TWO_HOURS).await, ["ab"]);
}

#[tokio::test]
async fn another_services_save_keeps_its_deleted_baseline_until_it_ends() {
    let (here, there) = services(&["ab"]).await;
    let baseline = add(&here, root("old", &[(1, 0), (1, 1)])).await;
    let pin = there.notes.write("t", PINS, "new", baseline.needs()).await.unwrap();
    assert!(there.may_reuse("t", &baseline).await.unwrap());
    here.delete(&key("old")).await.unwrap();
    assert_eq!(packs_after(&here, NOW).await, ["ab"]);

    add(&there, root("new", &[(1, 0)])).await;
    drop(pin);
    assert_eq!(packs_after(&here, NOW).await, ["a_"]);
}

#[tokio::test]
async fn a_save_reuses_nothing_that_another_service_has_condemned() {
    let (here, there) = services(&["ab"]).await;
    let kept = root("kept", &[(1, 0)]);
    let condemned = root("condemned", &[(1, 1)]);
    let _condemnation = here.notes.write("t", CONDEMNED, "", condemned.needs()).await.unwrap();
    assert!(there.may_reuse("t", &add(&here, kept).await).await.unwrap());
    assert!(!there.may_reuse("t", &add(&here, condemned).await).await.unwrap());
}

#[tokio::test]
async fn a_save_that_fails_frees_its_packs_at_once() {
    let (here, _) = services(&[]).await;
    let pin = here.notes.write("t", PINS, "s", Extents::default()).await.unwrap();
    pin.put_pack(pin.id, "ab".into()).await.unwrap();
    assert_eq!(packs_after(&here, NOW).await, ["ab"]);
    drop(pin);
    assert_eq!(packs_after(&here, NOW).await, NONE);
}

#[tokio::test]
async fn data_left_by_a_crash_is_freed_at_the_next_start_or_after_the_copy_timeout() {
    for restarts in [true, false] {
        let (here, there) = services(&[]).await;
        let pin = here.notes.write("t", PINS, "s", Extents::default()).await.unwrap();
        pin.put_pack(pin.id, "ab".into()).await.unwrap();
        assert_eq!(packs_after(&there, SOON).await, ["ab"]);
        let left = if restarts {
            packs_after(&Store::new(here.objects.clone(), "here"), NOW).await
        } else {
            packs_after(&there, IN_TWO_HOURS).await
        };
        assert_eq!(left, NONE);
        // Had the writer been alive, it would have noticed.
        assert!(!pin.exists().await.unwrap());
    }
}

#[tokio::test]
async fn a_delete_cancels_another_services_save() {
    let (here, there) = services(&[]).await;
    let pin = there.notes.write("t", PINS, "s", Extents::default()).await.unwrap();
    assert!(matches!(here.delete(&key("other")).await, Err(SnapshotError::NotFound(_))));
    assert!(pin.exists().await.unwrap());
    here.delete(&key("s")).await.unwrap();
    assert!(!pin.exists().await.unwrap());
}

#[tokio::test]
async fn a_pack_with_no_root_or_pin_is_kept_until_the_copy_timeout() {
    let (here, _) = services(&["ab"]).await;
    assert_eq!(packs_after(&here, SOON).await, ["ab"]);
    assert_eq!(packs_after(&here, IN_TWO_HOURS).await, NONE);
}

#[tokio::test]
async fn a_snapshot_is_deleted_when_its_lifetime_ends() {
    let (here, _) = services(&["ab"]).await;
    let mut brief = root("brief", &[(1, 0)]);
    brief.snapshot.expire_time = Some((SystemTime::now() + SOON / 2).into());
    add(&here, brief).await;
    assert_eq!(packs_after(&here, NOW).await, ["ab"]);
    packs_after(&here, SOON).await;
    assert!(here.find(&key("brief")).await.unwrap().is_none());
    assert_eq!(packs_after(&here, SOON).await, NONE);
}

#[tokio::test]
async fn a_damaged_root_keeps_what_it_may_need_until_it_is_repaired() {
    let (here, _) = services(&["ab", "cd"]).await;
    add(&here, root("old", &[(1, 0), (1, 1), (2, 0)])).await;
    let torn = path("t", SNAPSHOTS, "torn");
    here.create(&torn, "".into()).await.unwrap();
    here.delete(&key("old")).await.unwrap();
    assert_eq!(packs_after(&here, IN_TWO_HOURS).await, ["ab", "cd"]);
    here.objects.put(&torn, root("torn", &[(1, 0)]).to_bytes().into()).await.unwrap();
    assert_eq!(packs_after(&here, NOW).await, ["a_"]);
}

#[tokio::test]
async fn deleting_a_damaged_root_frees_what_it_kept() {
    let (here, _) = services(&["ab", "cd"]).await;
    here.create(&path("t", SNAPSHOTS, "torn"), "".into()).await.unwrap();
    add(&here, root("other", &[(2, 0)])).await;
    here.delete(&key("other")).await.unwrap();
    assert_eq!(packs_after(&here, IN_TWO_HOURS).await, ["ab", "cd"]);
    here.delete(&key("torn")).await.unwrap();
    assert_eq!(packs_after(&here, NOW).await, ["ab"]);
    assert_eq!(packs_after(&here, IN_TWO_HOURS).await, NONE);
}

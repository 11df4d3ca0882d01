//! Frees what no snapshot needs, with no lock, while other services use the same store.
//!
//! A new snapshot refers to two kinds of pack. Those that it wrote itself are younger than
//! [`ABANDONED_AFTER`], and so are spared. The rest belong to its baseline, which it saw to exist
//! just before it wrote its root. If the baseline is deleted after that, it lies in the trash for
//! the grace period, and protects its packs from there. Live roots are listed before the trash, so
//! a root on its way from one to the other is seen in at least one.
//!
//! This assumes that writing one object takes less than the grace period, and that the clocks of
//! the services and the store differ by much less.

use std::collections::BTreeSet;
use std::time::{Duration, Instant, SystemTime};

use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt, future, stream};
use object_store::ObjectMeta;
use object_store::path::Path;

use super::store::{CONCURRENT_READS, MAX_COPY_TIME, PACKS, SNAPSHOTS, TRASH, pack_path};
use super::{Result, Root, SnapshotError, Store};

/// When a pack that no root has ever named is taken to be left from a crash.
const ABANDONED_AFTER: Duration = MAX_COPY_TIME.saturating_mul(24);

impl Store {
    /// One tenant's failure does not stop the others, and removes nothing of its own.
    #[tracing::instrument(name = "collect snapshots", skip_all)]
    pub async fn collect(&self, now: SystemTime, grace: Duration) -> Result<()> {
        let tenants = self.objects.list_with_delimiter(Some(&Path::from("tenants"))).await?;
        let mut outcome = Ok(());
        for tenant in tenants.common_prefixes.iter().filter_map(Path::filename) {
            outcome = self.collect_tenant(tenant, now, grace).await.and(outcome);
        }
        outcome
    }

    async fn collect_tenant(&self, tenant: &str, now: SystemTime, grace: Duration) -> Result<()> {
        let started = Instant::now();
        let older_than =
            |object: &ObjectMeta, age| SystemTime::from(object.last_modified) + age < now;
        let packs_of = |root: Root| root.packs.into_keys().map(|pack| pack_path(tenant, pack));

        let (mut needed, mut released, mut emptied) =
            (BTreeSet::new(), BTreeSet::new(), Vec::new());
        let mut live = self.roots(tenant, SNAPSHOTS).await?;
        while let Some((_, root)) = live.try_next().await? {
            let expiry = root.snapshot.expire_time.and_then(|time| SystemTime::try_from(time).ok());
            if expiry.is_some_and(|expiry| expiry <= now) {
                self.delete(tenant, &root).await?;
            } else {
                needed.extend(packs_of(root));
            }
        }
        let mut trash = self.roots(tenant, TRASH).await?;
        while let Some((object, root)) = trash.try_next().await? {
            if older_than(&object, grace) {
                released.extend(packs_of(root));
                emptied.push(object.location);
            } else {
                needed.extend(packs_of(root));
            }
        }
        // Else another service may have emptied the trash of a root that we had yet to see.
        if started.elapsed() > grace {
            return Err(SnapshotError::Interrupted(
                "listing took longer than --snapshot-grace".into(),
            ));
        }

        for pack in self.list_objects(tenant, PACKS).await? {
            let unwanted = released.contains(&pack.location) || older_than(&pack, ABANDONED_AFTER);
            if unwanted && !needed.contains(&pack.location) {
                self.remove(&pack.location).await?;
                metrics::counter!("berth_sandbox_snapshot_collected_bytes_total")
                    .increment(pack.size);
            }
        }
        for root in emptied {
            self.remove(&root).await?;
        }
        Ok(())
    }

    async fn roots<'a>(
        &'a self,
        tenant: &str,
        kind: &str,
    ) -> Result<BoxStream<'a, Result<(ObjectMeta, Root)>>> {
        let read = move |object: ObjectMeta| async move {
            Result::Ok(self.read_root(&object.location).await?.map(|root| (object, root)))
        };
        let objects = stream::iter(self.list_objects(tenant, kind).await?);
        Ok(objects.map(read).buffer_unordered(CONCURRENT_READS).try_filter_map(future::ok).boxed())
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use berth_api::sandbox::v1::Snapshot;
    use object_store::ObjectStoreExt;
    use object_store::memory::InMemory;
    use prost::Message;

    use super::super::store::path;
    use super::*;

    const GRACE: Duration = Duration::from_secs(3600);
    const SOON: Duration = Duration::from_secs(60);
    const PAST_GRACE: Duration = Duration::from_secs(7200);
    const NEXT_WEEK: Duration = Duration::from_secs(7 * 86400);

    async fn store_with_packs(count: u64) -> Store {
        let store = Store::new(Arc::new(InMemory::new()));
        for pack in 1..=count {
            store.objects.put(&pack_path("t", pack), "content".into()).await.unwrap();
        }
        store
    }

    async fn add(store: &Store, id: &str, packs: &[u64], expiry: Option<SystemTime>) -> Root {
        let expire_time = expiry.map(Into::into);
        let root = Root {
            snapshot: Snapshot { snapshot_id: id.into(), expire_time, ..Default::default() },
            nonce: id.into(),
            packs: packs.iter().map(|pack| (*pack, 7)).collect(),
            pages: Vec::new(),
        };
        store.create(&path("t", SNAPSHOTS, id), root.encode_to_vec().into()).await.unwrap();
        root
    }

    async fn packs_after(store: &Store, wait: Duration) -> Vec<u64> {
        store.collect(SystemTime::now() + wait, GRACE).await.unwrap();
        let packs = store.list_objects("t", PACKS).await.unwrap();
        packs.iter().map(|pack| pack.location.filename().unwrap().parse().unwrap()).collect()
    }

    #[tokio::test]
    async fn a_snapshot_whose_baseline_is_deleted_as_it_commits_keeps_its_packs() {
        let store = store_with_packs(3).await;
        let baseline = add(&store, "old", &[1, 2], None).await;
        store.delete("t", &baseline).await.unwrap();
        assert_eq!(packs_after(&store, SOON).await, [1, 2, 3]);
        add(&store, "new", &[2, 3], None).await;
        assert_eq!(packs_after(&store, PAST_GRACE).await, [2, 3]);
        assert_eq!(packs_after(&store, NEXT_WEEK).await, [2, 3]);
    }

    #[tokio::test]
    async fn a_pack_with_no_root_waits_until_its_writer_must_have_died() {
        let store = store_with_packs(1).await;
        assert_eq!(packs_after(&store, PAST_GRACE).await, [1]);
        assert_eq!(packs_after(&store, NEXT_WEEK).await, [0; 0]);
    }

    #[tokio::test]
    async fn a_snapshot_goes_when_its_lifetime_ends() {
        let store = store_with_packs(1).await;
        add(&store, "brief", &[1], Some(SystemTime::now() + GRACE)).await;
        assert_eq!(packs_after(&store, SOON).await, [1]);
        assert_eq!(store.list_objects("t", SNAPSHOTS).await.unwrap().len(), 1);
        assert_eq!(packs_after(&store, PAST_GRACE).await, [0; 0]);
        assert_eq!(store.list_objects("t", SNAPSHOTS).await.unwrap().len(), 0);
    }

    #[tokio::test]
    async fn a_root_that_cannot_be_read_stops_all_removal() {
        let store = store_with_packs(1).await;
        store.create(&path("t", SNAPSHOTS, "torn"), "".into()).await.unwrap();
        assert!(store.collect(SystemTime::now() + NEXT_WEEK, GRACE).await.is_err());
        assert_eq!(store.list_objects("t", PACKS).await.unwrap().len(), 1);
    }
}

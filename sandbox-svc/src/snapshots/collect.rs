//! Garbage collection: frees the data that no snapshot needs. It takes no lock, and other services
//! may be using the same store.
//!
//! A save writes a pin, then reads the condemnations, then checks that its baseline still exists.
//! It reuses nothing that is condemned, and removes its pin only after it has written its root.
//!
//! A collection writes a condemnation, then reads the pins, then the roots. It erases only data
//! that is condemned and that no pin or root uses.
//!
//! Each side writes before it reads, so at least one of them sees the other. A pin whose writer
//! seems to have crashed is removed before the roots are read. If that writer is in fact alive, it
//! finds its pin gone and fails. So the safety of data does not depend on any clock.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::SystemTime;

use futures::{StreamExt, TryStreamExt, future, stream};
use object_store::ObjectMeta;
use object_store::path::Path;
use parking_lot::Mutex;

use super::backlog::{Selector, Work};
use super::error::Interruption;
use super::extents::Extents;
use super::notes::{Note, is_abandoned};
use super::store::{
    CONCURRENT_READS, CONDEMNED, PACKS, PINS, SNAPSHOTS, TRASH, number_of, numbered,
};
use super::{Result, Root, SnapshotError, Store};
use crate::ids::Key;

#[derive(Clone, Copy, PartialEq)]
pub enum Scope {
    /// Only the data that deleted, failed and crashed snapshots are known to have left.
    Backlog,
    /// Also any old pack that no root names.
    Everything,
}

/// Each tenant's roots as last listed. A root never changes, so a pass reads only the new ones, and
/// those that share a pack with what it might free.
#[derive(Default)]
pub(super) struct KnownRoots(Mutex<HashMap<String, Arc<Roots>>>);

type Roots = HashMap<Path, Arc<Summary>>;

struct Summary {
    object: ObjectMeta,
    /// `None` if the root is damaged.
    nonce: Option<String>,
    created: Option<SystemTime>,
    expiry: Option<SystemTime>,
    packs: Vec<u64>,
}

impl Store {
    pub async fn tenants(&self) -> Result<Vec<String>> {
        let tenants = self.objects.list_with_delimiter(Some(&Path::from("tenants"))).await?;
        Ok(tenants.common_prefixes.iter().filter_map(Path::filename).map(String::from).collect())
    }

    /// Waits until there may be something to free.
    pub async fn tenants_with_backlog(&self) -> Vec<String> {
        self.notes.backlog.tenants().await
    }

    /// Runs one collection for a tenant, and returns the nonces of the snapshots that it saw. Data
    /// that cannot be freed yet stays in the backlog.
    #[tracing::instrument(name = "collect snapshots", skip_all)]
    pub async fn collect(
        &self,
        tenant: &str,
        scope: Scope,
        now: SystemTime,
    ) -> Result<HashSet<String>> {
        let mut work = self.notes.backlog.take(tenant);
        let result = self.with_copy_timeout(self.pass(tenant, scope, now, &mut work)).await;
        if result.is_err() || !work.released.is_empty() {
            self.notes.backlog.put_back(tenant, work);
        }
        result
    }

    async fn pass(
        &self,
        tenant: &str,
        scope: Scope,
        now: SystemTime,
        work: &mut Work,
    ) -> Result<HashSet<String>> {
        // 1. Gather the data that may no longer be used.
        let trash = self.read_trash(tenant).await?;
        for (_, needs, _) in &trash {
            work.released.add(needs);
        }
        let pins = self.find_notes(tenant, PINS, now).await?;
        let mut packs = Vec::new();
        if scope == Scope::Everything || !pins.dead.is_empty() {
            packs = self.list_objects(tenant, PACKS).await?;
            let is_leftover = |pack: &u64| pins.dead.iter().any(|pin| pin.may_write(*pack));
            work.released
                .add(&Extents::whole(packs.iter().filter_map(number_of).filter(is_leftover)));
            self.remove_dead_notes(tenant, pins.dead, now).await?;
        }
        let roots = self.list_roots(tenant).await?;
        self.delete_expired_or_selected(tenant, &roots, &work.to_delete, now).await?;
        work.to_delete.clear();
        let live: HashSet<_> = roots.values().filter_map(|root| root.nonce.clone()).collect();
        if has_damage(&roots) {
            return Ok(live);
        }
        work.released.add(&abandoned(&packs, &roots, now));

        // 2. Keep what a root needs. Data that only a copy in progress uses must wait.
        let candidates = Extents::whole(work.released.packs());
        let unused = self.unused_by(&roots, candidates).await?;
        work.released = work.released.within(&unused);
        let mut waiting = pinned(&work.released, &pins.live);

        // 3. Condemn the rest, look again for users, and erase what has none.
        let due = Extents::whole(work.released.without(&waiting).packs()).within(&unused);
        let due = due.without(&pinned(&due, &pins.live));
        if !due.is_empty() {
            let condemnation = self.notes.write(tenant, CONDEMNED, "", due.clone()).await?;
            let pins = self.find_notes(tenant, PINS, now).await?;
            let in_use = pinned(&due, &[pins.live, pins.dead].concat());
            let latest = self.list_roots(tenant).await?;
            if has_damage(&latest) {
                return Ok(live);
            }
            let dead = self.unused_by(&latest, due.without(&in_use)).await?;
            // If the store's directory was briefly unmounted, it appeared to have no roots. The
            // condemnation is then missing too.
            if condemnation.check_stored().is_ok() && !condemnation.exists().await? {
                return Err(SnapshotError::Interrupted(Interruption::StoreChanged));
            }
            self.erase(tenant, &dead).await?;
            waiting.add(&in_use);
        }
        work.released = waiting;

        // 4. Remove the trash entries whose data is dealt with. Keep one whose delete has not yet
        // removed the root.
        for (object, needs, nonce) in trash {
            let is_deleted =
                !live.contains(&nonce) || is_abandoned(object.last_modified.into(), now);
            if is_deleted && needs.within(&work.released).is_empty() {
                self.remove(&object.location).await?;
            }
        }
        Ok(live)
    }

    async fn read_trash(&self, tenant: &str) -> Result<Vec<(ObjectMeta, Extents, String)>> {
        let read = |object: ObjectMeta| async move {
            let bytes = self.read(&object.location).await?;
            let root = bytes.and_then(Root::from_bytes).unwrap_or_default();
            Ok((object, root.needs(), root.nonce))
        };
        let objects = stream::iter(self.list_objects(tenant, TRASH).await?);
        objects.map(read).buffer_unordered(CONCURRENT_READS).try_collect().await
    }

    async fn remove_dead_notes(
        &self,
        tenant: &str,
        pins: Vec<Arc<Note>>,
        now: SystemTime,
    ) -> Result<()> {
        self.remove_partial_writes(tenant, pins.clone(), now).await?;
        for pin in pins {
            self.remove(&numbered(tenant, PINS, pin.id)).await?;
        }
        for condemnation in self.find_notes(tenant, CONDEMNED, now).await?.dead {
            self.remove(&numbered(tenant, CONDEMNED, condemnation.id)).await?;
        }
        Ok(())
    }

    async fn list_roots(&self, tenant: &str) -> Result<Arc<Roots>> {
        let known = &self.known_roots.0.lock().get(tenant).cloned().unwrap_or_default();
        let summarise = |object: ObjectMeta| async move {
            let summary = match known.get(&object.location) {
                Some(known) if known.object == object && known.nonce.is_some() => {
                    Some(known.clone())
                }
                known => {
                    let newly_seen = known.is_none_or(|known| known.nonce.is_some());
                    self.summarise(object, newly_seen).await?.map(Arc::new)
                }
            };
            Result::Ok(summary.map(|summary| (summary.object.location.clone(), summary)))
        };
        let objects = stream::iter(self.list_objects(tenant, SNAPSHOTS).await?);
        let roots = objects.map(summarise).buffer_unordered(CONCURRENT_READS);
        let roots = Arc::new(roots.try_filter_map(future::ok).try_collect::<Roots>().await?);
        self.known_roots.0.lock().insert(tenant.into(), roots.clone());
        Ok(roots)
    }

    async fn summarise(&self, object: ObjectMeta, warn: bool) -> Result<Option<Summary>> {
        let (nonce, root) = match self.read_root(&object.location).await {
            Ok(None) => return Ok(None),
            Ok(Some(root)) => (Some(root.nonce.clone()), root),
            Err(error @ SnapshotError::Damaged(_)) => {
                if warn {
                    tracing::warn!(
                        %error,
                        "none of this tenant's data is erased until this snapshot is put back from \
                         a backup, or deleted"
                    );
                }
                (None, Root::default())
            }
            Err(error) => return Err(error),
        };
        let [created, expiry] = [root.snapshot.create_time, root.snapshot.expire_time]
            .map(|time| SystemTime::try_from(time?).ok());
        Ok(Some(Summary {
            object,
            nonce,
            created,
            expiry,
            packs: root.packs.into_keys().collect(),
        }))
    }

    /// Deletes only the roots. The next pass frees their data.
    async fn delete_expired_or_selected(
        &self,
        tenant: &str,
        roots: &Roots,
        selectors: &[Selector],
        now: SystemTime,
    ) -> Result<()> {
        for (path, summary) in roots {
            let id = path.filename().unwrap_or_default();
            let is_selected = |selector: &Selector| {
                summary.created.is_some_and(|created| selector.matches(id, created))
            };
            if summary.expiry.is_some_and(|expiry| expiry <= now)
                || selectors.iter().any(is_selected)
            {
                let key = Key { tenant: tenant.into(), id: id.into() };
                if let Some(root) = self.find_intact(&key).await?
                    && summary.nonce.as_ref() == Some(&root.nonce)
                {
                    self.delete_root(&key, &root).await?;
                }
            }
        }
        Ok(())
    }

    /// The part of `data` that none of `roots` needs.
    async fn unused_by(&self, roots: &Roots, data: Extents) -> Result<Extents> {
        let sharing =
            roots.values().filter(|root| root.packs.iter().any(|pack| data.touches(*pack)));
        let paths = Vec::from_iter(sharing.map(|root| root.object.location.clone()));
        let read = |path: Path| async move { self.read_root(&path).await };
        let roots = stream::iter(paths).map(read).buffer_unordered(CONCURRENT_READS);
        let subtract = |data: Extents, root: Root| future::ok(data.without(&root.needs()));
        roots.try_filter_map(future::ok).try_fold(data, subtract).await
    }
}

/// A damaged root may still be restored from a backup, and it could need any of the tenant's data.
fn has_damage(roots: &Roots) -> bool {
    roots.values().any(|root| root.nonce.is_none())
}

/// The old packs that no root names.
fn abandoned(packs: &[ObjectMeta], roots: &Roots, now: SystemTime) -> Extents {
    let old = packs.iter().filter(|pack| is_abandoned(pack.last_modified.into(), now));
    let mut old: HashSet<_> = old.filter_map(number_of).collect();
    for pack in roots.values().flat_map(|root| &root.packs) {
        old.remove(pack);
    }
    Extents::whole(old)
}

/// The part of `data` that copies in progress use or are writing.
fn pinned(data: &Extents, pins: &[Arc<Note>]) -> Extents {
    let mut used =
        Extents::whole(data.packs().filter(|pack| pins.iter().any(|pin| pin.may_write(*pack))));
    for pin in pins {
        used.add(&data.within(&pin.extents));
    }
    data.within(&used)
}

#[cfg(test)]
mod tests;

//! Notes: small objects in the store, through which the services that share it coordinate.
//!
//! A *pin* says that a copy is using some data, and may write packs numbered from the pin's id. A
//! *condemnation* says that a collection may erase some data. [`super::collect`] explains why the
//! two are enough to keep data safe.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, future, stream};
use object_store::path::Path;
use object_store::{Error, ObjectMeta, ObjectStore, ObjectStoreExt};
use parking_lot::Mutex;
use prost::Message;

use super::backlog::{Backlog, Work};
use super::error::NoSpace;
use super::extents::Extents;
use super::store::{CONCURRENT_READS, MAX_COPY_TIME, PINS, number_of, numbered, pack_path};
use super::{Result, SnapshotError, Store};

/// More packs than any one snapshot writes.
const PACKS_PER_PIN: u64 = 1 << 24;

/// The age at which the writer of a note, or of a pack with no root, must have stopped. It includes
/// a margin for clock skew.
pub const ABANDONED_AFTER: Duration = MAX_COPY_TIME.saturating_add(Duration::from_secs(600));

#[derive(Clone, Message)]
pub struct Note {
    #[prost(fixed64, tag = "1")]
    pub id: u64,
    /// The service that wrote it.
    #[prost(string, tag = "2")]
    instance: String,
    /// Differs for each start of that service.
    #[prost(fixed64, tag = "3")]
    run: u64,
    /// Milliseconds since 1970, by that service's clock.
    #[prost(uint64, tag = "4")]
    written: u64,
    /// The snapshot that is being taken, if one is.
    #[prost(string, tag = "5")]
    pub snapshot_id: String,
    #[prost(message, required, tag = "6")]
    pub extents: Extents,
}

impl Note {
    pub fn may_write(&self, pack: u64) -> bool {
        pack.wrapping_sub(self.id) < PACKS_PER_PIN
    }
}

/// This service's own notes.
pub struct Notes {
    objects: Arc<dyn ObjectStore>,
    instance: String,
    run: u64,
    started: u64,
    held: Mutex<HashMap<Path, Arc<Note>>>,
    pub backlog: Backlog,
}

/// The notes of one kind that a tenant has.
#[derive(Default)]
pub struct Found {
    pub live: Vec<Arc<Note>>,
    /// Those whose writer has stopped.
    pub dead: Vec<Arc<Note>>,
}

/// Keeps a note in the store. Dropping it removes the note, and frees any packs written under it
/// that no root uses.
pub struct NoteGuard {
    notes: Arc<Notes>,
    tenant: String,
    path: Path,
    pub id: u64,
    is_stored: AtomicBool,
    unclaimed: Mutex<Extents>,
}

impl Notes {
    pub fn new(objects: Arc<dyn ObjectStore>, instance: &str) -> Arc<Self> {
        Arc::new(Self {
            objects,
            instance: instance.into(),
            run: random_id(),
            started: now_in_milliseconds(),
            held: Mutex::default(),
            backlog: Backlog::default(),
        })
    }

    /// Writes a note. On a full disk it is kept only in memory, so that reads and deletes still
    /// work. That is safe because no other service can start a save on that disk either.
    pub async fn write(
        self: &Arc<Self>,
        tenant: &str,
        kind: &str,
        snapshot_id: &str,
        extents: Extents,
    ) -> Result<Arc<NoteGuard>> {
        let note = Note {
            id: random_id(),
            instance: self.instance.clone(),
            run: self.run,
            written: now_in_milliseconds(),
            snapshot_id: snapshot_id.into(),
            extents,
        };
        let content = note.encode_to_vec();
        let guard = Arc::new(NoteGuard {
            notes: self.clone(),
            tenant: tenant.into(),
            path: numbered(tenant, kind, note.id),
            id: note.id,
            is_stored: AtomicBool::new(false),
            unclaimed: Mutex::default(),
        });
        self.held.lock().insert(guard.path.clone(), Arc::new(note));
        match guard.put(guard.path.clone(), content.into()).await {
            Ok(()) => guard.is_stored.store(true, Ordering::Relaxed),
            Err(SnapshotError::Full(_)) => {}
            Err(error) => return Err(error),
        }
        Ok(guard)
    }

    /// Whether the writer has stopped, for a note that this service does not hold.
    fn is_dead(&self, note: &Note, object: &ObjectMeta, now: SystemTime) -> bool {
        note.run == self.run
            || (note.instance == self.instance && note.written <= self.started)
            || is_abandoned(object.last_modified.into(), now)
    }
}

impl Store {
    pub(super) async fn find_notes(
        &self,
        tenant: &str,
        kind: &str,
        now: SystemTime,
    ) -> Result<Found> {
        let mut listed = self.list_objects(tenant, kind).await?;
        let mut found = Found::default();
        {
            let held = self.notes.held.lock();
            let folder = Path::from_iter(["tenants", tenant, kind]);
            listed.retain(|object| !held.contains_key(&object.location));
            let own = held.iter().filter(|(path, _)| path.prefix_matches(&folder));
            found.live.extend(own.map(|(_, note)| note.clone()));
        }
        let read = |object: ObjectMeta| async move {
            let Some(id) = number_of(&object) else { return Ok(None) };
            let note = self.read(&object.location).await?;
            Result::Ok(
                note.map(|note| (object, Note { id, ..Note::decode(note).unwrap_or_default() })),
            )
        };
        let notes = stream::iter(listed).map(read).buffer_unordered(CONCURRENT_READS);
        let notes: Vec<_> = notes.try_filter_map(future::ok).try_collect().await?;
        for (object, note) in notes {
            let is_dead = self.notes.is_dead(&note, &object, now);
            let list = if is_dead { &mut found.dead } else { &mut found.live };
            list.push(Arc::new(note));
        }
        Ok(found)
    }
}

impl NoteGuard {
    pub async fn put_pack(self: &Arc<Self>, pack: u64, content: Bytes) -> Result<()> {
        self.check_stored()?;
        self.unclaimed.lock().add(&Extents::whole([pack]));
        self.put(pack_path(&self.tenant, pack), content).await
    }

    pub fn check_stored(&self) -> Result<()> {
        if !self.is_stored.load(Ordering::Relaxed) {
            return Err(SnapshotError::Full(NoSpace::PinNotStored));
        }
        Ok(())
    }

    /// Whether the note is still in the store. Another service cancels a save by removing its pin.
    pub async fn exists(&self) -> Result<bool> {
        match self.notes.objects.head(&self.path).await {
            Err(Error::NotFound { .. }) => Ok(false),
            found => Ok(found.map(|_| true)?),
        }
    }

    /// Records that a root now uses all of the packs written under this pin, except for `unused`.
    pub fn set_unclaimed(&self, unused: Extents) {
        *self.unclaimed.lock() = unused;
    }

    /// A write cannot be cancelled, so it runs in a task that keeps the note alive even if the
    /// caller is dropped.
    async fn put(self: &Arc<Self>, path: Path, content: Bytes) -> Result<()> {
        let guard = self.clone();
        let put = tokio::spawn(async move { guard.notes.objects.put(&path, content.into()).await });
        put.await.map_err(std::io::Error::from)??;
        Ok(())
    }
}

impl Drop for NoteGuard {
    fn drop(&mut self) {
        // If the service is stopping, its next start finds the note.
        let Ok(runtime) = tokio::runtime::Handle::try_current() else { return };
        let notes = self.notes.clone();
        let path = self.path.clone();
        let tenant = self.tenant.clone();
        let released = std::mem::take(self.unclaimed.get_mut());
        let is_pin = path.prefix_matches(&Path::from_iter(["tenants", &tenant, PINS]));
        runtime.spawn(async move {
            let removed = notes.objects.delete(&path).await;
            notes.held.lock().remove(&path);
            if !released.is_empty() || !matches!(removed, Ok(()) | Err(Error::NotFound { .. })) {
                notes.backlog.add(&tenant, Work { released, ..Default::default() });
            } else if is_pin {
                notes.backlog.retry(&tenant);
            }
        });
    }
}

pub fn is_abandoned(written: SystemTime, now: SystemTime) -> bool {
    now.duration_since(written).is_ok_and(|age| age > ABANDONED_AFTER)
}

/// Packs are numbered from a random id rather than named by hash, so no pack is ever written twice.
fn random_id() -> u64 {
    let (high, low) = uuid::Uuid::new_v4().as_u64_pair();
    high ^ low
}

fn now_in_milliseconds() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_millis() as u64)
}

//! Compares the work folder in a snapshot with files from earlier snapshots.
//!
//! Listings hold the hash of every chunk, so only the files that differ are read. No program
//! runs, and so nothing depends on what an image has installed. What a snapshot inherits from its
//! image comes from a snapshot of that image's work folder.

pub(super) mod content;
mod filter;
mod patch;
mod plan;
mod tree;

use std::collections::HashMap;
use std::path::{Component, Path};

use berth_api::sandbox::v1::{
    ChangeKind, CompareSnapshotsRequest, CompareSnapshotsResponse, FileChange, FileSet,
    SnapshotPart,
};
use bytes::Bytes;
use tokio::sync::mpsc;

use self::content::{Reader, length};
use self::filter::{Filter, IgnoreFile};
use self::patch::{Mode, Side};
use self::plan::{Change, Plan};
use self::tree::{Earlier, Tree};
use super::format::Item;
use super::origin::layout_of;
use super::store::blocking;
use super::{Contents, Origin, Result, SnapshotError, Store};
use crate::ids::Key;

const LEFT_OUT_PER_RESPONSE: usize = 100;
const PATCH_BYTES_PER_RESPONSE: usize = 1 << 20;
/// About how much memory a patch takes to make, for each byte of the two versions.
const PATCH_MEMORY_FACTOR: usize = 8;

#[derive(Debug, thiserror::Error)]
pub enum CompareError {
    #[error("there is no folder {folder:?} in {workdir}")]
    NoFolder { folder: String, workdir: String },
    #[error("must be a folder in {0}, with no `..`")]
    NotInWorkdir(String),
    #[error(transparent)]
    Snapshot(#[from] SnapshotError),
}

pub struct Comparison {
    tenant: String,
    workdir: String,
    /// Empty, or a path within the work folder that ends with `/`.
    folder: String,
    request: CompareSnapshotsRequest,
    /// Every snapshot that the request names, by id.
    snapshots: HashMap<String, Contents>,
    /// The image's own files in the work folder, if it has any.
    image: Option<Contents>,
}

type Sender = mpsc::Sender<CompareSnapshotsResponse>;

impl Comparison {
    pub async fn pin(
        store: &Store,
        tenant: String,
        request: CompareSnapshotsRequest,
    ) -> std::result::Result<Self, CompareError> {
        let mut ids = vec![request.snapshot_id.clone()];
        for set in [&request.original, &request.previous].into_iter().flatten() {
            ids.extend(set.parts.iter().map(|part| part.snapshot_id.clone()));
        }
        ids.sort();
        ids.dedup();
        let mut snapshots = HashMap::new();
        for id in ids {
            let key = Key { tenant: tenant.clone(), id };
            let contents = store.pin(&key).await?;
            snapshots.insert(key.id, contents);
        }
        let workdir = match request.root.as_str() {
            "" => layout_of(snapshots[&request.snapshot_id].origin()).workdir,
            root => root.into(),
        };
        let folder = folder(&workdir, &request.path)?;
        Ok(Self { tenant, workdir, folder, request, snapshots, image: None })
    }

    /// The origin whose image must be given to [`Self::set_image`], if it has files to compare with.
    pub fn needs_image(&self) -> Option<&Origin> {
        self.origin().filter(|origin| origin.layout.has_work && self.request.root.is_empty())
    }

    pub fn set_image(&mut self, image: Contents) {
        self.image = Some(image);
    }

    fn origin(&self) -> Option<&Origin> {
        self.snapshots[&self.request.snapshot_id].origin()
    }

    pub async fn send(
        self,
        store: &Store,
        sender: Sender,
    ) -> std::result::Result<(), CompareError> {
        let folder = self.folder.trim_end_matches('/').to_owned();
        let has_folder = store.with_copy_timeout(self.try_send(store, &sender)).await?;
        if has_folder {
            Ok(())
        } else {
            Err(CompareError::NoFolder { folder, workdir: self.workdir })
        }
    }

    /// Returns whether the folder exists.
    async fn try_send(&self, store: &Store, sender: &Sender) -> Result<bool> {
        let listings = self
            .snapshots
            .values()
            .chain(&self.image)
            .map(|contents| contents.root.listing_bytes());
        // Held at once: the original files, the previous ones, the image's, and one whole listing.
        let mut memory = store.comparison_memory.acquire(4 * listings.max().unwrap_or(0)).await;
        let Some(Plan { changes, left_out }) = self.plan(store).await? else { return Ok(false) };
        for left_out in left_out.chunks(LEFT_OUT_PER_RESPONSE) {
            let left_out = left_out.to_vec();
            send(sender, CompareSnapshotsResponse { left_out, ..Default::default() }).await?;
        }
        if self.request.patch {
            let largest = changes.iter().map(Change::patch_bytes).max().unwrap_or(0);
            memory.wait_for(largest as usize * PATCH_MEMORY_FACTOR).await;
            self.send_patch(store, changes, sender).await?;
        } else if self.request.names_only {
            for change in &changes {
                let modified = change.after.as_ref().map(|item| item.entry.modified);
                let modify_time = modified.map(|nanos| prost_types::Timestamp {
                    seconds: nanos.div_euclid(1_000_000_000),
                    nanos: nanos.rem_euclid(1_000_000_000) as i32,
                });
                let change = Some(FileChange { modify_time, ..describe(change, Vec::new()) });
                send(sender, CompareSnapshotsResponse { change, ..Default::default() }).await?;
            }
        } else {
            self.send_files(store, changes, sender).await?;
        }
        Ok(true)
    }

    async fn plan(&self, store: &Store) -> Result<Option<Plan>> {
        let request = &self.request;
        let image = match &self.image {
            Some(image) => Tree::new(
                store.listing(&self.tenant, &image.root).await?,
                &self.workdir,
                &Tree::default(),
            ),
            None => Tree::default(),
        };
        let original =
            self.earlier(store, &request.original.clone().unwrap_or_default(), &image).await?;
        let previous = match &request.previous {
            Some(set) => Some(self.earlier(store, set, &image).await?),
            None => None,
        };
        let contents = &self.snapshots[&request.snapshot_id];
        let now = self.tree(store, contents, &image).await?;
        let folder = self.folder.clone().into_bytes();
        let before = previous.as_ref().unwrap_or(&original);
        if !now.has_folder(&folder) && !before.has_folder(&folder) {
            return Ok(None);
        }
        let mut changes = plan::changes(&folder, &original, before, &now, request.names_only);
        if !request.file.is_empty() {
            changes.retain(|change| &change.path[folder.len()..] == request.file.as_bytes());
        }
        let mut ignore_files = Vec::new();
        if !request.include_ignored {
            let found = filter::ignore_files(&now, &changes);
            let items = Vec::from_iter(found.iter().map(|(_, item)| &**item));
            let mut reader = Reader::new(store, &self.tenant, &items);
            for (scope, item) in &found {
                let text = reader.bytes(item).await?;
                ignore_files.push(IgnoreFile { scope: scope.clone(), text });
            }
        }
        let unreadable = contents.root.snapshot.left_out.clone();
        let request = request.clone();
        let workdir = self.workdir.clone();
        blocking(move || {
            let before = previous.as_ref().unwrap_or(&original);
            let filter = Filter::new(&folder, before, &now, ignore_files, &request.tool_names);
            Ok(Some(Plan::new(changes, &filter, &workdir, unreadable, &request)))
        })
        .await
    }

    /// The work folder, as a sandbox like the compared one would get it from this snapshot.
    async fn tree(&self, store: &Store, contents: &Contents, image: &Tree) -> Result<Tree> {
        Ok(Tree::new(store.listing_for(contents, self.origin()).await?, &self.workdir, image))
    }

    async fn earlier(&self, store: &Store, set: &FileSet, image: &Tree) -> Result<Earlier> {
        let mut earlier = Earlier::default();
        // A whole snapshot has those of the image's files that were left by then.
        if set.parts.first().is_none_or(|first| !first.files.is_empty()) {
            earlier = image.clone().take(&SnapshotPart::default(), &self.workdir);
        }
        for part in &set.parts {
            let tree = self.tree(store, &self.snapshots[&part.snapshot_id], image).await?;
            let mut taken = tree.take(part, &self.workdir);
            if part.verify {
                taken.verify(store, &self.tenant).await?;
            }
            earlier.extend(taken);
        }
        Ok(earlier)
    }

    async fn send_files(&self, store: &Store, changes: Vec<Change>, sender: &Sender) -> Result<()> {
        let mut items = Vec::new();
        for change in &changes {
            items.extend(change.to_hash());
            items.extend(change.after.as_deref());
        }
        let mut reader = Reader::new(store, &self.tenant, &items);
        for change in &changes {
            let mut earlier_digests = change.known_digests();
            for item in change.to_hash() {
                earlier_digests.push(reader.digest(item).await?);
            }
            let described = Some(describe(change, earlier_digests));
            send(sender, CompareSnapshotsResponse { change: described, ..Default::default() })
                .await?;
            let Some(item) = &change.after else { continue };
            let mut pieces = reader.pieces(item);
            while let Some(data) = pieces.next().await? {
                send(sender, CompareSnapshotsResponse { data, ..Default::default() }).await?;
            }
        }
        Ok(())
    }

    async fn send_patch(&self, store: &Store, changes: Vec<Change>, sender: &Sender) -> Result<()> {
        let mut items = Vec::new();
        for change in &changes {
            items.extend(change.before_item());
            items.extend(change.after.as_deref());
        }
        let mut reader = Reader::new(store, &self.tenant, &items);
        for change in &changes {
            let before = side(&mut reader, change.before_item()).await?;
            let after = side(&mut reader, change.after.as_deref()).await?;
            let path = change.path.clone();
            let make = move || Ok(patch::of_file(&path, before.as_ref(), after.as_ref())?);
            let mut patch = Bytes::from(blocking(make).await?);
            while !patch.is_empty() {
                let data = patch.split_to(patch.len().min(PATCH_BYTES_PER_RESPONSE));
                send(sender, CompareSnapshotsResponse { data, ..Default::default() }).await?;
            }
        }
        Ok(())
    }
}

/// The path within the work folder, which is empty or ends with `/`.
fn folder(workdir: &str, path: &str) -> std::result::Result<String, CompareError> {
    let path = Path::new(path);
    let mut folder = String::new();
    for part in path.strip_prefix(workdir).unwrap_or(path).components() {
        match part {
            Component::Normal(name) => folder += &format!("{}/", name.display()),
            Component::CurDir => {}
            _ => return Err(CompareError::NotInWorkdir(workdir.into())),
        }
    }
    Ok(folder)
}

async fn side(reader: &mut Reader<'_>, item: Option<&Item>) -> Result<Option<Side>> {
    let Some(item) = item else { return Ok(None) };
    Ok(Some(Side { mode: content::mode(item), data: reader.bytes(item).await? }))
}

fn describe(change: &Change, earlier_digests: Vec<String>) -> FileChange {
    let kind = match (&change.before, &change.after) {
        (None, _) => ChangeKind::Added,
        (_, None) => ChangeKind::Deleted,
        _ => ChangeKind::Modified,
    };
    let mode = change.after.as_deref().map(content::mode);
    let is_utf8 = str::from_utf8(&change.path).is_ok();
    FileChange {
        path: String::from_utf8_lossy(&change.path).into_owned(),
        exact_path: if is_utf8 { Bytes::new() } else { change.path.clone().into() },
        kind: kind.into(),
        link: mode == Some(Mode::Link),
        executable: mode == Some(Mode::Executable),
        size_bytes: change.after.as_deref().map_or(0, length) as i64,
        earlier_digests,
        modify_time: None,
    }
}

async fn send(sender: &Sender, response: CompareSnapshotsResponse) -> Result<()> {
    sender.send(response).await.map_err(|_| SnapshotError::Cancelled)
}

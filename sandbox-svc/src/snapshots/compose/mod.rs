//! Makes a snapshot from another, with some paths taken from a third. No file is copied.

mod graft;

use std::collections::BTreeMap;
use std::pin::pin;
use std::time::{Duration, SystemTime};

use berth_api::sandbox::v1::{Snapshot, WrittenFile};
use berth_tree::Kind;
use futures::TryStreamExt;

use self::graft::Graft;
use super::commit::finish;
use super::compare::content::{Reader, length};
use super::extents::Extents;
use super::format::Item;
use super::origin::layout_of;
use super::packs::{self, PackWriter};
use super::store::{PINS, blocking};
use super::{Contents, Origin, Result, Root, SnapshotError, Store};
use crate::ids::Key;
use crate::link::absolute;

/// The most that is read to check digests. Holes count, so a sparse file cannot stall the service.
const MAX_HASHED_BYTES: u64 = 64 << 30;

pub struct Composition {
    pub snapshot: Key,
    /// For this and `source`, `None` stands for the image with no changes.
    pub base: Option<String>,
    pub source: Option<String>,
    pub files: Vec<WrittenFile>,
    pub keep_workdir: bool,
    pub lifetime: Option<Duration>,
}

impl Store {
    /// Also returns the positions of the files that did not match their digests.
    #[tracing::instrument(name = "compose snapshot", skip_all)]
    pub async fn compose(&self, request: &Composition) -> Result<(Root, Vec<i32>)> {
        let key = &request.snapshot;
        let base = self.pin_if_named(key, &request.base).await?;
        let source = self.pin_if_named(key, &request.source).await?;
        let roots = Vec::from_iter(base.iter().chain(&source).map(|contents| &contents.root));
        // The one that depends on its image decides which that is.
        let origins = roots.iter().filter_map(|root| root.origin.as_ref());
        let origin = origins.clone().min_by_key(|origin| origin.is_portable).cloned();
        if let Some(chosen) = &origin {
            origins
                .clone()
                .try_for_each(|it| it.check_fits(chosen))
                .map_err(SnapshotError::Files)?;
        }

        self.with_copy_timeout(async {
            let _memory =
                self.memory.acquire(roots.iter().map(|it| it.listing_bytes()).sum()).await;
            let base = self.items_of(&base, origin.as_ref()).await?;
            let mut graft = Graft::new(base, self.items_of(&source, origin.as_ref()).await?);
            let layout = layout_of(origin.as_ref());
            let paths = Vec::from_iter(request.files.iter().map(|it| absolute(&layout, &it.path)));
            let skipped = self.mismatches(&key.tenant, &graft, &request.files, &paths).await?;
            if let Some(earlier) = self.find(key).await? {
                return Ok((earlier, skipped));
            }
            let matching = (0..).zip(paths).filter(|(at, _)| skipped.binary_search(at).is_err());
            let matching = Vec::from_iter(matching.map(|(_, path)| path));
            let kept = request.keep_workdir.then(|| layout.workdir.into_bytes());
            let items = blocking(move || {
                graft.take_all(&matching, kept.as_deref()).map_err(SnapshotError::Files)?;
                Ok(graft.finish())
            })
            .await?;
            let now = SystemTime::now();
            let snapshot = Snapshot {
                snapshot_id: key.id.clone(),
                create_time: Some(now.into()),
                expire_time: request.lifetime.map(|lifetime| (now + lifetime).into()),
                ..roots[0].snapshot.clone()
            };
            let root =
                Root { snapshot, labels: roots[0].labels.clone(), origin, ..Root::default() };
            Ok((self.store_composed(key, root, items, &roots).await?, skipped))
        })
        .await
    }

    async fn pin_if_named(&self, key: &Key, id: &Option<String>) -> Result<Option<Contents>> {
        let Some(id) = id else { return Ok(None) };
        Ok(Some(self.pin(&key.sibling(id)).await?))
    }

    async fn items_of(
        &self,
        contents: &Option<Contents>,
        origin: Option<&Origin>,
    ) -> Result<Vec<Item>> {
        match contents {
            Some(contents) => self.listing_for(contents, origin).await,
            None => Ok(Vec::new()),
        }
    }

    /// In order.
    async fn mismatches(
        &self,
        tenant: &str,
        graft: &Graft,
        files: &[WrittenFile],
        paths: &[String],
    ) -> Result<Vec<i32>> {
        let mut budget = MAX_HASHED_BYTES;
        let mut skipped = Vec::new();
        let mut checks = Vec::new();
        for (position, (file, path)) in (0..).zip(files.iter().zip(paths)) {
            if file.digest.is_empty() {
                continue;
            }
            match graft.in_source(path.as_bytes()) {
                Some(item)
                    if matches!(item.entry.kind(), Kind::File | Kind::Link)
                        && length(item) <= budget =>
                {
                    budget -= length(item);
                    checks.push((position, &file.digest, item));
                }
                _ => skipped.push(position),
            }
        }
        let mut reader = Reader::new(self, tenant, &Vec::from_iter(checks.iter().map(|it| it.2)));
        for (position, digest, item) in checks {
            if reader.digest(item).await? != *digest {
                skipped.push(position);
            }
        }
        skipped.sort_unstable();
        Ok(skipped)
    }

    async fn store_composed(
        &self,
        key: &Key,
        root: Root,
        mut items: Vec<Item>,
        inputs: &[&Root],
    ) -> Result<Root> {
        let mut needs = Extents::default();
        inputs.iter().for_each(|input| needs.add(&input.needs()));
        let pin = self.notes.write(&key.tenant, PINS, &key.id, needs).await?;
        let mut packs = PackWriter::new(self, &pin, std::iter::empty());
        let mut reused = BTreeMap::new();
        let mut may_share = true;
        for input in inputs {
            may_share &= self.may_reuse(&key.tenant, input).await?;
            reused.extend(&input.packs);
        }
        if !may_share {
            // A collection may be about to erase the data, if the inputs are deleted. So copy it.
            let chunks = items.iter().flat_map(|item| &item.chunks).cloned().collect();
            let mut content = pin!(packs::read(self, &key.tenant, chunks));
            for chunk in items.iter_mut().flat_map(|item| &mut item.chunks) {
                *chunk = packs.add(&content.try_next().await?.unwrap_or_default()).await?;
            }
        }
        let (composed, written) = finish(root, items, packs, &reused).await?;
        let earlier = self.commit(key, false, &composed.root, pin.clone(), &written).await?;
        Ok(earlier.unwrap_or(composed.root))
    }
}

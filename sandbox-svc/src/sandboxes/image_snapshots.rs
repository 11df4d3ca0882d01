//! Snapshots of an image's own work folder. A sandbox's snapshots leave out the files that it has
//! not changed, and a comparison needs those.

use std::sync::Arc;
use std::time::Duration;

use berth_shared::spec;
use tracing::Instrument;

use super::Sandboxes;
use super::error::Result;
use super::registry::Spec;
use super::snapshots::max_snapshot_bytes;
use crate::ids::Key;
use crate::snapshots::{
    Contents, Extent, Origin, PRIVATE, SaveOptions, SaveRequest, SnapshotError,
};

/// After this long, the next comparison takes it again.
const LIFETIME: Duration = Duration::from_secs(7 * 24 * 3600);

impl Sandboxes {
    /// Takes the snapshot in a container of its own, unless the store has it.
    pub async fn image_snapshot(
        self: &Arc<Self>,
        tenant: &str,
        origin: Origin,
    ) -> Result<Contents> {
        let name = blake3::hash(format!("{}\0{}", origin.image_id, origin.workdir).as_bytes());
        let key =
            Key { tenant: tenant.into(), id: format!("{PRIVATE}image-{}", &name.to_hex()[..32]) };
        // No sandbox has such a name. The lock makes concurrent comparisons share the work.
        let guard = self.locks.lock(&key).await;
        let this = self.clone();
        let work = async move {
            let _guard = guard;
            match this.parts.store.contents(&key).await {
                Err(SnapshotError::NotFound(_) | SnapshotError::Damaged(_)) => {}
                found => return Ok(found?),
            }
            this.save_image(&key, origin).await?;
            Ok(this.parts.store.contents(&key).await?)
        };
        self.changes.spawn(work.in_current_span()).await?
    }

    async fn save_image(&self, key: &Key, origin: Origin) -> Result<()> {
        let launcher = &self.parts.launcher;
        let spec = Spec {
            image: self.image_name(&origin).into(),
            resources: spec::resources(None).unwrap_or_default(),
            user: origin.user.clone(),
            workdir: origin.workdir.clone(),
            ..Spec::default()
        };
        let image = self.image_of(&key.tenant, &origin).await?;
        let spare = launcher.start_spare(&spec, image, launcher.settings(&spec)).await?;
        let request = SaveRequest {
            snapshot: key,
            sandbox_id: "",
            labels: &Default::default(),
            options: &SaveOptions { lifetime: Some(LIFETIME), ..Default::default() },
            replaces: true,
            copy: &self.parts.store.in_flight.register(key, Some(&key.id)),
            baseline: &self.parts.registry.baseline_path(spare.hold.files),
            max_bytes: max_snapshot_bytes(&spec),
            origin,
            extent: Extent::WorkFolder,
        };
        let saved = self.parts.store.save(&spare.guest.link, &request).await;
        launcher.discard(spare).await;
        Ok(saved.map(drop)?)
    }
}

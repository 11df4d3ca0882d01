//! Connects sandboxes and snapshots through their images: says which image a snapshot is taken on,
//! and finds that image again on any node.

use berth_api::sandbox::v1::Setup;

use super::error::{Error, Result};
use super::registry::{Record, Spec};
use super::{NewSandbox, Sandboxes};
use crate::backend::{BackendError, ImageId};
use crate::snapshots::{Origin, SnapshotError};

impl Sandboxes {
    pub(super) async fn origin_of(&self, record: &Record) -> Result<Origin> {
        let spec = &record.spec;
        let is_default = spec.image == self.parts.default_image;
        Ok(Origin {
            image: if is_default { String::new() } else { spec.image.clone() },
            setup: spec.setup.clone(),
            user: spec.user.clone(),
            workdir: spec.workdir.clone(),
            image_id: record.image_id.clone(),
            digests: self.parts.images.digests(&record.image()).await?,
            layout: record.layout(),
            is_portable: false,
        })
    }

    pub(super) fn image_name<'a>(&'a self, origin: &'a Origin) -> &'a str {
        if origin.image.is_empty() { &self.parts.default_image } else { &origin.image }
    }

    /// Fills in what a create has left to its snapshot, and refuses what differs from it. A container
    /// would otherwise fail first, for lack of a user or folder that only the snapshot has.
    pub(super) fn inherit(&self, new: &mut NewSandbox, origin: &Origin) -> Result<()> {
        if !new.names_image {
            new.spec.image = self.image_name(origin).into();
            new.spec.setup = origin.setup.clone();
        }
        if new.spec.user.is_empty() {
            new.spec.user.clone_from(&origin.user);
        }
        if !new.names_workdir {
            new.spec.workdir.clone_from(&origin.workdir);
        }
        let Spec { user, workdir, .. } = new.spec.clone();
        let asked_for = Origin { user, workdir, ..origin.clone() };
        Ok(origin.check_fits(&asked_for).map_err(SnapshotError::Files)?)
    }

    /// Whether `spec` names the snapshot's image, and so means it even if the name has moved on.
    pub(super) fn names_image_of(&self, spec: &Spec, origin: &Origin) -> bool {
        spec.image == self.image_name(origin) && spec.setup == origin.setup
    }

    /// The image that a snapshot was taken on. A setup is run again on the same base, if need be.
    /// Only a portable snapshot makes do with whatever the image's name means now.
    pub(super) async fn image_of(&self, tenant: &str, origin: &Origin) -> Result<ImageId> {
        let Origin { image_id, digests, setup, .. } = origin;
        let backend = &self.parts.backend;
        if backend.has_image(&image_id.clone().into()).await? {
            // Having a snapshot gives no right to its image.
            return self.parts.images.resolve(tenant, image_id, &Setup::default()).await;
        }
        let has_base = backend.has_image(&digests.id.clone().into()).await?;
        let mut cause = "it was not pulled from a registry".to_owned();
        for name in has_base.then_some(&digests.id).into_iter().chain(&digests.pullable) {
            match self.parts.images.resolve(tenant, name, setup).await {
                Err(Error::Backend(error @ BackendError::ImageUnavailable(_))) => {
                    cause = error.to_string();
                }
                resolved => return resolved,
            }
        }
        if origin.is_portable {
            return self.parts.images.resolve(tenant, self.image_name(origin), setup).await;
        }
        Err(Error::ImageOfSnapshot { digest: digests.name().into(), cause })
    }
}

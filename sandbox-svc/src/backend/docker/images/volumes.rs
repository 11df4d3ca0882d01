//! Finds whether a setup has changed a `VOLUME` of its image. A commit leaves volumes out, so that
//! work would be lost with no sign.

use std::hash::{DefaultHasher, Hasher};
use std::path::Path;

use crate::backend::docker::Engine;
use crate::backend::docker::error::Result;
use crate::backend::{ContainerId, ImageId};

/// Package managers write in these, and nothing relies on what they leave.
const DISPOSABLE: [&str; 6] = ["/run", "/tmp", "/var/cache", "/var/log", "/var/run", "/var/tmp"];

/// A setup's script is given these two folders, which is no change of its own.
const LIST: &str = r#"mkdir -p /workspace /home/user 2>/dev/null; ls -lAnR "/$1""#;

/// Each volume's path, with a hash of its listing.
pub struct Listings(Vec<(String, u64)>);

impl Engine {
    pub(super) async fn list_volumes(
        &self,
        container: &ContainerId,
        image: &ImageId,
    ) -> Result<Listings> {
        let mut listings = Vec::new();
        for path in self.image(image.as_str()).await?.into_iter().flat_map(|it| it.volumes) {
            if !DISPOSABLE.iter().any(|folder| Path::new(&path).starts_with(folder)) {
                let hash = self.hash_listing(container, &path).await?;
                listings.push((path, hash));
            }
        }
        Ok(Listings(listings))
    }

    pub(super) async fn changed_volume(
        &self,
        container: &ContainerId,
        before: &Listings,
    ) -> Result<Option<String>> {
        for (path, hash) in &before.0 {
            if self.hash_listing(container, path).await? != *hash {
                return Ok(Some(path.clone()));
            }
        }
        Ok(None)
    }

    async fn hash_listing(&self, container: &ContainerId, path: &str) -> Result<u64> {
        let command = ["sh", "-c", LIST, "list", path].map(String::from).into();
        let mut hasher = DefaultHasher::new();
        // Byte by byte, since the engine splits the output anywhere.
        let hash = |output: &[u8]| output.iter().for_each(|byte| hasher.write_u8(*byte));
        self.exec(container, command, Vec::new(), hash).await?;
        Ok(hasher.finish())
    }
}

//! The two volumes that hold a sandbox's files.

use std::collections::BTreeSet;

use bollard::query_parameters::{ListVolumesOptions, RemoveVolumeOptions};

use super::{Engine, FILES, Result};
use crate::ids::FilesId;

/// In the order of [`berth_tree::ROOTS`].
pub(super) fn names(files: FilesId) -> [String; 2] {
    ["workspace", "home"].map(|part| format!("berth-{files}-{part}"))
}

impl Engine {
    /// The files of which this instance has a volume.
    pub async fn volumes(&self) -> Result<BTreeSet<FilesId>> {
        let options = ListVolumesOptions { filters: self.filter(None) };
        let listed = self.checked(self.client().await?.list_volumes(Some(options)).await)?;
        let volumes = listed.volumes.into_iter().flatten();
        Ok(volumes.filter_map(|volume| FilesId::parse(volume.labels.get(FILES)?)).collect())
    }

    pub async fn has_volumes(&self, files: FilesId) -> Result<bool> {
        Ok(self.volumes_exist(files).await? == [true; 2])
    }

    pub async fn has_any_volume(&self, files: FilesId) -> Result<bool> {
        Ok(self.volumes_exist(files).await?.contains(&true))
    }

    async fn volumes_exist(&self, files: FilesId) -> Result<[bool; 2]> {
        let (docker, [workspace, home]) = (self.client().await?, names(files));
        let found = [docker.inspect_volume(&workspace).await, docker.inspect_volume(&home).await];
        let [workspace, home] = found.map(|volume| self.found(volume));
        Ok([workspace?.is_some(), home?.is_some()])
    }

    pub async fn remove_volumes(&self, files: FilesId) -> Result<()> {
        for name in names(files) {
            let docker = self.client().await?;
            self.found(docker.remove_volume(&name, None::<RemoveVolumeOptions>).await)?;
        }
        Ok(())
    }
}

//! The two named volumes that outlive a sandbox's container: `/workspace` and `/home/user`.

use std::collections::BTreeSet;

use bollard::query_parameters::{ListVolumesOptions, RemoveVolumeOptions};

use super::error::Result;
use super::{Engine, FILES};
use crate::backend::FilesStatus;
use crate::ids::FilesId;

/// The volumes' names, in the order of [`berth_tree::VOLUMES`].
pub(super) fn names(files: FilesId) -> [String; 2] {
    ["workspace", "home"].map(|part| format!("berth-{files}-{part}"))
}

impl Engine {
    /// The ids for which this instance has at least one volume.
    pub(super) async fn files_with_volumes(&self) -> Result<BTreeSet<FilesId>> {
        let options = ListVolumesOptions { filters: self.filter(None) };
        let listed = self.checked(self.client().await?.list_volumes(Some(options)).await)?;
        let volumes = listed.volumes.into_iter().flatten();
        Ok(volumes.filter_map(|volume| FilesId::parse(volume.labels.get(FILES)?)).collect())
    }

    pub async fn files_status(&self, files: FilesId) -> Result<FilesStatus> {
        let docker = self.client().await?;
        let [workspace, home] = names(files);
        let workspace = self.found(docker.inspect_volume(&workspace).await)?;
        let home = self.found(docker.inspect_volume(&home).await)?;
        Ok(match (workspace, home) {
            (Some(_), Some(_)) => FilesStatus::Intact,
            (None, None) => FilesStatus::Missing,
            _ => FilesStatus::PartlyMissing,
        })
    }

    pub async fn remove_volumes(&self, files: FilesId) -> Result<()> {
        for name in names(files) {
            let docker = self.client().await?;
            self.found(docker.remove_volume(&name, None::<RemoveVolumeOptions>).await)?;
        }
        Ok(())
    }
}

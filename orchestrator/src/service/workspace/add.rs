//! Adds files to a session's sandbox without replacing any.

use berth_api::sandbox::v1::{StatFileRequest, WriteFileRequest};
use berth_api::v1::UploadedFile;
use bytes::Bytes;
use sha2::{Digest, Sha256};

use super::{Access, Workspace};
use crate::fleet;
use crate::ids::SessionKey;
use crate::service::{Api, Result};

pub struct NewFile {
    /// If this is taken, the name is numbered.
    pub path: String,
    pub data: Bytes,
    /// The same for each repeat of a request, which then finds the first one's file.
    pub execution_id: String,
}

/// Returns where each file is.
pub async fn add(api: &Api, session: &SessionKey, files: Vec<NewFile>) -> Result<Vec<String>> {
    let mut workspace = Workspace::of(api, session.clone(), Access::Write).await?;
    let mut added = Vec::new();
    for file in files {
        let digest = hex::encode(Sha256::digest(&file.data));
        added.push(UploadedFile { path: workspace.add(file).await?, digest, ..Default::default() });
    }
    let paths = added.iter().map(|file| file.path.clone()).collect();
    workspace.close(added).await?;
    Ok(paths)
}

impl Workspace {
    async fn add(&mut self, NewFile { path, data, execution_id }: NewFile) -> Result<String> {
        let (sandbox_id, tenant) = (self.sandbox_id.clone(), &self.session.tenant);
        let write = WriteFileRequest {
            sandbox_id: sandbox_id.clone(),
            path,
            data,
            keep_existing: true,
            ..Default::default()
        };
        let once = async {
            let write = WriteFileRequest { execution_id, ..write.clone() };
            let path =
                self.client.write_file(fleet::request(tenant, write)).await?.into_inner().path;
            let stat = StatFileRequest { sandbox_id, path: path.clone() };
            self.client.stat_file(fleet::request(tenant, stat)).await.map(|_| path)
        };
        match once.await {
            // The id's result may be an old failure, or name a file that has since been removed.
            Err(status) if !fleet::is_transient(&status) => {
                Ok(self.client.write_file(fleet::request(tenant, write)).await?.into_inner().path)
            }
            path => path,
        }
    }
}

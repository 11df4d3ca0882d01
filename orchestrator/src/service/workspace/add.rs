//! Adds files to a session's workspace without replacing any.

use berth_api::sandbox::v1::{StatFileRequest, WriteFileRequest};
use berth_api::v1::UploadedFile;
use bytes::Bytes;
use sha2::{Digest, Sha256};

use super::hold::{Purpose, Workspace};
use crate::fleet;
use crate::ids::SessionKey;
use crate::service::{Error, Result, Service};

pub struct NewFile {
    /// If a file exists at this path, a number is added to the name.
    pub path: String,
    pub data: Bytes,
    /// The same for each retry of a request, so that a retry finds the first attempt's file.
    pub execution_id: String,
}

/// Returns the path that each file was written to.
pub async fn add_files(
    service: &Service,
    session: &SessionKey,
    files: Vec<NewFile>,
) -> Result<Vec<String>> {
    let mut workspace = Workspace::open(service, session.clone(), Purpose::Write).await?;
    let mut added = Vec::new();
    for file in files {
        let digest = hex::encode(Sha256::digest(&file.data));
        let path = write(&mut workspace, file).await?;
        added.push(UploadedFile { path, digest, ..Default::default() });
    }
    let paths = added.iter().map(|file| file.path.clone()).collect();
    workspace.close(added).await?;
    Ok(paths)
}

async fn write(workspace: &mut Workspace, file: NewFile) -> Result<String> {
    let NewFile { path, data, execution_id } = file;
    let (client, tenant) = (&mut workspace.client, &workspace.session.tenant);
    let sandbox_id = workspace.sandbox_id.clone();
    let write = WriteFileRequest {
        sandbox_id: sandbox_id.clone(),
        path,
        data,
        keep_existing: true,
        ..Default::default()
    };
    let write_once = async {
        let write = WriteFileRequest { execution_id, ..write.clone() };
        let path = client.write_file(fleet::request(tenant, write)).await?.into_inner().path;
        let stat = StatFileRequest { sandbox_id, path: path.clone() };
        client.stat_file(fleet::request(tenant, stat)).await.map(|_| path)
    };
    let written = match write_once.await {
        // The result stored under the execution id may be an old failure, or name a file that has
        // since been removed.
        Err(status) if !fleet::is_transient(&status) => {
            client.write_file(fleet::request(tenant, write)).await.map(|it| it.into_inner().path)
        }
        written => written,
    };
    written.map_err(Error::Sandbox)
}

//! `ReadProjectFiles`.

use berth_api::sandbox::v1 as api;
use berth_shared::status;
use berth_wire::message::{
    Call, MAX_PROJECT_FILE_BYTES, MAX_PROJECT_FILES, ProjectFile, ProjectSearch,
};
use tonic::Status;

use super::fields;
use crate::link::Link;

const MAX_NAMES: usize = 8;
const MAX_PATHS: usize = 128;
const MAX_PATH_BYTES: usize = 4095;

pub async fn read_project_files(
    link: &Link,
    request: api::ReadProjectFilesRequest,
) -> Result<api::ReadProjectFilesResponse, Status> {
    if request.names.is_empty() || request.names.iter().any(|name| name.contains('/')) {
        return Err(status::invalid("names", "give at least one file name, with no folder"));
    }
    let search = ProjectSearch {
        names: texts("names", request.names, MAX_NAMES)?,
        paths: texts("paths", request.paths, MAX_PATHS)?,
        shell: fields::name("shell", &request.shell)?,
    };
    let call = link.call(Call::ReadProjectFiles(search)).await?;
    let (files, _) = call.receive_list(MAX_PROJECT_FILES).await?;
    let bounded = |ProjectFile { path, mut data, truncated }| {
        data.truncate(MAX_PROJECT_FILE_BYTES);
        api::ProjectFile { path, data, truncated }
    };
    Ok(api::ReadProjectFilesResponse { files: files.into_iter().map(bounded).collect() })
}

fn texts(field: &str, texts: Vec<String>, max: usize) -> Result<Vec<String>, Status> {
    if texts.len() > max {
        let problem = format!("there are {}, and the limit is {max}", texts.len());
        return Err(status::invalid(field, problem));
    }
    texts.into_iter().map(|text| fields::text(field, text, MAX_PATH_BYTES)).collect()
}

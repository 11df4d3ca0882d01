//! File operations that take one request and give one response.

use berth_api::sandbox::v1 as api;
use berth_shared::page;
use berth_wire::message::{
    Call, Content, Edit, Execute, ExecutionResult, FileInfo, FileKind, Hit, Job, List, Move, Read,
    Remove, Search, Write,
};
use tonic::Status;

use super::execution::Watch;
use super::fields;
use crate::api::status::status_of_effect;
use crate::link::Link;

const MAX_READ_BYTES: u64 = 3 << 20;
const MAX_HITS: usize = 1000;
const MAX_PATTERN_BYTES: usize = 16 << 10;

pub async fn read_file(
    link: &Link,
    request: api::ReadFileRequest,
) -> Result<api::ReadFileResponse, Status> {
    let read = Read {
        path: fields::path("path", request.path)?,
        offset: fields::count("offset", request.offset)?,
        limit: match fields::count("limit", request.limit)? {
            0 => MAX_READ_BYTES,
            limit => limit.min(MAX_READ_BYTES),
        },
    };
    let Content { data, size } = link.ask(Call::Read(read)).await?;
    Ok(api::ReadFileResponse { data, size_bytes: size.cast_signed() })
}

pub async fn write_file(
    link: &Link,
    request: api::WriteFileRequest,
) -> Result<api::WriteFileResponse, Status> {
    let write = Write { path: fields::path("path", request.path)?, data: request.data };
    let id = &request.execution_id;
    let boot_id = &request.boot_id;
    if request.keep_existing {
        let ExecutionResult { path, .. } = run_once(link, Job::Add(write), id, boot_id).await?;
        return Ok(api::WriteFileResponse { path: fields::path("path", path)? });
    }
    let path = write.path.clone();
    run_once(link, Job::Write(write), id, boot_id).await?;
    Ok(api::WriteFileResponse { path })
}

pub async fn edit_file(
    link: &Link,
    request: api::EditFileRequest,
) -> Result<api::EditFileResponse, Status> {
    let edit = Edit {
        path: fields::path("path", request.path)?,
        old_text: fields::required("old_text", request.old_text)?,
        new_text: request.new_text,
        replace_all: request.replace_all,
    };
    let result = run_once(link, Job::Edit(edit), &request.execution_id, &request.boot_id).await?;
    Ok(api::EditFileResponse { replacements: result.replacements.cast_signed() })
}

/// Runs a change as an execution, so that repeating its id does not apply it twice.
async fn run_once(
    link: &Link,
    job: Job,
    execution_id: &str,
    boot_id: &str,
) -> Result<ExecutionResult, Status> {
    let id = fields::execution_id(link, execution_id, boot_id)?;
    Watch::start(link, Execute { id, job: Some(job), ..Execute::default() }).await?.result().await
}

pub async fn stat_file(
    link: &Link,
    request: api::StatFileRequest,
) -> Result<api::StatFileResponse, Status> {
    let info = link.ask(Call::Stat(fields::path("path", request.path)?)).await?;
    Ok(api::StatFileResponse { file: Some(file_info(info)) })
}

pub async fn list_files(
    link: &Link,
    request: api::ListFilesRequest,
) -> Result<api::ListFilesResponse, Status> {
    let (page, size) = fields::page(request.page_size, &request.page_token)?;
    let list = List { path: fields::folder("path", request.path)?, page };
    let (files, more) = link.call(Call::List(list)).await?.receive_list::<FileInfo>(size).await?;
    let last = if more { files.last() } else { None };
    let last_name = last.and_then(|last| last.path.rsplit('/').next());
    Ok(api::ListFilesResponse {
        next_page_token: last_name.map(page::token).unwrap_or_default(),
        files: files.into_iter().map(file_info).collect(),
    })
}

pub async fn move_file(
    link: &Link,
    request: api::MoveFileRequest,
) -> Result<api::MoveFileResponse, Status> {
    let call = Call::Move(Move {
        from: fields::path("source", request.source)?,
        to: fields::path("destination", request.destination)?,
        overwrite: request.overwrite,
    });
    link.ask::<()>(call).await.map_err(status_of_effect)?;
    Ok(api::MoveFileResponse {})
}

pub async fn remove_file(
    link: &Link,
    request: api::RemoveFileRequest,
) -> Result<api::RemoveFileResponse, Status> {
    let remove = Remove { path: fields::path("path", request.path)?, recursive: request.recursive };
    link.ask::<()>(Call::Remove(remove)).await?;
    Ok(api::RemoveFileResponse {})
}

pub async fn glob(link: &Link, request: api::GlobRequest) -> Result<api::GlobResponse, Status> {
    let call = link.call(Call::Glob(search(request.pattern, request.path)?)).await?;
    let (hits, truncated) = call.receive_list::<Hit>(MAX_HITS).await?;
    Ok(api::GlobResponse { paths: hits.into_iter().map(|hit| hit.path).collect(), truncated })
}

pub async fn grep(link: &Link, request: api::GrepRequest) -> Result<api::GrepResponse, Status> {
    let call = link.call(Call::Grep(search(request.pattern, request.path)?)).await?;
    let (hits, truncated) = call.receive_list(MAX_HITS).await?;
    let found = |Hit { path, line_number, line }| api::GrepMatch {
        path,
        line_number: line_number.cast_signed(),
        line,
    };
    Ok(api::GrepResponse { matches: hits.into_iter().map(found).collect(), truncated })
}

fn search(pattern: String, path: String) -> Result<Search, Status> {
    Ok(Search {
        pattern: fields::text("pattern", fields::required("pattern", pattern)?, MAX_PATTERN_BYTES)?,
        path: fields::folder("path", path)?,
        limit: MAX_HITS as u32 + 1,
    })
}

fn file_info(info: FileInfo) -> api::FileInfo {
    let kind = match info.kind() {
        FileKind::File => api::FileType::File,
        FileKind::Directory => api::FileType::Directory,
        FileKind::Symlink => api::FileType::Symlink,
        FileKind::Other => api::FileType::Other,
    };
    let seconds = info.modified_seconds;
    let nanos = info.modified_nanos.cast_signed();
    api::FileInfo {
        path: info.path,
        r#type: kind.into(),
        size_bytes: info.size.cast_signed(),
        mode: info.mode.cast_signed(),
        modify_time: Some(prost_types::Timestamp { seconds, nanos }),
        link_target: info.link_target,
    }
}

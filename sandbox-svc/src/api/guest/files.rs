//! File operations that take one request and give one response.

use berth_api::sandbox::v1 as api;
use berth_shared::{page, status};
use berth_wire::message::{
    Call, Content, Edit, Execute, ExecutionResult, FileInfo, FileKind, Job, List, Move, Read,
    Remove, Replacement, Write,
};
use tonic::Status;

use super::execution::Watch;
use super::fields;
use crate::api::status::status_of_effect;
use crate::link::Link;

const MAX_READ_BYTES: u64 = 3 << 20;
const MAX_MORE_EDITS: usize = 99;

pub async fn read_file(
    link: &Link,
    request: api::ReadFileRequest,
) -> Result<api::ReadFileResponse, Status> {
    let read = Read {
        path: fields::path(link, "path", request.path)?,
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
    let path = fields::path(link, "path", request.path)?;
    let write = Write { path, data: request.data, keep_style: request.keep_style };
    let id = &request.execution_id;
    let boot_id = &request.boot_id;
    if request.keep_existing {
        let ExecutionResult { path, .. } = run_once(link, Job::Add(write), id, boot_id).await?;
        let path = fields::path(link, "path", path)?;
        return Ok(api::WriteFileResponse { path, style_note: String::new() });
    }
    let path = write.path.clone();
    let ExecutionResult { style_note, .. } = run_once(link, Job::Write(write), id, boot_id).await?;
    Ok(api::WriteFileResponse { path, style_note })
}

pub async fn edit_file(
    link: &Link,
    request: api::EditFileRequest,
) -> Result<api::EditFileResponse, Status> {
    if request.more_edits.len() > MAX_MORE_EDITS {
        let count = request.more_edits.len();
        let problem = format!("there are {count}, and the limit is {MAX_MORE_EDITS}");
        return Err(status::invalid("more_edits", problem));
    }
    if !request.more_edits.is_empty() {
        require_current_guest(link, "make one edit in each call")?;
    }
    let more = request.more_edits.into_iter().enumerate().map(|(index, edit)| {
        let old_text = fields::required(&format!("more_edits[{index}].old_text"), edit.old_text)?;
        Ok(Replacement { old_text, new_text: edit.new_text, replace_all: edit.replace_all })
    });
    let edit = Edit {
        path: fields::path(link, "path", request.path)?,
        old_text: fields::required("old_text", request.old_text)?,
        new_text: request.new_text,
        replace_all: request.replace_all,
        more: more.collect::<Result<_, Status>>()?,
    };
    let result = run_once(link, Job::Edit(edit), &request.execution_id, &request.boot_id).await?;
    Ok(api::EditFileResponse { replacements: result.replacements.cast_signed() })
}

/// A guest that does not read `cwd` also predates several edits and the options of a search, and
/// would drop them.
pub(super) fn require_current_guest(link: &Link, advice: &str) -> Result<(), Status> {
    if link.takes_cwd() {
        return Ok(());
    }
    let problem = format!("an older Berth started this sandbox; {advice}, or park it first");
    Err(Status::failed_precondition(problem))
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
    let info = link.ask(Call::Stat(fields::path(link, "path", request.path)?)).await?;
    Ok(api::StatFileResponse { file: Some(file_info(info)) })
}

pub async fn list_files(
    link: &Link,
    request: api::ListFilesRequest,
) -> Result<api::ListFilesResponse, Status> {
    let (page, size) = fields::page(request.page_size, &request.page_token)?;
    let list = List { path: fields::folder(link, "path", request.path)?, page };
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
        from: fields::path(link, "source", request.source)?,
        to: fields::path(link, "destination", request.destination)?,
        overwrite: request.overwrite,
    });
    link.ask::<()>(call).await.map_err(status_of_effect)?;
    Ok(api::MoveFileResponse {})
}

pub async fn remove_file(
    link: &Link,
    request: api::RemoveFileRequest,
) -> Result<api::RemoveFileResponse, Status> {
    let remove =
        Remove { path: fields::path(link, "path", request.path)?, recursive: request.recursive };
    link.ask::<()>(Call::Remove(remove)).await?;
    Ok(api::RemoveFileResponse {})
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

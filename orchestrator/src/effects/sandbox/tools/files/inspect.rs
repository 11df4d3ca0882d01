//! Looks at files on behalf of a call. Unlike [`Call::send`], these requests do not count as sending
//! the call.

use berth_api::sandbox::v1::{FileInfo, ListFilesRequest, ReadFileRequest, StatFileRequest};
use berth_text::{MAX_EDITED_BYTES, TextFile};
use tonic::Code;

use super::Call;
use crate::fleet::CallError;

const PAGE_SIZE: i32 = 1000;
const MAX_PAGES: usize = 10;

/// The file's bytes, up to the most that `edit` accepts.
pub async fn content(call: &Call<'_>, path: &str) -> Result<Vec<u8>, CallError> {
    let mut content = Vec::new();
    loop {
        let request = ReadFileRequest {
            sandbox_id: call.run.sandbox.sandbox_id.clone(),
            path: path.into(),
            offset: content.len() as i64,
            limit: 0,
        };
        let read = call.tools.sandboxes.call(
            call.job,
            &call.run.sandbox.node,
            request,
            |mut client, request| async move { client.read_file(request).await },
        );
        let piece = read.await?;
        content.extend_from_slice(&piece.data);
        let has_ended = piece.data.is_empty() || content.len() as i64 >= piece.size_bytes;
        if has_ended || content.len() >= MAX_EDITED_BYTES {
            return Ok(content);
        }
    }
}

/// The file's text, or nothing if it does not exist.
pub async fn text(call: &Call<'_>, path: &str) -> Result<String, CallError> {
    match content(call, path).await {
        Err(error) if is_missing(&error) => Ok(String::new()),
        content => Ok(TextFile::decode(&content?).text().into_owned()),
    }
}

pub async fn stat(call: &Call<'_>, path: &str) -> Result<FileInfo, CallError> {
    let request =
        StatFileRequest { sandbox_id: call.run.sandbox.sandbox_id.clone(), path: path.into() };
    let stat = call.tools.sandboxes.call(
        call.job,
        &call.run.sandbox.node,
        request,
        |mut client, request| async move { client.stat_file(request).await },
    );
    Ok(stat.await?.file.unwrap_or_default())
}

/// The first 10,000 names in a folder.
pub async fn names(call: &Call<'_>, folder: &str) -> Result<Vec<String>, CallError> {
    let (mut names, mut page_token) = (Vec::new(), String::new());
    for _ in 0..MAX_PAGES {
        let request = ListFilesRequest {
            sandbox_id: call.run.sandbox.sandbox_id.clone(),
            path: folder.into(),
            page_size: PAGE_SIZE,
            page_token,
        };
        let list = call.tools.sandboxes.call(
            call.job,
            &call.run.sandbox.node,
            request,
            |mut client, request| async move { client.list_files(request).await },
        );
        let page = list.await?;
        let last_parts = page.files.iter().filter_map(|file| file.path.rsplit('/').next());
        names.extend(last_parts.map(String::from));
        page_token = page.next_page_token;
        if page_token.is_empty() {
            break;
        }
    }
    Ok(names)
}

/// Both are `NOT_FOUND`, but a missing sandbox has a reason and a missing file has none.
pub fn is_missing(error: &CallError) -> bool {
    error.reason().is_none()
        && matches!(error, CallError::Refused(status) if status.code() == Code::NotFound)
}

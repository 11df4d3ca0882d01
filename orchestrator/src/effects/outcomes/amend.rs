//! Makes a new baseline: the old one, with the files that a client has uploaded since.

use std::collections::BTreeSet;

use berth_api::sandbox::v1::{ExecRequest, SnapshotSandboxRequest, UploadRequest};
use berth_api::v1::UploadedFile;

use super::{Copy, Failure, HOME, PREPARE_TIMEOUT, WORKSPACE};
use crate::effects::Job;
use crate::ids;

const SCRIPT: &str = include_str!("amend.sh");

/// Returns the logged paths of the files that could not be added.
pub async fn run(
    copy: &Copy<'_>,
    files: &[UploadedFile],
    snapshot_id: &str,
) -> Result<Vec<String>, Failure> {
    let job = copy.job;
    let paths = Vec::from_iter(files.iter().map(|file| exact_path(job, file)));
    let mut skipped = BTreeSet::from_iter((0..files.len()).filter(|index| paths[*index].is_none()));
    for (execution_id, root) in [("workspace", WORKSPACE), ("home", HOME)] {
        let mut list = String::new();
        for (index, (file, path)) in files.iter().zip(&paths).enumerate() {
            let inside = path.as_ref().and_then(|path| path.strip_prefix(root)?.strip_prefix('/'));
            match inside {
                Some(path) if is_plain(path) && is_word(&file.digest) => {
                    list += &format!("{index} {} {path}\n", file.digest)
                }
                Some(_) => _ = skipped.insert(index),
                None => {}
            }
        }
        if list.is_empty() {
            continue;
        }
        // The list is uploaded as a file, since it may be too long for a command's input.
        let list_path = format!("/tmp/uploaded-{}", ids::generate());
        let header = UploadRequest {
            sandbox_id: copy.id.into(),
            path: list_path.clone(),
            ..Default::default()
        };
        copy.sandboxes.upload(job, copy.node, header, &list.into()).await?;
        let work = copy.fetch(root).await?;
        let printed = copy.script(execution_id, SCRIPT, &[root.into(), work, list_path]).await?;
        skipped.extend(printed.lines().filter_map(|index| index.parse::<usize>().ok()));
    }

    // The folders fetched by this attempt or an earlier one must not be part of the baseline.
    let command = format!("chmod -R u+rwx {HOME}/.work-*; rm -rf {HOME}/.work-*");
    let clean_up = ExecRequest { command, ..Default::default() };
    copy.exec(ids::generate(), PREPARE_TIMEOUT, clean_up).await?;
    let request = SnapshotSandboxRequest {
        sandbox_id: copy.id.into(),
        snapshot_id: snapshot_id.into(),
        ..Default::default()
    };
    let saved = copy.sandboxes.call(job, copy.node, request, |mut client, request| async move {
        client.snapshot_sandbox(request).await
    });
    saved.await?;
    Ok(skipped.into_iter().filter_map(|index| Some(files.get(index)?.path.clone())).collect())
}

/// `None` if it was sealed under a key that this server lacks.
fn exact_path(job: &Job, file: &UploadedFile) -> Option<String> {
    if file.sealed_path.is_empty() {
        return Some(file.path.clone());
    }
    job.secrets.open(&file.sealed_path)
}

fn is_word(digest: &str) -> bool {
    !digest.is_empty() && digest.bytes().all(|byte| byte.is_ascii_graphic())
}

/// Whether the path fits on a line and stays under its root.
fn is_plain(path: &str) -> bool {
    !path.contains('\n') && path.split('/').all(|part| part != "..")
}

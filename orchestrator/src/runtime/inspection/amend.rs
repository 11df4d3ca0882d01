//! Makes a new baseline: the old one, with the files that a client has uploaded since.

use berth_api::sandbox::v1::{ExecRequest, SnapshotSandboxRequest};
use futures::stream;

use super::{Copy, Failure, HOME, PREPARE_TIMEOUT, WORKSPACE};
use crate::{fleet, ids};

const SCRIPT: &str = include_str!("amend.sh");

/// Returns how many of the paths it could not take.
pub async fn run(copy: &Copy<'_>, paths: &[String], snapshot_id: &str) -> Result<i32, Failure> {
    let job = copy.job;
    let mut skipped = paths.iter().filter(|path| !is_plain(path)).count() as i32;
    for (execution_id, root) in [("workspace", WORKSPACE), ("home", HOME)] {
        let inside = paths.iter().filter_map(|path| path.strip_prefix(root)?.strip_prefix('/'));
        let list: String =
            inside.filter(|path| is_plain(path)).map(|path| format!("{path}\n")).collect();
        if list.is_empty() {
            continue;
        }
        // It may be too long for a command's input.
        let list_path = format!("/tmp/uploaded-{}", ids::mint());
        let pieces = fleet::upload_pieces(copy.id, list_path.clone(), false, &list.into());
        let upload = |mut client: fleet::Client| {
            let request = job.request(stream::iter(pieces.clone()));
            async move { client.upload(request).await }
        };
        job.runtime.fleet.call(copy.node, upload).await?;
        let work = copy.fetch(root).await?;
        let printed = copy.script(execution_id, SCRIPT, &[root.into(), work, list_path]).await?;
        skipped += printed.trim().parse().unwrap_or(1);
    }

    // Whatever was fetched, in this try or an earlier one, is no part of the baseline.
    let command = format!("chmod -R u+w {HOME}/.work-*; rm -rf {HOME}/.work-*");
    let tidy = ExecRequest { command, ..Default::default() };
    copy.exec(ids::mint(), PREPARE_TIMEOUT, tidy).await?;
    let request = SnapshotSandboxRequest {
        sandbox_id: copy.id.into(),
        snapshot_id: snapshot_id.into(),
        ..Default::default()
    };
    let saved = job.call(copy.node, request, |mut client, request| async move {
        client.snapshot_sandbox(request).await
    });
    saved.await?;
    Ok(skipped)
}

/// Whether the path fits on a line and stays under its root.
fn is_plain(path: &str) -> bool {
    !path.contains('\n') && path.split('/').all(|part| part != "..")
}

//! Makes a new baseline: the old one, with the files that a client has uploaded since.

use berth_api::sandbox::v1::{ComposeSnapshotRequest, WrittenFile};
use berth_api::v1::UploadedFile;

use super::{Copy, Failure, PREPARE_TIME};
use crate::effects::Job;

/// Returns the logged paths of the files that could not be added.
pub async fn run(
    copy: &Copy<'_>,
    files: &[UploadedFile],
    snapshot_id: &str,
) -> Result<Vec<String>, Failure> {
    let mut skipped = Vec::new();
    let mut sent = Vec::new();
    let mut written = Vec::new();
    for file in files {
        match verifiable(copy.job, file) {
            Some(verifiable) => {
                sent.push(&file.path);
                written.push(verifiable);
            }
            None => skipped.push(file.path.clone()),
        }
    }
    let request = ComposeSnapshotRequest {
        snapshot_id: snapshot_id.into(),
        base_snapshot_id: copy.baseline_id(),
        source_snapshot_id: copy.save_work(PREPARE_TIME).await?,
        files: written,
        ..Default::default()
    };
    for position in copy.compose(request).await? {
        skipped.extend(sent.get(position as usize).map(ToString::to_string));
    }
    Ok(skipped)
}

/// `None` if it has no digest to show that the agent has left it alone, or if its path was sealed
/// under a key that this server lacks.
fn verifiable(job: &Job, file: &UploadedFile) -> Option<WrittenFile> {
    let path = if file.sealed_path.is_empty() {
        file.path.clone()
    } else {
        job.secrets.open(&file.sealed_path)?
    };
    (!file.digest.is_empty()).then(|| WrittenFile { path, digest: file.digest.clone() })
}

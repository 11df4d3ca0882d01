//! Compares the agent's work folder with the baseline: for clients, which of its files have changed,
//! and for the grader, a diff.

use berth_api::sandbox::v1::{
    ChangeKind, CompareSnapshotsRequest, CompareSnapshotsResponse, FileSet, LeftOutReason,
    SnapshotPart,
};
use berth_api::v1::Inspection;
use berth_machine::features::resources::OUTPUTS_FOLDER;
use tonic::Response;

use super::Copy;
use crate::fleet::{CallError, Client};

/// These are neither listed nor shown.
const GENERATED: [&str; 3] = [".git", "__pycache__", ".pytest_cache"];
/// These are listed last, and not shown.
const INSTALLED: [&str; 2] = ["node_modules", ".venv"];

const MAX_LISTED_FILES: usize = 1_000;
const MAX_LISTED_BYTES: usize = 200_000;
const MAX_DIFF_BYTES: usize = 200_000;
const MAX_FILE_DIFF_BYTES: usize = 20_000;

/// `work` is the id of a snapshot of the agent's files.
pub async fn list(copy: &Copy<'_>, work: &str, wants_diff: bool) -> Result<Inspection, CallError> {
    let baseline = copy.origin.baseline.iter().map(|checkpoint| SnapshotPart {
        snapshot_id: checkpoint.snapshot_id.clone(),
        ..Default::default()
    });
    let request = CompareSnapshotsRequest {
        snapshot_id: work.into(),
        original: Some(FileSet { parts: baseline.collect() }),
        include_ignored: true,
        tool_names: GENERATED.map(String::from).into(),
        ..Default::default()
    };
    let names = CompareSnapshotsRequest { names_only: true, ..request.clone() };
    let names: Names = fold(copy, names, Names::add).await?;
    let mut inspection = names.inspection();
    for path in inspection.changed_files.iter_mut().chain(&mut inspection.deleted_files) {
        copy.job.secrets.mask.text(path);
    }
    if wants_diff {
        let tool_names = GENERATED.into_iter().chain(INSTALLED).map(String::from).collect();
        let patch = CompareSnapshotsRequest { patch: true, tool_names, ..request };
        let diff: Diff = fold(copy, patch, Diff::add).await?;
        inspection.changes = outputs(copy, work).await? + &diff.after(names.shown);
    }
    Ok(inspection)
}

/// All that is in the outputs folder, whichever turn wrote it.
async fn outputs(copy: &Copy<'_>, work: &str) -> Result<String, CallError> {
    let request = CompareSnapshotsRequest {
        snapshot_id: work.into(),
        root: OUTPUTS_FOLDER.into(),
        include_ignored: true,
        ..Default::default()
    };
    let names = CompareSnapshotsRequest { names_only: true, ..request.clone() };
    let names: Names = fold(copy, names, Names::add).await?;
    if names.shown.is_empty() {
        return Ok(String::new());
    }
    let diff: Diff =
        fold(copy, CompareSnapshotsRequest { patch: true, ..request }, Diff::add).await?;
    Ok(format!("[In {OUTPUTS_FOLDER}:]\n{}[In the work folder:]\n", diff.after(names.shown)))
}

/// Reads a comparison until it ends or `add` returns false. A retry starts again from nothing.
async fn fold<T: Default>(
    copy: &Copy<'_>,
    request: CompareSnapshotsRequest,
    add: fn(&mut T, CompareSnapshotsResponse) -> bool,
) -> Result<T, CallError> {
    let read = |mut client: Client, request| async move {
        let mut responses = client.compare_snapshots(request).await?.into_inner();
        let mut folded = T::default();
        while let Some(response) = responses.message().await?
            && add(&mut folded, response)
        {}
        Ok(Response::new(folded))
    };
    copy.call_source(request, read).await
}

#[derive(Default)]
struct Names {
    /// The first of the baseline's files that differ, and whether each is deleted.
    own: Vec<(String, bool)>,
    installed: Vec<(String, bool)>,
    count: usize,
    /// A line for each change that the grader sees, so that a large one cannot hide the others.
    shown: String,
}

impl Names {
    fn add(&mut self, response: CompareSnapshotsResponse) -> bool {
        let Some(change) = response.change else { return true };
        let kind = change.kind();
        let is_installed = change.path.split('/').any(|name| INSTALLED.contains(&name));
        if !is_installed && self.shown.len() <= MAX_DIFF_BYTES {
            let word = kind.as_str_name().trim_start_matches("CHANGE_KIND_").to_lowercase();
            self.shown += &format!("{word} {}\n", change.path.escape_debug());
        }
        if kind != ChangeKind::Added {
            self.count += 1;
            let list = if is_installed { &mut self.installed } else { &mut self.own };
            if list.len() < MAX_LISTED_FILES {
                list.push((change.path.replace('\n', "?"), kind == ChangeKind::Deleted));
            }
        }
        true
    }

    fn inspection(&self) -> Inspection {
        let mut inspection = Inspection { unlisted_files: self.count as i32, ..Default::default() };
        let mut bytes = 0;
        for (path, is_deleted) in self.own.iter().chain(&self.installed).take(MAX_LISTED_FILES) {
            bytes += path.len();
            if bytes > MAX_LISTED_BYTES {
                break;
            }
            let list = if *is_deleted {
                &mut inspection.deleted_files
            } else {
                &mut inspection.changed_files
            };
            list.push(path.clone());
            inspection.unlisted_files -= 1;
        }
        inspection
    }
}

#[derive(Default)]
struct Diff {
    text: String,
    /// Whether the current file's patch has been cut, so that the rest of it is dropped.
    is_file_cut: bool,
}

impl Diff {
    /// Each file's patch begins a response, and only one that is cut anyway needs a second.
    fn add(&mut self, response: CompareSnapshotsResponse) -> bool {
        for left_out in response.left_out.iter().filter(|it| it.reason() == LeftOutReason::TooLarge)
        {
            self.text += &format!("[{} is too large to show.]\n", left_out.path.escape_debug());
        }
        let data = &response.data[..];
        if !data.is_empty() && (!self.is_file_cut || data.starts_with(b"diff --git ")) {
            let shown = String::from_utf8_lossy(&data[..data.len().min(MAX_FILE_DIFF_BYTES)]);
            let binary = shown.split_once("\nGIT binary patch\n");
            self.is_file_cut = binary.is_some() || data.len() > MAX_FILE_DIFF_BYTES;
            self.text += &match binary {
                Some((header, _)) => format!("{header}\n[A binary file.]\n"),
                None if self.is_file_cut => format!("{shown}\n[The rest of this file is cut.]\n"),
                None => shown.into(),
            };
        }
        self.text.len() <= MAX_DIFF_BYTES
    }

    fn after(self, names: String) -> String {
        let mut text = names + &self.text;
        if text.len() > MAX_DIFF_BYTES {
            text.truncate(text.floor_char_boundary(MAX_DIFF_BYTES));
            text += "\n[The rest of the diff is cut.]\n";
        }
        text
    }
}

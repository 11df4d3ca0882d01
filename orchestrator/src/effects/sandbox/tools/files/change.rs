//! The `write` and `edit` tools.

use berth_api::sandbox::v1::{EditFileRequest, Replacement, WriteFileRequest};
use berth_machine::CallEnd;
use berth_machine::tools::files::Edit;

use super::{Call, missed_name, placeholders};
use crate::fleet::CallError;

pub async fn write(call: &Call<'_>, path: &str, content: &str) -> Result<CallEnd, CallError> {
    // A cell reads a file's mark and line ends, so it also writes them itself.
    let is_from_model = !call.run.is_nested;
    placeholders::restored(call, path, &[content], |mut texts| async move {
        let content = texts.pop().unwrap_or_default();
        let size = content.len();
        let request = WriteFileRequest {
            sandbox_id: call.run.sandbox.sandbox_id.clone(),
            execution_id: call.run.execution_id.clone(),
            boot_id: call.run.boot_id.clone(),
            lease: call.job.lease(),
            path: path.into(),
            data: content.into(),
            keep_style: is_from_model,
            ..Default::default()
        };
        let written = call
            .send(request, |mut client, request| async move { client.write_file(request).await })
            .await?;
        let mut report = match written.into_inner().style_note.as_str() {
            "" => format!("Wrote {size} bytes to {path}."),
            note => format!("Wrote {path}. {note} To change that, use bash."),
        };
        if is_from_model && let Some(twin) = missed_name::twin(call, path).await {
            report += &format!("\n[{twin}]");
        }
        Ok(report)
    })
    .await
}

pub async fn edit(call: &Call<'_>, edit: &Edit) -> Result<CallEnd, CallError> {
    let path = &edit.file_path;
    let mut texts: Vec<&str> = Vec::new();
    for one in &edit.edits {
        texts.extend([one.old_string.as_str(), one.new_string.as_str()]);
    }
    placeholders::restored(call, path, &texts, |texts| async move {
        let mut texts = texts.into_iter();
        let mut more_edits = Vec::from_iter(edit.edits.iter().map(|one| Replacement {
            old_text: texts.next().unwrap_or_default(),
            new_text: texts.next().unwrap_or_default(),
            replace_all: one.replace_all.unwrap_or(false),
        }));
        let Replacement { old_text, new_text, replace_all } = more_edits.remove(0);
        let request = EditFileRequest {
            sandbox_id: call.run.sandbox.sandbox_id.clone(),
            execution_id: call.run.execution_id.clone(),
            boot_id: call.run.boot_id.clone(),
            lease: call.job.lease(),
            path: path.into(),
            old_text,
            new_text,
            replace_all,
            more_edits,
        };
        let edited = call
            .send(request, |mut client, request| async move { client.edit_file(request).await })
            .await?;
        Ok(format!("Replaced {} occurrence(s) in {path}.", edited.into_inner().replacements))
    })
    .await
}

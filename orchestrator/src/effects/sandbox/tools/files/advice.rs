//! Words a sandbox's error about a file for the model, with what to do next.

use berth_api::sandbox::v1::FileType;
use berth_machine::tools::files::FileCall;
use tonic::{Code, Status};
use tonic_types::StatusExt;

use super::{Call, inspect, missed_edit, missed_name};

/// The code stays the same, since it decides how the call is logged.
pub async fn added_to(status: Status, call: &Call<'_>, file_call: &FileCall) -> Status {
    match reworded(&status, call, file_call).await {
        Some(text) => Status::new(status.code(), text),
        None => status,
    }
}

async fn reworded(status: &Status, call: &Call<'_>, file_call: &FileCall) -> Option<String> {
    let (message, path) = (status.message(), file_call.path().unwrap_or_default());
    match status.code() {
        Code::NotFound => missed_name::explain(call, path).await,
        Code::InvalidArgument => invalid_argument(status, call, file_call).await,
        Code::PermissionDenied => Some(format!(
            "{message}. Check its owner and mode with `ls -ld` in bash, or use a path in \
             your folder."
        )),
        Code::FailedPrecondition | Code::AlreadyExists => {
            let Ok(file) = inspect::stat(call, path).await else {
                return Some(format!("{message}. Check that each part of the path is a folder."));
            };
            match (file.r#type(), file_call) {
                (FileType::Directory, FileCall::Write { .. }) => {
                    Some(format!("{path} is a folder, not a file. Add a file's name to the path."))
                }
                (FileType::Directory, FileCall::Read(_) | FileCall::Edit(_)) => Some(format!(
                    "{path} is a folder, not a file. List it with glob, or with ls in bash."
                )),
                (FileType::Other, _) => Some(format!("{message}. Use bash for it.")),
                _ => None,
            }
        }
        _ => None,
    }
}

async fn invalid_argument(
    status: &Status,
    call: &Call<'_>,
    file_call: &FileCall,
) -> Option<String> {
    let violation = status.get_details_bad_request()?.field_violations.pop()?;
    let (field, problem) = (violation.field.as_str(), violation.description);
    match (file_call, field) {
        (FileCall::Edit(edit), _) if field.ends_with("old_text") => {
            missed_edit::explain(call, edit).await
        }
        (FileCall::Grep(_), "pattern") => Some(format!(
            "pattern: {problem}\nPut a backslash before a literal ( ) [ ] {{ }} * + or ?. For \
             look-around or backreferences, use grep -P in bash."
        )),
        (FileCall::Grep(_), "file_type") => {
            Some(format!("type: {problem}. Use glob instead, such as *.rs."))
        }
        (FileCall::Read(_) | FileCall::Write { .. } | FileCall::Edit(_), "path") => {
            Some(format!("file_path: {problem}."))
        }
        _ => None,
    }
}

//! The file tools.

mod advice;
mod change;
mod inspect;
mod look_alike;
mod missed_edit;
mod missed_name;
mod page;
mod placeholders;
mod read;
mod search;

use berth_machine::CallEnd;
use berth_machine::tools::files::FileCall;

use super::Call;
use crate::fleet::CallError;

pub async fn run(call: &Call<'_>, file_call: &FileCall) -> Result<CallEnd, CallError> {
    let ended = match file_call {
        FileCall::Read(read) => read::file(call, read).await.map(CallEnd::Ran),
        FileCall::Write { file_path, content } => change::write(call, file_path, content).await,
        FileCall::Edit(edit) => change::edit(call, edit).await,
        FileCall::Glob(glob) => search::glob(call, glob).await.map(CallEnd::Ran),
        FileCall::Grep(grep) => search::grep(call, grep).await.map(CallEnd::Ran),
    };
    match ended {
        // An error about a file has no reason, unlike one about the sandbox.
        Err(CallError::Refused(status)) if berth_shared::status::reason(&status).is_none() => {
            Err(CallError::Refused(advice::added_to(status, call, file_call).await))
        }
        ended => ended,
    }
}

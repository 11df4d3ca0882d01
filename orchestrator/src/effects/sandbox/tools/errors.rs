//! Translates a sandbox service's error into what it proves about a tool call. The machine's
//! [`Attempt`](berth_machine::driver::Attempt) turns that into the call's result.

use berth_machine::SandboxFault;
use berth_machine::driver::SandboxError;
use berth_machine::tools::SandboxTool;
use berth_shared::status::field;
use tonic::Code;

use crate::fleet::{CallError, reason};

/// `fault` says what the error means for the sandbox, and is called only if the sandbox is at fault.
pub fn classify(
    tool: SandboxTool,
    error: &CallError,
    fault: impl FnOnce() -> SandboxFault,
) -> SandboxError {
    let CallError::Refused(status) = error else { return SandboxError::Failed(fault()) };
    let message = status.message().to_owned();
    // A command that starts always returns a result, so only a file tool reports its own failure as
    // an error. Unlike the service's errors, that has no reason.
    let is_file_tool = !matches!(tool, SandboxTool::Bash | SandboxTool::Python);
    match (error.reason().as_deref(), status.code()) {
        (Some(reason::BOOT_MISMATCH), _) => SandboxError::BootMismatch,
        (Some(reason::OUTCOME_UNKNOWN | reason::STALE_LEASE), _) => SandboxError::Undetermined,
        (Some(reason::SANDBOX_NOT_FOUND | reason::ENGINE_UNAVAILABLE), _)
        | (_, Code::Unauthenticated) => SandboxError::Unusable(fault()),
        (
            _,
            Code::Internal
            | Code::Unknown
            | Code::DataLoss
            | Code::Unavailable
            | Code::DeadlineExceeded,
        ) => SandboxError::Failed(fault()),
        (_, Code::Cancelled) => SandboxError::Cancelled,
        (
            None,
            Code::InvalidArgument
            | Code::NotFound
            | Code::AlreadyExists
            | Code::PermissionDenied
            | Code::FailedPrecondition,
        ) if is_file_tool => SandboxError::ToolFailed(message),
        // The model knows that field as `workdir`.
        (_, Code::InvalidArgument) if field(status).as_deref() == Some("cwd") => {
            SandboxError::Invalid(message.replacen("cwd", "workdir", 1))
        }
        (_, Code::InvalidArgument) => SandboxError::Invalid(message),
        _ => SandboxError::Refused(message),
    }
}

#[cfg(test)]
mod tests {
    use berth_shared::status::with_reason;
    use tonic::Status;

    use super::*;

    fn gone() -> SandboxFault {
        SandboxFault::Gone("gone".into())
    }

    fn classified(tool: SandboxTool, status: Status) -> SandboxError {
        classify(tool, &CallError::Refused(status), gone)
    }

    #[test]
    fn only_a_file_tools_own_failure_counts_as_having_run() {
        let refused = SandboxError::Refused("no".into());
        let missing = Status::not_found("no");
        assert_eq!(
            classified(SandboxTool::Edit, missing.clone()),
            SandboxError::ToolFailed("no".into())
        );
        assert_eq!(classified(SandboxTool::Bash, missing), refused);
        let not_woken = with_reason(Code::FailedPrecondition, "ENGINE_REFUSED", "no");
        for status in [not_woken, Status::resource_exhausted("no")] {
            for tool in [SandboxTool::Bash, SandboxTool::Write] {
                assert_eq!(classified(tool, status.clone()), refused);
            }
        }
    }

    #[test]
    fn a_bad_folder_is_reported_under_the_tools_own_name_for_it() {
        let status = berth_shared::status::invalid("cwd", "cannot enter /cwd");
        let expected = SandboxError::Invalid("workdir: cannot enter /cwd".into());
        assert_eq!(classified(SandboxTool::Bash, status), expected);
    }

    #[test]
    fn a_known_reason_takes_precedence_over_the_code() {
        for (reason, expected) in [
            (reason::BOOT_MISMATCH, SandboxError::BootMismatch),
            (reason::OUTCOME_UNKNOWN, SandboxError::Undetermined),
            (reason::ENGINE_UNAVAILABLE, SandboxError::Unusable(gone())),
            ("SOMETHING_ELSE", SandboxError::Failed(gone())),
        ] {
            let status = with_reason(Code::Unavailable, reason, "no");
            assert_eq!(classified(SandboxTool::Bash, status), expected, "{reason}");
        }
    }
}

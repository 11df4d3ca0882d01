//! Decides how a tool call ends when its task gets an error, or is cancelled, instead of a result.
//!
//! A call is reported as not run only if it cannot have had an effect. A refusal proves that only
//! for the request that was refused: an earlier request, from this task or from an earlier driver,
//! may have started the call. Otherwise the model is told that the result is unknown.

use crate::core::calls::{CallEnd, ToolOutput};
use crate::core::workspace::SandboxFault;

/// What one task knows about its tool call.
#[derive(Clone, Copy, Debug)]
pub struct Attempt {
    /// Whether no earlier task can have sent the call.
    pub is_first: bool,
    pub is_read_only: bool,
    /// How many requests this task has sent, including one that has just failed.
    pub sent: u32,
}

/// Why a request to a sandbox gave no result, grouped by what that proves about the request.
#[derive(Clone, Debug, PartialEq)]
pub enum SandboxError {
    /// The node did not answer, or failed internally. The request may have started the call.
    Failed(SandboxFault),
    /// The sandbox works but cannot say what became of the call, or a newer lease has replaced ours.
    Undetermined,
    /// The service cancelled the request.
    Cancelled,
    /// The sandbox has restarted, so the request started nothing.
    BootMismatch,
    /// The sandbox is missing or cannot be used, so the request started nothing.
    Unusable(SandboxFault),
    /// A working service refused the request, which started nothing.
    Refused(String),
    /// The request is invalid. Every earlier one was the same, so none started anything.
    Invalid(String),
    /// The tool ran and failed, for example on a file that does not exist.
    ToolFailed(String),
}

impl Attempt {
    /// Whether the call can have had no effect so far. A call to a server that cannot recognise a
    /// repeated request may be sent only while this holds.
    pub fn is_harmless(self) -> bool {
        self.is_read_only || (self.is_first && self.sent == 0)
    }

    /// How the call ends when it was cancelled and nothing has confirmed that it stopped.
    pub fn cancelled(self) -> CallEnd {
        if self.is_harmless() { CallEnd::Undelivered } else { CallEnd::CancelUnconfirmed }
    }

    /// How the call ends after `error`, and what that says about the sandbox.
    pub fn failed(self, error: SandboxError) -> (CallEnd, Option<SandboxFault>) {
        let without_last_request = Self { sent: self.sent.saturating_sub(1), ..self };
        match error {
            SandboxError::Failed(fault) => (self.unanswered(), Some(fault)),
            SandboxError::Undetermined => (self.unanswered(), None),
            SandboxError::BootMismatch => {
                (without_last_request.unanswered(), Some(SandboxFault::Reset))
            }
            SandboxError::Unusable(fault) => (without_last_request.unanswered(), Some(fault)),
            SandboxError::Refused(message) if without_last_request.is_harmless() => {
                (CallEnd::not_run(message), None)
            }
            SandboxError::Refused(_) | SandboxError::Cancelled => (CallEnd::Unknown, None),
            SandboxError::Invalid(message) => (CallEnd::not_run(message), None),
            SandboxError::ToolFailed(message) => (CallEnd::Ran(ToolOutput::error(message)), None),
        }
    }

    fn unanswered(self) -> CallEnd {
        if self.is_harmless() { CallEnd::Undelivered } else { CallEnd::Unknown }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ONLY_REQUEST: Attempt = Attempt { is_first: true, is_read_only: false, sent: 1 };
    const RETRIED: Attempt = Attempt { sent: 2, ..ONLY_REQUEST };
    const INHERITED: Attempt = Attempt { is_first: false, ..ONLY_REQUEST };

    fn gone() -> SandboxFault {
        SandboxFault::Gone("no such sandbox".into())
    }

    #[test]
    fn a_refusal_proves_that_a_call_did_not_run_only_if_it_was_the_only_request() {
        for (error, proven, fault) in [
            (SandboxError::BootMismatch, CallEnd::Undelivered, Some(SandboxFault::Reset)),
            (SandboxError::Unusable(gone()), CallEnd::Undelivered, Some(gone())),
            (SandboxError::Refused("no".into()), CallEnd::not_run("no"), None),
        ] {
            assert_eq!(ONLY_REQUEST.failed(error.clone()), (proven, fault.clone()));
            assert_eq!(RETRIED.failed(error.clone()), (CallEnd::Unknown, fault.clone()));
            assert_eq!(INHERITED.failed(error), (CallEnd::Unknown, fault));
        }
    }

    #[test]
    fn a_request_with_no_clear_answer_may_have_run() {
        for error in
            [SandboxError::Failed(gone()), SandboxError::Undetermined, SandboxError::Cancelled]
        {
            assert_eq!(ONLY_REQUEST.failed(error).0, CallEnd::Unknown);
        }
    }

    #[test]
    fn a_read_only_call_can_always_be_tried_again() {
        let read = Attempt { is_first: false, is_read_only: true, sent: 3 };
        assert_eq!(read.failed(SandboxError::Failed(gone())).0, CallEnd::Undelivered);
        assert_eq!(read.cancelled(), CallEnd::Undelivered);
    }

    #[test]
    fn an_invalid_request_never_ran_and_a_failed_tool_did() {
        assert_eq!(INHERITED.failed(SandboxError::Invalid("no".into())).0, CallEnd::not_run("no"));
        assert_eq!(
            INHERITED.failed(SandboxError::ToolFailed("no".into())).0,
            CallEnd::Ran(ToolOutput::error("no"))
        );
    }

    #[test]
    fn a_cancel_is_unconfirmed_once_the_call_may_have_been_sent() {
        assert_eq!(Attempt { sent: 0, ..ONLY_REQUEST }.cancelled(), CallEnd::Undelivered);
        assert_eq!(Attempt { sent: 0, ..INHERITED }.cancelled(), CallEnd::CancelUnconfirmed);
        assert_eq!(ONLY_REQUEST.cancelled(), CallEnd::CancelUnconfirmed);
    }
}

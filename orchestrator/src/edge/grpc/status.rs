//! The one place where the service's errors become gRPC statuses.

use berth_shared::status::with_reason;
use tonic::{Code, Status};
use tonic_types::StatusExt;

use crate::service::{Error, ErrorKind, Invalid};

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        match (error.classify(), error) {
            (_, Error::Invalid(invalid)) => invalid.into(),
            (_, Error::Sandbox(status)) => status,
            (_, Error::RequestStream(cause)) => Status::from_error(cause),
            (Some((_, reason)), Error::InvalidRoundRobin(invalid)) => with_field(reason, invalid),
            (Some((kind, reason)), error) => with_reason(code(kind), reason, error),
            (None, error) => Status::internal(error.to_string()),
        }
    }
}

fn code(kind: ErrorKind) -> Code {
    match kind {
        ErrorKind::Aborted => Code::Aborted,
        ErrorKind::AlreadyExists => Code::AlreadyExists,
        ErrorKind::DataLoss => Code::DataLoss,
        ErrorKind::FailedPrecondition => Code::FailedPrecondition,
        ErrorKind::Internal => Code::Internal,
        ErrorKind::InvalidArgument => Code::InvalidArgument,
        ErrorKind::NotFound => Code::NotFound,
        ErrorKind::PermissionDenied => Code::PermissionDenied,
        ErrorKind::ResourceExhausted => Code::ResourceExhausted,
        ErrorKind::Unauthenticated => Code::Unauthenticated,
        ErrorKind::Unavailable => Code::Unavailable,
    }
}

/// A status that has both a reason and the field at fault.
fn with_field(reason: &str, invalid: Invalid) -> Status {
    let plain = Status::from(invalid);
    let mut details = with_reason(Code::InvalidArgument, reason, "").get_error_details();
    if let Some(bad_request) = plain.get_details_bad_request() {
        details.set_bad_request(bad_request.field_violations);
    }
    let message = format!("{reason}: {}", plain.message());
    Status::with_error_details(Code::InvalidArgument, message, details)
}

#[cfg(test)]
mod tests {
    use berth_shared::status::{field, reason};

    use super::*;

    #[test]
    fn an_invalid_round_robin_has_both_a_field_and_a_reason() {
        let fault = Invalid { field: "options.round_robin".into(), problem: "is empty".into() };
        let status = Status::from(Error::InvalidRoundRobin(fault));
        assert_eq!(status.message(), "POLICY_VIOLATION: options.round_robin: is empty");
        assert_eq!(field(&status).as_deref(), Some("options.round_robin"));
        assert_eq!(reason(&status).as_deref(), Some("POLICY_VIOLATION"));
    }

    #[test]
    fn a_sandbox_refusal_and_a_broken_request_stream_keep_their_status() {
        let original = || with_reason(Code::OutOfRange, "THEIRS", "as they put it");
        for error in [Error::Sandbox(original()), Error::RequestStream(original().into())] {
            let status = Status::from(error);
            assert_eq!((status.code(), status.message()), (Code::OutOfRange, "as they put it"));
            assert_eq!(reason(&status).as_deref(), Some("THEIRS"));
        }
    }
}

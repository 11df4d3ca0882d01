//! Builds and reads gRPC statuses with machine-readable details (AIP-193), so that no caller has to
//! parse a message. Messages are truncated to fit in headers.

use std::{collections::HashMap, fmt::Display};

use tonic::{Code, Status};
use tonic_types::{ErrorDetails, StatusExt};

const DOMAIN: &str = "berth";
const REMEDY: &str = "remedy";

/// A status is sent in headers, and common clients accept 8 KiB of those. The message appears in
/// them up to three times, once percent-encoded, so a longer one could cause a transport error.
const MAX_MESSAGE_BYTES: usize = 1200;

/// `INVALID_ARGUMENT`, with the field named in the message and in a `BadRequest` detail.
pub fn invalid(field: impl Display, description: impl Display) -> Status {
    let field = shorten(field, 200);
    let description = shorten(description, MAX_MESSAGE_BYTES - 200);
    let message = format!("{field}: {description}");
    let details = ErrorDetails::with_bad_request_violation(field, description);
    Status::with_error_details(Code::InvalidArgument, message, details)
}

/// A status with an `ErrorInfo` detail. `reason` is a stable name such as `SANDBOX_FULL`.
pub fn with_reason(code: Code, reason: &str, message: impl Display) -> Status {
    with_info(code, reason, HashMap::new(), message)
}

/// Like [`with_reason`], for an error that the caller can resolve by doing what `remedy` names.
pub fn with_remedy(code: Code, reason: &str, remedy: &str, message: impl Display) -> Status {
    with_info(code, reason, [(REMEDY.into(), remedy.into())].into(), message)
}

fn with_info(
    code: Code,
    reason: &str,
    metadata: HashMap<String, String>,
    message: impl Display,
) -> Status {
    let details = ErrorDetails::with_error_info(reason, DOMAIN, metadata);
    Status::with_error_details(code, shorten(message, MAX_MESSAGE_BYTES), details)
}

/// The remedy that [`with_remedy`] gave.
pub fn remedy(status: &Status) -> Option<String> {
    status.get_details_error_info()?.metadata.remove(REMEDY)
}

/// The reason that [`with_reason`] gave.
pub fn reason(status: &Status) -> Option<String> {
    status.get_details_error_info().filter(|info| info.domain == DOMAIN).map(|info| info.reason)
}

/// The field that [`invalid`] named.
pub fn field(status: &Status) -> Option<String> {
    let violation = status.get_details_bad_request()?.field_violations.into_iter().next()?;
    Some(violation.field)
}

/// Drops the middle, since a message starts with what went wrong and ends with what to do.
fn shorten(text: impl Display, max_bytes: usize) -> String {
    let mut text = text.to_string();
    if text.len() > max_bytes {
        let head = text.floor_char_boundary(max_bytes / 2);
        let tail = text.ceil_char_boundary(text.len() - max_bytes / 2);
        text.replace_range(head..tail, " [...] ");
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reason_is_read_back() {
        let full = with_reason(Code::ResourceExhausted, "FULL", "no capacity");
        assert_eq!((reason(&full).as_deref(), full.message()), (Some("FULL"), "no capacity"));
        assert_eq!(reason(&Status::internal("FULL")), None);
    }

    #[test]
    fn a_huge_value_in_a_message_still_fits_in_headers() {
        let huge = "語".repeat(100_000);
        let error = invalid(&huge, format!("{huge} is unknown; list them"));
        assert!(error.message().ends_with("is unknown; list them"));
        let mut headers = http::HeaderMap::new();
        error.add_header(&mut headers).unwrap();
        assert!(headers.values().map(|value| value.len()).sum::<usize>() < 7500);
    }
}

//! Runs both directions of a call at once, so that neither waits for the other.

use berth_wire::message::Cause;
use futures::stream::BoxStream;
use futures::{Stream, StreamExt};
use tokio_util::task::AbortOnDropHandle;
use tonic::{Code, Status};

use crate::link::LinkError;

/// `responses`, with `requests` running beside them for as long as they last. If `requests` fails,
/// they end with its error.
pub fn duplex<T: Send + 'static>(
    requests: impl Future<Output = Result<(), Status>> + Send + 'static,
    responses: impl Stream<Item = Result<T, Status>> + Send + 'static,
) -> BoxStream<'static, Result<T, Status>> {
    let mut requests = AbortOnDropHandle::new(tokio::spawn(requests));
    let mut responses = responses.boxed();
    Box::pin(async_stream::stream! {
        let mut is_receiving = true;
        loop {
            tokio::select! {
                ended = &mut requests, if is_receiving => match ended {
                    Ok(Ok(())) => is_receiving = false,
                    Ok(Err(status)) => break yield Err(status),
                    Err(error) => break yield Err(Status::internal(error.to_string())),
                },
                response = responses.next() => match response {
                    Some(response) => yield response,
                    None => break,
                },
            }
        }
    })
}

/// The status for `error`, with `reason` if the guest gave this `cause`.
pub fn with_reason_for(cause: Cause, code: Code, reason: &str, error: LinkError) -> Status {
    let has_cause = matches!(&error, LinkError::Refused(fault) if fault.cause() == cause);
    let status = Status::from(error);
    if has_cause {
        berth_shared::status::with_reason(code, reason, status.message())
    } else {
        status
    }
}

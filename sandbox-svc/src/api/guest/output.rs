//! Reads an execution's output so far, with redrawn lines condensed.

use berth_api::sandbox::v1 as api;
use berth_shared::id::ClientId;
use berth_wire::message::{Call, Condense, Condensed, MAX_CONDENSED_BYTES, Offsets};
use tonic::Status;

use super::fields;
use crate::link::Link;

pub async fn condense_output(
    link: &Link,
    request: api::CondenseOutputRequest,
) -> Result<api::CondenseOutputResponse, Status> {
    let id = ClientId::parse("execution_id", &request.execution_id)?.into();
    let since = Offsets {
        stdout: fields::count("stdout_offset", request.stdout_offset)?,
        stderr: fields::count("stderr_offset", request.stderr_offset)?,
    };
    fields::check_boot(link, &request.boot_id)?;
    let mut call = link.call(Call::Condense(Condense { id, since })).await?;
    let Condensed { stdout, stderr, lengths } = call.receive().await?;
    if stdout.len().max(stderr.len()) > MAX_CONDENSED_BYTES {
        return Err(call.reject("more output than was asked for").into());
    }
    let output =
        |data, length: u64| Some(api::CondensedOutput { data, next_offset: length.cast_signed() });
    Ok(api::CondenseOutputResponse {
        stdout: output(stdout, lengths.stdout),
        stderr: output(stderr, lengths.stderr),
        blocked_requests: link.blocked().so_far(&request.execution_id),
    })
}

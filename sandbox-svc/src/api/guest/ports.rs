//! Carries TCP connections to a sandbox's ports, and lists those ports.

use berth_api::sandbox::v1 as api;
use berth_shared::page;
use berth_shared::status::invalid;
use berth_wire::message::{Call, Cause, Listener};
use futures::stream::BoxStream;
use futures::{Stream, TryStreamExt};
use tonic::{Code, Status};

use super::duplex::{duplex, with_reason_for};
use super::fields;
use crate::link::Link;

pub async fn forward_port(
    link: &Link,
    first: api::ForwardPortRequest,
    mut rest: impl Stream<Item = Result<api::ForwardPortRequest, Status>> + Send + Unpin + 'static,
) -> Result<BoxStream<'static, Result<api::ForwardPortResponse, Status>>, Status> {
    let Ok(port @ 1..) = u16::try_from(first.port) else {
        return Err(invalid("port", format!("{} is not from 1 to {}", first.port, u16::MAX)));
    };
    let closed =
        |error| with_reason_for(Cause::NotFound, Code::FailedPrecondition, "PORT_CLOSED", error);
    let reset = |error| with_reason_for(Cause::Cancelled, Code::Aborted, "CONNECTION_RESET", error);
    let mut call = link.forward_port(port).await?;
    call.receive::<()>().await.map_err(closed)?;
    let sender = call.sender();
    // If a send fails, the responses say why.
    let requests = async move {
        let mut next = Some(first);
        while let Some(api::ForwardPortRequest { data, end, .. }) = next {
            if !data.is_empty() && sender.send_bulk(&data).await.is_err() {
                return Ok(());
            }
            if end {
                let _ = sender.finish().await;
                return Ok(());
            }
            next = rest.try_next().await?;
        }
        // A call that is cancelled can look like this too.
        Err(invalid("end", "was never set, so the connection is reset"))
    };
    let responses = async_stream::try_stream! {
        yield api::ForwardPortResponse::default();
        while let Some(data) = call.receive_bytes().await.map_err(reset)? {
            yield api::ForwardPortResponse { end: data.is_empty(), data };
        }
    };
    Ok(duplex(requests, responses))
}

pub async fn list_ports(
    link: Option<&Link>,
    request: api::ListPortsRequest,
) -> Result<api::ListPortsResponse, Status> {
    let (page, size) = fields::page(request.page_size, &request.page_token)?;
    let Some(link) = link else { return Ok(Default::default()) };
    let call = link.call(Call::ListPorts(page)).await?;
    let (listeners, more) = call.receive_list::<Listener>(size).await?;
    let last = if more { listeners.last() } else { None };
    let port = |Listener { port, address }| api::ListeningPort { port: port as i32, address };
    Ok(api::ListPortsResponse {
        next_page_token: last.map(|last| page::token(last.key())).unwrap_or_default(),
        ports: listeners.into_iter().map(port).collect(),
    })
}

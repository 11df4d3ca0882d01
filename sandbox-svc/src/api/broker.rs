//! The call that a broker answers the proxy's questions on.

use berth_api::sandbox::v1::{ServeBrokerRequest, ServeBrokerResponse};
use berth_shared::id::ClientId;
use berth_shared::status::invalid;
use futures::StreamExt;
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::task::AbortOnDropHandle;
use tonic::{Status, Streaming};

use super::{Api, RpcResult, RpcStream};
use crate::egress::MAX_BROKER_CALLS;

pub async fn serve(
    api: &Api,
    mut answers: Streaming<ServeBrokerRequest>,
) -> RpcResult<RpcStream<ServeBrokerResponse>> {
    let first = answers.message().await?;
    let first = first.ok_or_else(|| invalid("name", "send at least one message"))?;
    let name = ClientId::parse("name", &first.name)?;
    let brokers = api.sandboxes.parts.launcher.egress.brokers();
    let (call, questions) = brokers.connect(name.into()).ok_or_else(|| {
        Status::resource_exhausted(format!("{MAX_BROKER_CALLS} brokers are connected already"))
    })?;
    let reading = AbortOnDropHandle::new(tokio::spawn(async move {
        while let Ok(Some(answer)) = answers.message().await {
            call.answer(answer);
        }
    }));
    Ok(api.until_shutdown(ReceiverStream::new(questions).take_until(reading).map(Ok).boxed()))
}

//! Reading what a session has stored.

use berth_api::v1::*;
use berth_machine::{Conversation, for_clients};
use berth_shared::id::ClientId;
use berth_shared::page;

use super::{Api, Result, client_calls, errors, paginate, sessions};
use crate::service::access::Caller;

pub async fn events(
    api: &Api,
    caller: Caller,
    request: ListEventsRequest,
) -> Result<ListEventsResponse> {
    let (size, after) =
        (page::size(request.page_size)?, page::cursor(&request.page_token)?.unwrap_or(0));
    let session = sessions::find(api, &caller.tenant, &request.session_id).await?;
    let mut events = api.store().events(&session.key.id, after, size).await?;
    client_calls::reveal_waiting(api, &session.key.id, &mut events).await?;
    let unfinished = events.last().filter(|last| last.sequence < session.summary.last_sequence);
    Ok(ListEventsResponse {
        next_page_token: unfinished.map(|last| page::token(last.sequence)).unwrap_or_default(),
        events: events.into_iter().map(for_clients).collect(),
    })
}

pub async fn messages(
    api: &Api,
    caller: Caller,
    request: ListMessagesRequest,
) -> Result<ListMessagesResponse> {
    let (size, after) =
        (page::size(request.page_size)?, page::cursor::<i64>(&request.page_token)?.unwrap_or(0));
    let session = sessions::find(api, &caller.tenant, &request.session_id).await?.key;
    let mut conversation = Conversation::for_clients();
    api.store()
        .replay(&session.id, 0, |event| conversation.apply(&for_clients(event.clone())))
        .await?;
    let later = conversation.messages().iter().filter(|message| message.sequence > after);
    let (messages, next_page_token) =
        paginate(later.map(|message| (message.sequence, Message::clone(message))), size);
    Ok(ListMessagesResponse { messages, next_page_token })
}

pub async fn blob(api: &Api, caller: Caller, request: GetBlobRequest) -> Result<GetBlobResponse> {
    let blob_id = ClientId::parse("blob_id", &request.blob_id)?;
    let session = sessions::find(api, &caller.tenant, &request.session_id).await?.key;
    let data = api.store().blob(&session.id, &blob_id).await?;
    Ok(GetBlobResponse {
        data: data.ok_or_else(|| errors::not_found("blob", "blob_id", &blob_id))?,
    })
}

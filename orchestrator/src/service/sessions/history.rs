//! Operations that read what a session has stored: its events, messages and blobs.

use berth_api::v1::*;

use crate::service::page::Page;
use crate::service::{Caller, Error, Resource, Result, Role, Service, checks, client_view};

pub async fn events(
    service: &Service,
    caller: Caller,
    request: ListEventsRequest,
) -> Result<ListEventsResponse> {
    let tenant = caller.authorize(Role::Read)?;
    let page = Page::parse(request.page_size, &request.page_token)?;
    let session = service.find_session(&tenant, &request.session_id).await?;
    let after = page.after.unwrap_or(0);
    let events = client_view::events(service, &session.key.id, after, page.size).await?;
    let next_page_token = match events.last() {
        Some(last) if last.sequence < session.summary.last_sequence => {
            berth_shared::page::token(last.sequence)
        }
        _ => String::new(),
    };
    Ok(ListEventsResponse { events, next_page_token })
}

pub async fn messages(
    service: &Service,
    caller: Caller,
    request: ListMessagesRequest,
) -> Result<ListMessagesResponse> {
    let tenant = caller.authorize(Role::Read)?;
    let page = Page::<i64>::parse(request.page_size, &request.page_token)?;
    let session = service.find_session(&tenant, &request.session_id).await?.key;
    let history = client_view::history(service, &session.id).await?;
    let after = page.after.unwrap_or(0);
    let later = history.messages().iter().filter(|message| message.sequence > after);
    let (messages, next_page_token) =
        page.fill(later.map(|message| (message.sequence, Message::clone(message))));
    Ok(ListMessagesResponse { messages, next_page_token })
}

pub async fn network_requests(
    service: &Service,
    caller: Caller,
    request: ListNetworkRequestsRequest,
) -> Result<ListNetworkRequestsResponse> {
    let tenant = caller.authorize(Role::Read)?;
    let page = Page::<i64>::parse(request.page_size, &request.page_token)?;
    let session = service.find_session(&tenant, &request.session_id).await?.key;
    let root = service.store.sessions().root(&session.id).await?.id;
    let stored = service.store.network_requests();
    let found = stored.list(&root, page.after.unwrap_or(0), page.fetch_count()).await?;
    let (requests, next_page_token) = page.fill(found);
    Ok(ListNetworkRequestsResponse { requests, next_page_token })
}

pub async fn blob(
    service: &Service,
    caller: Caller,
    request: GetBlobRequest,
) -> Result<GetBlobResponse> {
    let tenant = caller.authorize(Role::Read)?;
    let blob_id = checks::id("blob_id", &request.blob_id)?;
    let session = service.find_session(&tenant, &request.session_id).await?.key;
    match service.store.blobs().get(&session.id, &blob_id).await? {
        Some(data) => Ok(GetBlobResponse { data }),
        None => Err(Error::not_found(Resource::Blob, "blob_id", blob_id)),
    }
}

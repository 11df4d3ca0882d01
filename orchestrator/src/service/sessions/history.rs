//! Operations that read what a session has stored: its events, messages and blobs.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::LazyLock;

use berth_api::v1::*;
use prost_reflect::DescriptorPool;

use crate::service::checks::Checked;
use crate::service::error::invalid;
use crate::service::page::Page;
use crate::service::{Caller, Error, Resource, Result, Role, Service, checks, client_view};
use crate::store::EventFilter;

pub async fn events(
    service: &Service,
    caller: Caller,
    request: ListEventsRequest,
) -> Result<ListEventsResponse> {
    let tenant = caller.authorize(Role::Read)?;
    let page = Page::parse(request.page_size, &request.page_token)?;
    let session = service.find_session(&tenant, &request.session_id).await?;
    let end = session.summary.last_sequence + 1;
    let before = if request.before_sequence == 0 { end } else { request.before_sequence.min(end) };
    let mut filter = EventFilter {
        sequences: request.after_sequence.max(0).saturating_add(1)..before,
        kinds: kind_numbers(&request.kinds)?,
        newest_first: request.newest_first,
    };
    if let Some(cursor) = page.after {
        skip_through(&mut filter, cursor);
    }
    let events = client_view::search(service, &session.key.id, &filter, page.size).await?;
    let mut next_page_token = String::new();
    if let Some(last) = events.last() {
        skip_through(&mut filter, last.sequence);
        if !service.store.log().search(&session.key.id, &filter, 1).await?.is_empty() {
            next_page_token = berth_shared::page::token(last.sequence);
        }
    }
    Ok(ListEventsResponse { events, next_page_token })
}

fn skip_through(filter: &mut EventFilter, sequence: i64) {
    let Range { start, end } = &mut filter.sequences;
    if filter.newest_first {
        *end = sequence.min(*end);
    } else {
        *start = sequence.saturating_add(1).max(*start);
    }
}

fn kind_numbers(names: &[String]) -> Checked<Vec<u32>> {
    static KINDS: LazyLock<HashMap<String, u32>> = LazyLock::new(|| {
        let pool = DescriptorPool::decode(berth_api::FILE_DESCRIPTOR_SET).expect("built in");
        let event = pool.get_message_by_name("berth.v1.Event").expect("built in");
        let kinds = event.fields().filter(|field| field.containing_oneof().is_some());
        kinds.map(|field| (field.name().into(), field.number())).collect()
    });
    checks::count("kinds", names.len(), KINDS.len())?;
    let unknown =
        |name| invalid("kinds", format!("{name:?} is not a kind of event, such as turn_ended"));
    names.iter().map(|name| KINDS.get(name).copied().ok_or_else(|| unknown(name))).collect()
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

//! Streams that follow one session's events, or the ends of all of a tenant's turns.
//!
//! Events always come from the store, in order, and the bus only says when to read. A client that
//! stops reading therefore blocks nothing, and loses only live output. A stream ends soon after its
//! caller's key is revoked.

use std::collections::{HashMap, VecDeque};
use std::mem::{Discriminant, discriminant};

use async_stream::try_stream;
use berth_api::v1::delta::Content;
use berth_api::v1::event::Kind;
use berth_api::v1::stream_events_response::Update as Item;
use berth_api::v1::*;
use berth_shared::page;

use crate::service::error::invalid;
use crate::service::{Caller, Error, Result, Role, Service, Updates, checks, client_view};
use crate::store::Update;

const EVENTS_PER_READ: usize = 256;
/// How many ended calls are remembered, so that live output that arrives late can be dropped.
const RECENT_CALLS: usize = 256;

pub async fn events(
    service: &Service,
    caller: Caller,
    request: StreamEventsRequest,
) -> Result<Updates<StreamEventsResponse>> {
    let tenant = caller.authorize(Role::Read)?;
    let StreamEventsRequest { session_id, after_sequence, skip_deltas } = request;
    let session = service.find_session(&tenant, &session_id).await?;
    checks::within("after_sequence", Some(after_sequence), 0..=session.summary.last_sequence)?;
    let (service, id) = (service.clone(), session.key.id);
    let mut updates = service.store.bus().watch_session(&id, !skip_deltas);
    let mut cursor = Cursor { sequence: after_sequence, ..Cursor::default() };
    Ok(Box::pin(try_stream! {
        let mut update = Update::Recheck;
        loop {
            // Reading no further than the notification says keeps a call's live output ahead of the
            // event that ends it.
            let head = match &update {
                Update::Committed { head, .. } => *head,
                Update::Delta(delta) => delta.start_sequence,
                Update::Recheck => {
                    caller.check_not_revoked().await?;
                    service.store.sessions().summary(&id).await?.last_sequence
                }
            };
            while cursor.sequence < head {
                let limit = EVENTS_PER_READ.min((head - cursor.sequence) as usize);
                let events = client_view::events(&service, &id, cursor.sequence, limit).await?;
                if events.is_empty() {
                    Err(Error::SessionGone)?;
                }
                for event in events {
                    cursor.advance(&event);
                    yield StreamEventsResponse { update: Some(Item::Event(event)) };
                }
            }
            if let Update::Delta(delta) = &update
                && !skip_deltas
                && let Some(delta) = cursor.unsent(delta)
            {
                yield StreamEventsResponse { update: Some(Item::Delta(delta)) };
            }
            update = service.while_serving(updates.next()).await?;
        }
    }))
}

pub async fn turns(
    service: &Service,
    caller: Caller,
    request: StreamTurnsRequest,
) -> Result<Updates<StreamTurnsResponse>> {
    let tenant = caller.authorize(Role::Read)?;
    let cursor = page::cursor(&request.cursor)
        .map_err(|_| invalid("cursor", "is not one that this stream gave"))?;
    let starts_now = request.from_now && cursor.is_none();
    let service = service.clone();
    let mut updates = service.store.bus().watch_turns(&tenant);
    let mut position = if starts_now {
        service.store.turns().last_position(&tenant).await?
    } else {
        cursor.unwrap_or(0)
    };
    Ok(Box::pin(try_stream! {
        if starts_now {
            yield StreamTurnsResponse { cursor: page::token(position), ..Default::default() };
        }
        loop {
            caller.check_not_revoked().await?;
            let turns = service.store.turns().ended(&tenant, position).await?;
            if turns.is_empty() {
                service.while_serving(updates.next()).await?;
            }
            for turn in turns {
                position = turn.position;
                yield StreamTurnsResponse {
                    cursor: page::token(position),
                    session_id: turn.session_name,
                    result: Some(turn.result),
                };
            }
        }
    }))
}

/// What one stream has sent to its client.
#[derive(Default)]
struct Cursor {
    /// The last event sent.
    sequence: i64,
    /// How many bytes of each kind of live output were sent, by the event that started the call.
    offsets: HashMap<(i64, Discriminant<Content>), i64>,
    /// The calls that ended most recently.
    ended: VecDeque<i64>,
}

impl Cursor {
    fn advance(&mut self, event: &Event) {
        self.sequence = event.sequence;
        if let Some(
            Kind::ModelCallFinished(ModelCallFinished { start_sequence, .. })
            | Kind::ModelCallFailed(ModelCallFailed { start_sequence, .. })
            | Kind::ToolCallFinished(ToolCallFinished { start_sequence, .. }),
        ) = event.kind
        {
            self.offsets.retain(|(call, _), _| *call != start_sequence);
            self.ended.truncate(RECENT_CALLS);
            self.ended.push_front(start_sequence);
        }
    }

    /// The part of `delta` that has not been sent. A driver that re-attaches to a command publishes its
    /// output again from the start.
    fn unsent(&mut self, delta: &Delta) -> Option<Delta> {
        if self.ended.contains(&delta.start_sequence) {
            return None;
        }
        let mut content = delta.content.clone()?;
        let sent = self.offsets.entry((delta.start_sequence, discriminant(&content))).or_default();
        let offset = delta.offset.max(*sent);
        let length = match &mut content {
            Content::Text(text) | Content::Reasoning(text) => text.len(),
            Content::Stdout(bytes) | Content::Stderr(bytes) => {
                *bytes = bytes.slice(bytes.len().min((offset - delta.offset) as usize)..);
                bytes.len()
            }
        };
        *sent = offset + length as i64;
        (length > 0).then_some(Delta {
            start_sequence: delta.start_sequence,
            offset,
            content: Some(content),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn output(offset: i64, text: &'static str) -> Delta {
        Delta { start_sequence: 7, offset, content: Some(Content::Stdout(text.into())) }
    }

    #[test]
    fn output_is_sent_once_and_never_after_its_result() {
        let mut cursor = Cursor::default();
        assert_eq!(cursor.unsent(&output(0, "abc")), Some(output(0, "abc")));
        assert_eq!(cursor.unsent(&output(0, "ab")), None);
        assert_eq!(cursor.unsent(&output(2, "cde")), Some(output(3, "de")));
        let finished = ToolCallFinished { start_sequence: 7, ..Default::default() };
        cursor.advance(&Event {
            sequence: 8,
            kind: Some(Kind::ToolCallFinished(finished)),
            ..Default::default()
        });
        assert_eq!(cursor.unsent(&output(5, "f")), None);
    }
}

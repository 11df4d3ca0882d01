//! Following a session, or the ends of all turns.
//!
//! Events always come from the store, in order, and the bus only says when to look. A watcher that
//! stops reading therefore holds nothing up, and loses only live output.

use std::collections::{HashMap, VecDeque};
use std::mem::{Discriminant, discriminant};

use async_stream::try_stream;
use berth_api::v1::delta::Content;
use berth_api::v1::event::Kind;
use berth_api::v1::stream_events_response::Update as Item;
use berth_api::v1::*;
use berth_shared::page;
use berth_shared::status::invalid;

use super::{Api, Result, Updates, checks, client_calls, sessions};
use crate::service::access::Caller;
use crate::store::Update;

const PAGE: usize = 256;
/// How many ended calls are remembered, to drop their live output should it come late.
const RECENT_CALLS: usize = 256;

pub async fn events(
    api: &Api,
    caller: Caller,
    request: StreamEventsRequest,
) -> Result<Updates<StreamEventsResponse>> {
    let session = sessions::find(api, &caller.tenant, &request.session_id).await?;
    checks::within(
        "after_sequence",
        Some(request.after_sequence),
        0..=session.summary.last_sequence,
    )?;
    let (api, id) = (api.clone(), session.key.id);
    let mut updates = api.store().bus.watch_session(&id, !request.skip_deltas);
    let mut cursor = Cursor { sequence: request.after_sequence, ..Cursor::default() };
    Ok(Box::pin(try_stream! {
        let mut update = Update::Look;
        loop {
            // Reading no further than the hint keeps events behind the live output that led to them.
            let head = match &update {
                Update::Committed { head, .. } => *head,
                Update::Delta(delta) => delta.start_sequence,
                Update::Look => {
                    api.access.recheck(&caller).await?;
                    api.store().summary(&id).await?.last_sequence
                }
            };
            while cursor.sequence < head {
                let mut events = api.store().events(&id, cursor.sequence, PAGE.min((head - cursor.sequence) as usize)).await?;
                events.first().ok_or(crate::store::Error::NoSession)?;
                client_calls::reveal_waiting(&api, &id, &mut events).await?;
                for event in events {
                    cursor.pass(&event);
                    yield StreamEventsResponse { update: Some(Item::Event(berth_machine::for_clients(event))) };
                }
            }
            if let Update::Delta(delta) = &update && !request.skip_deltas && let Some(delta) = cursor.unseen(delta) {
                yield StreamEventsResponse { update: Some(Item::Delta(delta)) };
            }
            update = api.while_serving(updates.next()).await?;
        }
    }))
}

pub async fn turns(
    api: &Api,
    caller: Caller,
    request: StreamTurnsRequest,
) -> Result<Updates<StreamTurnsResponse>> {
    let cursor = page::cursor(&request.cursor)
        .map_err(|_| invalid("cursor", "is not one that this stream gave"))?;
    let api = api.clone();
    let mut updates = api.store().bus.watch_turns(&caller.tenant);
    let mut position = match cursor {
        None if request.from_now => api.store().last_turn_position(&caller.tenant).await?,
        cursor => cursor.unwrap_or(0),
    };
    Ok(Box::pin(try_stream! {
        if request.from_now && cursor.is_none() {
            yield StreamTurnsResponse { cursor: page::token(position), ..Default::default() };
        }
        loop {
            api.access.recheck(&caller).await?;
            let turns = api.store().ended_turns(&caller.tenant, position).await?;
            if turns.is_empty() {
                api.while_serving(updates.next()).await?;
            }
            for turn in turns {
                position = turn.position;
                yield StreamTurnsResponse { cursor: page::token(position), session_id: turn.session_name, result: Some(turn.result) };
            }
        }
    }))
}

/// What one watcher has been sent.
#[derive(Default)]
struct Cursor {
    sequence: i64,
    offsets: HashMap<(i64, Discriminant<Content>), i64>,
    ended: VecDeque<i64>,
}

impl Cursor {
    fn pass(&mut self, event: &Event) {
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

    /// The part that is new. A driver that re-attaches to a command sends its output from the start.
    fn unseen(&mut self, delta: &Delta) -> Option<Delta> {
        let mut content =
            delta.content.clone().filter(|_| !self.ended.contains(&delta.start_sequence))?;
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
        assert_eq!(cursor.unseen(&output(0, "abc")), Some(output(0, "abc")));
        assert_eq!(cursor.unseen(&output(0, "ab")), None);
        assert_eq!(cursor.unseen(&output(2, "cde")), Some(output(3, "de")));
        let finished = ToolCallFinished { start_sequence: 7, ..Default::default() };
        cursor.pass(&Event {
            sequence: 8,
            time: None,
            kind: Some(Kind::ToolCallFinished(finished)),
        });
        assert_eq!(cursor.unseen(&output(5, "f")), None);
    }
}

//! Reads the log behind a session or one of its threads.

use berth_api::v1::event::Kind;
use berth_api::v1::*;
use futures::{Stream, TryStreamExt};
use serde::Deserialize;

use super::ids::Ids;
use super::translate::{Scope, Translator};
use crate::edge::managed::extract::Call;
use crate::edge::managed::{Result, sessions, threads};
use crate::service::sessions::history;

const PAGE_SIZE: i32 = 256;

#[derive(Deserialize)]
pub struct Target {
    pub id: String,
    pub thread_id: Option<String>,
}

#[derive(Clone)]
pub struct Log {
    pub call: Call,
    pub session_id: String,
    /// Its last entry when it was opened.
    pub head: i64,
    pub scope: Scope,
}

impl Log {
    pub async fn open(call: Call, Target { id, thread_id }: Target) -> Result<Self> {
        let session_id = match thread_id {
            Some(thread_id) => threads::session_of(&call, &id, &thread_id).await?,
            None => id.clone(),
        };
        let session = sessions::find(&call, &session_id, SessionView::Full).await?;

        let (mut numbers, mut ancestor) = (Vec::new(), session_id.clone());
        while ancestor != id
            && let Some(parent) = parent_of(&call, &ancestor).await?
        {
            numbers.push(parent.thread);
            ancestor = parent.session_id;
        }
        let mut scope = Scope::of(&session);
        scope.ids = Ids::of_session(&id);
        for number in numbers.into_iter().rev() {
            scope.ids.enter(number);
        }
        if session_id != id {
            scope.parent_thread_id = Some(threads::id(&id, &session.parent_session_id));
        }
        Ok(Self { call, session_id, head: session.last_sequence, scope })
    }

    /// A translator for a read that starts at a point where the session was at rest.
    pub fn translator(&self) -> Translator {
        Translator::new(self.scope.clone())
    }

    /// The entries after `after`, up to and including `through`.
    pub fn between(&self, after: i64, through: i64) -> impl Stream<Item = Result<Event>> + use<> {
        let request = ListEventsRequest {
            session_id: self.session_id.clone(),
            after_sequence: after,
            before_sequence: through.saturating_add(1),
            page_size: PAGE_SIZE,
            ..Default::default()
        };
        read(self.call.clone(), request)
    }

    /// The last point before `sequence` at which there was no turn and no queued message, or 0.
    /// Translation needs nothing from before such a point.
    pub async fn rest_before(&self, sequence: i64) -> Result<i64> {
        let request = ListEventsRequest {
            session_id: self.session_id.clone(),
            kinds: vec!["turn_ended".into()],
            before_sequence: sequence.max(1),
            newest_first: true,
            page_size: 4,
            ..Default::default()
        };
        let mut ends = Box::pin(read(self.call.clone(), request));
        while let Some(end) = ends.try_next().await? {
            if is_rest(&end) {
                return Ok(end.sequence);
            }
        }
        Ok(0)
    }
}

pub fn is_rest(entry: &Event) -> bool {
    matches!(&entry.kind, Some(Kind::TurnEnded(result)) if result.queued_messages == Some(0))
}

/// Every page of a listing.
pub fn read(call: Call, mut request: ListEventsRequest) -> impl Stream<Item = Result<Event>> {
    async_stream::try_stream! {
        loop {
            let page = call.run(history::events, request.clone()).await?;
            for entry in page.events {
                yield entry;
            }
            if page.next_page_token.is_empty() {
                break;
            }
            request.page_token = page.next_page_token;
        }
    }
}

async fn parent_of(call: &Call, session_id: &str) -> Result<Option<ThreadParent>> {
    let request =
        ListEventsRequest { session_id: session_id.into(), page_size: 1, ..Default::default() };
    match call.run(history::events, request).await?.events.pop().and_then(|first| first.kind) {
        Some(Kind::SessionCreated(created)) => Ok(created.parent),
        _ => Ok(None),
    }
}

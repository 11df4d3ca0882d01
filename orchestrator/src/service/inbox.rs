//! Putting a command in a session's inbox, and waiting for what the session does with it.
//!
//! The session may run on any replica, so every wait reads the store. The bus only says when to read
//! again.

use berth_api::v1::event::Kind;
use berth_api::v1::{Session, TurnResult};
use berth_machine::Command;

use super::idempotency::Fingerprint;
use super::{Error, Result, Service, client_view};
use crate::ids::{self, SessionKey};
use crate::runtime::Slot;
use crate::store::{self, Receipt, Subscription, Ticket};

const EVENTS_PER_READ: usize = 100;

/// A command that is durably stored in its session's inbox.
pub struct Submitted<'a> {
    service: &'a Service,
    ticket: Ticket,
    fingerprint: Fingerprint,
    updates: Subscription,
}

/// Sends a command that is harmless to repeat, and returns once the session has accepted it.
pub async fn send(service: &Service, session: &SessionKey, command: Command) -> Result<Receipt> {
    submit(service, session, ids::generate(), command).await?.accepted().await
}

/// Stores a command, unless one is stored under `request_id` already.
pub async fn submit<'a>(
    service: &'a Service,
    session: &SessionKey,
    request_id: String,
    command: Command,
) -> Result<Submitted<'a>> {
    let fingerprint = Fingerprint::of(&command);
    submit_with(service, session, request_id, command, fingerprint, None).await
}

/// Like [`submit`], for a command that holds more than its client sent and so needs a fingerprint of
/// the request. `slot` is one that was reserved for a new session.
pub async fn submit_with<'a>(
    service: &'a Service,
    session: &SessionKey,
    request_id: String,
    command: Command,
    fingerprint: Fingerprint,
    slot: Option<Slot>,
) -> Result<Submitted<'a>> {
    let mut ticket = Ticket::new(session, request_id, &command);
    ticket.fingerprint = fingerprint.seal(&service.keyring, &ticket);
    // Subscribe before the write, so that no notification is missed.
    let updates = service.store.bus().watch_session(&session.id, false);
    service.runtime.submit(ticket.clone(), command, slot).await?;
    Ok(Submitted { service, ticket, fingerprint, updates })
}

/// The message that was sent under this id before, if any. Fails if it was a different message.
pub async fn earlier_message<'a>(
    service: &'a Service,
    session: &SessionKey,
    request_id: &str,
    fingerprint: Fingerprint,
) -> Result<Option<Submitted<'a>>> {
    let ticket = Ticket::of_message(session, request_id.into());
    let updates = service.store.bus().watch_session(&session.id, false);
    let Some(first) = service.store.inbox().receipt(&ticket).await? else { return Ok(None) };
    fingerprint.check(&service.keyring, &ticket, &first.fingerprint)?;
    Ok(Some(Submitted { service, ticket, fingerprint, updates }))
}

impl Submitted<'_> {
    /// Waits until the session has taken the command from its inbox. Fails if it rejected it.
    pub async fn accepted(&mut self) -> Result<Receipt> {
        loop {
            match self.receipt().await? {
                Some(receipt) if receipt.taken_at.is_some() => return Ok(receipt),
                _ => self.changed().await?,
            }
        }
    }

    /// Waits for the first event, since the command was accepted, for which `pick` returns anything.
    pub async fn event<T>(&mut self, pick: impl Fn(Kind) -> Option<T>) -> Result<T> {
        let mut seen = self.accepted().await?.taken_at.unwrap_or_default();
        let (service, id) = (self.service, &self.ticket.session.id);
        loop {
            let events = client_view::events(service, id, seen, EVENTS_PER_READ).await?;
            if events.is_empty() {
                // Fails if the session has been deleted.
                service.store.sessions().summary(id).await?;
                service.while_serving(self.updates.next()).await?;
            }
            seen = events.last().map_or(seen, |last| last.sequence);
            if let Some(found) = events.into_iter().find_map(|event| pick(event.kind?)) {
                return Ok(found);
            }
        }
    }

    /// Waits for the turn to end.
    pub async fn turn_result(&mut self, turn: i32) -> Result<TurnResult> {
        loop {
            match self.progress(turn).await? {
                (Some(result), _) => return Ok(result),
                (None, _) => self.changed().await?,
            }
        }
    }

    /// The turn's result if it has ended, and the session as it was just afterwards.
    pub async fn progress(&mut self, turn: i32) -> Result<(Option<TurnResult>, Session)> {
        loop {
            let (store, id) = (&self.service.store, &self.ticket.session.id);
            let read = async {
                let result = store.turns().result(id, turn).await?;
                Ok((result, store.sessions().summary(id).await?))
            };
            match read.await {
                Err(store::Error::Database(_)) => self.changed().await?,
                read => return Ok(read?),
            }
        }
    }

    /// `None` while the database is unreachable. The command is stored, so failing the call would
    /// only make the client send it again.
    async fn receipt(&self) -> Result<Option<Receipt>> {
        let receipt = match self.service.store.inbox().receipt(&self.ticket).await {
            Err(store::Error::Database(_)) => return Ok(None),
            found => found?.ok_or(Error::SessionGone)?,
        };
        self.fingerprint.check(&self.service.keyring, &self.ticket, &receipt.fingerprint)?;
        match receipt.rejection {
            Some(rejection) => Err(rejection.into()),
            None => Ok(Some(receipt)),
        }
    }

    /// Waits until the session may have changed.
    pub async fn changed(&mut self) -> Result<()> {
        let waited = self.service.while_serving(self.updates.settled()).await;
        waited.map_err(|_| Error::ShuttingDownAfterStoring {
            session_id: self.ticket.session.name.clone(),
            request_id: self.ticket.request_id.clone(),
        })
    }
}

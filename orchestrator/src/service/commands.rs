//! Sending a command to a session, and waiting for what becomes of it.

use berth_api::v1::event::Kind;
use berth_api::v1::{Session, TurnResult};
use berth_machine::{Command, State};
use berth_shared::id::ClientId;
use berth_shared::status::{reason, with_reason};

use super::repeats::Fingerprint;
use super::{Api, Result, errors};
use crate::ids::{self, SessionKey};
use crate::runtime::Slot;
use crate::store::{self, Receipt, Subscription, Ticket};

/// A command that is safely in its session's inbox.
pub struct Submitted<'a> {
    api: &'a Api,
    ticket: Ticket,
    fingerprint: Fingerprint,
    pub updates: Subscription,
}

impl Api {
    pub(super) async fn submit(
        &self,
        session: &SessionKey,
        request_id: String,
        command: Command,
    ) -> Result<Submitted<'_>> {
        let fingerprint = Fingerprint::of(&command);
        self.submit_in(None, session, request_id, command, fingerprint).await
    }

    pub(super) async fn submit_in(
        &self,
        slot: Option<Slot>,
        session: &SessionKey,
        request_id: String,
        command: Command,
        fingerprint: Fingerprint,
    ) -> Result<Submitted<'_>> {
        let mut ticket = Ticket::new(session, request_id, &command);
        ticket.fingerprint = fingerprint.seal(&self.runtime.keyring, &ticket);
        // Listening starts first, so that no hint falls between the write and the wait.
        let updates = self.store().bus.watch_session(&session.id, false);
        self.runtime.submit(ticket.clone(), command, slot).await?;
        Ok(Submitted { api: self, ticket, fingerprint, updates })
    }

    /// The message that was sent under this id before, if one was. Fails if it is another.
    pub(super) async fn repeated_message(
        &self,
        session: &SessionKey,
        request_id: &str,
        fingerprint: Fingerprint,
    ) -> Result<Option<Submitted<'_>>> {
        let ticket = Ticket::of_message(session, request_id.into());
        let updates = self.store().bus.watch_session(&session.id, false);
        let Some(first) = self.store().receipt(&ticket).await? else { return Ok(None) };
        fingerprint.check(&self.runtime.keyring, &ticket, &first.fingerprint)?;
        Ok(Some(Submitted { api: self, ticket, fingerprint, updates }))
    }

    /// Returns once the session has taken the command, for one that is harmless to repeat.
    pub(super) async fn command(&self, session: &SessionKey, command: Command) -> Result<Receipt> {
        self.submit(session, ids::mint(), command).await?.taken().await
    }

    /// The session as its log has it now.
    pub(super) async fn load(&self, session: &SessionKey) -> Result<State> {
        let mut state = State::new(&*session.id);
        self.store().replay(&session.id, 0, |event| state.apply(event)).await?;
        Ok(state)
    }

    /// Ends a wait when this replica has stopped; the caller goes on with another.
    pub(super) async fn while_serving<T>(&self, wait: impl Future<Output = T>) -> Result<T> {
        tokio::select! {
            biased;
            value = wait => Ok(value),
            () = self.runtime.stopped.cancelled() => Err(errors::stopping()),
        }
    }
}

/// A client's request id, kept apart from those of other kinds of request.
pub fn request_key(kind: &str, request_id: &str) -> Result<String> {
    let request_id =
        ClientId::optional("request_id", request_id)?.map_or_else(ids::mint, Into::into);
    Ok(format!("{kind}/{request_id}"))
}

impl Submitted<'_> {
    pub async fn taken(&mut self) -> Result<Receipt> {
        loop {
            match self.receipt().await? {
                Some(receipt) if receipt.taken_at.is_some() => return Ok(receipt),
                _ => self.pause().await?,
            }
        }
    }

    /// What `pick` finds in the first event that it finds anything in, from the command's taking on.
    pub async fn event<T>(&mut self, pick: impl Fn(Kind) -> Option<T>) -> Result<T> {
        let mut seen = self.taken().await?.taken_at.unwrap_or_default();
        let (store, id) = (self.api.store(), &self.ticket.session.id);
        loop {
            let events = store.events(id, seen, 100).await?;
            if events.is_empty() {
                // Fails if the session has been deleted.
                store.summary(id).await?;
                self.api.while_serving(self.updates.next()).await?;
            }
            seen = events.last().map_or(seen, |last| last.sequence);
            if let Some(found) = events.into_iter().find_map(|event| pick(event.kind?)) {
                return Ok(found);
            }
        }
    }

    pub async fn turn_result(&mut self, turn: i32) -> Result<TurnResult> {
        loop {
            match self.progress(turn).await? {
                (Some(result), _) => return Ok(result),
                (None, _) => self.pause().await?,
            }
        }
    }

    /// The turn's result if it has ended, and the session as it was just afterwards.
    pub async fn progress(&mut self, turn: i32) -> Result<(Option<TurnResult>, Session)> {
        loop {
            let (store, id) = (self.api.store(), &self.ticket.session.id);
            let read = async { Ok((store.turn_result(id, turn).await?, store.summary(id).await?)) };
            match read.await {
                Err(store::Error::Database(_)) => self.pause().await?,
                read => return Ok(read?),
            }
        }
    }

    /// `None` while the database is away. The command is stored, so failing the call would only
    /// invite its sender to send it again.
    async fn receipt(&self) -> Result<Option<Receipt>> {
        let receipt = match self.api.store().receipt(&self.ticket).await {
            Err(store::Error::Database(_)) => return Ok(None),
            found => found?.ok_or(store::Error::NoSession)?,
        };
        self.fingerprint.check(&self.api.runtime.keyring, &self.ticket, &receipt.fingerprint)?;
        receipt.rejection.map_or(Ok(Some(receipt)), |rejection| Err(errors::rejected(rejection)))
    }

    /// Waits for news. A shutdown names both ids, which the caller may have left for us to mint.
    pub async fn pause(&mut self) -> Result<()> {
        self.api.while_serving(self.updates.settled()).await.map_err(|stopping| {
            let Ticket { session, request_id, .. } = &self.ticket;
            let message = format!(
                "{}. It is stored, under session_id {:?} and request_id {request_id:?}",
                stopping.message(),
                session.name
            );
            with_reason(stopping.code(), &reason(&stopping).unwrap_or_default(), message)
        })
    }
}

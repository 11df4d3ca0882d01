//! Sending a command to a session, and waiting for what becomes of it.

use berth_api::v1::{Session, TurnResult};
use berth_machine::Command;
use berth_shared::status::{reason, with_reason};

use super::{Api, Result, errors};
use crate::ids::{self, SessionKey};
use crate::store::{self, Receipt, Subscription, Ticket};

/// A command that is safely in its session's inbox.
pub struct Submitted<'a> {
    api: &'a Api,
    ticket: Ticket,
    pub updates: Subscription,
}

impl Api {
    pub(super) async fn submit(
        &self,
        session: &SessionKey,
        request_id: String,
        command: Command,
    ) -> Result<Submitted<'_>> {
        let ticket = Ticket::new(session, request_id, &command);
        // Listening starts first, so that no hint falls between the write and the wait.
        let updates = self.store().bus.watch_session(&session.id, false);
        self.runtime.submit(ticket.clone(), command).await?;
        Ok(Submitted { api: self, ticket, updates })
    }

    /// Returns once the session has taken the command, for one that is harmless to repeat.
    pub(super) async fn command(&self, session: &SessionKey, command: Command) -> Result<Receipt> {
        self.submit(session, ids::mint(), command).await?.taken().await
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

impl Submitted<'_> {
    pub async fn taken(&mut self) -> Result<Receipt> {
        loop {
            match self.receipt().await? {
                Some(receipt) if receipt.taken_at.is_some() => return Ok(receipt),
                _ => self.pause().await?,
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

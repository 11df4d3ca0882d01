//! Sending a command to a session, and waiting for what becomes of it.

use berth_api::v1::TurnResult;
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
        self.receipt_when(|receipt| receipt.taken_at.is_some()).await
    }

    pub async fn turn_result(&mut self, turn: i32) -> Result<TurnResult> {
        loop {
            match self.api.store().turn_result(&self.ticket.session.id, turn).await {
                Ok(Some(result)) => return Ok(result),
                // Fails if the session has been deleted.
                Ok(None) => _ = self.receipt().await?,
                Err(store::Error::Database(_)) => {}
                Err(error) => return Err(error.into()),
            }
            self.pause().await?;
        }
    }

    async fn receipt_when(&mut self, ready: impl Fn(&Receipt) -> bool) -> Result<Receipt> {
        loop {
            if let Some(receipt) = self.receipt().await?.filter(&ready) {
                return Ok(receipt);
            }
            self.pause().await?;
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

    /// The caller may have left both ids for us to mint, and needs them to wait elsewhere.
    async fn pause(&mut self) -> Result<()> {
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

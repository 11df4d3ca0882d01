//! One sandbox: its record, and the connection to its guest while it has one. The record in memory
//! changes only after the one on disk has.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio_util::sync::DropGuard;
use tokio_util::task::AbortOnDropHandle;

use super::capacity::Reservation;
use super::error::{Error, Result};
use super::registry::{Record, Registry};
use crate::backend::Guest;
use crate::egress::Egress;
use crate::ids::{FilesId, Key};
use crate::link::Link;

pub struct Sandbox {
    pub key: Key,
    pub files: FilesId,
    registry: Arc<Registry>,
    /// Never held across I/O, so a call to a running sandbox does not wait for the disk.
    state: Mutex<State>,
    /// Whether the record has been deleted. This lock is held while the record is written.
    deleted: Mutex<bool>,
}

struct State {
    record: Arc<Record>,
    connection: Option<Connection>,
    reservation: Option<Reservation>,
}

struct Connection {
    guest: Guest,
    _proxy: Option<DropGuard>,
    _watch: AbortOnDropHandle<()>,
}

impl Sandbox {
    pub fn new(
        registry: Arc<Registry>,
        files: FilesId,
        record: Record,
        reservation: Option<Reservation>,
    ) -> Arc<Self> {
        let key = Key { tenant: record.tenant.clone(), id: record.sandbox_id.clone() };
        let state = Mutex::new(State { record: Arc::new(record), connection: None, reservation });
        Arc::new(Self { key, files, registry, state, deleted: Mutex::new(false) })
    }

    pub fn record(&self) -> Arc<Record> {
        self.state.lock().record.clone()
    }

    /// The connection to the guest, if it is up.
    pub fn link(&self) -> Option<Link> {
        let state = self.state.lock();
        let link = &state.connection.as_ref()?.guest.link;
        (!link.is_closed()).then(|| link.clone())
    }

    /// The connection, if it is up and no restore is pending.
    pub fn ready_link(&self) -> Option<Link> {
        let link = self.link()?;
        (!self.record().is_restoring()).then_some(link)
    }

    pub fn connect(self: &Arc<Self>, guest: Guest, egress: &Arc<Egress>) {
        let sandbox = Arc::downgrade(self);
        let broker = Box::new(move || sandbox.upgrade()?.record().spec.broker.clone());
        let _proxy =
            egress.serve(self.key.clone(), &self.record().spec.network, broker, guest.link.clone());
        let _watch =
            AbortOnDropHandle::new(tokio::spawn(report_loss(self.key.clone(), guest.link.clone())));
        self.state.lock().connection = Some(Connection { guest, _proxy, _watch });
    }

    /// Ends the connection, and with it every call that is using it.
    pub fn disconnect(&self) {
        if let Some(Connection { guest, _watch: watch, .. }) = self.state.lock().connection.take() {
            drop(watch);
            guest.link.close();
        }
    }

    pub fn set_reservation(&self, reservation: Option<Reservation>) {
        self.state.lock().reservation = reservation;
    }

    /// Changes the record, on disk first and then in memory. The change completes even if the
    /// future is dropped.
    pub async fn update(
        self: &Arc<Self>,
        change: impl FnOnce(&mut Record) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        let sandbox = self.clone();
        let write = move || {
            let deleted = sandbox.deleted.lock();
            if *deleted {
                return Err(Error::NoSandbox(sandbox.key.id.clone()));
            }
            let before = sandbox.record();
            let mut record = Record::clone(&before);
            change(&mut record)?;
            if record != *before {
                sandbox.registry.save(sandbox.files, &record)?;
                sandbox.state.lock().record = Arc::new(record);
            }
            Ok(())
        };
        tokio::task::spawn_blocking(write).await?
    }

    /// Like [`Self::update`], for a change that cannot fail.
    pub async fn change(
        self: &Arc<Self>,
        change: impl FnOnce(&mut Record) + Send + 'static,
    ) -> Result<()> {
        self.update(|record| {
            change(record);
            Ok(())
        })
        .await
    }

    /// Replaces the record with a marker that says that the files are to be deleted.
    pub async fn delete_record(self: &Arc<Self>) -> Result<()> {
        let sandbox = self.clone();
        let write = move || {
            let mut deleted = sandbox.deleted.lock();
            sandbox.registry.mark_pending_delete(sandbox.files)?;
            *deleted = true;
            sandbox.set_reservation(None);
            Ok(())
        };
        tokio::task::spawn_blocking(write).await?
    }
}

/// Logs the loss of a connection. The next call or sweep reconnects.
async fn report_loss(Key { tenant, id: sandbox_id }: Key, link: Link) {
    let cause = link.closed().await;
    tracing::warn!(tenant, sandbox_id, %cause, "lost a sandbox's guest");
    metrics::counter!("berth_sandbox_guests_lost_total").increment(1);
}

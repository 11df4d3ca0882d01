//! Rejects calls from a caller whose lease has passed to another. The record keeps each holder's
//! highest epoch, so this holds across restarts.

use std::sync::Arc;

use berth_api::sandbox::v1::Lease;

use super::Sandbox;
use super::error::{Error, Result};

/// Beyond this many holders, the one whose epoch was raised longest ago is forgotten.
const MAX_HOLDERS: usize = 1024;

impl Sandbox {
    /// Fails if the lease is stale. Only the first call with a new epoch writes to disk.
    pub(super) async fn check_lease(self: &Arc<Self>, lease: Option<&Lease>) -> Result<()> {
        let Some(lease) = lease else { return Ok(()) };
        if is_current(&self.record().leases, lease)? {
            return Ok(());
        }
        let lease = lease.clone();
        self.update(move |record| raise(&mut record.leases, lease)).await
    }
}

fn is_current(known: &[Lease], lease: &Lease) -> Result<bool> {
    match known.iter().rfind(|known| known.holder == lease.holder) {
        Some(known) if known.epoch > lease.epoch => Err(Error::StaleLease {
            holder: lease.holder.clone(),
            given: lease.epoch,
            current: known.epoch,
        }),
        known => Ok(known == Some(lease)),
    }
}

fn raise(known: &mut Vec<Lease>, lease: Lease) -> Result<()> {
    if !is_current(known, &lease)? {
        known.retain(|known| known.holder != lease.holder);
        known.push(lease);
        known.drain(..known.len().saturating_sub(MAX_HOLDERS));
    }
    Ok(())
}

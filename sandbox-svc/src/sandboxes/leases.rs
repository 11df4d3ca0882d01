//! Fences out a caller that has been replaced.

use std::sync::Arc;

use berth_api::sandbox::v1::Lease;

use super::Sandbox;
use crate::error::{Error, Result};

/// Past this, the holder whose epoch rose longest ago is forgotten.
const MAX_HOLDERS: usize = 1024;

impl Sandbox {
    /// Refuses a stale lease. Only the first call of a new epoch writes to disk.
    pub(super) async fn admit(self: &Arc<Self>, lease: Option<&Lease>) -> Result<()> {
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

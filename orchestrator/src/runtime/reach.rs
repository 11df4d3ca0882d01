//! Which addresses an agent's hooks and MCP servers may have.
//!
//! On a server with no keys, whoever saves an agent is the operator, and may name any. Once there are
//! keys it may be a tenant, who must not reach the operator's network through the orchestrator.

use std::sync::atomic::Ordering;

use berth_shared::egress::AddressGuard;
use tokio::time::sleep;

use super::{DATABASE_PAUSE, Runtime};

impl Runtime {
    /// Asked before each call, since the first key may be made at any time and by another process.
    pub async fn address_guard(&self) -> Option<&AddressGuard> {
        while !self.requires_keys.load(Ordering::Relaxed) {
            match self.store.has_keys().await {
                Ok(true) => self.requires_keys.store(true, Ordering::Relaxed),
                Ok(false) => return None,
                // The call's result could not be committed either.
                Err(_) => sleep(DATABASE_PAUSE).await,
            }
        }
        Some(&self.settings.address_guard)
    }
}

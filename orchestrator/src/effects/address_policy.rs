//! Decides which addresses webhooks, and an agent's hooks and MCP servers, may have.
//!
//! On a server with no API keys, only the operator can save an agent, so any address is allowed.
//! Once there are keys a tenant can, and a tenant must not reach the operator's network through the
//! orchestrator.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use berth_shared::egress::{AddressGuard, Mirror};

use super::retry;
use crate::store::ApiKeys;

#[derive(Clone)]
pub struct AddressPolicy {
    guard: AddressGuard,
    mirrors: Vec<Mirror>,
    api_keys: ApiKeys,
    /// Once true, stays true.
    requires_keys: Arc<AtomicBool>,
}

impl AddressPolicy {
    pub fn new(
        guard: AddressGuard,
        mirrors: Vec<Mirror>,
        api_keys: &ApiKeys,
        requires_keys: bool,
    ) -> Self {
        Self {
            guard,
            mirrors,
            api_keys: api_keys.clone(),
            requires_keys: Arc::new(requires_keys.into()),
        }
    }

    /// The operator's guard, whether or not the server has keys.
    pub(super) fn guard(&self) -> &AddressGuard {
        &self.guard
    }

    /// The operator's package mirrors, which the web tools may reach whatever their addresses.
    pub(super) fn mirrors(&self) -> &[Mirror] {
        &self.mirrors
    }

    /// The guard, if it applies now. Call this before each request, since another process may
    /// create the first key at any time.
    pub(super) async fn active_guard(&self) -> Option<&AddressGuard> {
        if !self.requires_keys.load(Ordering::Relaxed) {
            let has_keys = retry::during_outage(|| self.api_keys.any_exist(), |_| true).await;
            if matches!(has_keys, Ok(false)) {
                return None;
            }
            self.requires_keys.store(true, Ordering::Relaxed);
        }
        Some(&self.guard)
    }
}

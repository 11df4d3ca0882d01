//! Who is calling, and whether they may.
//!
//! An edge gets a [`Caller`] from [`Access::authenticate`] and passes it to an operation, which gets
//! the tenant from [`Caller::authorize`]. Keys and limits are read from the database on every call,
//! so changing them needs no restart.

mod rate;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use berth_machine::Time;
use berth_shared::telemetry;

use self::rate::RateLimits;
use super::{Error, Result, Role};
use crate::clock;
use crate::ids::{self, Tenant};
use crate::store::{self, ApiKey, ApiKeys, Tenants};

pub struct Access {
    keys: ApiKeys,
    tenants: Tenants,
    /// Once true, stays true.
    requires_keys: AtomicBool,
    rate_limits: RateLimits,
}

/// An authenticated client, whose role has not been checked yet.
#[derive(Clone)]
pub struct Caller {
    access: Arc<Access>,
    tenant: Tenant,
    role: Role,
    /// `None` on a server that has no keys.
    key: Option<ApiKey>,
    secret: Option<String>,
    origin: RunOrigin,
}

/// The run of a schedule that a caller acts for. Both ids are empty for a client.
#[derive(Clone, Default)]
pub struct RunOrigin {
    pub schedule_id: String,
    pub run_id: String,
}

impl Access {
    /// Unless `require_keys` is set, calls need no key until the first key is created.
    pub async fn new(keys: &ApiKeys, tenants: &Tenants, require_keys: bool) -> store::Result<Self> {
        let requires_keys = AtomicBool::new(require_keys || keys.any_exist().await?);
        Ok(Self {
            keys: keys.clone(),
            tenants: tenants.clone(),
            requires_keys,
            rate_limits: RateLimits::default(),
        })
    }

    /// Whether a call with no API key is refused.
    pub fn requires_keys(&self) -> bool {
        self.requires_keys.load(Ordering::Relaxed)
    }

    /// Notices a first key that another process has created.
    pub async fn refresh(&self) -> Result<()> {
        if !self.requires_keys() && self.keys.any_exist().await? {
            self.requires_keys.store(true, Ordering::Relaxed);
        }
        Ok(())
    }

    /// Identifies the client that sent this API key, and counts the call against its tenant's rate
    /// limit. An edge calls this once for each call, before it reads the request's body.
    pub async fn authenticate(self: &Arc<Self>, secret: Option<&str>) -> Result<Caller> {
        let key = self.identify(secret).await?;
        let (tenant, role) = match &key {
            Some(key) => (key.tenant.clone(), key.role),
            None => (ids::DEFAULT.into(), Role::Admin),
        };
        telemetry::record("tenant", &tenant);
        if let Some(per_second) = rate::per_second(self.tenants.requests_per_second(&tenant).await?)
            && !self.rate_limits.admit(&tenant, per_second)
        {
            return Err(Error::RateLimited { per_second });
        }
        let (secret, origin) = (secret.map(Into::into), RunOrigin::default());
        Ok(Caller { access: self.clone(), tenant, role, key, secret, origin })
    }

    /// A run has the role of whoever saved its schedule, and does not depend on their key.
    pub(super) fn for_run(self: &Arc<Self>, tenant: Tenant, origin: RunOrigin) -> Caller {
        Caller { access: self.clone(), tenant, role: Role::Admin, key: None, secret: None, origin }
    }

    /// `None` while the deployment has never had a key: everyone is then an admin of the default
    /// tenant.
    async fn identify(&self, secret: Option<&str>) -> Result<Option<ApiKey>> {
        self.refresh().await?;
        if !self.requires_keys() {
            return Ok(None);
        }
        match self.keys.find(secret.ok_or(Error::KeyMissing)?).await? {
            None | Some(ApiKey { revoke_time: Some(_), .. }) => Err(Error::KeyUnknown),
            Some(key) if key.has_expired(clock::now()) => Err(Error::KeyExpired),
            Some(key) => Ok(Some(key)),
        }
    }
}

impl Caller {
    /// Returns the caller's tenant, if its key has at least the `needed` role.
    pub(super) fn authorize(&self, needed: Role) -> Result<Tenant> {
        if self.role < needed {
            return Err(Error::RoleTooLow { needed, held: self.role });
        }
        Ok(self.tenant.clone())
    }

    /// `None` on a server that has no keys.
    pub(super) fn key_id(&self) -> Option<&str> {
        self.key.as_ref().map(|key| key.id.as_str())
    }

    pub(super) fn access(&self) -> &Arc<Access> {
        &self.access
    }

    pub(super) fn origin(&self) -> &RunOrigin {
        &self.origin
    }

    pub(super) fn key_expire_time(&self) -> Option<Time> {
        self.key.as_ref()?.expire_time
    }

    /// Fails if the caller's key has been revoked or has expired since it was authenticated. Long
    /// streams call this.
    pub(super) async fn check_not_revoked(&self) -> Result<()> {
        self.access.identify(self.secret.as_deref()).await.map(drop)
    }
}

//! Who is calling, and whether they may. Keys are read from the database on every call, so that
//! creating or revoking one needs no restart.

mod rate;

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use berth_shared::auth::{self, Authenticator, Extensions, HeaderMap};
use berth_shared::{status, telemetry};
use tonic::{Code, Request, Status};

use self::rate::Buckets;
use crate::ids::{self, Tenant};
use crate::store::{ApiKey, Role, Store};

pub struct Access {
    store: Store,
    /// Once true, stays true.
    requires_keys: AtomicBool,
    buckets: Buckets,
}

#[derive(Clone)]
pub struct Caller {
    pub tenant: Tenant,
    secret: Option<String>,
}

impl Caller {
    pub fn of<T>(request: &Request<T>) -> Result<Self, Status> {
        request
            .extensions()
            .get()
            .cloned()
            .ok_or_else(|| Status::internal("the call was not authenticated"))
    }
}

impl Access {
    pub async fn new(store: Store, require_keys: bool) -> crate::store::Result<Self> {
        let requires_keys = AtomicBool::new(require_keys || store.has_keys().await?);
        Ok(Self { store, requires_keys, buckets: Buckets::default() })
    }

    /// Lets a long stream end once its key is revoked.
    pub async fn recheck(&self, caller: &Caller) -> Result<(), Status> {
        self.identify(caller.secret.as_deref()).await.map(drop)
    }

    /// `None` while the deployment has never had a key.
    async fn identify(&self, secret: Option<&str>) -> Result<Option<ApiKey>, Status> {
        if !self.requires_credentials() {
            if !self.store.has_keys().await? {
                return Ok(None);
            }
            self.requires_keys.store(true, Ordering::Relaxed);
        }
        let refuse =
            |message| status::with_reason(Code::Unauthenticated, "API_KEY_REQUIRED", message);
        let secret = secret.ok_or_else(|| {
            refuse("this server needs an API key; send it as `authorization: Bearer KEY`")
        })?;
        let key = self.store.find_key(secret).await?.filter(|key| !key.revoked);
        key.map(Some).ok_or_else(|| {
            refuse("the API key is unknown or revoked; make one with `berth keys create`")
        })
    }
}

#[tonic::async_trait]
impl Authenticator for Access {
    fn requires_credentials(&self) -> bool {
        self.requires_keys.load(Ordering::Relaxed)
    }

    async fn authenticate(
        &self,
        method: &str,
        headers: &HeaderMap,
        extensions: &mut Extensions,
    ) -> Result<(), Status> {
        let secret = auth::bearer(headers);
        let key = self.identify(secret).await?;
        let (tenant, role) =
            key.map_or((ids::DEFAULT.into(), Role::Admin), |key| (key.tenant, key.role));
        telemetry::record("tenant", &tenant);
        let needed = role_for(method);
        if role < needed {
            let message = format!(
                "this call needs a key with the role {}, and this key's is {}",
                needed.name(),
                role.name()
            );
            return Err(status::with_reason(Code::PermissionDenied, "ROLE_TOO_LOW", message));
        }
        let rate = self.store.requests_per_second(&tenant).await?;
        if !self.buckets.admit(&tenant, rate, Instant::now()) {
            let message =
                format!("the tenant is over its limit of {rate} requests a second; slow down");
            return Err(status::with_reason(Code::ResourceExhausted, "RATE_LIMITED", message));
        }
        extensions.insert(Caller { tenant, secret: secret.map(Into::into) });
        Ok(())
    }
}

/// An RPC that is added later and matches nothing here needs the highest role.
fn role_for(method: &str) -> Role {
    let (service, rpc) = method.rsplit_once('/').unwrap_or_default();
    if ["Get", "List", "Stream", "Download"].iter().any(|verb| rpc.starts_with(verb)) {
        Role::Read
    } else if ["/berth.v1.SessionService", "/berth.v1.WorkspaceService"].contains(&service) {
        Role::Run
    } else {
        Role::Admin
    }
}

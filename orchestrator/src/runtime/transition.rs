//! The calls that the service layer makes until it is built with its own dependencies.

use berth_api::sandbox::v1::WakeSandboxRequest;
use berth_api::v1::SessionCreated;

use super::Runtime;
use crate::ids::{SessionId, SessionKey, Tenant};
use crate::secrets::{Error, SecretLoader, Secrets};
use crate::store;

fn loader(runtime: &Runtime) -> SecretLoader {
    SecretLoader::new(runtime.keyring.clone(), runtime.store.vaults(), runtime.store.log())
}

pub async fn created(runtime: &Runtime, session: &SessionId) -> store::Result<SessionCreated> {
    runtime.store.log().created(session).await
}

impl Secrets {
    pub async fn of(runtime: &Runtime, session: &SessionKey) -> Result<Self, Error> {
        loader(runtime).for_session(session).await
    }

    pub async fn load(
        runtime: &Runtime,
        tenant: &Tenant,
        vault_ids: &[String],
        _: Option<&SessionId>,
    ) -> Result<Self, Error> {
        loader(runtime).for_vaults(tenant, vault_ids).await
    }
}

impl Runtime {
    pub async fn wake_request(
        &self,
        session: &SessionKey,
        id: &str,
    ) -> Result<WakeSandboxRequest, Error> {
        loader(self).wake_request(session, id).await
    }
}

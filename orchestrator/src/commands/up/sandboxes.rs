//! What `berth up` asks of its sandbox service: whether the engine works, and to park everything.

use anyhow::{Result, anyhow, ensure};
use berth_api::sandbox::v1::{
    GetNodeRequest, ListSandboxesRequest, Node, ParkSandboxRequest, SandboxState,
};
use berth_shared::TENANT_HEADER;
use berth_shared::client::{Connector, Credentials};
use futures::{StreamExt, TryStreamExt, stream};
use tonic::{Code, Request, Status};

use crate::fleet::Client;

const PARKS_AT_ONCE: usize = 8;

pub struct Sandboxes(Client);

impl Sandboxes {
    /// Fails if the service cannot use its container engine.
    pub async fn connect(url: &str, token: &str) -> Result<Self> {
        let token = if token.is_empty() { None } else { Some(token.into()) };
        let connector = Connector::new(&Credentials { token, ..Default::default() })?;
        let sandboxes = Self(Client::new(connector.channel(url)?));
        let problem = sandboxes.node().await?.engine_error;
        ensure!(problem.is_empty(), "cannot use the Docker engine: {problem}");
        Ok(sandboxes)
    }

    /// Stops every sandbox's container, and keeps its files.
    pub async fn park_all(&self) -> Result<()> {
        for tenant in self.node().await?.tenants {
            let parks = stream::iter(self.running(&tenant).await?).map(|id| self.park(&tenant, id));
            parks.buffer_unordered(PARKS_AT_ONCE).try_collect::<()>().await?;
        }
        Ok(())
    }

    async fn node(&self) -> Result<Node> {
        let response = self.0.clone().get_node(GetNodeRequest {}).await.map_err(message_only)?;
        Ok(response.into_inner().node.unwrap_or_default())
    }

    async fn running(&self, tenant: &str) -> Result<Vec<String>> {
        let mut running = Vec::new();
        let mut page_token = String::new();
        loop {
            let request =
                as_tenant(tenant, ListSandboxesRequest { page_token, ..Default::default() })?;
            let page =
                self.0.clone().list_sandboxes(request).await.map_err(message_only)?.into_inner();
            let is_running =
                page.sandboxes.into_iter().filter(|it| it.state() == SandboxState::Running);
            running.extend(is_running.map(|sandbox| sandbox.sandbox_id));
            page_token = page.next_page_token;
            if page_token.is_empty() {
                return Ok(running);
            }
        }
    }

    async fn park(&self, tenant: &str, sandbox_id: String) -> Result<()> {
        let request = as_tenant(tenant, ParkSandboxRequest { sandbox_id, ..Default::default() })?;
        match self.0.clone().park_sandbox(request).await {
            Err(status) if status.code() != Code::NotFound => Err(message_only(status)),
            _ => Ok(()),
        }
    }
}

fn as_tenant<T>(tenant: &str, message: T) -> Result<Request<T>> {
    let mut request = Request::new(message);
    request.metadata_mut().insert(TENANT_HEADER, tenant.parse()?);
    Ok(request)
}

fn message_only(status: Status) -> anyhow::Error {
    anyhow!("{}", status.message())
}

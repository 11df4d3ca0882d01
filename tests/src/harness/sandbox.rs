//! A test client for one sandbox of the sandbox service.

use berth_api::sandbox::v1::{self as pb, sandbox_service_client::SandboxServiceClient};
use berth_shared::{client::Channel, status};
use tonic::{Request, Status};

use super::Service;

/// Each method panics if its call fails; those named `try_` return the status.
#[derive(Clone)]
pub struct Sandbox {
    client: SandboxServiceClient<Channel>,
    tenant: String,
    pub id: String,
}

impl Service {
    /// A handle on the default tenant's sandbox of this name, which need not exist.
    pub fn sandbox(&self, id: &str) -> Sandbox {
        Sandbox { client: self.sandboxes(), tenant: "default".into(), id: id.into() }
    }
}

impl Sandbox {
    pub fn of_tenant(self, tenant: &str) -> Self {
        Self { tenant: tenant.into(), ..self }
    }

    pub fn client(&self) -> SandboxServiceClient<Channel> {
        self.client.clone()
    }

    /// Wraps a message with this sandbox's tenant.
    pub fn request<T>(&self, message: T) -> Request<T> {
        let mut request = Request::new(message);
        request.metadata_mut().insert("berth-tenant", self.tenant.parse().expect("a tenant"));
        request
    }

    pub async fn create(self) -> Self {
        self.create_with(pb::CreateSandboxRequest::default()).await
    }

    pub async fn create_with(self, request: pb::CreateSandboxRequest) -> Self {
        self.try_create(request).await.expect("the sandbox is created");
        self
    }

    pub async fn try_create(
        &self,
        request: pb::CreateSandboxRequest,
    ) -> Result<pb::Sandbox, Status> {
        let request = pb::CreateSandboxRequest { sandbox_id: self.id.clone(), ..request };
        let created = self.client().create_sandbox(self.request(request)).await?;
        Ok(created.into_inner().sandbox.unwrap_or_default())
    }

    pub async fn get(&self) -> pb::Sandbox {
        self.try_get().await.expect("the sandbox exists")
    }

    pub async fn try_get(&self) -> Result<pb::Sandbox, Status> {
        let request = self.request(pb::GetSandboxRequest { sandbox_id: self.id.clone() });
        Ok(self.client().get_sandbox(request).await?.into_inner().sandbox.unwrap_or_default())
    }

    /// Runs a command that must succeed, and returns its output without the final newline.
    pub async fn sh(&self, command: &str) -> String {
        let result = self.exec(command).await;
        assert_eq!(result.exit_code, 0, "{command}: {result:?}");
        result.stdout.trim_end().to_owned()
    }

    pub async fn exec(&self, command: &str) -> pb::ExecResponse {
        let request = pb::ExecRequest { command: command.into(), ..Default::default() };
        self.try_exec(request).await.unwrap_or_else(|status| panic!("{command}: {status}"))
    }

    pub async fn try_exec(&self, request: pb::ExecRequest) -> Result<pb::ExecResponse, Status> {
        let request = pb::ExecRequest { sandbox_id: self.id.clone(), ..request };
        Ok(self.client().exec(self.request(request)).await?.into_inner())
    }

    pub async fn park(&self) -> pb::Sandbox {
        self.try_park(pb::ParkSandboxRequest::default()).await.expect("the sandbox is parked")
    }

    pub async fn try_park(&self, request: pb::ParkSandboxRequest) -> Result<pb::Sandbox, Status> {
        let request = pb::ParkSandboxRequest { sandbox_id: self.id.clone(), ..request };
        let parked = self.client().park_sandbox(self.request(request)).await?;
        Ok(parked.into_inner().sandbox.unwrap_or_default())
    }

    pub async fn delete(&self) {
        self.try_delete().await.expect("the sandbox is deleted");
    }

    pub async fn try_delete(&self) -> Result<(), Status> {
        let request = self.request(pb::DeleteSandboxRequest { sandbox_id: self.id.clone() });
        self.client().delete_sandbox(request).await.map(drop)
    }
}

/// The `ErrorInfo` reason of a call that must have failed with one.
#[track_caller]
pub fn reason<T: std::fmt::Debug>(result: Result<T, Status>) -> String {
    let refusal = result.expect_err("the call is refused");
    status::reason(&refusal).unwrap_or_else(|| panic!("no reason in {refusal}"))
}

//! Extracts a request's tenant, and the sandbox, lease and boot that it is addressed to.

use berth_api::sandbox::v1::stream_execution_request::Execution;
use berth_api::sandbox::v1::{self as pb, Lease};
use berth_shared::TENANT_HEADER;
use berth_shared::id::ClientId;
use berth_shared::spec::at_most;
use berth_shared::status::invalid;
use berth_shared::telemetry;
use tonic::{Request, Status};

use crate::ids::{DEFAULT_TENANT, Key};

const MAX_HOLDER_BYTES: usize = 256;

pub struct Tenant(pub String);

/// Splits a request into its tenant and its message.
pub fn split<T>(request: Request<T>) -> Result<(Tenant, T), Status> {
    let tenant = match request.metadata().get(TENANT_HEADER) {
        Some(name) => {
            ClientId::parse(TENANT_HEADER, &String::from_utf8_lossy(name.as_bytes()))?.into()
        }
        None => DEFAULT_TENANT.to_owned(),
    };
    telemetry::record("tenant", &tenant);
    Ok((Tenant(tenant), request.into_inner()))
}

impl Tenant {
    pub fn key(&self, id: impl Into<String>) -> Key {
        Key { tenant: self.0.clone(), id: id.into() }
    }

    pub fn sandbox(&self, sandbox_id: &str) -> Result<Key, Status> {
        let id = ClientId::parse("sandbox_id", sandbox_id)?;
        telemetry::record("sandbox_id", &id);
        Ok(self.key(id))
    }
}

/// The id that the client chose, or else a new one.
pub fn chosen_or_new(field: &str, id: &str) -> Result<ClientId, Status> {
    Ok(ClientId::optional(field, id)?.unwrap_or_else(ClientId::generate))
}

/// Checks a request's lease. An empty one counts as none.
pub fn lease(lease: Option<&Lease>) -> Result<Option<&Lease>, Status> {
    let Some(lease) = lease.filter(|lease| **lease != Lease::default()) else { return Ok(None) };
    if lease.holder.is_empty() {
        return Err(invalid("lease.holder", "is empty; name whom the epoch belongs to"));
    }
    at_most("lease.holder", lease.holder.len(), MAX_HOLDER_BYTES, "bytes")?;
    Ok(Some(lease))
}

/// The fields that say which guest a request is for.
#[derive(Default)]
pub struct Target<'a> {
    pub sandbox_id: &'a str,
    pub lease: Option<&'a Lease>,
    pub boot_id: &'a str,
}

pub trait Targeted {
    fn target(&self) -> Result<Target<'_>, Status>;
}

macro_rules! targeted {
    ($this:ident => $target:expr; $($request:ident),+) => {$(
        impl Targeted for pb::$request {
            fn target(&$this) -> Result<Target<'_>, Status> {
                Ok(Target { sandbox_id: &$this.sandbox_id, ..$target })
            }
        }
    )+};
}

targeted! {
    self => Target { sandbox_id: "", lease: lease(self.lease.as_ref())?, boot_id: &self.boot_id };
    ExecRequest, RunPythonRequest, CancelExecutionRequest, StartProcessRequest, WriteFileRequest,
    EditFileRequest, WriteProcessInputRequest
}

targeted! {
    self => Target { boot_id: &self.boot_id, ..Target::default() };
    ExecutionName
}

targeted! {
    self => Target { lease: lease(self.lease.as_ref())?, ..Target::default() };
    SignalProcessRequest, MoveFileRequest, RemoveFileRequest
}

targeted! {
    self => Target::default();
    ListProcessesRequest, ReadFileRequest, StatFileRequest, ListFilesRequest, GlobRequest,
    GrepRequest, ReadProjectFilesRequest, UploadRequest, DownloadRequest, AttachTerminalRequest,
    CloseTerminalRequest, ForwardPortRequest
}

targeted! {
    self => Target { boot_id: &self.boot_id, ..Target::default() };
    CondenseOutputRequest
}

impl Targeted for pb::StreamExecutionRequest {
    fn target(&self) -> Result<Target<'_>, Status> {
        match &self.execution {
            Some(Execution::Exec(request)) => request.target(),
            Some(Execution::Python(request)) => request.target(),
            Some(Execution::Attach(name)) => name.target(),
            None => Err(invalid("execution", "set one of exec, python and attach")),
        }
    }
}

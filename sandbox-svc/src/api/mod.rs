//! The gRPC service, `berth.sandbox.v1.SandboxService`.
//!
//! Every request is checked here, and is scoped to the tenant in its metadata. *Control* calls go
//! to [`Sandboxes`]. *Guest* calls get their sandbox's link, which wakes the sandbox if necessary,
//! and go to [`guest`].

mod broker;
mod compare;
mod guest;
mod lifecycle;
mod node;
mod snapshots;
mod spec;
mod status;
mod target;

use std::sync::Arc;

use berth_api::sandbox::v1 as pb;
use berth_api::sandbox::v1::sandbox_service_server::SandboxService;
use berth_shared::status::invalid;
use futures::StreamExt;
use futures::stream::BoxStream;
use tokio_util::sync::CancellationToken;
use tonic::{Request, Response, Status, Streaming};

pub use spec::{MAX_LIFETIME, Policy};
use target::{Targeted, Tenant};

use crate::link::Link;
use crate::sandboxes::{Error, Sandboxes};

type RpcResult<T> = Result<T, Status>;
type RpcStream<T> = BoxStream<'static, RpcResult<T>>;

pub struct Api {
    pub sandboxes: Arc<Sandboxes>,
    pub policy: Policy,
    pub shutdown: CancellationToken,
}

impl Api {
    async fn link(&self, tenant: &Tenant, request: &impl Targeted) -> RpcResult<Link> {
        let target = request.target()?;
        let key = tenant.sandbox(target.sandbox_id)?;
        Ok(self.sandboxes.link(&key, target.lease, target.boot_id).await?)
    }

    /// `None` for a sandbox that is parked, which this does not wake.
    async fn link_if_running(&self, tenant: &Tenant, sandbox_id: &str) -> RpcResult<Option<Link>> {
        let key = tenant.sandbox(sandbox_id)?;
        let record = self.sandboxes.get(&key)?.record();
        if record.is_parked() {
            return Ok(None);
        }
        match self.sandboxes.link(&key, None, &record.boot_id).await {
            Err(Error::BootEnded(_)) => Ok(None),
            link => Ok(Some(link?)),
        }
    }

    /// Ends a long-lived stream with `UNAVAILABLE` when the service shuts down.
    fn until_shutdown<T: Send + 'static>(&self, mut responses: RpcStream<T>) -> RpcStream<T> {
        let shutdown = self.shutdown.clone();
        Box::pin(async_stream::stream! {
            loop {
                match shutdown.run_until_cancelled(responses.next()).await {
                    Some(Some(response)) => yield response,
                    Some(None) => break,
                    None => {
                        yield Err(Status::unavailable("the service is stopping; repeat the call"));
                        break;
                    }
                }
            }
        })
    }
}

async fn first_message<T>(messages: &mut Streaming<T>) -> RpcResult<T> {
    messages.message().await?.ok_or_else(|| invalid("sandbox_id", "send at least one message"))
}

/// Generates the trait's methods, which differ only in their names and types.
macro_rules! service {
    (
        $(control: $control:ident::$method:ident($request:ident) -> $response:ty;)*
        $(guest: $handler:ident($guest_request:ident) -> $guest_response:ty;)*
        { $($rest:tt)* }
    ) => {
        #[tonic::async_trait]
        impl SandboxService for Api {
            $(async fn $method(&self, request: Request<pb::$request>) -> RpcResult<Response<$response>> {
                let (tenant, request) = target::split(request)?;
                $control::$method(self, tenant, request).await.map(Response::new)
            })*
            $(async fn $handler(&self, request: Request<pb::$guest_request>) -> RpcResult<Response<$guest_response>> {
                let (tenant, request) = target::split(request)?;
                let link = self.link(&tenant, &request).await?;
                guest::$handler(&link, request).await.map(Response::new)
            })*
            $($rest)*
        }
    };
}

service! {
    control: lifecycle::create_sandbox(CreateSandboxRequest) -> pb::CreateSandboxResponse;
    control: lifecycle::get_sandbox(GetSandboxRequest) -> pb::GetSandboxResponse;
    control: lifecycle::list_sandboxes(ListSandboxesRequest) -> pb::ListSandboxesResponse;
    control: lifecycle::wake_sandbox(WakeSandboxRequest) -> pb::WakeSandboxResponse;
    control: lifecycle::park_sandbox(ParkSandboxRequest) -> pb::ParkSandboxResponse;
    control: lifecycle::delete_sandbox(DeleteSandboxRequest) -> pb::DeleteSandboxResponse;
    control: lifecycle::prepare_image(PrepareImageRequest) -> Self::PrepareImageStream;
    control: snapshots::snapshot_sandbox(SnapshotSandboxRequest) -> pb::SnapshotSandboxResponse;
    control: snapshots::restore_sandbox(RestoreSandboxRequest) -> pb::RestoreSandboxResponse;
    control: snapshots::fork_sandbox(ForkSandboxRequest) -> pb::ForkSandboxResponse;
    control: snapshots::compose_snapshot(ComposeSnapshotRequest) -> pb::ComposeSnapshotResponse;
    control: snapshots::list_snapshots(ListSnapshotsRequest) -> pb::ListSnapshotsResponse;
    control: snapshots::check_snapshot(CheckSnapshotRequest) -> pb::CheckSnapshotResponse;
    control: compare::compare_snapshots(CompareSnapshotsRequest) -> Self::CompareSnapshotsStream;
    control: snapshots::delete_snapshot(DeleteSnapshotRequest) -> pb::DeleteSnapshotResponse;
    control: node::get_node(GetNodeRequest) -> pb::GetNodeResponse;
    control: node::drain_node(DrainNodeRequest) -> pb::DrainNodeResponse;

    guest: exec(ExecRequest) -> pb::ExecResponse;
    guest: run_python(RunPythonRequest) -> pb::RunPythonResponse;
    guest: condense_output(CondenseOutputRequest) -> pb::CondenseOutputResponse;
    guest: cancel_execution(CancelExecutionRequest) -> pb::CancelExecutionResponse;
    guest: start_process(StartProcessRequest) -> pb::StartProcessResponse;
    guest: list_processes(ListProcessesRequest) -> pb::ListProcessesResponse;
    guest: signal_process(SignalProcessRequest) -> pb::SignalProcessResponse;
    guest: write_process_input(WriteProcessInputRequest) -> pb::WriteProcessInputResponse;
    guest: close_terminal(CloseTerminalRequest) -> pb::CloseTerminalResponse;
    guest: read_file(ReadFileRequest) -> pb::ReadFileResponse;
    guest: write_file(WriteFileRequest) -> pb::WriteFileResponse;
    guest: edit_file(EditFileRequest) -> pb::EditFileResponse;
    guest: stat_file(StatFileRequest) -> pb::StatFileResponse;
    guest: list_files(ListFilesRequest) -> pb::ListFilesResponse;
    guest: move_file(MoveFileRequest) -> pb::MoveFileResponse;
    guest: remove_file(RemoveFileRequest) -> pb::RemoveFileResponse;
    guest: glob(GlobRequest) -> pb::GlobResponse;
    guest: grep(GrepRequest) -> pb::GrepResponse;
    guest: read_project_files(ReadProjectFilesRequest) -> pb::ReadProjectFilesResponse;
    guest: download(DownloadRequest) -> Self::DownloadStream;

    {
        type PrepareImageStream = RpcStream<pb::PrepareImageResponse>;
        type CompareSnapshotsStream = RpcStream<pb::CompareSnapshotsResponse>;
        type ServeBrokerStream = RpcStream<pb::ServeBrokerResponse>;
        type DownloadStream = RpcStream<pb::DownloadResponse>;
        type StreamExecutionStream = RpcStream<pb::StreamExecutionResponse>;
        type AttachTerminalStream = RpcStream<pb::AttachTerminalResponse>;
        type ForwardPortStream = RpcStream<pb::ForwardPortResponse>;

        async fn stream_execution(
            &self,
            request: Request<pb::StreamExecutionRequest>,
        ) -> RpcResult<Response<Self::StreamExecutionStream>> {
            let (tenant, request) = target::split(request)?;
            let link = self.link(&tenant, &request).await?;
            Ok(Response::new(self.until_shutdown(guest::stream_execution(&link, request).await?)))
        }

        async fn serve_broker(
            &self,
            request: Request<Streaming<pb::ServeBrokerRequest>>,
        ) -> RpcResult<Response<Self::ServeBrokerStream>> {
            broker::serve(self, request.into_inner()).await.map(Response::new)
        }

        async fn upload(
            &self,
            request: Request<Streaming<pb::UploadRequest>>,
        ) -> RpcResult<Response<pb::UploadResponse>> {
            let (tenant, mut pieces) = target::split(request)?;
            let first = first_message(&mut pieces).await?;
            let link = self.link(&tenant, &first).await?;
            guest::upload(&link, first, pieces).await.map(Response::new)
        }

        async fn attach_terminal(
            &self,
            request: Request<Streaming<pb::AttachTerminalRequest>>,
        ) -> RpcResult<Response<Self::AttachTerminalStream>> {
            let (tenant, mut rest) = target::split(request)?;
            let first = first_message(&mut rest).await?;
            let link = self.link(&tenant, &first).await?;
            Ok(Response::new(self.until_shutdown(guest::attach_terminal(&link, first, rest).await?)))
        }

        async fn forward_port(
            &self,
            request: Request<Streaming<pb::ForwardPortRequest>>,
        ) -> RpcResult<Response<Self::ForwardPortStream>> {
            let (tenant, mut rest) = target::split(request)?;
            let first = first_message(&mut rest).await?;
            let link = self.link(&tenant, &first).await?;
            Ok(Response::new(self.until_shutdown(guest::forward_port(&link, first, rest).await?)))
        }

        async fn list_terminals(
            &self,
            request: Request<pb::ListTerminalsRequest>,
        ) -> RpcResult<Response<pb::ListTerminalsResponse>> {
            let (tenant, request) = target::split(request)?;
            let link = self.link_if_running(&tenant, &request.sandbox_id).await?;
            guest::list_terminals(link.as_ref(), request).await.map(Response::new)
        }

        async fn list_ports(
            &self,
            request: Request<pb::ListPortsRequest>,
        ) -> RpcResult<Response<pb::ListPortsResponse>> {
            let (tenant, request) = target::split(request)?;
            let link = self.link_if_running(&tenant, &request.sandbox_id).await?;
            guest::list_ports(link.as_ref(), request).await.map(Response::new)
        }
    }
}

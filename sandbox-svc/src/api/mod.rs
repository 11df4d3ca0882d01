//! `berth.sandbox.v1.SandboxService`: checks each request and hands it to the lifecycle, or to
//! [`crate::data`] with the link of its sandbox.

mod lifecycle;
mod node;
mod snapshots;
mod spec;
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
pub use target::DEFAULT_TENANT;
use target::{Targeted, Tenant};

use crate::data;
use crate::link::Link;
use crate::sandboxes::Sandboxes;

type Answer<T> = Result<T, Status>;
type Answers<T> = BoxStream<'static, Answer<T>>;

pub struct Api {
    pub sandboxes: Arc<Sandboxes>,
    pub policy: Policy,
    pub shutdown: CancellationToken,
}

impl Api {
    async fn link(&self, tenant: &Tenant, request: &impl Targeted) -> Answer<Link> {
        let target = request.target()?;
        let key = tenant.sandbox(target.sandbox_id)?;
        Ok(self.sandboxes.link(&key, target.lease, target.boot_id).await?)
    }

    /// Ends a stream that could go on for hours when the service is told to stop.
    fn until_shutdown<T: Send + 'static>(&self, mut answers: Answers<T>) -> Answers<T> {
        let shutdown = self.shutdown.clone();
        Box::pin(async_stream::stream! {
            loop {
                match shutdown.run_until_cancelled(answers.next()).await {
                    Some(Some(answer)) => yield answer,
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

/// Writes the trait's methods, which differ only in their names and types.
macro_rules! service {
    (
        $(control: $control:ident::$method:ident($request:ident) -> $response:ty;)*
        $(guest: $handler:ident($guest_request:ident) -> $guest_response:ty;)*
        { $($rest:tt)* }
    ) => {
        #[tonic::async_trait]
        impl SandboxService for Api {
            $(async fn $method(&self, request: Request<pb::$request>) -> Answer<Response<$response>> {
                let (tenant, request) = target::open(request)?;
                $control::$method(self, tenant, request).await.map(Response::new)
            })*
            $(async fn $handler(&self, request: Request<pb::$guest_request>) -> Answer<Response<$guest_response>> {
                let (tenant, request) = target::open(request)?;
                let link = self.link(&tenant, &request).await?;
                data::$handler(&link, request).await.map(Response::new)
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
    control: snapshots::list_snapshots(ListSnapshotsRequest) -> pb::ListSnapshotsResponse;
    control: snapshots::check_snapshot(CheckSnapshotRequest) -> pb::CheckSnapshotResponse;
    control: snapshots::delete_snapshot(DeleteSnapshotRequest) -> pb::DeleteSnapshotResponse;
    control: node::get_node(GetNodeRequest) -> pb::GetNodeResponse;
    control: node::drain_node(DrainNodeRequest) -> pb::DrainNodeResponse;

    guest: exec(ExecRequest) -> pb::ExecResponse;
    guest: run_python(RunPythonRequest) -> pb::RunPythonResponse;
    guest: cancel_execution(CancelExecutionRequest) -> pb::CancelExecutionResponse;
    guest: start_process(StartProcessRequest) -> pb::StartProcessResponse;
    guest: list_processes(ListProcessesRequest) -> pb::ListProcessesResponse;
    guest: signal_process(SignalProcessRequest) -> pb::SignalProcessResponse;
    guest: write_process_input(WriteProcessInputRequest) -> pb::WriteProcessInputResponse;
    guest: read_file(ReadFileRequest) -> pb::ReadFileResponse;
    guest: write_file(WriteFileRequest) -> pb::WriteFileResponse;
    guest: edit_file(EditFileRequest) -> pb::EditFileResponse;
    guest: stat_file(StatFileRequest) -> pb::StatFileResponse;
    guest: list_files(ListFilesRequest) -> pb::ListFilesResponse;
    guest: move_file(MoveFileRequest) -> pb::MoveFileResponse;
    guest: remove_file(RemoveFileRequest) -> pb::RemoveFileResponse;
    guest: glob(GlobRequest) -> pb::GlobResponse;
    guest: grep(GrepRequest) -> pb::GrepResponse;
    guest: download(DownloadRequest) -> Self::DownloadStream;

    {
        type PrepareImageStream = Answers<pb::PrepareImageResponse>;
        type DownloadStream = Answers<pb::DownloadResponse>;
        type StreamExecutionStream = Answers<pb::StreamExecutionResponse>;

        async fn stream_execution(
            &self,
            request: Request<pb::StreamExecutionRequest>,
        ) -> Answer<Response<Self::StreamExecutionStream>> {
            let (tenant, request) = target::open(request)?;
            let link = self.link(&tenant, &request).await?;
            Ok(Response::new(self.until_shutdown(data::stream_execution(&link, request).await?)))
        }

        async fn upload(
            &self,
            request: Request<Streaming<pb::UploadRequest>>,
        ) -> Answer<Response<pb::UploadResponse>> {
            let (tenant, mut pieces) = target::open(request)?;
            let first = pieces.message().await?;
            let first = first.ok_or_else(|| invalid("sandbox_id", "send at least one message"))?;
            let link = self.link(&tenant, &first).await?;
            data::upload(&link, first, pieces).await.map(Response::new)
        }
    }
}

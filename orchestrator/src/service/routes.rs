//! Which function answers each RPC.

use berth_api::v1::agent_service_server::AgentService;
use berth_api::v1::environment_service_server::EnvironmentService;
use berth_api::v1::session_service_server::SessionService;
use berth_api::v1::vault_service_server::VaultService;
use berth_api::v1::workspace_service_server::WorkspaceService;
use berth_api::v1::*;
use tonic::Streaming;

use super::{
    actions, client_calls, context, definitions, diff, goals, history, masked_exec, messages,
    sessions, streams, vaults, workspace,
};

/// Each handler is `async fn(&Api, Caller, Request) -> Result<Response>`.
macro_rules! service {
    ($service:ident { $(type $stream:ident = $item:ty;)* $(fn $rpc:ident($request:ty) -> $response:ty = $handler:path;)* }) => {
        #[tonic::async_trait]
        impl $service for $crate::service::Api {
            $(type $stream = $crate::service::Updates<$item>;)*
            $(async fn $rpc(&self, request: tonic::Request<$request>) -> $crate::service::Result<tonic::Response<$response>> {
                $handler(self, $crate::service::access::Caller::of(&request)?, request.into_inner()).await.map(tonic::Response::new)
            })*
        }
    };
}
pub(super) use service;

service!(SessionService {
    type StreamEventsStream = StreamEventsResponse;
    type StreamTurnsStream = StreamTurnsResponse;
    fn run_task(RunTaskRequest) -> RunTaskResponse = client_calls::run_task;
    fn send_message(SendMessageRequest) -> SendMessageResponse = messages::send;
    fn list_pending_messages(ListPendingMessagesRequest) -> ListPendingMessagesResponse = messages::list_pending;
    fn withdraw_message(WithdrawMessageRequest) -> WithdrawMessageResponse = messages::withdraw;
    fn interrupt(InterruptRequest) -> InterruptResponse = messages::interrupt;
    fn cancel_tool_call(CancelToolCallRequest) -> CancelToolCallResponse = messages::cancel_tool_call;
    fn submit_tool_result(SubmitToolResultRequest) -> SubmitToolResultResponse = actions::submit_tool_result;
    fn resolve_approval(ResolveApprovalRequest) -> ResolveApprovalResponse = actions::resolve_approval;
    fn create_session(CreateSessionRequest) -> CreateSessionResponse = client_calls::create;
    fn get_session(GetSessionRequest) -> GetSessionResponse = client_calls::get;
    fn list_sessions(ListSessionsRequest) -> ListSessionsResponse = client_calls::list;
    fn archive_session(ArchiveSessionRequest) -> ArchiveSessionResponse = sessions::archive;
    fn delete_session(DeleteSessionRequest) -> DeleteSessionResponse = sessions::delete;
    fn list_events(ListEventsRequest) -> ListEventsResponse = history::events;
    fn list_messages(ListMessagesRequest) -> ListMessagesResponse = history::messages;
    fn get_blob(GetBlobRequest) -> GetBlobResponse = history::blob;
    fn fork_session(ForkSessionRequest) -> ForkSessionResponse = client_calls::fork;
    fn rewind(RewindRequest) -> RewindResponse = client_calls::rewind;
    fn compact(CompactRequest) -> CompactResponse = context::compact;
    fn set_context(SetContextRequest) -> SetContextResponse = context::set;
    fn set_model(SetModelRequest) -> SetModelResponse = context::set_model;
    fn get_prompt(GetPromptRequest) -> GetPromptResponse = context::prompt;
    fn set_goal(SetGoalRequest) -> SetGoalResponse = goals::set;
    fn get_goal(GetGoalRequest) -> GetGoalResponse = goals::get;
    fn update_goal(UpdateGoalRequest) -> UpdateGoalResponse = goals::update;
    fn clear_goal(ClearGoalRequest) -> ClearGoalResponse = goals::clear;
    fn stream_events(StreamEventsRequest) -> Self::StreamEventsStream = streams::events;
    fn stream_turns(StreamTurnsRequest) -> Self::StreamTurnsStream = streams::turns;
});

service!(WorkspaceService {
    type DownloadStream = DownloadResponse;
    type ExecStream = ExecResponse;
    type GetDiffStream = GetDiffResponse;
    fn upload(Streaming<UploadRequest>) -> UploadResponse = workspace::upload;
    fn download(DownloadRequest) -> Self::DownloadStream = workspace::download;
    fn exec(ExecRequest) -> Self::ExecStream = masked_exec::run;
    fn get_diff(GetDiffRequest) -> Self::GetDiffStream = diff::get;
});

service!(VaultService {
    fn create_vault(CreateVaultRequest) -> CreateVaultResponse = vaults::create;
    fn get_vault(GetVaultRequest) -> GetVaultResponse = vaults::get;
    fn list_vaults(ListVaultsRequest) -> ListVaultsResponse = vaults::list;
    fn delete_vault(DeleteVaultRequest) -> DeleteVaultResponse = vaults::delete;
    fn set_secret(SetSecretRequest) -> SetSecretResponse = vaults::set_secret;
    fn delete_secret(DeleteSecretRequest) -> DeleteSecretResponse = vaults::delete_secret;
});

service!(AgentService {
    fn create_agent(CreateAgentRequest) -> CreateAgentResponse = definitions::agents::create;
    fn get_agent(GetAgentRequest) -> GetAgentResponse = definitions::agents::get;
    fn list_agents(ListAgentsRequest) -> ListAgentsResponse = definitions::agents::list;
    fn update_agent(UpdateAgentRequest) -> UpdateAgentResponse = definitions::agents::update;
    fn delete_agent(DeleteAgentRequest) -> DeleteAgentResponse = definitions::agents::delete;
});

service!(EnvironmentService {
    fn create_environment(CreateEnvironmentRequest) -> CreateEnvironmentResponse = definitions::environments::create;
    fn get_environment(GetEnvironmentRequest) -> GetEnvironmentResponse = definitions::environments::get;
    fn list_environments(ListEnvironmentsRequest) -> ListEnvironmentsResponse = definitions::environments::list;
    fn update_environment(UpdateEnvironmentRequest) -> UpdateEnvironmentResponse = definitions::environments::update;
    fn delete_environment(DeleteEnvironmentRequest) -> DeleteEnvironmentResponse = definitions::environments::delete;
});

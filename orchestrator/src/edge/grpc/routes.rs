//! Which service function answers each RPC. A new RPC takes one line here, and the build fails
//! until it has one.

use berth_api::v1::*;
use berth_shared::MAX_MESSAGE_BYTES;
use berth_shared::server::Server;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use tonic::{Request, Response, Status, Streaming};

use super::unpack;
use crate::service::memory_stores;
use crate::service::schedules::{self, runs};
use crate::service::sessions::messages::{self, tasks};
use crate::service::sessions::{self, actions, context, forks, goals, history, streams};
use crate::service::skills::{self, candidates, packs};
use crate::service::{
    Caller, Error, Service, Updates, agents, credentials, environments, grants, keys, memories,
    models, usage, vaults, webhooks, workspace,
};
use crate::service::{files, resources};

#[derive(Clone)]
struct Routes(Service);

/// Implements each generated gRPC trait, and defines `add_services`. An RPC is listed under `single`
/// if it has one response, and under `streamed` if it has a stream of them.
macro_rules! routes {
    ($($module:ident::{$service:ident, $server:ident} {
        single { $($rpc:ident($request:ty) -> $response:ty = $function:path;)* }
        $(streamed { $($streamed_rpc:ident($streamed_request:ty) -> $stream:ident<$item:ty> = $streamed_function:path;)* })?
    })*) => {
        $(
            #[tonic::async_trait]
            impl $module::$service for Routes {
                $(
                    async fn $rpc(&self, request: Request<$request>) -> Result<Response<$response>, Status> {
                        let (caller, request) = unpack(request)?;
                        Ok(Response::new($function(&self.0, caller, request).await?))
                    }
                )*
                $($(
                    type $stream = BoxStream<'static, Result<$item, Status>>;

                    async fn $streamed_rpc(&self, request: Request<$streamed_request>) -> Result<Response<Self::$stream>, Status> {
                        let (caller, request) = unpack(request)?;
                        let updates = $streamed_function(&self.0, caller, request).await?;
                        Ok(Response::new(updates.map_err(Status::from).boxed()))
                    }
                )*)?
            }
        )*

        /// Adds every gRPC service of the API to `server`.
        pub fn add_services(server: Server, service: Service) -> Server {
            let routes = Routes(service);
            server$(.add($module::$server::new(routes.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES)))*
        }
    };
}

routes! {
    session_service_server::{SessionService, SessionServiceServer} {
        single {
            run_task(RunTaskRequest) -> RunTaskResponse = tasks::run;
            send_message(SendMessageRequest) -> SendMessageResponse = messages::send;
            list_pending_messages(ListPendingMessagesRequest) -> ListPendingMessagesResponse = messages::list_pending;
            withdraw_message(WithdrawMessageRequest) -> WithdrawMessageResponse = messages::withdraw;
            interrupt(InterruptRequest) -> InterruptResponse = actions::interrupt;
            cancel_tool_call(CancelToolCallRequest) -> CancelToolCallResponse = actions::cancel_tool_call;
            submit_tool_result(SubmitToolResultRequest) -> SubmitToolResultResponse = actions::submit_tool_result;
            resolve_approval(ResolveApprovalRequest) -> ResolveApprovalResponse = actions::resolve_approval;
            answer_input(AnswerInputRequest) -> AnswerInputResponse = actions::answer_input;
            create_session(CreateSessionRequest) -> CreateSessionResponse = sessions::create;
            get_session(GetSessionRequest) -> GetSessionResponse = sessions::get;
            update_session(UpdateSessionRequest) -> UpdateSessionResponse = sessions::update;
            list_sessions(ListSessionsRequest) -> ListSessionsResponse = sessions::list;
            archive_session(ArchiveSessionRequest) -> ArchiveSessionResponse = sessions::archive;
            delete_session(DeleteSessionRequest) -> DeleteSessionResponse = sessions::delete;
            list_events(ListEventsRequest) -> ListEventsResponse = history::events;
            list_messages(ListMessagesRequest) -> ListMessagesResponse = history::messages;
            list_network_requests(ListNetworkRequestsRequest) -> ListNetworkRequestsResponse = history::network_requests;
            get_blob(GetBlobRequest) -> GetBlobResponse = history::blob;
            fork_session(ForkSessionRequest) -> ForkSessionResponse = forks::fork;
            rewind(RewindRequest) -> RewindResponse = forks::rewind;
            compact(CompactRequest) -> CompactResponse = context::compact;
            set_context(SetContextRequest) -> SetContextResponse = context::set;
            set_model(SetModelRequest) -> SetModelResponse = context::set_model;
            get_prompt(GetPromptRequest) -> GetPromptResponse = context::prompt;
            set_goal(SetGoalRequest) -> SetGoalResponse = goals::set;
            get_goal(GetGoalRequest) -> GetGoalResponse = goals::get;
            update_goal(UpdateGoalRequest) -> UpdateGoalResponse = goals::update;
            clear_goal(ClearGoalRequest) -> ClearGoalResponse = goals::clear;
        }
        streamed {
            stream_events(StreamEventsRequest) -> StreamEventsStream<StreamEventsResponse> = streams::events;
            stream_turns(StreamTurnsRequest) -> StreamTurnsStream<StreamTurnsResponse> = streams::turns;
        }
    }

    workspace_service_server::{WorkspaceService, WorkspaceServiceServer} {
        single {
            upload(Streaming<UploadRequest>) -> UploadResponse = upload;
            list_terminals(ListTerminalsRequest) -> ListTerminalsResponse = workspace::list_terminals;
            close_terminal(CloseTerminalRequest) -> CloseTerminalResponse = workspace::close_terminal;
            list_ports(ListPortsRequest) -> ListPortsResponse = workspace::list_ports;
        }
        streamed {
            download(DownloadRequest) -> DownloadStream<DownloadResponse> = workspace::download;
            exec(ExecRequest) -> ExecStream<ExecResponse> = workspace::exec;
            attach_terminal(Streaming<AttachTerminalRequest>) -> AttachTerminalStream<AttachTerminalResponse> = attach_terminal;
            forward_port(Streaming<ForwardPortRequest>) -> ForwardPortStream<ForwardPortResponse> = forward_port;
            get_diff(GetDiffRequest) -> GetDiffStream<GetDiffResponse> = workspace::diff;
            get_changes(GetChangesRequest) -> GetChangesStream<GetChangesResponse> = workspace::changes;
        }
    }

    file_service_server::{FileService, FileServiceServer} {
        single {
            upload_file(Streaming<UploadFileRequest>) -> UploadFileResponse = upload_file;
            get_file(GetFileRequest) -> GetFileResponse = files::get;
            list_files(ListFilesRequest) -> ListFilesResponse = files::list;
            delete_file(DeleteFileRequest) -> DeleteFileResponse = files::delete;
        }
        streamed {
            download_file(DownloadFileRequest) -> DownloadFileStream<DownloadFileResponse> = files::download;
        }
    }

    resource_service_server::{ResourceService, ResourceServiceServer} {
        single {
            add_session_file(AddSessionFileRequest) -> AddSessionFileResponse = resources::add_file;
            remove_session_file(RemoveSessionFileRequest) -> RemoveSessionFileResponse = resources::remove_file;
            set_repository_token(SetRepositoryTokenRequest) -> SetRepositoryTokenResponse = resources::set_token;
        }
    }

    agent_service_server::{AgentService, AgentServiceServer} {
        single {
            create_agent(CreateAgentRequest) -> CreateAgentResponse = agents::create;
            get_agent(GetAgentRequest) -> GetAgentResponse = agents::get;
            list_agents(ListAgentsRequest) -> ListAgentsResponse = agents::list;
            list_agent_versions(ListAgentVersionsRequest) -> ListAgentVersionsResponse = agents::list_versions;
            archive_agent(ArchiveAgentRequest) -> ArchiveAgentResponse = agents::archive;
            update_agent(UpdateAgentRequest) -> UpdateAgentResponse = agents::update;
            delete_agent(DeleteAgentRequest) -> DeleteAgentResponse = agents::delete;
        }
    }

    schedule_service_server::{ScheduleService, ScheduleServiceServer} {
        single {
            create_schedule(CreateScheduleRequest) -> CreateScheduleResponse = schedules::create;
            get_schedule(GetScheduleRequest) -> GetScheduleResponse = schedules::get;
            list_schedules(ListSchedulesRequest) -> ListSchedulesResponse = schedules::list;
            update_schedule(UpdateScheduleRequest) -> UpdateScheduleResponse = schedules::update;
            run_schedule(RunScheduleRequest) -> RunScheduleResponse = runs::run_now;
            pause_schedule(PauseScheduleRequest) -> PauseScheduleResponse = schedules::pause;
            resume_schedule(ResumeScheduleRequest) -> ResumeScheduleResponse = schedules::resume;
            archive_schedule(ArchiveScheduleRequest) -> ArchiveScheduleResponse = schedules::archive;
            delete_schedule(DeleteScheduleRequest) -> DeleteScheduleResponse = schedules::delete;
            get_schedule_run(GetScheduleRunRequest) -> GetScheduleRunResponse = runs::get;
            list_schedule_runs(ListScheduleRunsRequest) -> ListScheduleRunsResponse = runs::list;
        }
    }

    model_service_server::{ModelService, ModelServiceServer} {
        single {
            get_model(GetModelRequest) -> GetModelResponse = models::get;
            list_providers(ListProvidersRequest) -> ListProvidersResponse = models::list_providers;
        }
    }

    environment_service_server::{EnvironmentService, EnvironmentServiceServer} {
        single {
            create_environment(CreateEnvironmentRequest) -> CreateEnvironmentResponse = environments::create;
            get_environment(GetEnvironmentRequest) -> GetEnvironmentResponse = environments::get;
            list_environments(ListEnvironmentsRequest) -> ListEnvironmentsResponse = environments::list;
            update_environment(UpdateEnvironmentRequest) -> UpdateEnvironmentResponse = environments::update;
            archive_environment(ArchiveEnvironmentRequest) -> ArchiveEnvironmentResponse = environments::archive;
            delete_environment(DeleteEnvironmentRequest) -> DeleteEnvironmentResponse = environments::delete;
        }
    }

    vault_service_server::{VaultService, VaultServiceServer} {
        single {
            create_vault(CreateVaultRequest) -> CreateVaultResponse = vaults::create;
            get_vault(GetVaultRequest) -> GetVaultResponse = vaults::get;
            list_vaults(ListVaultsRequest) -> ListVaultsResponse = vaults::list;
            update_vault(UpdateVaultRequest) -> UpdateVaultResponse = vaults::update;
            archive_vault(ArchiveVaultRequest) -> ArchiveVaultResponse = vaults::archive;
            delete_vault(DeleteVaultRequest) -> DeleteVaultResponse = vaults::delete;
            set_secret(SetSecretRequest) -> SetSecretResponse = vaults::set_secret;
            delete_secret(DeleteSecretRequest) -> DeleteSecretResponse = vaults::delete_secret;
            set_grant(SetGrantRequest) -> SetGrantResponse = grants::set;
            delete_grant(DeleteGrantRequest) -> DeleteGrantResponse = grants::delete;
        }
    }

    webhook_service_server::{WebhookService, WebhookServiceServer} {
        single {
            create_webhook(CreateWebhookRequest) -> CreateWebhookResponse = webhooks::create;
            get_webhook(GetWebhookRequest) -> GetWebhookResponse = webhooks::get;
            list_webhooks(ListWebhooksRequest) -> ListWebhooksResponse = webhooks::list;
            update_webhook(UpdateWebhookRequest) -> UpdateWebhookResponse = webhooks::update;
            delete_webhook(DeleteWebhookRequest) -> DeleteWebhookResponse = webhooks::delete;
            rotate_webhook_secret(RotateWebhookSecretRequest) -> RotateWebhookSecretResponse = webhooks::rotate_secret;
            list_webhook_deliveries(ListWebhookDeliveriesRequest) -> ListWebhookDeliveriesResponse = webhooks::list_deliveries;
            resend_webhook_delivery(ResendWebhookDeliveryRequest) -> ResendWebhookDeliveryResponse = webhooks::resend_delivery;
        }
    }

    credential_service_server::{CredentialService, CredentialServiceServer} {
        single {
            create_credential(CreateCredentialRequest) -> CreateCredentialResponse = credentials::create;
            get_credential(GetCredentialRequest) -> GetCredentialResponse = credentials::get;
            list_credentials(ListCredentialsRequest) -> ListCredentialsResponse = credentials::list;
            update_credential(UpdateCredentialRequest) -> UpdateCredentialResponse = credentials::update;
            validate_credential(ValidateCredentialRequest) -> ValidateCredentialResponse = credentials::validate;
            archive_credential(ArchiveCredentialRequest) -> ArchiveCredentialResponse = credentials::archive;
            delete_credential(DeleteCredentialRequest) -> DeleteCredentialResponse = credentials::delete;
        }
    }

    key_service_server::{KeyService, KeyServiceServer} {
        single {
            create_key(CreateKeyRequest) -> CreateKeyResponse = keys::create;
            list_keys(ListKeysRequest) -> ListKeysResponse = keys::list;
            revoke_key(RevokeKeyRequest) -> RevokeKeyResponse = keys::revoke;
        }
    }

    usage_service_server::{UsageService, UsageServiceServer} {
        single {
            list_usage(ListUsageRequest) -> ListUsageResponse = usage::list;
        }
    }

    memory_service_server::{MemoryService, MemoryServiceServer} {
        single {
            create_memory(CreateMemoryRequest) -> CreateMemoryResponse = memories::create;
            list_memories(ListMemoriesRequest) -> ListMemoriesResponse = memories::list;
            update_memory(UpdateMemoryRequest) -> UpdateMemoryResponse = memories::update;
            delete_memory(DeleteMemoryRequest) -> DeleteMemoryResponse = memories::delete;
            set_profile(SetProfileRequest) -> SetProfileResponse = memories::set_profile;
            get_profile(GetProfileRequest) -> GetProfileResponse = memories::get_profile;
            delete_profile(DeleteProfileRequest) -> DeleteProfileResponse = memories::delete_profile;
        }
    }

    memory_store_service_server::{MemoryStoreService, MemoryStoreServiceServer} {
        single {
            create_memory_store(CreateMemoryStoreRequest) -> CreateMemoryStoreResponse = memory_stores::create;
            get_memory_store(GetMemoryStoreRequest) -> GetMemoryStoreResponse = memory_stores::get;
            list_memory_stores(ListMemoryStoresRequest) -> ListMemoryStoresResponse = memory_stores::list;
            update_memory_store(UpdateMemoryStoreRequest) -> UpdateMemoryStoreResponse = memory_stores::update;
            archive_memory_store(ArchiveMemoryStoreRequest) -> ArchiveMemoryStoreResponse = memory_stores::archive;
            delete_memory_store(DeleteMemoryStoreRequest) -> DeleteMemoryStoreResponse = memory_stores::delete;
            create_memory_file(CreateMemoryFileRequest) -> CreateMemoryFileResponse = memory_stores::files::create;
            get_memory_file(GetMemoryFileRequest) -> GetMemoryFileResponse = memory_stores::files::get;
            list_memory_files(ListMemoryFilesRequest) -> ListMemoryFilesResponse = memory_stores::files::list;
            update_memory_file(UpdateMemoryFileRequest) -> UpdateMemoryFileResponse = memory_stores::files::update;
            delete_memory_file(DeleteMemoryFileRequest) -> DeleteMemoryFileResponse = memory_stores::files::delete;
            get_memory_version(GetMemoryVersionRequest) -> GetMemoryVersionResponse = memory_stores::versions::get;
            list_memory_versions(ListMemoryVersionsRequest) -> ListMemoryVersionsResponse = memory_stores::versions::list;
            redact_memory_version(RedactMemoryVersionRequest) -> RedactMemoryVersionResponse = memory_stores::versions::redact;
        }
    }

    skill_service_server::{SkillService, SkillServiceServer} {
        single {
            upload_skill(UploadSkillRequest) -> UploadSkillResponse = skills::upload;
            get_skill(GetSkillRequest) -> GetSkillResponse = skills::get;
            list_skills(ListSkillsRequest) -> ListSkillsResponse = skills::list;
            list_skill_versions(ListSkillVersionsRequest) -> ListSkillVersionsResponse = skills::list_versions;
            delete_skill_version(DeleteSkillVersionRequest) -> DeleteSkillVersionResponse = skills::delete_version;
            delete_skill(DeleteSkillRequest) -> DeleteSkillResponse = skills::delete;
            save_pack(SavePackRequest) -> SavePackResponse = packs::save;
            get_pack(GetPackRequest) -> GetPackResponse = packs::get;
            list_packs(ListPacksRequest) -> ListPacksResponse = packs::list;
            delete_pack(DeletePackRequest) -> DeletePackResponse = packs::delete;
            list_skill_candidates(ListSkillCandidatesRequest) -> ListSkillCandidatesResponse = candidates::list;
            get_skill_candidate(GetSkillCandidateRequest) -> GetSkillCandidateResponse = candidates::get;
            promote_skill_candidate(PromoteSkillCandidateRequest) -> PromoteSkillCandidateResponse = candidates::promote;
            reject_skill_candidate(RejectSkillCandidateRequest) -> RejectSkillCandidateResponse = candidates::reject;
        }
        streamed {
            download_skill(DownloadSkillRequest) -> DownloadSkillStream<DownloadSkillResponse> = skills::download;
        }
    }
}

fn upload(
    service: &Service,
    caller: Caller,
    pieces: Streaming<UploadRequest>,
) -> impl Future<Output = Result<UploadResponse, Error>> + Send {
    workspace::upload(service, caller, messages(pieces))
}

fn upload_file(
    service: &Service,
    caller: Caller,
    pieces: Streaming<UploadFileRequest>,
) -> impl Future<Output = Result<UploadFileResponse, Error>> + Send {
    files::upload(service, caller, messages(pieces))
}

fn attach_terminal(
    service: &Service,
    caller: Caller,
    requests: Streaming<AttachTerminalRequest>,
) -> impl Future<Output = Result<Updates<AttachTerminalResponse>, Error>> + Send {
    workspace::attach_terminal(service, caller, messages(requests))
}

fn forward_port(
    service: &Service,
    caller: Caller,
    requests: Streaming<ForwardPortRequest>,
) -> impl Future<Output = Result<Updates<ForwardPortResponse>, Error>> + Send {
    workspace::forward_port(service, caller, messages(requests))
}

fn messages<T: 'static>(stream: Streaming<T>) -> BoxStream<'static, Result<T, Error>> {
    stream.map_err(|status| Error::RequestStream(status.into())).boxed()
}

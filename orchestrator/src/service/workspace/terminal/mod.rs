//! Terminals in a session's sandbox.
//!
//! The guest keeps a terminal, so nothing here has to survive a crash. While a client is attached,
//! its call holds the sandbox, has the files saved from time to time, and masks the output.

mod masking;
mod saving;

use std::sync::Arc;
use std::time::Duration;

use async_stream::try_stream;
use berth_api::sandbox::v1 as sandbox;
use berth_api::sandbox::v1::attach_terminal_response::Update as Raw;
use berth_api::v1::attach_terminal_response::Update;
use berth_api::v1::{
    AttachTerminalRequest, AttachTerminalResponse, CloseTerminalRequest, CloseTerminalResponse,
    ListTerminalsRequest, ListTerminalsResponse,
};
use futures::{Stream, TryStreamExt};
use tokio::time::sleep;

use self::masking::Masker;
use self::saving::{Activity, Saver};
use super::exec::wait_for_upload;
use super::hold::{Purpose, Workspace, running_sandbox};
use super::relay::{self, Relay, node_error};
use crate::fleet;
use crate::service::error::{SandboxOutage, invalid};
use crate::service::{Caller, Error, Result, Role, Service, Updates, checks};

/// How long output that may be the start of a secret is held back. The echo of a key can be that.
const MAX_HELD: Duration = Duration::from_millis(25);

pub async fn attach_terminal(
    service: &Service,
    caller: Caller,
    mut requests: impl Stream<Item = Result<AttachTerminalRequest>> + Send + Unpin + 'static,
) -> Result<Updates<AttachTerminalResponse>> {
    let tenant = caller.authorize(Role::Run)?;
    let Some(first) = requests.try_next().await? else {
        return Err(invalid("session_id", "is missing: the call had no message").into());
    };
    let session = service.find_session(&tenant, &first.session_id).await?;
    let permit = service.relays.admit(&tenant)?;
    wait_for_upload(service, &session).await?;
    let mask = service.secrets.for_session(&session.key).await?.mask;
    let workspace = match Workspace::open(service, session.key, Purpose::RunCommand).await {
        // A client reattaches only if it can tell that this is an outage.
        Err(Error::Sandbox(status)) => return Err(node_error(status)),
        opened => opened?,
    };
    let dialer = relay::dialer(service, &workspace.node).await?;

    let mut relay = Relay::new(service, caller, permit, &dialer);
    let mut masker = Masker::new(mask, first.output_offset);
    let mut first = for_sandbox(first);
    first.sandbox_id = workspace.sandbox_id.clone();
    if !first.run_id.is_empty() {
        first.output_offset = masker.read_from();
    }
    let activity = Arc::new(Activity::default());
    let typing = activity.clone();
    let requests = requests.map_ok(for_sandbox).inspect_ok(move |_| typing.note_input());
    let requests = relay.requests(first, requests);
    let mut responses = match relay.client().attach_terminal(requests).await {
        Ok(responses) => responses.into_inner(),
        Err(status) => return workspace.close(Vec::new()).await.and(Err(relay.error(status))),
    };
    let saver = Saver::start(service.clone(), workspace, activity.clone());
    let response = |update| AttachTerminalResponse { update: Some(update) };
    Ok(relay::pump(
        relay.ended(),
        try_stream! {
            let exit_code = loop {
                let next = tokio::select! {
                    biased;
                    next = responses.message() => Some(next),
                    () = sleep(MAX_HELD), if masker.is_holding() => None,
                };
                let Some(next) = next else {
                    if let Some(output) = masker.flush() {
                        yield response(Update::Output(output));
                    }
                    continue;
                };
                let next = next.map_err(|status| relay.error(status))?;
                activity.note_output();
                match next.ok_or(Error::from(SandboxOutage::Relaying))?.update {
                    Some(Raw::Attached(terminal)) => yield response(Update::Attached(masker.describe(terminal))),
                    Some(Raw::Output(output)) => for output in masker.push(output) {
                        yield response(Update::Output(output));
                    },
                    Some(Raw::InputOffset(offset)) => yield response(Update::InputOffset(offset)),
                    Some(Raw::ExitCode(code)) => break code,
                    None => {}
                }
            };
            if let Some(output) = masker.flush() {
                yield response(Update::Output(output));
            }
            // If this fails, the hold expires and the files are saved then.
            drop(saver.close().await);
            yield response(Update::ExitCode(exit_code));
        },
    ))
}

fn for_sandbox(request: AttachTerminalRequest) -> sandbox::AttachTerminalRequest {
    sandbox::AttachTerminalRequest {
        sandbox_id: String::new(),
        terminal_id: request.terminal_id,
        command: request.command,
        term: request.term,
        run_id: request.run_id,
        output_offset: request.output_offset,
        writer_id: request.writer_id,
        input: request.input,
        input_offset: request.input_offset,
        size: request.size,
    }
}

pub async fn list_terminals(
    service: &Service,
    caller: Caller,
    request: ListTerminalsRequest,
) -> Result<ListTerminalsResponse> {
    let tenant = caller.authorize(Role::Run)?;
    let ListTerminalsRequest { session_id, page_size, page_token } = request;
    let session = service.find_session(&tenant, &session_id).await?;
    let Some((sandbox_id, mut client)) = running_sandbox(service, session.summary).await? else {
        return Ok(ListTerminalsResponse::default());
    };
    let request = sandbox::ListTerminalsRequest { sandbox_id, page_size, page_token };
    let listed = client.list_terminals(fleet::request(&tenant, request)).await;
    let listed = listed.map_err(node_error)?.into_inner();
    let masker = Masker::new(service.secrets.for_session(&session.key).await?.mask, 0);
    let terminals = listed.terminals.into_iter().map(|it| masker.describe(it)).collect();
    Ok(ListTerminalsResponse { terminals, next_page_token: listed.next_page_token })
}

pub async fn close_terminal(
    service: &Service,
    caller: Caller,
    request: CloseTerminalRequest,
) -> Result<CloseTerminalResponse> {
    let tenant = caller.authorize(Role::Run)?;
    let session = service.find_session(&tenant, &request.session_id).await?;
    let terminal_id: String = checks::id("terminal_id", &request.terminal_id)?.into();
    if !session.summary.sandbox.is_some_and(|sandbox| sandbox.running) {
        return Err(Error::TerminalGone(terminal_id));
    }
    // It may have changed files since its last client left.
    let mut workspace = Workspace::open(service, session.key, Purpose::Write).await?;
    let sandbox_id = workspace.sandbox_id.clone();
    let request =
        fleet::request(&tenant, sandbox::CloseTerminalRequest { sandbox_id, terminal_id });
    let closed = workspace.client.close_terminal(request).await;
    workspace.close(Vec::new()).await?;
    closed.map(|_| CloseTerminalResponse {}).map_err(node_error)
}

//! Gives a client the exact arguments of the calls that it is to run.
//!
//! They are stored masked, like any call's. While a call waits for its result, its pending action
//! and its event are unsealed on their way out.

use berth_api::v1::pending_action::Action;
use berth_api::v1::*;
use berth_machine::Cipher;
use berth_machine::projection::client_calls;

use super::{Api, Result, forks, messages, sessions};
use crate::ids::SessionId;
use crate::service::access::Caller;

/// Wraps each handler whose response has sessions in this field.
macro_rules! with_sessions {
    ($(fn $name:ident($request:ty) -> $response:ty = $handler:path, $field:ident;)*) => {$(
        pub async fn $name(api: &Api, caller: Caller, request: $request) -> Result<$response> {
            let mut response = $handler(api, caller, request).await?;
            response.$field.iter_mut().for_each(|it| reveal_all(api, &mut it.pending_actions));
            Ok(response)
        }
    )*};
}

with_sessions! {
    fn create(CreateSessionRequest) -> CreateSessionResponse = sessions::create, session;
    fn get(GetSessionRequest) -> GetSessionResponse = sessions::get, session;
    fn list(ListSessionsRequest) -> ListSessionsResponse = sessions::list, sessions;
    fn fork(ForkSessionRequest) -> ForkSessionResponse = forks::fork, session;
    fn rewind(RewindRequest) -> RewindResponse = forks::rewind, session;
}

pub async fn run_task(
    api: &Api,
    caller: Caller,
    request: RunTaskRequest,
) -> Result<RunTaskResponse> {
    let mut response = messages::run_task(api, caller, request).await?;
    reveal_all(api, &mut response.pending_actions);
    Ok(response)
}

/// Unseals the calls in `events` that still wait.
pub async fn reveal_waiting(api: &Api, session: &SessionId, events: &mut [Event]) -> Result<()> {
    let calls = events.iter_mut().flat_map(client_calls);
    let sealed = Vec::from_iter(calls.filter(|call| !call.sealed_arguments.is_empty()));
    if sealed.is_empty() {
        return Ok(());
    }
    let pending = api.store().summary(session).await?.pending_actions;
    for call in sealed {
        let is_this = |pending: &PendingAction| matches!(&pending.action, Some(Action::ToolCall(it)) if it.call_id == call.call_id);
        if pending.iter().any(is_this) {
            reveal(api, call);
        }
    }
    Ok(())
}

fn reveal_all(api: &Api, actions: &mut [PendingAction]) {
    for pending in actions {
        if let Some(Action::ToolCall(call)) = &mut pending.action {
            reveal(api, call);
        }
    }
}

fn reveal(api: &Api, call: &mut ToolCallDeferred) {
    let sealed = std::mem::take(&mut call.sealed_arguments);
    if let Some(exact) = api.runtime.keyring.masking().open(&sealed) {
        call.arguments_json = exact;
    }
}

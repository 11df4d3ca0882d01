//! `ForwardPort` and `ListPorts`: TCP connections to a session's sandbox. Their bytes are not masked.
//!
//! A session's connections through one replica share a hold, so that a page with a hundred requests
//! adds no more to the log than one does.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use async_stream::try_stream;
use berth_api::sandbox::v1 as sandbox;
use berth_api::v1::{ForwardPortRequest, ForwardPortResponse, ListPortsRequest, ListPortsResponse};
use berth_shared::client::Dialer;
use futures::{Stream, TryStreamExt};
use parking_lot::Mutex;
use tokio::sync::OnceCell;

use super::hold::{Purpose, Workspace, running_sandbox};
use super::relay::{self, Relay, node_error};
use crate::fleet;
use crate::ids::SessionId;
use crate::service::error::invalid;
use crate::service::{Caller, Error, Result, Role, Service, Updates, checks};
use crate::store::StoredSession;

/// How long a hold outlasts its last connection. A rewind or an archive is refused meanwhile.
const LINGER: Duration = Duration::from_secs(2);

type SharedHold = OnceCell<(Workspace, Dialer)>;

#[derive(Clone, Default)]
pub struct PortHolds(Arc<Mutex<HashMap<SessionId, Weak<SharedHold>>>>);

impl PortHolds {
    /// A hold is not shared once the session has left the sandbox that it was taken on.
    fn of(&self, session: &StoredSession) -> Arc<SharedHold> {
        let running = session.summary.sandbox.as_ref().filter(|sandbox| sandbox.running);
        let is_current = |hold: &Arc<SharedHold>| {
            hold.get().is_none_or(|(workspace, _)| {
                running.is_some_and(|sandbox| sandbox.sandbox_id == workspace.sandbox_id)
            })
        };
        let mut holds = self.0.lock();
        if let Some(hold) = holds.get(&session.key.id).and_then(Weak::upgrade).filter(is_current) {
            return hold;
        }
        holds.retain(|_, hold| hold.strong_count() > 0);
        let hold = Arc::default();
        holds.insert(session.key.id.clone(), Arc::downgrade(&hold));
        hold
    }

    fn forget(&self, session: &SessionId) {
        self.0.lock().remove(session);
    }
}

/// Keeps a hold for [`LINGER`] after it is dropped.
struct Lingering(Arc<SharedHold>);

impl Drop for Lingering {
    fn drop(&mut self) {
        // The task of the last connection to end is the one that releases it.
        let hold = self.0.clone();
        tokio::spawn(async move {
            tokio::time::sleep(LINGER).await;
            drop(hold);
        });
    }
}

pub async fn forward_port(
    service: &Service,
    caller: Caller,
    mut requests: impl Stream<Item = Result<ForwardPortRequest>> + Send + Unpin + 'static,
) -> Result<Updates<ForwardPortResponse>> {
    let tenant = caller.authorize(Role::Run)?;
    let Some(ForwardPortRequest { session_id, port, data, end }) = requests.try_next().await?
    else {
        return Err(invalid("session_id", "is missing: the call had no message").into());
    };
    let session = service.find_session(&tenant, &session_id).await?;
    checks::within("port", Some(port), 1..=u16::MAX.into())?;
    let permit = service.relays.admit(&tenant)?;
    let hold = Lingering(service.port_holds.of(&session));
    let open = async || {
        let workspace = Workspace::open(service, session.key.clone(), Purpose::Read).await?;
        let dialer = relay::dialer(service, &workspace.node).await?;
        Ok::<_, Error>((workspace, dialer))
    };
    let (workspace, dialer) = hold.0.get_or_try_init(open).await?;

    let mut relay = Relay::new(service, caller, permit, dialer);
    let first =
        sandbox::ForwardPortRequest { sandbox_id: workspace.sandbox_id.clone(), port, data, end };
    let rest = requests.map_ok(|it| sandbox::ForwardPortRequest {
        data: it.data,
        end: it.end,
        ..Default::default()
    });
    let mut responses = match relay.client().forward_port(relay.requests(first, rest)).await {
        Ok(responses) => responses.into_inner(),
        Err(status) => {
            let error = relay.error(status);
            // The node may come back at another address.
            if error.is_unavailable() {
                service.port_holds.forget(&session.key.id);
            }
            return Err(error);
        }
    };
    Ok(relay::pump(
        relay.ended(),
        try_stream! {
            let _hold = hold;
            while let Some(next) = responses.message().await.map_err(|status| relay.error(status))? {
                yield ForwardPortResponse { data: next.data, end: next.end };
            }
        },
    ))
}

pub async fn list_ports(
    service: &Service,
    caller: Caller,
    request: ListPortsRequest,
) -> Result<ListPortsResponse> {
    let tenant = caller.authorize(Role::Run)?;
    let ListPortsRequest { session_id, page_size, page_token } = request;
    let session = service.find_session(&tenant, &session_id).await?;
    let Some((sandbox_id, mut client)) = running_sandbox(service, session.summary).await? else {
        return Ok(ListPortsResponse::default());
    };
    let request = sandbox::ListPortsRequest { sandbox_id, page_size, page_token };
    let listed = client.list_ports(fleet::request(&tenant, request)).await.map_err(node_error)?;
    let sandbox::ListPortsResponse { ports, next_page_token } = listed.into_inner();
    Ok(ListPortsResponse { ports, next_page_token })
}

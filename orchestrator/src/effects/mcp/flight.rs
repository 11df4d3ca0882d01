//! A request that has been sent and has no response yet. It may outlive the effect that sent it, while
//! its server waits for a person's answer.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use parking_lot::Mutex;
use rmcp::ServiceError;
use rmcp::model::{CancelledNotificationParam, ClientRequest, RequestId};
use rmcp::service::PeerRequestOptions;
use serde_json::Value;
use tokio::time::{sleep, timeout};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::link::{Link, json};
use super::prompt::Prompt;
use super::questions::Listener;
use crate::ids;

/// How long a server may hold a call open for an answer. That occupies a driver and a connection.
pub const MAX_HOLD: Duration = Duration::from_secs(60 * 60);
const CANCEL_TIMEOUT: Duration = Duration::from_secs(10);

/// Dropping it tells the server to cancel the request.
pub struct Flight {
    pub link: Arc<Link>,
    pub listener: Listener,
    /// `None` once the response has come.
    id: Option<RequestId>,
    response: BoxFuture<'static, Result<Value, ServiceError>>,
}

pub enum Progress {
    Ended(Result<Value, ServiceError>),
    Asked(Prompt),
}

impl Flight {
    pub async fn send(link: Arc<Link>, request: ClientRequest) -> Result<Self, ServiceError> {
        let listener = link.listen();
        let options = PeerRequestOptions::no_options();
        let handle = link.peer().send_request_with_option(request, options).await?;
        let id = Some(handle.id.clone());
        let response = handle.await_response().map(|result| result.map(json)).boxed();
        Ok(Self { link, listener, id, response })
    }

    /// Cancel-safe.
    pub async fn progress(&mut self) -> Progress {
        if self.id.is_none() {
            return Progress::Ended(Err(ServiceError::TransportClosed));
        }
        tokio::select! {
            biased;
            response = &mut self.response => {
                self.id = None;
                Progress::Ended(response)
            }
            prompt = self.listener.next() => Progress::Asked(prompt),
        }
    }
}

impl Drop for Flight {
    fn drop(&mut self) {
        let Some(id) = self.id.take() else { return };
        self.listener.dismiss();
        let link = self.link.clone();
        let cancellation = CancelledNotificationParam::new(Some(id), None);
        tokio::spawn(async move {
            drop(timeout(CANCEL_TIMEOUT, link.peer().notify_cancelled(cancellation)).await);
        });
    }
}

/// Locked by the effect that is waiting on it.
pub type SharedFlight = Arc<tokio::sync::Mutex<Flight>>;

/// The flights on this replica whose servers wait for an answer, by a key that is in the log.
#[derive(Default)]
pub struct HeldFlights(Arc<Mutex<HashMap<String, Held>>>);

struct Held {
    flight: SharedFlight,
    _expiry: DropGuard,
}

impl HeldFlights {
    /// The flight expires by itself, in case its session moves to another replica or is deleted.
    pub fn hold(&self, flight: SharedFlight) -> String {
        let (key, released) = (ids::generate(), CancellationToken::new());
        self.0.lock().insert(key.clone(), Held { flight, _expiry: released.clone().drop_guard() });
        let (flights, expired) = (self.0.clone(), key.clone());
        tokio::spawn(released.run_until_cancelled_owned(async move {
            sleep(MAX_HOLD).await;
            flights.lock().remove(&expired);
        }));
        key
    }

    pub fn get(&self, key: &str) -> Option<SharedFlight> {
        self.0.lock().get(key).map(|held| held.flight.clone())
    }

    pub fn release(&self, key: &str) {
        self.0.lock().remove(key);
    }
}

//! One request of a sandbox that has a broker: the question of what to do with it, and the record of
//! how it ended.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use berth_api::sandbox::v1::{Broker, Decision, ProxiedRequest, RequestOutcome};
use berth_shared::egress::BoundHost;
use berth_shared::id::ClientId;
use http::{Request, StatusCode};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::task::JoinHandle;
use tokio::time::timeout;

use super::brokers::{Brokers, Question};
use super::gate::{Destination, Gate};
use super::git;
use super::message::Problem;

/// How long a request that needs its broker waits for one.
pub const BROKER_TIMEOUT: Duration = Duration::from_secs(60);
/// How long an outcome is offered to a broker that is away.
const RECORD_TIMEOUT: Duration = Duration::from_secs(24 * 3600);
/// How many of a sandbox's requests may be open or waiting to be recorded.
pub const MAX_UNRECORDED: usize = 1_024;
/// Longer than any repository's path.
const MAX_PATH_BYTES: usize = 4_096;
const MAX_HOST_BYTES: usize = 255;
const MAX_METHOD_BYTES: usize = 32;

pub struct Inquiry {
    brokers: Arc<Brokers>,
    broker_name: String,
    /// Whether the host had secrets when the sandbox was last told.
    is_expected: bool,
    question: Question,
    unrecorded: Arc<Semaphore>,
    permit: Option<OwnedSemaphorePermit>,
}

impl Inquiry {
    pub fn new<B>(
        gate: &Gate,
        broker: Broker,
        unrecorded: Arc<Semaphore>,
        to: &Destination,
        tls: bool,
        request: &Request<B>,
    ) -> Self {
        let is_destination =
            |host: &String| host.parse::<BoundHost>().is_ok_and(|it| it.matches(&to.host, to.port));
        let request = ProxiedRequest {
            request_id: ClientId::generate().into(),
            time: Some(SystemTime::now().into()),
            tls,
            host: shorten(&to.host, MAX_HOST_BYTES),
            port: to.port.into(),
            method: shorten(request.method().as_str(), MAX_METHOD_BYTES),
            path: shorten(request.uri().path(), MAX_PATH_BYTES),
            push: git::is_push(request),
        };
        Self {
            brokers: gate.egress.brokers.clone(),
            is_expected: broker.hosts.iter().any(is_destination),
            broker_name: broker.name,
            question: Question {
                tenant: gate.sandbox.tenant.clone(),
                subject: broker.subject,
                request: Some(request),
                ..Default::default()
            },
            unrecorded,
            permit: None,
        }
    }

    /// A request to a host that is not known to have secrets goes on without a broker that is away,
    /// unless `must_wait`.
    pub async fn decide(&mut self, must_wait: bool) -> Result<Decision, Problem> {
        if !must_wait && !self.is_expected {
            self.permit = self.unrecorded.clone().try_acquire_owned().ok();
            if self.permit.is_none() {
                return Ok(Decision::default());
            }
            let asked = self.brokers.ask_once(&self.broker_name, &self.question);
            return Ok(asked.await.unwrap_or_default());
        }
        let ask = async {
            self.permit = self.unrecorded.clone().acquire_owned().await.ok();
            self.brokers.ask(&self.broker_name, &self.question).await
        };
        timeout(BROKER_TIMEOUT, ask).await.map_err(|_| {
            let problem = "this host has secrets, and the server that keeps them does not answer";
            Problem::new(StatusCode::SERVICE_UNAVAILABLE, problem)
        })
    }

    /// Has the broker store the outcome, in a task that outlives the sandbox.
    pub fn record(self, outcome: RequestOutcome) -> JoinHandle<()> {
        let Self { brokers, broker_name, question, permit, .. } = self;
        let question = Question { outcome: Some(outcome), ..question };
        tokio::spawn(async move {
            // Without a permit the request was sent no secret, and the queue is full.
            if let Some(_permit) = permit {
                drop(timeout(RECORD_TIMEOUT, brokers.ask(&broker_name, &question)).await);
            }
        })
    }

    pub fn record_refusal(self, problem: &Problem) {
        self.record(RequestOutcome { refusal: problem.text.clone(), ..Default::default() });
    }
}

fn shorten(text: &str, max_bytes: usize) -> String {
    if text.len() <= max_bytes {
        return text.into();
    }
    // The mark keeps a cut path from passing for another that is allowed.
    format!("{}…", &text[..text.floor_char_boundary(max_bytes)])
}

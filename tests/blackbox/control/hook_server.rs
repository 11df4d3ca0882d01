//! A `HookService` for tests, which supply its decisions.

use std::sync::Arc;

use berth_api::v1::hook_service_server::{HookService, HookServiceServer};
use berth_api::v1::*;
use parking_lot::Mutex;
use tokio::task::JoinSet;
use tonic::transport::server::{Server, TcpIncoming};
use tonic::{Request, Response, Status};

/// Decides each request. If it returns `None`, the hook never answers.
type Script = fn(&DecideRequest) -> Option<DecideResponse>;

pub struct HookServer {
    url: String,
    received: Arc<Received>,
    _task: JoinSet<Result<(), tonic::transport::Error>>,
}

struct Received {
    script: Script,
    decided: Mutex<Vec<DecideRequest>>,
    observed: Mutex<Vec<Event>>,
}

impl HookServer {
    pub fn start(script: Script) -> Self {
        let incoming = TcpIncoming::bind(([127, 0, 0, 1], 0).into()).unwrap();
        let url = format!("http://{}", incoming.local_addr().unwrap());
        let received =
            Arc::new(Received { script, decided: Mutex::default(), observed: Mutex::default() });
        let mut task = JoinSet::new();
        task.spawn(
            Server::builder()
                .serve_with_incoming(HookServiceServer::from_arc(received.clone()), incoming),
        );
        Self { url, received, _task: task }
    }

    pub fn at(&self, points: &[HookPoint]) -> Hook {
        Hook {
            name: "test".into(),
            url: self.url.clone(),
            points: points.iter().map(|point| *point as i32).collect(),
            ..Default::default()
        }
    }

    pub fn decided(&self) -> Vec<DecideRequest> {
        self.received.decided.lock().clone()
    }

    pub fn observed(&self) -> Vec<Event> {
        self.received.observed.lock().clone()
    }
}

#[tonic::async_trait]
impl HookService for Received {
    async fn decide(
        &self,
        request: Request<DecideRequest>,
    ) -> Result<Response<DecideResponse>, Status> {
        self.decided.lock().push(request.get_ref().clone());
        match (self.script)(request.get_ref()) {
            Some(response) => Ok(Response::new(response)),
            None => std::future::pending().await,
        }
    }

    /// Always fails, with an error that quotes the caller's token. The failure must not affect the
    /// turn.
    async fn observe(
        &self,
        request: Request<ObserveRequest>,
    ) -> Result<Response<ObserveResponse>, Status> {
        self.observed.lock().extend(request.get_ref().event.clone());
        Err(Status::internal(format!(
            "out of ink for {:?}",
            request.metadata().get("authorization")
        )))
    }
}

//! Calls users' hook services. Each call has a timeout and is made once; a failure is returned to
//! the machine, which decides what it means.

use std::time::Duration;

use berth_api::v1::hook_service_client::HookServiceClient;
use berth_api::v1::{
    DecideRequest, DecideResponse, Hook, HookAnswered, HookCaller, ObserveRequest,
};
use berth_machine::EffectResult;
use berth_machine::features::hooks::{Work, WorkResult};
use berth_shared::client::{Channel, Connector, Credentials};
use berth_shared::egress::AddressGuard;
use hashlink::LruCache;
use parking_lot::Mutex;
use tonic::{Request, Response, Status};

use super::{AddressPolicy, Job};
use crate::secrets::MissingSecret;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_ANSWER_BYTES: usize = 1 << 20;
const MAX_CONNECTIONS: usize = 256;

type Client = HookServiceClient<Channel>;

pub struct Hooks {
    addresses: AddressPolicy,
    /// Shared by every session. The key is the URL and whether the connection is guarded, so an
    /// unguarded connection is not reused once the guard applies.
    connections: Mutex<LruCache<(String, bool), Channel>>,
}

#[derive(Debug, thiserror::Error)]
enum HookError {
    #[error("{0:#}")]
    Connect(anyhow::Error),
    #[error(transparent)]
    MissingToken(#[from] MissingSecret),
    #[error("its token does not fit in a header")]
    InvalidToken,
    #[error("{:?}: {}", .0.code(), .0.message())]
    Failed(Status),
    #[error("it took over {0:?}")]
    Timeout(Duration),
}

impl Hooks {
    pub fn new(addresses: &AddressPolicy) -> Self {
        let connections = Mutex::new(LruCache::new(MAX_CONNECTIONS));
        Self { addresses: addresses.clone(), connections }
    }

    pub async fn perform(&self, job: &Job, work: Work) -> EffectResult {
        let answer = match work {
            Work::Decide { hook, request } => self.decide(job, hook, *request).await,
            Work::Observe { hook, request } => self.observe(job, hook, *request).await,
        };
        WorkResult(answer).into()
    }

    async fn decide(&self, job: &Job, hook: Hook, mut request: DecideRequest) -> HookAnswered {
        set_tenant(job, &mut request.caller);
        let rpc = |mut client: Client, request| async move { client.decide(request).await };
        match self.call(job, &hook, request, rpc).await {
            Ok(DecideResponse { decision, reason, replacement }) => {
                HookAnswered { decision, reason, replacement, ..Default::default() }
            }
            Err(error) => failure(job, &error),
        }
    }

    async fn observe(&self, job: &Job, hook: Hook, mut request: ObserveRequest) -> HookAnswered {
        set_tenant(job, &mut request.caller);
        let rpc = |mut client: Client, request| async move { client.observe(request).await };
        match self.call(job, &hook, request, rpc).await {
            Ok(_) => HookAnswered::default(),
            Err(error) => failure(job, &error),
        }
    }

    #[tracing::instrument(name = "call_hook", skip_all, fields(hook = hook.name))]
    async fn call<M, T, F>(
        &self,
        job: &Job,
        hook: &Hook,
        message: M,
        rpc: impl FnOnce(Client, Request<M>) -> F,
    ) -> Result<T, HookError>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        let guard = self.addresses.active_guard().await;
        let client = self.client(&hook.url, guard).map_err(HookError::Connect)?;
        let mut request = Request::new(message);
        if !hook.token_secret.is_empty() {
            let token = format!("Bearer {}", job.secrets.value(&hook.token_secret)?.trim());
            let token = token.parse().map_err(|_| HookError::InvalidToken)?;
            request.metadata_mut().insert("authorization", token);
        }
        let limit = hook
            .timeout
            .and_then(|limit| Duration::try_from(limit).ok())
            .filter(|limit| !limit.is_zero())
            .unwrap_or(DEFAULT_TIMEOUT);
        match tokio::time::timeout(limit, rpc(client, request)).await {
            Ok(Ok(response)) => Ok(response.into_inner()),
            Ok(Err(status)) => Err(HookError::Failed(status)),
            Err(_) => Err(HookError::Timeout(limit)),
        }
    }

    fn client(&self, url: &str, guard: Option<&AddressGuard>) -> anyhow::Result<Client> {
        let key = (url.to_owned(), guard.is_some());
        let connect = || {
            let connector = Connector::new(&Credentials::default())?;
            match guard {
                Some(guard) => connector.guarded_channel(url, guard.clone()),
                None => connector.channel(url),
            }
        };
        let known = self.connections.lock().get(&key).cloned();
        let channel = known.map_or_else(connect, Ok)?;
        self.connections.lock().insert(key, channel.clone());
        Ok(Client::new(channel).max_decoding_message_size(MAX_ANSWER_BYTES))
    }
}

fn set_tenant(job: &Job, caller: &mut Option<HookCaller>) {
    caller.get_or_insert_default().tenant = job.session.tenant.to_string();
}

fn failure(job: &Job, error: &HookError) -> HookAnswered {
    let mut error = error.to_string();
    // A hook may quote its token, and nothing else masks the server's log.
    job.secrets.mask.text(&mut error);
    tracing::warn!(error, "a hook gave no answer");
    HookAnswered { error, ..Default::default() }
}

//! Calls to users' hook services.

use std::time::Duration;

use berth_api::v1::hook_service_client::HookServiceClient;
use berth_api::v1::{
    DecideRequest, DecideResponse, Hook, HookAnswered, HookCaller, ObserveRequest,
};
use berth_machine::Outcome;
use berth_shared::client::{Channel, Connector, Credentials};
use berth_shared::egress::AddressGuard;
use hashlink::LruCache;
use parking_lot::Mutex;
use tonic::{Request, Response, Status};

use super::Job;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_ANSWER_BYTES: usize = 1 << 20;
const MAX_CONNECTIONS: usize = 256;

/// One connection for each address, shared by every session. One that was made with no guard is not
/// used once there is a guard.
pub struct Connections(Mutex<LruCache<(String, bool), Channel>>);

impl Default for Connections {
    fn default() -> Self {
        Self(Mutex::new(LruCache::new(MAX_CONNECTIONS)))
    }
}

impl Connections {
    fn client(
        &self,
        url: &str,
        guard: Option<&AddressGuard>,
    ) -> anyhow::Result<HookServiceClient<Channel>> {
        let key = (url.to_owned(), guard.is_some());
        let connect = || {
            let connector = Connector::new(&Credentials::default())?;
            match guard {
                Some(guard) => connector.guarded_channel(url, guard.clone()),
                None => connector.channel(url),
            }
        };
        let known = self.0.lock().get(&key).cloned();
        let channel = known.map_or_else(connect, Ok)?;
        self.0.lock().insert(key, channel.clone());
        Ok(HookServiceClient::new(channel).max_decoding_message_size(MAX_ANSWER_BYTES))
    }
}

pub async fn decide(job: Job, hook: Hook, mut request: Box<DecideRequest>) -> Outcome {
    sign(&job, &mut request.caller);
    let answer =
        call(
            &job,
            &hook,
            *request,
            |mut client, request| async move { client.decide(request).await },
        )
        .await;
    Outcome::HookAnswered(answer.map_or_else(
        |error| failure(&job, error),
        |DecideResponse { decision, reason, replacement }| HookAnswered {
            decision,
            reason,
            replacement,
            ..Default::default()
        },
    ))
}

pub async fn observe(job: Job, hook: Hook, mut request: Box<ObserveRequest>) -> Outcome {
    sign(&job, &mut request.caller);
    let answer =
        call(
            &job,
            &hook,
            *request,
            |mut client, request| async move { client.observe(request).await },
        )
        .await;
    Outcome::HookAnswered(
        answer.map_or_else(|error| failure(&job, error), |_| HookAnswered::default()),
    )
}

#[tracing::instrument(name = "call_hook", skip_all, fields(hook = hook.name))]
async fn call<M, T, F>(
    job: &Job,
    hook: &Hook,
    message: M,
    rpc: impl FnOnce(HookServiceClient<Channel>, Request<M>) -> F,
) -> Result<T, String>
where
    F: Future<Output = Result<Response<T>, Status>>,
{
    let guard = job.runtime.address_guard().await;
    let client =
        job.runtime.hooks.client(&hook.url, guard).map_err(|error| format!("{error:#}"))?;
    let mut request = Request::new(message);
    if !hook.token_secret.is_empty() {
        let token = format!("Bearer {}", job.secret(&hook.token_secret).await?.trim());
        request.metadata_mut().insert(
            "authorization",
            token.parse().map_err(|_| "its token does not fit in a header")?,
        );
    }
    let limit = hook
        .timeout
        .and_then(|limit| Duration::try_from(limit).ok())
        .filter(|limit| !limit.is_zero())
        .unwrap_or(DEFAULT_TIMEOUT);
    match tokio::time::timeout(limit, rpc(client, request)).await {
        Ok(Ok(response)) => Ok(response.into_inner()),
        Ok(Err(status)) => Err(format!("{:?}: {}", status.code(), status.message())),
        Err(_) => Err(format!("it took over {limit:?}")),
    }
}

fn sign(job: &Job, caller: &mut Option<HookCaller>) {
    caller.get_or_insert_default().tenant = job.session.tenant.to_string();
}

fn failure(job: &Job, mut error: String) -> HookAnswered {
    // A hook may quote its token, and the server's log is not masked.
    job.secrets().mask.text(&mut error);
    tracing::warn!(error, "a hook gave no answer");
    HookAnswered { error, ..Default::default() }
}

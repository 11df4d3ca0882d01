//! Makes one attempt at a model call, once its rate limit allows, and streams the reply to watchers
//! as it arrives. Retrying is the machine's decision.

mod addresses;
mod blobs;
mod pace;
mod queues;

use std::sync::Arc;
use std::time::{Duration, Instant};

use berth_api::v1::content_block::Block;
use berth_api::v1::{ModelCallFailed, ModelCallFinished, ModelFailure, ModelStop, Usage};
use berth_machine::{EffectResult, Prompt, block};
use berth_provider::{Delta, Providers, Request};
use berth_shared::duration;
use tracing::{Span, field};

use self::addresses::Addresses;
use self::queues::{Permit, Queues, RateLimit, StillQueued};
use super::Job;
use super::live::Live;
use crate::clock;
use crate::store::{Blobs, Bus};

/// A call that is queued for this long ends its attempt, so that the log says why it waits.
const FIRST_QUEUE_REPORT: Duration = Duration::from_secs(1);
/// It does so again this often, so that the machine can fall back or give up.
const LATER_QUEUE_REPORTS: Duration = Duration::from_secs(10);

pub struct Model {
    providers: Arc<Providers>,
    blobs: Blobs,
    bus: Arc<Bus>,
    queues: Queues,
    addresses: Addresses,
}

impl Model {
    pub fn new(providers: Arc<Providers>, blobs: &Blobs, bus: &Arc<Bus>) -> Self {
        let (queues, addresses) = Default::default();
        Self { providers, blobs: blobs.clone(), bus: bus.clone(), queues, addresses }
    }

    pub async fn call(&self, job: &Job, prompt: Prompt) -> EffectResult {
        let model = prompt.settings.name.clone();
        let limit = match job.secrets.provider_key(&model) {
            Ok(tenant_key) => RateLimit { model, tenant_key },
            Err(error) => return failed(ModelFailure::Permanent, error.to_string()),
        };
        let wait = match prompt.waiting_since {
            Some(since) => self.queues.wait(&limit, since, LATER_QUEUE_REPORTS),
            None => self.queues.wait(&limit, clock::now(), FIRST_QUEUE_REPORT),
        };
        match job.cancel.run_until_cancelled(wait).await {
            Some(Ok(permit)) => self.observed_call(job, prompt, permit).await,
            Some(Err(still)) => queued(&limit.model, still),
            None => interrupted(String::new()),
        }
    }

    #[tracing::instrument(name = "chat", skip_all, fields(
    otel.name = format!("chat {}", prompt.settings.name.split_once('/').unwrap_or_default().1),
    otel.kind = "client", otel.status_code = field::Empty, error.type = field::Empty,
    gen_ai.operation.name = "chat", gen_ai.conversation.id = &*job.session.name,
    gen_ai.provider.name = field::Empty, gen_ai.request.model = field::Empty,
    gen_ai.usage.input_tokens = field::Empty, gen_ai.usage.output_tokens = field::Empty,
))]
    async fn observed_call(&self, job: &Job, prompt: Prompt, permit: Permit<'_>) -> EffectResult {
        let name = prompt.settings.name.clone();
        let (provider, model) = name.split_once('/').unwrap_or_default();
        Span::current()
            .record("gen_ai.provider.name", provider)
            .record("gen_ai.request.model", model);

        let start = Instant::now();
        let result = self.stream_reply(job, prompt, permit).await;
        let (label, usage) = match &result {
            EffectResult::Replied(reply) => ("ok", reply.usage),
            EffectResult::ModelFailed(failed) => {
                let mut error = failed.error.clone();
                job.secrets.mask.text(&mut error);
                tracing::warn!(error, "a model call failed");
                Span::current()
                    .record("otel.status_code", "error")
                    .record("error.type", failed.failure().as_str_name());
                ("error", failed.usage)
            }
            _ => return result,
        };
        // Labelled by provider: clients choose model names, which would create unbounded series.
        let provider_label = provider.to_owned();
        metrics::histogram!("berth_model_call_seconds", "provider" => provider_label, "result" => label)
        .record(start.elapsed());
        count_tokens(provider, usage.unwrap_or_default());
        result
    }

    async fn stream_reply(&self, job: &Job, prompt: Prompt, permit: Permit<'_>) -> EffectResult {
        let tenant_key = permit.limit().tenant_key.clone();
        let images = match blobs::load(&self.blobs, &job.session.id, &prompt).await {
            Ok(images) => images,
            Err(error) => return failed(ModelFailure::Transient, error.to_string()),
        };
        let Prompt { settings, context, context_sequence, messages, is_live, .. } = prompt;
        let address_id = self.providers.origin(&settings.name).map_or(0, |it| addresses::id(&it));
        let request = Request {
            settings,
            context,
            context_sequence,
            messages,
            images,
            cache_key: job.session.id.to_string(),
            tenant_key,
        };

        let live = is_live.then(|| Live::new(&self.bus, job, job.id));
        let mut text = String::new();
        let call = self.providers.call(&request, |delta| match delta {
            Delta::Text(more) => {
                live.iter().for_each(|live| live.text(more));
                text.push_str(more);
            }
            Delta::Reasoning(more) => live.iter().for_each(|live| live.reasoning(more)),
            Delta::Commentary(more) => live.iter().for_each(|live| live.text(more)),
            Delta::Retraction => text.clear(),
        });
        let Some(mut result) = job.cancel.run_until_cancelled(permit.call(call)).await else {
            return interrupted(text);
        };
        self.addresses.review(address_id, &mut result);
        match result {
            Ok(reply) => EffectResult::Replied(ModelCallFinished {
                content: reply.content,
                stop: reply.stop.into(),
                usage: Some(reply.usage),
                address_id,
                ..Default::default()
            }),
            Err(failure) => EffectResult::ModelFailed(ModelCallFailed {
                failure: failure.kind.into(),
                error: failure.message,
                retry_after: failure.retry_after.map(duration::to_proto),
                usage: Some(failure.usage),
                rejection: failure.rejection.map(|rejection| *rejection),
                // The log takes an id on any other kind of failure for an answer.
                address_id: if failure.is_unsent && failure.kind != ModelFailure::Unreachable {
                    0
                } else {
                    address_id
                },
                ..Default::default()
            }),
        }
    }
}

fn failed(kind: ModelFailure, error: String) -> EffectResult {
    EffectResult::ModelFailed(ModelCallFailed { failure: kind.into(), error, ..Default::default() })
}

fn interrupted(text: String) -> EffectResult {
    EffectResult::Replied(ModelCallFinished {
        content: (!text.is_empty()).then(|| block(Block::Text(text))).into_iter().collect(),
        stop: ModelStop::Interrupted.into(),
        ..Default::default()
    })
}

fn queued(model: &str, still: StillQueued) -> EffectResult {
    let StillQueued { ahead, pause, estimate, last_reply_time } = still;
    let seconds = estimate.as_secs() + 1;
    EffectResult::ModelFailed(ModelCallFailed {
        failure: ModelFailure::Queued.into(),
        error: format!(
            "{model}: the provider's rate limit is reached, so calls take turns. This one is number \
             {} in the queue, about {seconds} s from the front.",
            ahead + 1
        ),
        retry_after: Some(duration::to_proto(pause)),
        last_reply_time: last_reply_time.map(Into::into),
        ..Default::default()
    })
}

fn count_tokens(provider: &str, usage: Usage) {
    Span::current()
        .record("gen_ai.usage.input_tokens", usage.prompt_tokens())
        .record("gen_ai.usage.output_tokens", usage.output_tokens);
    for (kind, tokens) in [
        ("input", usage.input_tokens),
        ("output", usage.output_tokens),
        ("cache_read", usage.cache_read_tokens),
        ("cache_write", usage.cache_write_tokens),
    ] {
        metrics::counter!("berth_model_tokens_total", "provider" => provider.to_owned(), "kind" => kind).increment(tokens.try_into().unwrap_or(0));
    }
}

//! Makes one attempt at a model call, and streams the reply to watchers as it arrives. Retrying is
//! the machine's decision.

mod blobs;

use std::sync::Arc;
use std::time::Instant;

use berth_api::v1::content_block::Block;
use berth_api::v1::{ModelCallFailed, ModelCallFinished, ModelFailure, ModelStop, Usage};
use berth_machine::{EffectResult, Prompt, block};
use berth_provider::{Delta, Providers, Request};
use berth_shared::duration;
use tracing::{Span, field};

use super::Job;
use super::live::Live;
use crate::store::{Blobs, Bus};

pub struct Model {
    providers: Arc<Providers>,
    blobs: Blobs,
    bus: Arc<Bus>,
}

impl Model {
    pub fn new(providers: Arc<Providers>, blobs: &Blobs, bus: &Arc<Bus>) -> Self {
        Self { providers, blobs: blobs.clone(), bus: bus.clone() }
    }

    #[tracing::instrument(name = "chat", skip_all, fields(
    otel.name = format!("chat {}", prompt.settings.name.split_once('/').unwrap_or_default().1),
    otel.kind = "client", otel.status_code = field::Empty, error.type = field::Empty,
    gen_ai.operation.name = "chat", gen_ai.conversation.id = &*job.session.name,
    gen_ai.provider.name = field::Empty, gen_ai.request.model = field::Empty,
    gen_ai.usage.input_tokens = field::Empty, gen_ai.usage.output_tokens = field::Empty,
))]
    pub async fn call(&self, job: &Job, prompt: Prompt) -> EffectResult {
        let name = prompt.settings.name.clone();
        let (provider, model) = name.split_once('/').unwrap_or_default();
        Span::current()
            .record("gen_ai.provider.name", provider)
            .record("gen_ai.request.model", model);

        let start = Instant::now();
        let result = self.stream_reply(job, prompt).await;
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

    async fn stream_reply(&self, job: &Job, prompt: Prompt) -> EffectResult {
        let images = match blobs::load(&self.blobs, &job.session.id, &prompt).await {
            Ok(images) => images,
            Err(error) => {
                return EffectResult::ModelFailed(ModelCallFailed {
                    failure: ModelFailure::Transient.into(),
                    error: error.to_string(),
                    ..Default::default()
                });
            }
        };
        let Prompt { settings, context, context_sequence, messages, is_live } = prompt;
        let request = Request {
            settings,
            context,
            context_sequence,
            messages,
            images,
            cache_key: job.session.id.to_string(),
        };

        let live = is_live.then(|| Live::new(&self.bus, job, job.id));
        let mut text = String::new();
        let call = self.providers.call(&request, |delta| match delta {
            Delta::Text(more) => {
                live.iter().for_each(|live| live.text(more));
                text.push_str(more);
            }
            Delta::Reasoning(more) => live.iter().for_each(|live| live.reasoning(more)),
        });
        match job.cancel.run_until_cancelled(call).await {
            Some(Ok(reply)) => EffectResult::Replied(ModelCallFinished {
                content: reply.content,
                stop: reply.stop.into(),
                usage: Some(reply.usage),
                ..Default::default()
            }),
            Some(Err(failure)) => EffectResult::ModelFailed(ModelCallFailed {
                failure: failure.kind.into(),
                error: failure.message,
                retry_after: failure.retry_after.map(duration::to_proto),
                usage: Some(failure.usage),
                ..Default::default()
            }),
            None => EffectResult::Replied(ModelCallFinished {
                content: (!text.is_empty()).then(|| block(Block::Text(text))).into_iter().collect(),
                stop: ModelStop::Interrupted.into(),
                ..Default::default()
            }),
        }
    }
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

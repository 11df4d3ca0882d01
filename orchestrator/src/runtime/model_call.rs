//! One attempt at a model call, streamed to watchers as it arrives.

use std::time::Instant;

use berth_api::v1::content_block::Block;
use berth_api::v1::{ModelCallFailed, ModelCallFinished, ModelFailure, ModelStop, Usage};
use berth_machine::{Outcome, Prompt, block};
use berth_provider::{Delta, Request};
use berth_shared::duration;
use tracing::{Span, field};

use super::{Job, blobs};

#[tracing::instrument(name = "chat", skip_all, fields(
    otel.name = format!("chat {}", prompt.settings.name.split_once('/').unwrap_or_default().1),
    otel.kind = "client", otel.status_code = field::Empty, error.type = field::Empty,
    gen_ai.operation.name = "chat", gen_ai.conversation.id = &*job.session.name,
    gen_ai.provider.name = field::Empty, gen_ai.request.model = field::Empty,
    gen_ai.usage.input_tokens = field::Empty, gen_ai.usage.output_tokens = field::Empty,
))]
pub async fn run(job: Job, prompt: Prompt) -> Outcome {
    let name = prompt.settings.name.clone();
    let (provider, model) = name.split_once('/').unwrap_or_default();
    Span::current().record("gen_ai.provider.name", provider).record("gen_ai.request.model", model);

    let start = Instant::now();
    let outcome = call(&job, prompt).await;
    let (result, usage) = match &outcome {
        Outcome::Replied(reply) => ("ok", reply.usage),
        Outcome::ModelFailed(failed) => {
            let mut error = failed.error.clone();
            job.secrets().mask.text(&mut error);
            tracing::warn!(error, "a model call failed");
            Span::current()
                .record("otel.status_code", "error")
                .record("error.type", failed.failure().as_str_name());
            ("error", failed.usage)
        }
        _ => return outcome,
    };
    // By provider, not model: clients choose models' names, and could mint series without end.
    metrics::histogram!("berth_model_call_seconds", "provider" => provider.to_owned(), "result" => result).record(start.elapsed());
    count_tokens(provider, usage.unwrap_or_default());
    outcome
}

async fn call(job: &Job, prompt: Prompt) -> Outcome {
    let images = match blobs::load(job, &prompt).await {
        Ok(images) => images,
        Err(error) => {
            return Outcome::ModelFailed(ModelCallFailed {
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

    let (live, mut text) = (is_live.then(|| job.live(job.id.0)), String::new());
    let call = job.runtime.providers.call(&request, |delta| match delta {
        Delta::Text(more) => {
            live.iter().for_each(|live| live.text(more));
            text.push_str(more);
        }
        Delta::Reasoning(more) => live.iter().for_each(|live| live.reasoning(more)),
    });
    match job.cancel.run_until_cancelled(call).await {
        Some(Ok(reply)) => Outcome::Replied(ModelCallFinished {
            content: reply.content,
            stop: reply.stop.into(),
            usage: Some(reply.usage),
            ..Default::default()
        }),
        Some(Err(failure)) => Outcome::ModelFailed(ModelCallFailed {
            failure: failure.kind.into(),
            error: failure.message,
            retry_after: failure.retry_after.map(duration::to_proto),
            usage: Some(failure.usage),
            ..Default::default()
        }),
        None => Outcome::Replied(ModelCallFinished {
            content: (!text.is_empty()).then(|| block(Block::Text(text))).into_iter().collect(),
            stop: ModelStop::Interrupted.into(),
            ..Default::default()
        }),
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

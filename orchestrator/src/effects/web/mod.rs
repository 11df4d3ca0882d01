//! The `web_fetch` and `web_search` tools. They run in the orchestrator, under the network policy
//! of the session's environment and the operator's address guard.

mod client;
mod error;
mod html;
mod page;
mod search;

use std::time::{Duration, Instant};

use berth_api::v1::Environment;
use berth_machine::features::web::WebCall;
use berth_machine::{CallEnd, EffectResult, ToolOutput};
use tokio::time::timeout;

use self::client::Fetcher;
pub use self::client::Resolver;
use self::error::{Failure, WebError};
use super::{AddressPolicy, Images, Job, tool_calls};

pub struct Web {
    fetcher: Fetcher,
    images: Images,
}

impl Web {
    pub fn new(addresses: &AddressPolicy, images: &Images) -> Self {
        let fetcher = Fetcher::new(addresses.guard().clone(), addresses.mirrors().to_vec());
        Self { fetcher, images: images.clone() }
    }

    #[tracing::instrument(name = "execute_tool", skip_all, fields(
        otel.name = format!("execute_tool {}", name(&call)),
        otel.status_code = tracing::field::Empty,
        gen_ai.operation.name = "execute_tool",
        gen_ai.tool.name = name(&call),
        gen_ai.tool.call.id = call_id,
    ))]
    pub async fn run(
        &self,
        job: &Job,
        call_id: String,
        call: WebCall,
        limit: Duration,
        environment: Environment,
    ) -> EffectResult {
        let start = Instant::now();
        let network = environment.network.unwrap_or_default();
        let work = async {
            match &call {
                WebCall::Fetch { url } => page::fetch(self, &job.session, &network, url).await,
                WebCall::Search { query } => {
                    search::run(&self.fetcher, &network, &environment.search_url, query).await
                }
            }
        };
        let describe = |error| format!("{} failed: {error}.", name(&call));
        let failed = |failure| match failure {
            Failure::Unsent(error) => CallEnd::not_run(describe(error)),
            Failure::Unanswered(error) => CallEnd::Unanswered(describe(error)),
            Failure::Answered(error) => CallEnd::Ran(ToolOutput::error(describe(error))),
        };
        let end = match job.cancel.run_until_cancelled(timeout(limit, work)).await {
            Some(Ok(result)) => result.map_or_else(failed, CallEnd::Ran),
            Some(Err(_)) => failed(Failure::Unanswered(WebError::Timeout(limit))),
            None => CallEnd::Undelivered,
        };
        tool_calls::record_metrics(name(&call), start, &end);
        EffectResult::ToolEnded { end, fault: None }
    }
}

fn name(call: &WebCall) -> &'static str {
    match call {
        WebCall::Fetch { .. } => "web_fetch",
        WebCall::Search { .. } => "web_search",
    }
}

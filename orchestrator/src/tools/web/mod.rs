//! `web_fetch` and `web_search`. They run in the orchestrator, under the network policy of the
//! session's environment.

mod client;
mod html;
mod page;
mod search;

use std::time::{Duration, Instant};

use berth_api::v1::Environment;
use berth_machine::tools::WebCall;
use berth_machine::{CallEnd, Outcome, ToolOutput};
use tokio::time::timeout;

pub use self::client::{Resolver, Web};
use crate::runtime::Job;

/// Why a call gave no result, by how far it got.
enum Failure {
    Unsent(String),
    Unanswered(String),
    /// There was an answer, and it was of no use.
    Answered(String),
}

impl From<String> for Failure {
    fn from(problem: String) -> Self {
        Self::Answered(problem)
    }
}

#[tracing::instrument(name = "execute_tool", skip_all, fields(
    otel.name = format!("execute_tool {}", name(&call)), otel.status_code = tracing::field::Empty,
    gen_ai.operation.name = "execute_tool", gen_ai.tool.name = name(&call), gen_ai.tool.call.id = call_id,
))]
pub async fn run(
    job: Job,
    call_id: String,
    call: WebCall,
    limit: Duration,
    environment: Environment,
) -> Outcome {
    let start = Instant::now();
    let network = environment.network.unwrap_or_default();
    let work = async {
        match &call {
            WebCall::Fetch { url } => page::fetch(&job, &network, url).await,
            WebCall::Search { query } => {
                search::run(&job.runtime.web, &network, &environment.search_url, query).await
            }
        }
    };
    let worded = |problem| format!("{} failed: {problem}.", name(&call));
    let failed = |failure| match failure {
        Failure::Unsent(problem) => CallEnd::not_run(worded(problem)),
        Failure::Unanswered(problem) => CallEnd::Unanswered(worded(problem)),
        Failure::Answered(problem) => CallEnd::Ran(ToolOutput::error(worded(problem))),
    };
    let end = match job.cancel.run_until_cancelled(timeout(limit, work)).await {
        Some(Ok(result)) => result.map_or_else(failed, CallEnd::Ran),
        Some(Err(_)) => failed(Failure::Unanswered(format!(
            "it took over {}",
            humantime::format_duration(limit)
        ))),
        None => CallEnd::Undelivered,
    };
    super::measure(name(&call), start, &end);
    Outcome::ToolEnded { end, fault: None }
}

fn name(call: &WebCall) -> &'static str {
    match call {
        WebCall::Fetch { .. } => "web_fetch",
        WebCall::Search { .. } => "web_search",
    }
}

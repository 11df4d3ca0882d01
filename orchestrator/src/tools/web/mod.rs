//! `web_fetch` and `web_search`.

use std::time::Duration;

use berth_api::v1::Environment;
use berth_machine::tools::WebCall;
use berth_machine::{CallEnd, Outcome, ToolOutput};

use crate::runtime::Job;

pub async fn run(_: Job, _call_id: String, _: WebCall, _: Duration, _: Environment) -> Outcome {
    Outcome::ToolEnded {
        end: CallEnd::Ran(ToolOutput::error("The web is not available.")),
        fault: None,
    }
}

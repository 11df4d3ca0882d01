//! The smallest task that uses every component: the model computes its answer in a sandbox. The
//! deployment and operating tests run it.

use std::{
    net::{IpAddr, Ipv4Addr},
    process::Command,
};

use berth_api::v1::{
    RunTaskRequest, RunTaskResponse, session_service_client::SessionServiceClient,
};
use berth_shared::client::Channel;
use berth_tests::model::{Model, Protocol, Reply};

const TASK: &str = "Multiply the private figures.";
const CODE: &str = "1234 * 5678";
const ANSWER: &str = "7006652";

/// Text that must not appear in any log, metric or trace.
pub const CONFIDENTIAL: [&str; 4] = [TASK, CODE, "It is ", Model::KEY];

pub struct OneTask {
    model: Model,
}

impl OneTask {
    pub async fn new() -> Self {
        Self::served_at(Ipv4Addr::LOCALHOST.into()).await
    }

    pub async fn served_at(address: IpAddr) -> Self {
        let model = Model::start_at((address, 0).into(), |request| match request.last_result() {
            None => Reply::python(CODE),
            Some(result) => Reply::text(format!("It is {result}")),
        });
        Self { model: model.await }
    }

    /// The environment variables that point an orchestrator at the model.
    pub fn variables(&self) -> Vec<(String, String)> {
        let model = ("BERTH_MODEL".to_owned(), Protocol::Anthropic.model().to_string());
        let provider = self.model.env().into_iter().map(|(name, value)| (name.into(), value));
        provider.chain([model]).collect()
    }

    pub fn request(&self, session_id: &str) -> RunTaskRequest {
        RunTaskRequest { task: TASK.into(), session_id: session_id.into(), ..Default::default() }
    }

    pub fn check(&self, response: &RunTaskResponse) {
        assert!(response.success && response.output.contains(ANSWER), "{response:?}");
    }

    pub async fn run(&self, orchestrator: Channel) {
        let response = SessionServiceClient::new(orchestrator).run_task(self.request("")).await;
        self.check(response.unwrap().get_ref());
    }

    /// Runs the task with `berth run`. `client` is a command that starts `berth`.
    pub async fn run_by(&self, client: Command) {
        let output =
            tokio::process::Command::from(client).args(["run", TASK]).output().await.unwrap();
        let answered = String::from_utf8_lossy(&output.stdout).contains(ANSWER);
        assert!(output.status.success() && answered, "{output:?}");
    }
}

//! Starts both services and a scripted model together.

use berth_api::v1::{Agent, Environment, UpdateAgentRequest, UpdateEnvironmentRequest};
use berth_api::v1::{
    agent_service_client::AgentServiceClient, environment_service_client::EnvironmentServiceClient,
};
use berth_tests::model::{Message, Model, Reply, Request};
use berth_tests::{Launch, Service, WAIT_TIMEOUT};
use serde_json::json;

use super::Chat;

pub struct Stack {
    pub berth: Service,
    pub sandbox: Service,
    pub model: Model,
}

impl Stack {
    /// With a model that does what each task says: see [`obey`].
    pub async fn start() -> Self {
        Self::with(|launch| launch).await
    }

    /// Like [`Stack::start`], but changes the orchestrator's flags.
    pub async fn with(flags: impl FnOnce(Launch) -> Launch) -> Self {
        Self::of(Model::start(obey).await, Launch::sandbox(), flags).await
    }

    pub async fn replying(replies: impl IntoIterator<Item = Reply>) -> Self {
        Self::of(Model::replies(replies).await, Launch::sandbox(), |launch| launch).await
    }

    pub async fn of(model: Model, sandbox: Launch, flags: impl FnOnce(Launch) -> Launch) -> Self {
        let sandbox = sandbox.start().await;
        let berth = flags(Launch::orchestrator(&sandbox).model(&model)).start().await;
        Self { berth, sandbox, model }
    }

    pub fn chat(&self, session_id: &str) -> Chat {
        Chat::new(&self.berth, session_id)
    }

    /// Creates the agent or saves a new version of it. New sessions use the one named `default`.
    pub async fn save_agent(&self, agent: Agent) -> Agent {
        let request = UpdateAgentRequest { agent: Some(agent), allow_missing: true };
        let saved = AgentServiceClient::new(self.berth.channel()).update_agent(request).await;
        saved.unwrap().into_inner().agent.unwrap()
    }

    pub async fn save_environment(&self, environment: Environment) -> Environment {
        let request =
            UpdateEnvironmentRequest { environment: Some(environment), allow_missing: true };
        let mut client = EnvironmentServiceClient::new(self.berth.channel());
        client.update_environment(request).await.unwrap().into_inner().environment.unwrap()
    }
}

/// A model script that makes one call for each line `$ COMMAND`, `>>> CODE` or `!TOOL JSON` of the
/// task, then answers with their results. It echoes a task with no such line.
pub fn obey(request: &Request) -> Reply {
    let results: Vec<_> = request.new_results().iter().map(|result| result.text.trim()).collect();
    if !matches!(request.messages.last(), Some(Message::User(_))) {
        return Reply::text(results.join("\n"));
    }
    let (task, timeout_ms) = (request.last_user_text(), WAIT_TIMEOUT.as_millis() as u64);
    let calls = task.lines().filter_map(|line| match line.split_once(' ')? {
        ("$", command) => Some(("bash", json!({ "command": command, "timeout_ms": timeout_ms }))),
        (">>>", code) => Some(("python", json!({ "code": code, "timeout_ms": timeout_ms }))),
        (tool, arguments) => Some((tool.strip_prefix('!')?, serde_json::from_str(arguments).ok()?)),
    });
    let reply = calls.fold(None, |reply: Option<Reply>, (tool, arguments)| {
        Some(reply.unwrap_or_default().and_call(tool, arguments))
    });
    reply.unwrap_or_else(|| Reply::text(task))
}

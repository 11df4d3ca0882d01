//! Starts an orchestrator to measure, with its model and its database.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use berth_api::v1::agent_service_client::AgentServiceClient;
use berth_api::v1::session_service_client::SessionServiceClient;
use berth_api::v1::*;
use berth_shared::client::Channel;
use berth_tests::{Launch, Postgres, Service};
use tonic::Status;

use crate::Options;
use crate::model::{Model, Task};

pub struct Rig {
    pub berth: Service,
    pub model: Arc<Model>,
    pub postgres: Option<Postgres>,
}

#[derive(Clone)]
pub struct Client(pub SessionServiceClient<Channel>);

impl Rig {
    /// The default agent has one tool, `bash`, as the peers' agents do.
    pub async fn start(options: &Options, launch: Launch) -> Result<Self> {
        let model = Model::start()?;
        let postgres = if options.postgres { Some(Postgres::start_durable().await) } else { None };
        let launch = launch
            .envs(berth_tests::model::Model::env_for(model.address))
            .flag("model", "anthropic/claude-bench");
        let launch =
            postgres.iter().fold(launch, |launch, server| launch.flag("database", server.url()));
        let rig = Self { berth: launch.start().await, model, postgres };
        let bash = ToolOverride { name: "bash".into(), enabled: Some(true), ..Default::default() };
        rig.set_agent(Agent {
            toolset: Some(Toolset {
                default_enabled: Some(false),
                overrides: vec![bash],
                ..Default::default()
            }),
            limits: Some(Limits { max_steps: Some(100_000), ..Default::default() }),
            ..Default::default()
        })
        .await?;
        Ok(rig)
    }

    pub async fn set_agent(&self, agent: Agent) -> Result<()> {
        let agent = Some(Agent { agent_id: "default".into(), ..agent });
        let request = UpdateAgentRequest { agent, allow_missing: true };
        AgentServiceClient::new(self.berth.channel()).update_agent(request).await?;
        Ok(())
    }

    /// A new connection.
    pub fn client(&self) -> Client {
        Client(self.berth.sessions())
    }
}

impl Client {
    pub async fn try_run(&self, session: &str, task: Task) -> Result<RunTaskResponse, Status> {
        let (session_id, task) = (session.into(), task.text());
        let labels = [("suite".into(), "bench".into())].into();
        let request = RunTaskRequest { session_id, task, labels, ..Default::default() };
        Ok(self.0.clone().run_task(request).await?.into_inner())
    }

    pub async fn run(&self, session: &str, task: Task) -> Result<String> {
        let answer = self.try_run(session, task).await?;
        ensure!(answer.success, "{answer:?}");
        Ok(answer.output)
    }

    pub async fn delete(&self, session: &str) -> Result<()> {
        self.0.clone().delete_session(DeleteSessionRequest { session_id: session.into() }).await?;
        Ok(())
    }
}

/// `field` is `VmRSS` for the current value, or `VmHWM` for the peak.
pub fn memory(service: &Service, field: &str) -> Result<String> {
    let status = std::fs::read_to_string(format!("/proc/{}/status", service.pid()))?;
    let line = status.lines().find(|line| line.starts_with(field));
    let kib: f64 =
        line.and_then(|line| line.split_whitespace().nth(1)).context("no memory")?.parse()?;
    Ok(format!("{:.1} MiB", kib / 1024.0))
}

/// 0 until the series has a sample.
pub async fn metric(service: &Service, name: &str) -> f64 {
    let page = service.metrics().await;
    let value = page.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' '));
    value.and_then(|value| value.parse().ok()).unwrap_or_default()
}

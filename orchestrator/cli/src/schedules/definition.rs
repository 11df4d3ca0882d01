//! The arguments that define a schedule.

use anyhow::Result;
use berth_api::v1::{
    CreateSessionRequest, Cron, ModelSettings, Overlap, Schedule, SendMessageRequest, TurnOptions,
};
use berth_shared::duration;

use crate::{
    client::Client, input, network::NetworkFlags, outcome::Outcome, repositories::RepositoryFlags,
    start,
};

const MAX_TASK_MIB: u64 = 1;

#[derive(clap::Args)]
pub struct Definition {
    schedule: String,
    /// What each session is to do, or - to read it from standard input
    task: String,
    /// When, as MINUTE HOUR DAY MONTH WEEKDAY [default: only on `berth schedules run`]
    #[arg(long, value_name = "EXPRESSION")]
    cron: Option<String>,
    /// The IANA time zone of those times
    #[arg(long, value_name = "ZONE", default_value = "UTC")]
    time_zone: String,
    /// Start a session even while an earlier one is still working
    #[arg(long)]
    allow_overlap: bool,
    /// How late a due time may still start its session [default: 1h]
    #[arg(long, value_name = "TIME")]
    catch_up_window: Option<humantime::Duration>,
    /// The sessions' agent
    #[arg(long, short, value_name = "ID")]
    agent: Option<String>,
    /// The version of that agent [default: the latest at each run]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(i32).range(1..))]
    agent_version: Option<i32>,
    /// The sessions' environment
    #[arg(long, short, value_name = "ID")]
    environment: Option<String>,
    #[command(flatten)]
    network: NetworkFlags,
    /// A model to use in place of the agent's
    #[arg(long, short, value_name = "PROVIDER/MODEL", env = "BERTH_TURN_MODEL")]
    model: Option<String>,
    /// A label for each session (may be repeated)
    #[arg(long, short, value_name = "KEY=VALUE", value_parser = start::label)]
    label: Vec<(String, String)>,
    /// Which of the agent's policy profiles the sessions use
    #[arg(long, value_name = "NAME")]
    policy: Option<String>,
    /// A vault that supplies the sessions' secrets (may be repeated)
    #[arg(long, value_name = "ID")]
    vault: Vec<String>,
    /// Whom the sessions work for, which decides their memories and profile
    #[arg(long, value_name = "ID", env = "BERTH_USER_ID")]
    user: Option<String>,
    #[command(flatten)]
    repositories: RepositoryFlags,
    #[command(flatten)]
    outcome: Outcome,
}

impl Definition {
    /// The fields of a schedule that these arguments set.
    pub const FIELDS: [&str; 4] = ["template", "cron", "overlap", "catch_up_window"];

    pub async fn parse(self, client: &Client) -> Result<Schedule> {
        let message = SendMessageRequest {
            text: input::text_or_stdin(self.task, MAX_TASK_MIB)?,
            model: self.model.map(|name| ModelSettings { name, ..Default::default() }),
            options: Some(TurnOptions { outcome: self.outcome.criteria()?, ..Default::default() }),
            ..Default::default()
        };
        let template = CreateSessionRequest {
            title: self.schedule.clone(),
            network: self.network.for_new_session(client, self.environment.as_deref()).await?,
            agent_id: self.agent.unwrap_or_default(),
            agent_version: self.agent_version.unwrap_or_default(),
            environment_id: self.environment.unwrap_or_default(),
            labels: self.label.into_iter().collect(),
            policy: self.policy.unwrap_or_default(),
            vault_ids: self.vault,
            user_id: self.user.unwrap_or_default(),
            repositories: self.repositories.parse()?,
            initial_messages: vec![message],
            ..Default::default()
        };
        let overlap = if self.allow_overlap { Overlap::Allow } else { Overlap::Skip };
        Ok(Schedule {
            schedule_id: self.schedule,
            template: Some(template),
            cron: self.cron.map(|expression| Cron { expression, time_zone: self.time_zone }),
            overlap: overlap.into(),
            catch_up_window: self.catch_up_window.map(|window| duration::to_proto(*window)),
            ..Default::default()
        })
    }
}

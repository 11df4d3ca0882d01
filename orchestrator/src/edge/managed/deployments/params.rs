//! The body of a create or an update. A create is an update of nothing, with some fields required.

use berth_api::v1::{CreateSessionRequest, Cron, Schedule, UpdateScheduleRequest};
use prost_types::FieldMask;
use serde::Deserialize;

use crate::edge::managed::extract::Call;
use crate::edge::managed::values::{MetadataPatch, nullable};
use crate::edge::managed::{ApiError, Result, agents, events, resources, sessions};

/// The fields of a session's request that `resources` sets.
const RESOURCE_FIELDS: &[&str] = &[
    "template.repository",
    "template.repositories",
    "template.repository_tokens",
    "template.files",
    "template.memory_stores",
];

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Params {
    agent: Option<agents::Reference>,
    environment_id: Option<String>,
    initial_events: Option<Vec<events::Initial>>,
    name: Option<String>,
    async_tools: Option<AsyncTools>,
    #[serde(default, deserialize_with = "nullable")]
    budget: Option<Option<sessions::Budget>>,
    #[serde(default, deserialize_with = "nullable")]
    description: Option<Option<String>>,
    #[serde(default)]
    metadata: MetadataPatch,
    #[serde(default, deserialize_with = "nullable")]
    resources: Option<Option<Vec<resources::Params>>>,
    #[serde(default, deserialize_with = "nullable")]
    schedule: Option<Option<Timing>>,
    #[serde(default, deserialize_with = "nullable")]
    vault_ids: Option<Option<Vec<String>>>,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case", deny_unknown_fields)]
enum AsyncTools {
    Enabled {},
    Disabled {},
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case", deny_unknown_fields)]
enum Timing {
    Cron { expression: String, timezone: String },
}

impl Params {
    pub fn check_required(&self) -> Result<()> {
        let fields = [
            ("agent", self.agent.is_some()),
            ("environment_id", self.environment_id.is_some()),
            ("initial_events", self.initial_events.is_some()),
            ("name", self.name.is_some()),
        ];
        match fields.into_iter().find(|(_, is_set)| !is_set) {
            Some((name, _)) => Err(ApiError::invalid(name, "is required")),
            None => Ok(()),
        }
    }

    /// Its mask names only what was sent, so whatever only gRPC can set stays as it is.
    pub async fn into_update(
        self,
        call: &Call,
        schedule_id: String,
    ) -> Result<UpdateScheduleRequest> {
        if matches!(self.async_tools, Some(AsyncTools::Enabled {})) {
            return Err(ApiError::unsupported("async_tools"));
        }
        let (labels, remove_labels) = self.metadata.split();
        let mut schedule = Schedule { schedule_id, labels, ..Default::default() };
        let mut template = CreateSessionRequest { use_outputs_folder: true, ..Default::default() };
        let mut paths = Vec::new();
        if let Some(name) = self.name {
            schedule.name = non_empty("name", name)?;
            paths.push("name");
        }
        if let Some(description) = self.description {
            schedule.description = description.unwrap_or_default();
            paths.push("description");
        }
        if let Some(timing) = self.schedule {
            schedule.cron = timing.map(|Timing::Cron { expression, timezone }| Cron {
                expression,
                time_zone: timezone,
            });
            paths.push("cron");
        }
        if let Some(agent) = self.agent {
            let agent = agent.resolve(call).await?;
            if agent.replacement.is_some() {
                return Err(ApiError::unsupported("agent_with_overrides in a deployment"));
            }
            template.agent_id = agent.agent_id;
            template.agent_version = agent.version;
            paths.extend(["template.agent_id", "template.agent_version"]);
        }
        if let Some(environment_id) = self.environment_id {
            template.environment_id = non_empty("environment_id", environment_id)?;
            paths.push("template.environment_id");
        }
        if let Some(initial) = self.initial_events {
            if initial.is_empty() {
                return Err(ApiError::invalid("initial_events", "is empty; give at least one"));
            }
            template.initial_messages = events::initial_messages(call, initial).await?;
            paths.push("template.initial_messages");
        }
        if let Some(budget) = self.budget {
            template.budget = budget.map(sessions::Budget::parse).transpose()?;
            paths.push("template.budget");
        }
        if let Some(wanted) = self.resources {
            resources::add_to(call, wanted.unwrap_or_default(), &mut template).await?;
            paths.extend(RESOURCE_FIELDS);
        }
        if let Some(vault_ids) = self.vault_ids {
            template.vault_ids = vault_ids.unwrap_or_default();
            paths.push("template.vault_ids");
        }
        // With an empty mask, even an empty template would replace the saved one.
        schedule.template = (!paths.is_empty()).then_some(template);
        let update_mask = Some(FieldMask { paths: paths.into_iter().map(Into::into).collect() });
        Ok(UpdateScheduleRequest { schedule: Some(schedule), update_mask, remove_labels })
    }
}

fn non_empty(field: &str, text: String) -> Result<String> {
    if text.is_empty() { Err(ApiError::invalid(field, "is empty")) } else { Ok(text) }
}

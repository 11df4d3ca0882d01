//! The events that webhooks get, and [`notify`], which stores their deliveries.

use berth_machine::Time;
use serde_json::json;
use sqlx::AnyConnection;

use super::RETRY_FOR;
use crate::clock;
use crate::ids::{self, Tenant};
use crate::store::Result;
use crate::store::database::wakeups::wake_after_commit;

macro_rules! event_types {
    ($($variant:ident = $name:literal,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq)]
        pub enum EventType {
            $($variant,)*
        }

        impl EventType {
            pub const ALL: &[Self] = &[$(Self::$variant,)*];

            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }
        }
    };
}

// The names are those of Anthropic's Managed Agents. List only those that are sent.
event_types! {
    SessionCreated = "session.created",
    SessionRunStarted = "session.status_run_started",
    SessionIdled = "session.status_idled",
    SessionRequiresAction = "session.requires_action",
    SessionRescheduled = "session.status_rescheduled",
    SessionBudgetReached = "session.budget_reached",
    SessionUpdated = "session.updated",
    SessionTerminated = "session.status_terminated",
    SessionArchived = "session.archived",
    SessionDeleted = "session.deleted",
    SessionEvaluationEnded = "session.outcome_evaluation_ended",
    ThreadCreated = "session.thread_created",
    ThreadIdled = "session.thread_idled",
    ThreadTerminated = "session.thread_terminated",
    AgentCreated = "agent.created",
    AgentUpdated = "agent.updated",
    AgentArchived = "agent.archived",
    AgentDeleted = "agent.deleted",
    EnvironmentCreated = "environment.created",
    EnvironmentUpdated = "environment.updated",
    EnvironmentArchived = "environment.archived",
    EnvironmentDeleted = "environment.deleted",
    VaultCreated = "vault.created",
    VaultArchived = "vault.archived",
    VaultDeleted = "vault.deleted",
    MemoryStoreCreated = "memory_store.created",
    MemoryStoreArchived = "memory_store.archived",
    MemoryStoreDeleted = "memory_store.deleted",
    DeploymentCreated = "deployment.created",
    DeploymentUpdated = "deployment.updated",
    DeploymentPaused = "deployment.paused",
    DeploymentUnpaused = "deployment.unpaused",
    DeploymentArchived = "deployment.archived",
    DeploymentDeleted = "deployment.deleted",
    DeploymentRunStarted = "deployment_run.started",
    DeploymentRunSucceeded = "deployment_run.succeeded",
    DeploymentRunFailed = "deployment_run.failed",
}

impl EventType {
    /// The event about the resource with this id, which is of the kind that starts the type's name.
    pub fn of(self, id: &str) -> Notification {
        Notification { event_type: self, id: id.into(), related: None }
    }
}

/// One event. It holds only ids.
pub struct Notification {
    event_type: EventType,
    id: String,
    related: Option<(&'static str, String)>,
}

impl Notification {
    /// Adds a second id to the body, such as a thread's.
    pub fn with(self, field: &'static str, id: &str) -> Self {
        Self { related: Some((field, id.into())), ..self }
    }

    fn body(&self, tenant: &Tenant, event_id: &str, now: Time) -> String {
        let name = self.event_type.name();
        let resource = name.split('.').next().unwrap_or_default();
        let mut data = json!({ "type": name, "id": self.id });
        data[format!("{resource}_id")] = json!(self.id);
        if let Some((field, id)) = &self.related {
            data[field] = json!(id);
        }
        data["organization_id"] = json!(&**tenant);
        data["workspace_id"] = json!(&**tenant);
        let created_at = prost_types::Timestamp::from(now).to_string();
        json!({ "type": "event", "id": event_id, "created_at": created_at, "data": data })
            .to_string()
    }
}

/// Stores a delivery of each event for each webhook that subscribes to it. Call it in the
/// transaction that makes the events happen: `notify(tx, tenant, &[EventType::X.of(id)])`.
///
/// It takes no lock, and costs a tenant with no webhook one indexed read.
pub(in crate::store) async fn notify(
    tx: &mut AnyConnection,
    tenant: &Tenant,
    events: &[Notification],
) -> Result<()> {
    if events.is_empty() {
        return Ok(());
    }
    let webhooks = sqlx::query_as("SELECT id, event_types FROM webhooks WHERE tenant = $1");
    let webhooks: Vec<(String, String)> = webhooks.bind(&**tenant).fetch_all(&mut *tx).await?;
    let now = clock::now();
    for event in events {
        let (name, id) = (event.event_type.name(), format!("whe_{}", ids::generate()));
        let subscribed = webhooks.iter().filter(|(_, types)| types.split(' ').any(|it| it == name));
        for (webhook, _) in subscribed {
            sqlx::query(
                "INSERT INTO webhook_deliveries (webhook, id, event_type, body, created_at, due_at, expires_at)
                 VALUES ($1, $2, $3, $4, $5, $5, $6)",
            )
            .bind(webhook)
            .bind(&id)
            .bind(name)
            .bind(event.body(tenant, &id, now))
            .bind(now.0)
            .bind((now + RETRY_FOR).0)
            .execute(&mut *tx)
            .await?;
            wake_after_commit(webhook.into());
        }
    }
    Ok(())
}

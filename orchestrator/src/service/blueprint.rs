//! What a new session is made from: its name, and the agent and environment that it pins.

use std::fmt::Debug;

use berth_api::v1::*;
use berth_machine::{check_profile, inbound};
use berth_shared::id::ClientId;
use berth_shared::status::{invalid, with_reason};
use berth_shared::telemetry;
use tonic::Code;

use super::definitions::toolsets;
use super::{Api, Result, checks, definitions, sessions, vaults};
use crate::clock;
use crate::ids::{self, Tenant};
use crate::runtime::SubmitError;
use crate::store::StoredSession;

const MAX_TITLE_BYTES: usize = 1_024;

/// A checked request for a session that may not exist yet.
pub struct Blueprint {
    pub name: String,
    pub request_id: Option<ClientId>,
    pub request: CreateSessionRequest,
}

impl Blueprint {
    pub fn check(tenant: &Tenant, request: CreateSessionRequest) -> Result<Self> {
        let request_id = ClientId::optional("request_id", &request.request_id)?;
        let name = name(tenant, "session_id", &request.session_id, &request.request_id)?;
        checks::line("user_id", &request.user_id, checks::MAX_IDENTITY_BYTES)?;
        checks::line("correlation_id", &request.correlation_id, checks::MAX_IDENTITY_BYTES)?;
        ClientId::optional("agent_id", &request.agent_id)?;
        ClientId::optional("environment_id", &request.environment_id)?;
        checks::within("agent_version", Some(request.agent_version), 0..=i32::MAX)?;
        checks::line("title", &request.title, MAX_TITLE_BYTES)?;
        checks::labels(&request.labels)?;
        telemetry::record("session_id", &name);
        Ok(Self { name, request_id, request })
    }

    pub async fn agent(&self, api: &Api, tenant: &Tenant) -> Result<Agent> {
        definitions::find(
            api,
            tenant,
            or_default(&self.request.agent_id),
            self.request.agent_version,
        )
        .await
    }

    /// Creates the session, or returns the one that has taken its name meanwhile.
    pub async fn build(
        &self,
        api: &Api,
        tenant: &Tenant,
        agent: Agent,
    ) -> Result<(StoredSession, bool)> {
        let policy = &self.request.policy;
        check_profile(&agent, policy).map_err(|problem| invalid("policy", problem))?;
        let mut title = self.request.title.clone();
        vaults::check_session(api, tenant, &self.request).await?.mask.text(&mut title);
        inbound::screen_title(&agent.input_guardrails, &mut title).map_err(SubmitError::Blocked)?;
        let mut created = SessionCreated {
            user_id: self.request.user_id.clone(),
            correlation_id: self.request.correlation_id.clone(),
            policy: policy.clone(),
            vault_ids: self.request.vault_ids.clone(),
            repository: self.request.repository.clone(),
            session_id: self.name.clone(),
            title,
            labels: self.request.labels.clone(),
            agent: Some(agent),
            environment: Some(
                definitions::find(api, tenant, or_default(&self.request.environment_id), 0).await?,
            ),
            ..Default::default()
        };
        crate::skills::pin(api.store(), tenant, &mut created).await?;
        if let Some(merged) = created.agent.clone().filter(|agent| !agent.pack_ids.is_empty()) {
            toolsets::check_agent(&Agent { pack_ids: Vec::new(), ..merged })?;
        }
        match api
            .store()
            .create_session(tenant, created, self.request.request_id.clone(), clock::now())
            .await?
        {
            Some(session) => Ok((session, true)),
            None => Ok((sessions::find(api, tenant, &self.name).await?, false)),
        }
    }

    /// A session keeps its agent and environment, so naming others is a mistake.
    pub async fn check_against(&self, api: &Api, stored: &StoredSession) -> Result<()> {
        let (session, CreateSessionRequest { vault_ids, repository, .. }) =
            (&stored.summary, &self.request);
        if !vault_ids.is_empty() || repository.is_some() {
            let created = crate::secrets::created(&api.runtime, &stored.key.id).await?;
            if !vault_ids.is_empty() && *vault_ids != created.vault_ids {
                return Err(pinned("vault_ids", &created.vault_ids, vault_ids));
            }
            if repository.is_some() && *repository != created.repository {
                return Err(pinned("repository", created.repository, repository));
            }
        }
        let version = |version: i32| if version == 0 { String::new() } else { version.to_string() };
        for (field, asked, own) in [
            ("agent_id", &self.request.agent_id, &session.agent_id),
            (
                "agent_version",
                &version(self.request.agent_version),
                &session.agent_version.to_string(),
            ),
            ("environment_id", &self.request.environment_id, &session.environment_id),
            ("policy", &self.request.policy, &session.policy),
            ("user_id", &self.request.user_id, &session.user_id),
            ("correlation_id", &self.request.correlation_id, &session.correlation_id),
        ] {
            if !asked.is_empty() && asked != own {
                return Err(pinned(field, own, asked));
            }
        }
        Ok(())
    }
}

fn pinned(field: &str, own: impl Debug, asked: impl Debug) -> tonic::Status {
    let message =
        format!("{field}: the session is pinned to {own:?}, not {asked:?}; start a new session");
    with_reason(Code::FailedPrecondition, "SESSION_PINNED", message)
}

/// A new session's name: the one chosen, or else one that repeating the request finds again.
/// A request id holds within its `scope`.
pub fn name(scope: &str, field: &str, chosen: &str, request_id: &str) -> Result<String> {
    Ok(match (ClientId::optional(field, chosen)?, ClientId::optional("request_id", request_id)?) {
        (Some(name), _) => name.into(),
        (None, Some(request_id)) => {
            blake3::hash(format!("{scope}/{request_id}").as_bytes()).to_hex()[..32].into()
        }
        (None, None) => ids::mint(),
    })
}

fn or_default(name: &str) -> &str {
    if name.is_empty() { ids::DEFAULT } else { name }
}

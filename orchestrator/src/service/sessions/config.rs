//! The configuration of a new session: its name, and the agent, environment, skills and vaults that
//! it is pinned to for its lifetime.

use std::collections::BTreeMap;
use std::fmt::Debug;

use berth_api::sandbox::v1::Network;
use berth_api::v1::{
    Agent, CreateSessionRequest, Environment, FileMount, SessionBudget, SessionCreated,
};
use berth_machine::features::guardrails::inbound;
use berth_machine::features::policy::check_profile;
use berth_shared::id::ClientId;
use berth_shared::{egress, repository, spec, telemetry};

use super::repository::Repositories;
use super::{budget, overrides};
use crate::clock;
use crate::ids::{self, Tenant};
use crate::secrets::Secrets;
use crate::service::access::RunOrigin;
use crate::service::checks::{self, Checked, VersionedId};
use crate::service::definitions::{self, toolsets};
use crate::service::error::invalid;
use crate::service::idempotency::RequestId;
use crate::service::memory_stores::mounts;
use crate::service::resources::{self, NewTokens};
use crate::service::{Caller, Error, Result, Role, Service, vaults};
use crate::skills::Pinner;
use crate::store::StoredSession;

pub const MAX_TITLE_BYTES: usize = 1_024;
const MAX_VAULTS: usize = 8;

/// A checked request for a session that may or may not exist yet.
pub struct SessionConfig {
    pub tenant: Tenant,
    pub name: String,
    pub request_id: RequestId,
    agent_id: Option<ClientId>,
    /// 0 means the latest.
    agent_version: i32,
    /// Replaces the saved agent.
    own_agent: Option<Agent>,
    budget: Option<SessionBudget>,
    environment_id: Option<ClientId>,
    /// Replaces the environment's.
    network: Option<Network>,
    /// Admins decide what sessions can reach, so only they may go beyond an environment's network
    /// or an agent's tools.
    is_admin: bool,
    origin: RunOrigin,
    title: String,
    labels: BTreeMap<String, String>,
    user_id: String,
    correlation_id: String,
    memory_stores: Vec<berth_api::v1::MemoryStoreMount>,
    // These three depend on the agent and the vaults, so `create` checks them.
    policy: String,
    vault_ids: Vec<String>,
    repositories: Repositories,
    tokens: NewTokens,
    files: Vec<FileMount>,
    use_outputs_folder: bool,
}

pub enum Created {
    New(StoredSession),
    /// A session already had the name.
    Existing(StoredSession),
}

impl SessionConfig {
    pub fn parse(
        caller: &Caller,
        tenant: Tenant,
        mut request: CreateSessionRequest,
    ) -> Checked<Self> {
        let request_id = RequestId::parse(&request.request_id)?;
        let session_id = checks::optional_id("session_id", &request.session_id)?;
        checks::line("user_id", &request.user_id, checks::MAX_IDENTITY_BYTES)?;
        checks::line("correlation_id", &request.correlation_id, checks::MAX_IDENTITY_BYTES)?;
        let agent_id = checks::optional_id("agent_id", &request.agent_id)?;
        let environment_id = checks::optional_id("environment_id", &request.environment_id)?;
        checks::not_negative("agent_version", request.agent_version)?;
        checks::line("title", &request.title, MAX_TITLE_BYTES)?;
        checks::labels(&request.labels)?;
        budget::check(request.budget)?;
        mounts::check(&request.memory_stores)?;
        let network =
            request.network.take().map(|network| spec::network(Some(network))).transpose()?;
        let name = session_name(session_id, &tenant, &request_id);
        telemetry::record("session_id", &name);
        let tokens = NewTokens::take(&name, &mut request)?;
        Ok(Self {
            tenant,
            name,
            request_id,
            agent_id,
            agent_version: request.agent_version,
            own_agent: request.agent,
            budget: request.budget,
            environment_id,
            network,
            is_admin: caller.authorize(Role::Admin).is_ok(),
            origin: caller.origin().clone(),
            title: request.title,
            labels: request.labels,
            user_id: request.user_id,
            correlation_id: request.correlation_id,
            memory_stores: request.memory_stores,
            policy: request.policy,
            vault_ids: request.vault_ids,
            repositories: Repositories::new(request.repository, request.repositories)?,
            tokens,
            files: request.files,
            use_outputs_folder: request.use_outputs_folder,
        })
    }

    pub async fn agent(&self, service: &Service) -> Result<Agent> {
        let id = self.agent_id.as_deref().unwrap_or(ids::DEFAULT);
        let agent = VersionedId { id, version: self.agent_version };
        definitions::find(service, &self.tenant, agent).await
    }

    async fn environment(&self, service: &Service) -> Result<Environment> {
        let id = self.environment_id.as_deref().unwrap_or(ids::DEFAULT);
        let mut environment: Environment =
            definitions::find(service, &self.tenant, VersionedId::latest(id)).await?;
        if let Some(network) = &self.network {
            let own = environment.network.replace(network.clone()).unwrap_or_default();
            if !self.is_admin && !egress::is_within(network, &own) {
                return Err(Error::NetworkTooWide(id.into()));
            }
        }
        Ok(environment)
    }

    /// The secrets that the session would start with.
    async fn secrets(&self, service: &Service) -> Result<Secrets> {
        checks::count("vault_ids", self.vault_ids.len(), MAX_VAULTS)?;
        for (index, vault_id) in self.vault_ids.iter().enumerate() {
            vaults::find(service, &self.tenant, &format!("vault_ids[{index}]"), vault_id).await?;
        }
        let tokens = self.tokens.seal(service, &self.tenant)?;
        Ok(service.secrets.for_new_session(&self.tenant, &self.vault_ids, tokens).await?)
    }

    /// Creates the session, unless its name is taken.
    pub async fn create(&self, service: &Service, agent: Agent) -> Result<Created> {
        self.store(service, self.first_event(service, agent).await?).await
    }

    pub async fn store(&self, service: &Service, first_event: SessionCreated) -> Result<Created> {
        let request_id = self.request_id.given().unwrap_or_default().into();
        let sessions = service.store.sessions();
        let tokens = self.tokens.seal(service, &self.tenant)?;
        let created = sessions.create_with_tokens(
            &self.tenant,
            first_event,
            tokens,
            request_id,
            clock::now(),
        );
        match created.await? {
            Some(session) => Ok(Created::New(session)),
            None => Ok(Created::Existing(service.find_session(&self.tenant, &self.name).await?)),
        }
    }

    pub async fn first_event(&self, service: &Service, saved: Agent) -> Result<SessionCreated> {
        let secrets = self.secrets(service).await?;
        let agent = match &self.own_agent {
            None => saved,
            Some(wanted) => {
                let mut agent = overrides::replace(service, &self.tenant, &saved, wanted).await?;
                if !self.is_admin {
                    overrides::check_is_within(&agent, &saved)?;
                }
                if agent.system_prompt != saved.system_prompt {
                    secrets.mask.text(&mut agent.system_prompt);
                }
                overrides::screen(&mut agent, &saved)?;
                agent
            }
        };
        check_profile(&agent, &self.policy).map_err(|problem| invalid("policy", problem))?;
        self.repositories.check(&secrets)?;
        let mut title = self.title.clone();
        secrets.mask.text(&mut title);
        inbound::screen_title(&agent.input_guardrails, &mut title)
            .map_err(|blocked| Error::PolicyViolation(blocked.to_string()))?;
        let mut created = SessionCreated {
            session_id: self.name.clone(),
            title,
            labels: self.labels.clone(),
            agent: Some(agent),
            environment: Some(self.environment(service).await?),
            policy: self.policy.clone(),
            vault_ids: self.vault_ids.clone(),
            own_key_providers: secrets.own_key_providers(),
            repository: self.repositories.list().first().cloned(),
            repositories: self.repositories.list().into(),
            user_id: self.user_id.clone(),
            use_outputs_folder: self.use_outputs_folder,
            correlation_id: self.correlation_id.clone(),
            budget: self.budget,
            schedule_id: self.origin.schedule_id.clone(),
            schedule_run_id: self.origin.run_id.clone(),
            ..Default::default()
        };
        created.memory_stores =
            mounts::resolve(service, &self.tenant, &self.memory_stores, &secrets.mask).await?;
        created.files =
            resources::initial_files(service, &self.tenant, &secrets, &self.files, &created)
                .await?;
        Pinner::new(&service.store).pin(&self.tenant, &mut created).await?;
        // Only now are the tools of the agent's packs known, so only now can overrides be checked.
        if let Some(merged) = &created.agent
            && !merged.pack_ids.is_empty()
        {
            toolsets::check_agent(&Agent { pack_ids: Vec::new(), ..merged.clone() })?;
        }
        if let (Some(merged), Some(_)) = (&created.agent, self.budget) {
            budget::check_prices(service, merged).await?;
        }
        Ok(created)
    }

    /// Fails if the request asks for something other than what an existing session is pinned to.
    pub async fn check_matches(&self, service: &Service, existing: &StoredSession) -> Result<()> {
        let repositories = self.repositories.list();
        if !self.vault_ids.is_empty() || !repositories.is_empty() || self.network.is_some() {
            let created = service.store.log().created(&existing.key.id).await?;
            if !self.vault_ids.is_empty() && self.vault_ids != created.vault_ids {
                return Err(pinned("vault_ids", &created.vault_ids, &self.vault_ids));
            }
            let own = repository::cloned(&created);
            if !repositories.is_empty() && repositories != own {
                return Err(pinned(self.repositories.field(), own, repositories));
            }
            let own = created.environment.and_then(|it| it.network).unwrap_or_default();
            if let Some(network) = &self.network
                && !egress::is_equivalent(network, &own)
            {
                return Err(pinned("network", &own, network));
            }
        }
        let session = &existing.summary;
        let [own, requested] =
            [&session.memory_stores, &self.memory_stores].map(|it| mounts::access(it));
        if !requested.is_empty() && requested != own {
            return Err(pinned("memory_stores", own, requested));
        }
        let agent_version = match self.agent_version {
            0 => String::new(),
            version => version.to_string(),
        };
        let environment_id = self.environment_id.as_deref().unwrap_or_default();
        for (field, requested, own) in [
            ("agent_id", self.agent_id.as_deref().unwrap_or_default(), &session.agent_id),
            ("agent_version", &agent_version, &session.agent_version.to_string()),
            ("environment_id", environment_id, &session.environment_id),
            ("policy", &self.policy, &session.policy),
            ("user_id", &self.user_id, &session.user_id),
            ("correlation_id", &self.correlation_id, &session.correlation_id),
        ] {
            if !requested.is_empty() && requested != own {
                return Err(pinned(field, own, requested));
            }
        }
        Ok(())
    }
}

fn pinned(field: &'static str, own: impl Debug, requested: impl Debug) -> Error {
    Error::SessionPinned { field, pinned: format!("{own:?}"), requested: format!("{requested:?}") }
}

/// A new session's name. If the client chose none, it is derived from the request id, so that a
/// retry finds the same session. A request id is unique within its `scope`.
pub fn session_name(chosen: Option<ClientId>, scope: &str, request_id: &RequestId) -> String {
    match (chosen, request_id.given()) {
        (Some(name), _) => name.into(),
        (None, Some(request_id)) => {
            blake3::hash(format!("{scope}/{request_id}").as_bytes()).to_hex()[..32].into()
        }
        (None, None) => ids::generate(),
    }
}

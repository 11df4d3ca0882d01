//! Creates sub-agents, and sends messages between them and their parent session.
//!
//! A message is a command in the target's inbox. Its request id is derived from the effect, so
//! sending it again after a crash delivers it once. The session limit never rejects a message: the
//! target runs when a slot is free.

use std::sync::Arc;

use berth_api::v1::{Agent, SessionCreated};
use berth_machine::features::guardrails::inbound::{self, Blocked};
use berth_machine::features::policy::UnknownScope;
use berth_machine::features::subagents::{Message, Spawn, WorkResult};
use berth_machine::{Command, EffectResult};
use berth_provider::{InvalidSetting, Providers};
use berth_shared::id::ClientId;
use berth_shared::invalid::Invalid;

use super::{Job, retry};
use crate::clock;
use crate::ids::{self, SessionId, Tenant};
use crate::skills::{PinError, PinRefusal, Pinner};
use crate::store::{self, Definitions, Inbox, Log, Sessions, Store, Ticket};

/// Wakes a session's driver on this replica, or spawns one if under the session limit.
pub type WakeDriver = Box<dyn Fn(&SessionId) + Send + Sync>;

pub struct Subagents {
    sessions: Sessions,
    inbox: Inbox,
    log: Log,
    agents: Definitions<Agent>,
    pinner: Pinner,
    providers: Arc<Providers>,
    wake_driver: WakeDriver,
}

#[derive(Debug, thiserror::Error)]
enum SendError {
    #[error(transparent)]
    InvalidAgentId(Invalid),
    #[error("there is no agent {0:?}; leave `agent` out for a copy of yourself")]
    NoAgent(String),
    #[error(transparent)]
    Skills(PinRefusal),
    #[error(transparent)]
    Policy(UnknownScope),
    #[error("model: {}", .0.problem)]
    Model(InvalidSetting),
    #[error("POLICY_VIOLATION: {0}")]
    Blocked(Blocked),
    #[error(
        "session_id: the session is archived or expired; fork it to go on with its files, or start a new one"
    )]
    Closed,
    #[error(transparent)]
    Store(store::Error),
}

impl Subagents {
    pub fn new(store: &Store, providers: Arc<Providers>, wake_driver: WakeDriver) -> Self {
        Self {
            sessions: store.sessions().clone(),
            inbox: store.inbox().clone(),
            log: store.log().clone(),
            agents: store.agents().clone(),
            pinner: Pinner::new(store),
            providers,
            wake_driver,
        }
    }

    /// `target` is a session's name.
    pub async fn send(&self, job: &Job, target: String, message: Message) -> EffectResult {
        let attempt = || self.try_send(job, &target, &message);
        match retry::during_outage(attempt, SendError::is_transient).await {
            Ok(()) => WorkResult::Sent.into(),
            Err(error) => WorkResult::NotSent { error: error.to_string() }.into(),
        }
    }

    async fn try_send(&self, job: &Job, target: &str, message: &Message) -> Result<(), SendError> {
        let find = || self.sessions.find(&job.session.tenant, target);
        let (request_id, mut command) = match message {
            Message::Command(command) => {
                (format!("{}-{}", job.session.id, job.id.0), command.clone())
            }
            Message::Spawn(spawn) => {
                if job.is_first || find().await?.is_none() {
                    self.create(job, spawn).await?;
                }
                let (request_id, task) = spawn.task();
                (request_id.into(), task)
            }
        };
        let target = find().await?.ok_or(store::Error::NoSession)?.key;
        // A forwarded answer from a client was screened for this target when it arrived.
        if matches!(message, Message::Spawn(_)) {
            self.screen_task(&target.id, &mut command).await?;
        }
        self.inbox.enqueue(&Ticket::new(&target, request_id, &command), &command).await?;
        (self.wake_driver)(&target.id);
        Ok(())
    }

    /// Applies the sub-agent's input guardrails to its task, before the task is stored.
    async fn screen_task(&self, subagent: &SessionId, task: &mut Command) -> Result<(), SendError> {
        if !inbound::has_text(task) {
            return Ok(());
        }
        let guardrails =
            self.log.created(subagent).await?.agent.unwrap_or_default().input_guardrails;
        if guardrails.is_empty() {
            return Ok(());
        }
        inbound::screen(&guardrails, task, &[], Vec::new()).map_err(SendError::Blocked)
    }

    async fn create(&self, job: &Job, spawn: &Spawn) -> Result<(), SendError> {
        let tenant = &job.session.tenant;
        let mut created = spawn.session(None);
        if let Some(name) = spawn.agent_id() {
            // Merge packs first, so that the parent's permissions also limit what they add.
            created.agent = Some(match spawn.member() {
                Some(member) => member.clone(),
                None => self.find_agent(tenant, name).await?,
            });
            self.pinner.pin(tenant, &mut created).await?;
            let SessionCreated { agent, skills, knowledge, .. } = created;
            created = SessionCreated { skills, knowledge, ..spawn.session(agent) };
            spawn.choose_profile(&mut created).map_err(SendError::Policy)?;
        }
        // The title is the start of the task. If that is blocked, the sub-agent reports it.
        let guardrails = created.agent.as_ref().map_or(&[][..], |agent| &agent.input_guardrails);
        if inbound::screen_title(guardrails, &mut created.title).is_err() {
            created.title.clear();
        }
        let model =
            created.agent.as_ref().and_then(|agent| agent.model.clone()).unwrap_or_default();
        self.providers.check(&model).map_err(SendError::Model)?;
        Ok(self.sessions.create_subagent(&job.session, created, clock::now()).await?)
    }

    async fn find_agent(&self, tenant: &Tenant, name: &str) -> Result<Agent, SendError> {
        ClientId::parse("agent", name).map_err(SendError::InvalidAgentId)?;
        match self.agents.get(tenant, name, 0).await? {
            Some(agent) => Ok(agent),
            None if name == ids::DEFAULT => Ok(store::default_agent()),
            None => Err(SendError::NoAgent(name.into())),
        }
    }
}

impl SendError {
    fn is_transient(&self) -> bool {
        use store::Error::{Closing, Database, Fenced, InboxFull, TooNew};
        matches!(self, Self::Store(Database(_) | Fenced | Closing | TooNew | InboxFull(_)))
    }
}

impl From<store::Error> for SendError {
    fn from(error: store::Error) -> Self {
        match error {
            store::Error::Closed => Self::Closed,
            error => Self::Store(error),
        }
    }
}

impl From<PinError> for SendError {
    fn from(error: PinError) -> Self {
        match error {
            PinError::Refused(refusal) => Self::Skills(refusal),
            PinError::Store(error) => error.into(),
        }
    }
}

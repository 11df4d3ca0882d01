//! Masks secrets in a client's command and applies the session's input guardrails, before the
//! command is stored. Neither a secret nor a blocked text ever reaches the inbox.

use berth_api::v1::Agent;
use berth_machine::features::guardrails::inbound;
use berth_machine::{Command, ResolveApproval, SubmitResult};

use super::SubmitError;
use crate::ids::{SessionKey, Tenant};
use crate::secrets::{self, SecretLoader};
use crate::store::{self, Definitions, Log, Sessions, Store};

pub struct Screening {
    log: Log,
    sessions: Sessions,
    agents: Definitions<Agent>,
    secrets: SecretLoader,
}

impl Screening {
    pub fn new(store: &Store, secrets: SecretLoader) -> Self {
        Self {
            log: store.log().clone(),
            sessions: store.sessions().clone(),
            agents: store.agents().clone(),
            secrets,
        }
    }

    pub async fn apply(
        &self,
        session: &SessionKey,
        command: &mut Command,
        attachment_names: Vec<&mut String>,
    ) -> Result<(), SubmitError> {
        let needs_masking = secrets::needs_masking(command);
        let needs_screening = inbound::has_text(command);
        if !needs_masking && !needs_screening {
            return Ok(());
        }
        let mut created = self.log.created(&session.id).await?;
        // Mask first. A guardrail could rewrite part of a secret, and the rest would be missed.
        if needs_masking {
            self.secrets
                .load(session, &secrets::own_tokens::sources(&created))
                .await?
                .mask_command(command);
        }
        if !needs_screening {
            return Ok(());
        }
        let reader = self.reader_of(session, command).await?;
        if reader.id != session.id {
            created = self.log.created(&reader.id).await?;
        }
        let guardrails = created.agent.unwrap_or_default().input_guardrails;
        if guardrails.is_empty() {
            return Ok(());
        }
        let saved_prompts = self.saved_prompts(&session.tenant, command).await?;
        inbound::screen(&guardrails, command, &saved_prompts, attachment_names)
            .map_err(SubmitError::Blocked)
    }

    /// The session whose model will read the command. An answer to the call `t1-t2-call_7_0` goes
    /// to the second sub-agent of the first sub-agent, whose guardrails include its ancestors'.
    async fn reader_of(
        &self,
        session: &SessionKey,
        command: &Command,
    ) -> store::Result<SessionKey> {
        let mut reader = session.clone();
        let (Command::SubmitResult(SubmitResult { call_id, .. })
        | Command::ResolveApproval(ResolveApproval { call_id, .. })) = command
        else {
            return Ok(reader);
        };
        for subagent in call_id.split('-').take_while(|part| part.starts_with('t')) {
            let name = format!("{}-{subagent}", reader.id);
            match self.sessions.find(&session.tenant, &name).await? {
                Some(found) => reader = found.key,
                None => break,
            }
        }
        Ok(reader)
    }

    /// The system prompts of the saved agents that a round robin's participants name. They are not
    /// the client's text, so guardrails skip them.
    async fn saved_prompts(
        &self,
        tenant: &Tenant,
        command: &Command,
    ) -> store::Result<Vec<String>> {
        let mut prompts = Vec::new();
        if let Command::Send(send) = command
            && let Some(options) = &send.message.options
            && let Some(round) = &options.round_robin
        {
            for participant in &round.participants {
                let saved = self.agents.get(tenant, &participant.agent_id, 0).await?;
                prompts.extend(saved.map(|agent| agent.system_prompt));
            }
        }
        Ok(prompts)
    }
}

//! Applies a session's input guardrails to a command, before the command is stored.

use berth_api::v1::Agent;
use berth_machine::{Command, ResolveApproval, SubmitResult, inbound};

use super::{Runtime, SubmitError};
use crate::ids::SessionKey;
use crate::{secrets, store};

impl Runtime {
    /// For a client's command. A message with attachments comes here before they are stored.
    pub async fn mask_and_screen(
        &self,
        session: &SessionKey,
        command: &mut Command,
        attachment_names: Vec<&mut String>,
    ) -> Result<(), SubmitError> {
        // First, or a guardrail could rewrite part of a secret and leave the rest unrecognised.
        secrets::mask_command(self, session, command).await?;
        self.screen(session, command, attachment_names).await
    }

    pub(super) async fn screen(
        &self,
        session: &SessionKey,
        command: &mut Command,
        attachment_names: Vec<&mut String>,
    ) -> Result<(), SubmitError> {
        if !inbound::has_text(command) {
            return Ok(());
        }
        let reader = self.reader_of(session, command).await?;
        let agent = secrets::created(self, &reader.id).await?.agent.unwrap_or_default();
        if agent.input_guardrails.is_empty() {
            return Ok(());
        }
        let saved_prompts = self.saved_prompts(session, command).await?;
        inbound::screen(&agent.input_guardrails, command, &saved_prompts, attachment_names)
            .map_err(SubmitError::Blocked)
    }

    /// The session whose model will read the command. An answer to the call `t1-t2-call_7_0` is for
    /// the second sub-agent of the first, which has its own guardrails and all those above it.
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
        for thread in call_id.split('-').take_while(|part| part.starts_with('t')) {
            let name = format!("{}-{thread}", reader.id);
            match self.store.find_session(&session.tenant, &name).await? {
                Some(child) => reader = child.key,
                None => break,
            }
        }
        Ok(reader)
    }

    /// The system prompts that a round's participants may have been given by their saved agents.
    async fn saved_prompts(
        &self,
        session: &SessionKey,
        command: &Command,
    ) -> store::Result<Vec<String>> {
        let mut prompts = Vec::new();
        if let Command::Send(send) = command
            && let Some(round) =
                send.message.options.as_ref().and_then(|it| it.round_robin.as_ref())
        {
            for participant in &round.participants {
                let saved =
                    self.store.definition::<Agent>(&session.tenant, &participant.agent_id, 0);
                prompts.extend(saved.await?.map(|agent| agent.system_prompt));
            }
        }
        Ok(prompts)
    }
}

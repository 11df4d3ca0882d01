//! The messages that a session is created with. All are checked before anything is stored, and each
//! has an id that a retry derives again, so it stores only those that are missing.

use berth_api::v1::content_block::Block;
use berth_api::v1::{Agent, Delivery, MessageReceived, SendMessageRequest, SessionCreated};
use berth_machine::features::guardrails::inbound;
use berth_machine::{Command, SendMessage, block};

use super::draft::{self, CheckedMessage, Draft};
use super::round_robin;
use crate::ids::Tenant;
use crate::runtime::Slot;
use crate::secrets::Secrets;
use crate::service::error::{Invalid, invalid};
use crate::service::{Error, Result, Service, checks, inbox};
use crate::store::StoredSession;

const FIELD: &str = "initial_messages";
const MAX_MESSAGES: usize = 50;

/// Each message, with its request id.
pub struct InitialMessages(Vec<(String, CheckedMessage)>);

impl InitialMessages {
    pub fn check(service: &Service, session: &str, sent: Vec<SendMessageRequest>) -> Result<Self> {
        checks::count(FIELD, sent.len(), MAX_MESSAGES)?;
        let prefix = blake3::hash(session.as_bytes()).to_hex();
        let mut messages: Vec<(String, CheckedMessage)> = Vec::new();
        for (index, request) in sent.into_iter().enumerate() {
            let field = format!("{FIELD}[{index}].request_id");
            let request_id = checks::optional_id(&field, &request.request_id)?
                .map_or_else(|| format!("{}-{index}", &prefix[..32]), String::from);
            if messages.iter().any(|(earlier, _)| *earlier == request_id) {
                return Err(invalid(field, format!("{request_id:?} is listed twice")).into());
            }
            let message = check_one(service, request).map_err(|error| at(index, error))?;
            messages.push((request_id, message));
        }
        Ok(Self(messages))
    }

    /// Fails if the session that `created` would start could not take the messages. Returns a slot
    /// for its driver, so that a full replica creates nothing.
    pub async fn admit(
        &self,
        service: &Service,
        tenant: &Tenant,
        created: &SessionCreated,
    ) -> Result<Option<Slot>> {
        let (Some((_, first)), Some(agent)) = (self.0.first(), &created.agent) else {
            return Ok(None);
        };
        let secrets = service.secrets.for_vaults(tenant, &created.vault_ids).await?;
        for (index, (_, message)) in self.0.iter().enumerate() {
            if message.needs_agent_model(service) {
                draft::require_model(agent)?;
            }
            if let Some(options) = &message.draft().options
                && let Some(round) = &options.round_robin
            {
                round_robin::check_required_tools(agent, round, &options.client_tools)
                    .map_err(|error| at(index, error))?;
            }
            check_guardrails(agent, &secrets, message.draft())?;
        }
        // Writing an attachment spawns the driver in a slot of its own.
        let slot = service.runtime.reserve()?;
        Ok((!first.has_attachments()).then_some(slot))
    }

    pub async fn submit(
        self,
        service: &Service,
        session: &StoredSession,
        mut slot: Option<Slot>,
    ) -> Result<()> {
        for (request_id, message) in self.0 {
            let fingerprint = message.draft().fingerprint();
            if inbox::earlier_message(service, &session.key, &request_id, fingerprint)
                .await?
                .is_none()
            {
                message.submit(service, session, &request_id, 0, slot.take()).await?;
            }
        }
        Ok(())
    }
}

fn check_one(service: &Service, request: SendMessageRequest) -> Result<CheckedMessage> {
    if !request.session_id.is_empty() {
        return Err(invalid("session_id", "must be empty").into());
    }
    if checks::known::<Delivery>("delivery", request.delivery)? == Delivery::Steer
        || request.turn != 0
    {
        return Err(invalid("delivery", "a new session has no turn to steer").into());
    }
    let SendMessageRequest { text, model, options, attachments, .. } = request;
    Draft { text, delivery: Delivery::NextTurn, model, options, attachments }.check(service, "text")
}

/// Screens a copy, as storing the message will.
fn check_guardrails(agent: &Agent, secrets: &Secrets, draft: &Draft) -> Result<()> {
    if agent.input_guardrails.is_empty() {
        return Ok(());
    }
    let message = MessageReceived {
        content: vec![block(Block::Text(draft.text.clone()))],
        options: draft.options.clone(),
        ..Default::default()
    };
    let mut command =
        Command::Send(SendMessage { message: Box::new(message), ..Default::default() });
    let mut names = Vec::from_iter(draft.attachments.iter().map(|file| file.name.clone()));
    secrets.mask_command(&mut command);
    let screened =
        inbound::screen(&agent.input_guardrails, &mut command, &[], names.iter_mut().collect());
    screened.map_err(|blocked| Error::PolicyViolation(blocked.to_string()))?;
    match command {
        Command::Send(send) if !send.refusal.is_empty() => {
            Err(Error::PolicyViolation(send.refusal))
        }
        _ => Ok(()),
    }
}

/// Puts the field that an error names under the message's own path.
fn at(index: usize, error: Error) -> Error {
    let nested = |it: Invalid| invalid(format!("{FIELD}[{index}].{}", it.field), it.problem);
    match error {
        Error::Invalid(fault) => Error::Invalid(nested(fault)),
        Error::InvalidRoundRobin(fault) => Error::InvalidRoundRobin(nested(fault)),
        other => other,
    }
}

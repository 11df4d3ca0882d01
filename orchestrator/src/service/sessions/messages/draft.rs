//! A client's message on its way from a request to a session's inbox. Only a checked message can be
//! submitted.

use berth_api::v1::content_block::Block;
use berth_api::v1::{Agent, Attachment, Delivery, MessageReceived, ModelSettings, TurnOptions};
use berth_machine::{Command, block};
use berth_shared::telemetry;
use prost::Message;

use super::{attachments, outcome, round_robin, sandbox_status, send_command};
use crate::ids::SessionKey;
use crate::runtime::Slot;
use crate::service::definitions::toolsets;
use crate::service::error::invalid;
use crate::service::idempotency::Fingerprint;
use crate::service::inbox::{self, Submitted};
use crate::service::{Error, Result, Service, checks};
use crate::store::StoredSession;

/// A message as its client sent it.
pub struct Draft {
    pub text: String,
    pub delivery: Delivery,
    pub model: Option<ModelSettings>,
    pub options: Option<TurnOptions>,
    pub attachments: Vec<Attachment>,
}

/// A draft that has passed every check that does not depend on its session.
pub struct CheckedMessage(Draft);

impl Draft {
    /// `text_field` is the request's name for the text.
    pub fn check(self, service: &Service, text_field: &str) -> Result<CheckedMessage> {
        match self.options.as_ref().map(|options| (&options.round_robin, &options.outcome)) {
            Some((Some(_), Some(_))) => {
                let problem = "cannot be used with round_robin, which has no one answer";
                return Err(invalid("options.outcome", problem).into());
            }
            Some((Some(round), None)) => checks::message_text(text_field, &self.text)
                .and_then(|()| round_robin::check(&service.providers, round))
                .map_err(Error::InvalidRoundRobin)?,
            Some((None, Some(criteria))) => outcome::check(&service.providers, criteria)?,
            Some((None, None)) | None => {}
        }
        checks::message_text(text_field, &self.text)?;
        checks::model(&service.providers, "model", self.model.as_ref())?;
        toolsets::check_options(self.options.as_ref())?;
        attachments::check(&self.attachments)?;
        if self.delivery == Delivery::Steer {
            if is_set(self.options.as_ref()) {
                let problem = "apply to a new turn, and a steer starts none";
                return Err(invalid("options", problem).into());
            }
            if is_set(self.model.as_ref()) {
                let problem = "applies to a new turn; call SetModel for this one";
                return Err(invalid("model", problem).into());
            }
        }
        Ok(CheckedMessage(self))
    }

    pub fn is_blank(&self) -> bool {
        self.text.trim().is_empty()
    }

    /// Leaves out the delivery and the client's tools, because a client may use `RunTask` to wait for
    /// a steering message, and may list its tools only when it comes back to answer a call.
    pub fn fingerprint(&self) -> Fingerprint {
        let text = if self.is_blank() { "" } else { &self.text };
        let options =
            TurnOptions { client_tools: Vec::new(), ..self.options.clone().unwrap_or_default() };
        let mut files = Vec::new();
        for Attachment { name, data } in &self.attachments {
            files.extend(blake3::hash(name.as_bytes()).as_bytes());
            files.extend(blake3::hash(data).as_bytes());
        }
        Fingerprint::default()
            .with_optional("task", text)
            .with_optional("set of attachments", files)
            .with_optional("model", self.model.clone().unwrap_or_default().encode_to_vec())
            .with_optional("set of options", options.encode_to_vec())
    }
}

impl CheckedMessage {
    pub fn draft(&self) -> &Draft {
        &self.0
    }

    pub fn has_attachments(&self) -> bool {
        !self.0.attachments.is_empty()
    }

    /// Whether the message starts a turn for which neither it nor the server names a model.
    pub fn needs_agent_model(&self, service: &Service) -> bool {
        self.0.delivery == Delivery::NextTurn
            && service.default_model.name.is_none()
            && !names_model(self.0.model.as_ref())
    }

    /// Stores the message in the inbox. `turn` is the one that a steering message is for.
    pub async fn submit<'a>(
        self,
        service: &'a Service,
        session: &StoredSession,
        request_id: &str,
        turn: i32,
        slot: Option<Slot>,
    ) -> Result<Submitted<'a>> {
        let fingerprint = self.0.fingerprint();
        let command = self.into_command(service, session, request_id, turn).await?;
        inbox::submit_with(service, &session.key, request_id.into(), command, fingerprint, slot)
            .await
    }

    async fn into_command(
        self,
        service: &Service,
        stored: &StoredSession,
        request_id: &str,
        turn: i32,
    ) -> Result<Command> {
        let session = &stored.key;
        let needs_agent_model = self.needs_agent_model(service);
        let Draft { text, delivery, model, mut options, attachments } = self.0;
        if let Some(options) = &mut options {
            round_robin::resolve_participants(service, session, options).await?;
        }
        if needs_agent_model {
            let created = service.store.log().created(&session.id).await?;
            require_model(&created.agent.unwrap_or_default())?;
        }
        let message = MessageReceived {
            request_id: request_id.into(),
            content: vec![block(Block::Text(text))],
            delivery: delivery.into(),
            model,
            options,
            traceparent: telemetry::traceparent(),
        };
        let mut send = send_command(service, message, turn);
        send.sandbox_status = sandbox_status::fetch(service, stored).await.map(Box::new);
        let mut command = Command::Send(send);
        if !attachments.is_empty() {
            attach(service, session, &mut command, attachments).await?;
        }
        Ok(command)
    }
}

/// Stores the files of a message and adds them to its content, unless a guardrail blocks it.
///
/// Guardrails run here, ahead of `Runtime::submit`, so that a blocked message stores no file. The
/// command records that it has been screened, so they do not run again. `submit` does mask it again,
/// which leaves the text as it is and covers the file names that are added here.
async fn attach(
    service: &Service,
    session: &SessionKey,
    command: &mut Command,
    mut files: Vec<Attachment>,
) -> Result<()> {
    let names = files.iter_mut().map(|file| &mut file.name).collect();
    service.runtime.mask_and_screen(session, command, names).await?;
    if let Command::Send(send) = command
        && send.refusal.is_empty()
    {
        // A guardrail may have rewritten the names.
        attachments::check(&files)?;
        let message = &mut send.message;
        let mut content = attachments::store(service, session, &message.request_id, files).await?;
        content.append(&mut message.content);
        message.content = content;
    }
    Ok(())
}

pub fn require_model(agent: &Agent) -> Result<()> {
    if names_model(agent.model.as_ref()) { Ok(()) } else { Err(Error::NoModel) }
}

fn names_model(settings: Option<&ModelSettings>) -> bool {
    settings.is_some_and(|settings| !settings.name.is_empty())
}

/// Whether a message field is present and not empty.
fn is_set<T: Default + PartialEq>(field: Option<&T>) -> bool {
    field.is_some_and(|value| *value != T::default())
}

//! A client's message, from its request to the command in a session's inbox.

use berth_api::v1::content_block::Block;
use berth_api::v1::{Attachment, Delivery, MessageReceived, ModelSettings, TurnOptions};
use berth_machine::{Command, SendMessage, block};
use berth_shared::status::{invalid, with_reason};
use berth_shared::telemetry;
use prost::Message;
use tonic::Code;

use super::commands::Submitted;
use super::definitions::toolsets;
use super::repeats::Fingerprint;
use super::{Api, Result, attachments, checks, teams};
use crate::ids::SessionKey;
use crate::runtime::Slot;
use crate::secrets;

#[derive(Default)]
pub struct Draft {
    pub text: String,
    pub delivery: Delivery,
    pub model: Option<ModelSettings>,
    pub options: Option<TurnOptions>,
    pub attachments: Vec<Attachment>,
}

impl Draft {
    pub fn check(self, api: &Api, text_field: &str) -> Result<Self> {
        teams::check(api, text_field, &self.text, self.options.as_ref())?;
        checks::message_text(text_field, &self.text)?;
        checks::model(&api.runtime.providers, "model", self.model.as_ref())?;
        toolsets::check_options(self.options.as_ref())?;
        attachments::check(&self.attachments)?;
        if self.delivery == Delivery::Steer
            && self.options.as_ref().is_some_and(|options| *options != TurnOptions::default())
        {
            return Err(invalid("options", "apply to a new turn, and a steer starts none"));
        }
        if self.delivery == Delivery::Steer
            && self.model.as_ref().is_some_and(|model| *model != ModelSettings::default())
        {
            return Err(invalid("model", "applies to a new turn; call SetModel for this one"));
        }
        Ok(Self { delivery: self.delivery.max(Delivery::NextTurn), ..self })
    }

    /// With no text, a request can only be a repeat.
    pub fn is_blank(&self) -> bool {
        self.text.trim().is_empty()
    }

    /// Leaves out the delivery and the client's tools: a caller may wait for a steer with `RunTask`,
    /// and may bring its tools only when it comes back to answer.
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

    /// Stores a message that is not known to be a repeat. `turn` is the one that a steer is meant for.
    pub async fn submit<'a>(
        self,
        api: &'a Api,
        slot: Option<Slot>,
        session: &SessionKey,
        request_id: &str,
        turn: i32,
    ) -> Result<Submitted<'a>> {
        let fingerprint = self.fingerprint();
        let command = self.into_command(api, session, request_id, turn).await?;
        api.submit_in(slot, session, request_id.into(), command, fingerprint).await
    }

    async fn into_command(
        self,
        api: &Api,
        session: &SessionKey,
        request_id: &str,
        turn: i32,
    ) -> Result<Command> {
        let Self { text, delivery, model, mut options, mut attachments } = self;
        teams::complete(api, session, options.as_mut()).await?;
        if delivery == Delivery::NextTurn {
            require_model(api, model.as_ref(), pinned_model(api, session)).await?;
        }
        let message = MessageReceived {
            request_id: request_id.into(),
            content: vec![block(Block::Text(text))],
            delivery: delivery.into(),
            model,
            options,
            traceparent: telemetry::traceparent(),
        };
        let mut command = Command::Send(send(api, message, turn));
        if attachments.is_empty() {
            return Ok(command);
        }
        let names = attachments.iter_mut().map(|file| &mut file.name).collect();
        api.runtime.mask_and_screen(session, &mut command, names).await?;
        if let Command::Send(send) = &mut command
            && send.refusal.is_empty()
        {
            // A guardrail may have rewritten the names.
            attachments::check(&attachments)?;
            let mut content = attachments::store(api, session, request_id, attachments).await?;
            content.append(&mut send.message.content);
            send.message.content = content;
        }
        Ok(command)
    }
}

pub fn send(api: &Api, message: MessageReceived, turn: i32) -> SendMessage {
    SendMessage {
        message: Box::new(message),
        turn,
        default_model: api.default_model.to_string(),
        default_context_window: api.default_context_window,
        ..Default::default()
    }
}

/// The agent's settings are fetched only if neither the server nor the request names a model.
pub async fn require_model(
    api: &Api,
    asked: Option<&ModelSettings>,
    of_agent: impl Future<Output = Result<Option<ModelSettings>>>,
) -> Result<()> {
    let is_named = |settings: Option<&ModelSettings>| {
        settings.is_some_and(|settings| !settings.name.is_empty())
    };
    if !api.default_model.is_empty() || is_named(asked) || is_named(of_agent.await?.as_ref()) {
        return Ok(());
    }
    let message = "model.name: no model is chosen; set it here or on the agent, or start `berth serve` with --model PROVIDER/MODEL";
    Err(with_reason(Code::FailedPrecondition, "NO_MODEL", message))
}

async fn pinned_model(api: &Api, session: &SessionKey) -> Result<Option<ModelSettings>> {
    Ok(secrets::created(&api.runtime, &session.id).await?.agent.and_then(|agent| agent.model))
}

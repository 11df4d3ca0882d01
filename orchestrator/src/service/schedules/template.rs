//! A schedule's template, which is stored twice: encrypted for its runs, and for clients to read with
//! secrets masked, guardrails applied and tokens left out.

use base64::prelude::{BASE64_STANDARD, Engine};
use berth_api::v1::content_block::Block;
use berth_api::v1::{
    CreateSessionRequest, Guardrail, MessageReceived, Schedule, SendMessageRequest,
};
use berth_machine::features::guardrails::inbound;
use berth_machine::{Cipher, Command, SendMessage, block, text_of};
use prost::Message;

use super::fields;
use crate::ids;
use crate::service::checks::{self, Checked};
use crate::service::error::invalid;
use crate::service::{Caller, Error, Result, Role, Service, sessions};

const FIELD: &str = "schedule.template";
const MAX_BYTES: usize = 2 << 20;

/// Checks the schedule's template as if a session were being created from it. Returns it sealed, and
/// leaves in the schedule what clients may see.
pub async fn prepare(
    service: &Service,
    caller: &Caller,
    schedule: &mut Schedule,
) -> Result<Vec<u8>> {
    let tenant = caller.authorize(Role::Admin)?;
    let template = schedule.template.as_mut().ok_or_else(|| invalid(FIELD, "is required"))?;
    check_shape(template)?;
    for id in [&mut template.agent_id, &mut template.environment_id] {
        if id.is_empty() {
            *id = ids::DEFAULT.into();
        }
    }
    let created = sessions::dry_run(service, caller, template.clone()).await.map_err(nested)?;

    // A session masks these too, so no run needs their exact text.
    let mask = service.secrets.for_vaults(&tenant, &template.vault_ids).await?.mask;
    mask.text(&mut template.title);
    template.initial_messages.iter_mut().for_each(|message| mask.text(&mut message.text));
    let sealed = service.keyring.masking().seal(&BASE64_STANDARD.encode(template.encode_to_vec()));

    let tokens = std::mem::take(&mut template.repository_tokens);
    fields::edit_texts(template, &|text| {
        for own in &tokens {
            *text = text.replace(&own.token, "[token]");
        }
        mask.text(text);
    });
    let guardrails = created.agent.unwrap_or_default().input_guardrails;
    template.title = created.title;
    template.initial_messages.iter_mut().for_each(|message| screen(&guardrails, message));
    Ok(sealed.into())
}

pub fn open(service: &Service, sealed: &[u8]) -> Result<CreateSessionRequest> {
    let open = || {
        let bytes = BASE64_STANDARD.decode(service.keyring.masking().open(sealed)?).ok()?;
        CreateSessionRequest::decode(&*bytes).ok()
    };
    open().ok_or(Error::TemplateUnreadable)
}

/// A run has an admin's rights, so only a caller who could create its session may start one by hand.
pub async fn check_rights(service: &Service, caller: &Caller, sealed: &[u8]) -> Result<()> {
    if caller.authorize(Role::Admin).is_ok() {
        return Ok(());
    }
    sessions::dry_run(service, caller, open(service, sealed)?).await.map(drop).map_err(nested)
}

fn check_shape(template: &CreateSessionRequest) -> Checked {
    checks::size(FIELD, template.encoded_len(), MAX_BYTES)?;
    for (name, id) in [("session_id", &template.session_id), ("request_id", &template.request_id)] {
        if !id.is_empty() {
            return Err(invalid(format!("{FIELD}.{name}"), "must be empty; each run has its own"));
        }
    }
    if template.initial_messages.is_empty() {
        let problem = "is empty; say what each session is to do";
        return Err(invalid(format!("{FIELD}.initial_messages"), problem));
    }
    Ok(())
}

/// Rewrites a message as its session's guardrails will.
fn screen(guardrails: &[Guardrail], request: &mut SendMessageRequest) {
    let message = Box::new(MessageReceived {
        content: vec![block(Block::Text(std::mem::take(&mut request.text)))],
        options: request.options.take(),
        ..Default::default()
    });
    let mut command = Command::Send(SendMessage { message, ..Default::default() });
    let names = request.attachments.iter_mut().map(|file| &mut file.name).collect();
    if inbound::screen(guardrails, &mut command, &[], names).is_ok()
        && let Command::Send(send) = command
    {
        request.text = text_of(&send.message.content);
        request.options = send.message.options;
    }
}

/// Puts the field that an error names under the template's path.
fn nested(mut error: Error) -> Error {
    let field = match &mut error {
        Error::Invalid(fault) | Error::InvalidRoundRobin(fault) => &mut fault.field,
        Error::NotFound { field, .. } | Error::VersionNotFound { field, .. } => field,
        _ => return error,
    };
    *field = format!("{FIELD}.{field}");
    error
}

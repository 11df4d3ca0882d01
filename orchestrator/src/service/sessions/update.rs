//! `UpdateSession`. Whatever depends on the session's state is checked when it takes the command, so
//! two updates cannot pass each other's checks.

use berth_api::v1::*;
use berth_machine::features::policy::check_profile;
use berth_machine::{Command, MAX_LABELS, UpdateSession};
use prost::Message;

use super::config::MAX_TITLE_BYTES;
use super::{budget, overrides};
use crate::service::error::invalid;
use crate::service::idempotency::{Fingerprint, RequestId};
use crate::service::{Caller, Error, Result, Role, Service, checks, client_view, inbox};
use crate::skills::admission;
use crate::store::StoredSession;

pub async fn update(
    service: &Service,
    caller: Caller,
    request: UpdateSessionRequest,
) -> Result<UpdateSessionResponse> {
    let tenant = caller.authorize(Role::Run)?;
    let request_id = RequestId::parse(&request.request_id)?.scoped("update");
    let UpdateSessionRequest { title, labels, remove_labels, agent, budget, remove_budget, .. } =
        request;
    checks::line("title", title.as_deref().unwrap_or_default(), MAX_TITLE_BYTES)?;
    checks::labels(&labels)?;
    checks::each("remove_labels", &remove_labels, MAX_LABELS, |field, name| {
        checks::size(field, name.len(), checks::MAX_LABEL_BYTES)
    })?;
    budget::check(budget)?;
    if remove_budget && budget.is_some() {
        return Err(invalid("remove_budget", "cannot be used with budget").into());
    }
    let mut update = UpdateSession { title, labels, remove_labels, agent, budget, remove_budget };
    let fingerprint = Fingerprint::default().with("change", update.encode_to_vec());

    let session = service.find_session(&tenant, &request.session_id).await?;
    if !session.summary.parent_session_id.is_empty() {
        return Err(Error::Subagent);
    }
    if update.agent.is_some() || update.budget.is_some() {
        let current = client_view::full_session(service, &session.key.id, session.summary.clone());
        let current = current.await?.agent.unwrap_or_default();
        if let Some(agent) = &mut update.agent {
            check_agent(service, &caller, &session, agent, &current).await?;
        }
        if update.budget.is_some() && session.summary.budget.is_some() {
            budget::check_prices(service, &current).await?;
        }
    }
    let command = Command::Update(Box::new(update));
    let submit = inbox::submit_with(service, &session.key, request_id, command, fingerprint, None);
    submit.await?.accepted().await?;
    let session = client_view::current_session(service, &session.key.id).await?;
    Ok(UpdateSessionResponse { session: Some(session) })
}

async fn check_agent(
    service: &Service,
    caller: &Caller,
    session: &StoredSession,
    agent: &mut Agent,
    current: &Agent,
) -> Result<()> {
    if *agent != overrides::with_tools_of(current, agent) {
        let problem = "may differ from the session's only in toolset, client_tools, mcp_servers \
            and policies; start from the one that GetSession returns";
        return Err(invalid("agent", problem).into());
    }
    overrides::check_merged(service, agent)?;
    check_profile(agent, &session.summary.policy)
        .map_err(|problem| invalid("agent.policies", problem))?;
    let created = service.store.log().created(&session.key.id).await?;
    admission::check(agent, &created.environment.unwrap_or_default())
        .map_err(Error::SkillsNotPinned)?;
    if caller.authorize(Role::Admin).is_err()
        && let Err(refusal) = overrides::check_is_within(agent, current)
    {
        // A fork would give back what the session began with, so an update may too.
        let first = created.agent.unwrap_or_default();
        overrides::check_is_within(agent, &first).map_err(|_| refusal)?;
    }
    overrides::screen(agent, current)
}

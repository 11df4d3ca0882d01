//! Checks a coordinator's roster, and pins the versions of its members when it is saved.

use std::collections::BTreeSet;

use berth_api::v1::Agent;

use super::Versioned;
use crate::ids::Tenant;
use crate::service::checks::{self, Checked, VersionedId};
use crate::service::error::invalid;
use crate::service::{Error, Resource, Result, Service};

const FIELD: &str = "agent.roster.members";
const MAX_MEMBERS: usize = 20;
const NESTED: &str = "has a roster of its own, and rosters cannot be nested";

pub fn check_agent(service: &Service, agent: &Agent) -> Checked {
    let Some(roster) = &agent.roster else { return Ok(()) };
    if roster.members.is_empty() {
        return Err(invalid(FIELD, "is empty; list at least one agent"));
    }
    checks::each(FIELD, &roster.members, MAX_MEMBERS, |field, member| {
        checks::id(&format!("{field}.agent_id"), &member.agent_id)?;
        checks::not_negative(&format!("{field}.version"), member.version)?;
        match &member.definition {
            Some(definition) if definition.roster.is_some() => Err(invalid(field, NESTED)),
            Some(definition) => definition.check(service),
            None => Ok(()),
        }
    })?;
    let mut seen = BTreeSet::new();
    match roster.members.iter().position(|member| !seen.insert(&member.agent_id)) {
        Some(index) => {
            Err(invalid(format!("{FIELD}[{index}]"), "is an agent that is already listed"))
        }
        None => Ok(()),
    }
}

pub async fn pin_versions(service: &Service, tenant: &Tenant, agent: &mut Agent) -> Result<()> {
    let Some(roster) = &mut agent.roster else { return Ok(()) };
    checks::count(FIELD, roster.members.len(), MAX_MEMBERS)?;
    checks::id("agent.agent_id", &agent.agent_id)?;
    let agents = service.store.agents();
    let current = agents.get(tenant, &agent.agent_id, 0).await?;
    let current = current.and_then(|agent| agent.roster).unwrap_or_default().members;
    for (index, member) in roster.members.iter_mut().enumerate() {
        member.definition = None;
        if member.agent_id == agent.agent_id {
            member.version = 0;
            continue;
        }
        // What has become of a member since must not keep the coordinator from being changed.
        if current.contains(member) {
            continue;
        }
        let field = format!("{FIELD}[{index}]");
        let wanted =
            VersionedId::parse(&format!("{field}.agent_id"), &member.agent_id, member.version)?;
        let found = agents.get(tenant, wanted.id, wanted.version).await?;
        let found =
            found.ok_or_else(|| Error::version_not_found(Resource::Agent, &field, &wanted))?;
        if found.archive_time.is_some() {
            return Err(invalid(field, "is archived").into());
        }
        if found.roster.is_some() {
            return Err(invalid(field, NESTED).into());
        }
        member.version = found.version;
    }
    Ok(())
}

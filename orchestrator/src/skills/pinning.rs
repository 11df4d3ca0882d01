//! Merges an agent's packs into a new session and pins its skills and its roster, so that later
//! changes to them do not affect the session.

use std::collections::BTreeSet;

use berth_api::v1::{
    Agent, Environment, Pack, SessionCreated, SkillReference, ToolOverride, Toolset,
};
use berth_machine::features::skills::name_of;
use prost::Message;

use super::{Library, admission, requirements};
use crate::ids::Tenant;
use crate::store::{self, Definitions, Store, Vaults};

pub const MAX_SKILLS: usize = 256;
/// The session's first event must fit in a page that any client accepts.
pub const MAX_MERGED_BYTES: usize = 2 << 20;

#[derive(Clone)]
pub struct Pinner {
    library: Library,
    agents: Definitions<Agent>,
    packs: Definitions<Pack>,
    vaults: Vaults,
}

#[derive(Debug, thiserror::Error)]
pub enum PinError {
    #[error(transparent)]
    Refused(#[from] PinRefusal),
    #[error(transparent)]
    Store(#[from] store::Error),
}

/// The agent cannot run until its definition, or the environment's, is changed.
#[derive(Debug, thiserror::Error)]
pub enum PinRefusal {
    #[error("agent_id: the agent {0:?} is archived, so no new session can use it")]
    AgentArchived(String),
    #[error("environment_id: the environment {0:?} is archived, so no new session can use it")]
    EnvironmentArchived(String),
    #[error("agent_id: the agent's roster has the agent {0:?}, which has been deleted")]
    NoMember(String),
    #[error(
        "environment_id: the environment does not allow the MCP server {server:?}; add {host} to its allowed hosts, or have it allow MCP servers"
    )]
    McpServerUnreachable { server: String, host: String },
    #[error("agent_id: the agent has two skills that are named {0:?}; remove one")]
    SameSkillName(String),
    #[error("agent_id: the agent needs the pack {0:?}, and there is none")]
    NoPack(String),
    #[error("agent_id: the agent needs the skill {0:?}; upload it")]
    NoSkill(String),
    #[error("agent_id: the agent needs version {version} of the skill {name:?}; upload it")]
    NoSkillVersion { name: String, version: i32 },
    #[error(
        "environment_id: the pack {pack:?} requires what the environment {environment:?} lacks: {}",
        .unmet.join("; ")
    )]
    UnmetRequirements { pack: String, environment: String, unmet: Vec<String> },
    #[error(
        "agent_id: with its skills and packs the agent has {0} skills, and the limit is {MAX_SKILLS}"
    )]
    TooManySkills(usize),
    #[error(
        "agent_id: with its skills and packs the agent has {0} bytes, and the limit is {MAX_MERGED_BYTES}"
    )]
    TooManyBytes(usize),
}

impl PinRefusal {
    /// The reason that the API reports.
    pub fn reason(&self) -> &'static str {
        match self {
            Self::AgentArchived(_) => "AGENT_ARCHIVED",
            Self::EnvironmentArchived(_) => "ENVIRONMENT_ARCHIVED",
            Self::NoMember(_) => "AGENT_NOT_FOUND",
            Self::McpServerUnreachable { .. } => "MCP_SERVER_NOT_ALLOWED",
            Self::SameSkillName(_) => "SKILL_NAME_REPEATED",
            Self::NoPack(_) => "PACK_NOT_FOUND",
            Self::NoSkill(_) | Self::NoSkillVersion { .. } => "SKILL_NOT_FOUND",
            Self::UnmetRequirements { .. } => "REQUIREMENT_UNMET",
            Self::TooManySkills(_) | Self::TooManyBytes(_) => "AGENT_TOO_LARGE",
        }
    }
}

impl Pinner {
    pub fn new(store: &Store) -> Self {
        Self {
            library: Library::new(store.skills()),
            agents: store.agents().clone(),
            packs: store.packs().clone(),
            vaults: store.vaults().clone(),
        }
    }

    /// If two skills or tools have the same name, the agent's wins, then the earlier pack's.
    /// Merging a second time therefore changes nothing.
    pub async fn pin(&self, tenant: &Tenant, created: &mut SessionCreated) -> Result<(), PinError> {
        let Some(mut agent) = created.agent.clone() else { return Ok(()) };
        let mut knowledge = Vec::new();
        for id in agent.pack_ids.clone() {
            let pack = self.packs.get(tenant, &id, 0).await?.ok_or(PinRefusal::NoPack(id))?;
            self.check_requirements(tenant, &pack, created).await?;
            if !pack.knowledge.trim().is_empty() {
                knowledge.push(pack.knowledge.trim().to_owned());
            }
            merge(&mut agent, pack);
        }
        let environment = created.environment.clone().unwrap_or_default();
        admission::check(&agent, &environment)?;
        self.pin_roster(tenant, &mut agent, &environment).await?;
        if agent.skills.len() > MAX_SKILLS {
            return Err(PinRefusal::TooManySkills(agent.skills.len()).into());
        }
        created.skills.clear();
        for SkillReference { skill_id, version } in &mut agent.skills {
            let skill = self.library.find(tenant, skill_id, *version).await?;
            let skill = skill.ok_or_else(|| match *version {
                0 => PinRefusal::NoSkill(skill_id.clone()),
                version => PinRefusal::NoSkillVersion { name: skill_id.clone(), version },
            })?;
            if created.skills.iter().any(|other| name_of(other) == name_of(&skill)) {
                return Err(PinRefusal::SameSkillName(name_of(&skill).into()).into());
            }
            *version = skill.version;
            created.skills.push(skill);
        }
        created.agent = Some(agent);
        created.knowledge = knowledge.join("\n\n");
        match created.encoded_len() {
            0..=MAX_MERGED_BYTES => Ok(()),
            bytes => Err(PinRefusal::TooManyBytes(bytes).into()),
        }
    }

    async fn pin_roster(
        &self,
        tenant: &Tenant,
        agent: &mut Agent,
        environment: &Environment,
    ) -> Result<(), PinError> {
        let Some(roster) = &mut agent.roster else { return Ok(()) };
        for member in &mut roster.members {
            if member.agent_id == agent.agent_id {
                continue;
            }
            if member.definition.is_none() {
                member.definition =
                    self.agents.get(tenant, &member.agent_id, member.version).await?;
            }
            let missing = || PinRefusal::NoMember(member.agent_id.clone());
            admission::check(member.definition.as_ref().ok_or_else(missing)?, environment)?;
        }
        Ok(())
    }

    async fn check_requirements(
        &self,
        tenant: &Tenant,
        pack: &Pack,
        created: &SessionCreated,
    ) -> Result<(), PinError> {
        // A later vault's secret replaces one with the same name, and may not be a variable.
        let mut variables = BTreeSet::new();
        for id in &created.vault_ids {
            for secret in self.vaults.get(tenant, id).await?.unwrap_or_default().secrets {
                if secret.variable {
                    variables.insert(secret.name);
                } else {
                    variables.remove(&secret.name);
                }
            }
        }
        let environment = created.environment.clone().unwrap_or_default();
        let unmet = requirements::unmet(pack, &environment, &variables);
        if unmet.is_empty() {
            return Ok(());
        }
        let (pack, environment) = (pack.pack_id.clone(), environment.environment_id);
        Err(PinRefusal::UnmetRequirements { pack, environment, unmet }.into())
    }
}

fn merge(agent: &mut Agent, pack: Pack) {
    add_new(&mut agent.skills, pack.skills, |skill| &skill.skill_id);
    add_new(&mut agent.client_tools, pack.client_tools, |tool| &tool.name);
    add_new(&mut agent.mcp_servers, pack.mcp_servers, |server| &server.name);
    for name in pack.builtin_tools {
        let none = || Toolset { default_enabled: Some(false), ..Toolset::default() };
        let overrides = &mut agent.toolset.get_or_insert_with(none).overrides;
        match overrides.iter_mut().find(|chosen| chosen.name == name) {
            Some(chosen) => chosen.enabled = chosen.enabled.or(Some(true)),
            None => {
                overrides.push(ToolOverride { name, enabled: Some(true), ..Default::default() })
            }
        }
    }
}

fn add_new<T>(own: &mut Vec<T>, mut offered: Vec<T>, name: fn(&T) -> &String) {
    let taken = BTreeSet::from_iter(own.iter().map(name));
    offered.retain(|item| !taken.contains(name(item)));
    own.extend(offered);
}

#[cfg(test)]
mod tests {
    use berth_api::v1::ClientTool;

    use super::*;

    #[test]
    fn the_agent_overrides_a_pack_and_merging_is_idempotent() {
        let skill = |name: &str, version| SkillReference { skill_id: name.into(), version };
        let tool = |name: &str, description: &str| ClientTool {
            name: name.into(),
            description: description.into(),
            ..Default::default()
        };
        let set =
            |name: &str, enabled| ToolOverride { name: name.into(), enabled, ..Default::default() };
        let agent_with = |skills, client_tools, overrides| Agent {
            skills,
            client_tools,
            toolset: Some(Toolset {
                default_enabled: Some(false),
                overrides,
                ..Default::default()
            }),
            ..Agent::default()
        };
        let mut agent = agent_with(
            vec![skill("a", 1)],
            vec![tool("t", "own")],
            vec![set("bash", Some(false)), set("read", None)],
        );
        let pack = Pack {
            skills: vec![skill("a", 2), skill("b", 0)],
            client_tools: vec![tool("t", "packed"), tool("u", "packed")],
            builtin_tools: vec!["bash".into(), "read".into(), "grep".into()],
            ..Pack::default()
        };
        let merged = agent_with(
            vec![skill("a", 1), skill("b", 0)],
            vec![tool("t", "own"), tool("u", "packed")],
            vec![set("bash", Some(false)), set("read", Some(true)), set("grep", Some(true))],
        );
        for _ in 0..2 {
            merge(&mut agent, pack.clone());
            assert_eq!(agent, merged);
        }
    }
}

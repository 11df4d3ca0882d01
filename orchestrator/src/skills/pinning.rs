//! Fixes a new session's skills, and merges its agent's packs into it.

use std::collections::BTreeSet;

use berth_api::v1::*;
use berth_shared::status::with_reason;
use prost::Message;
use tonic::{Code, Status};

use super::{library, requirements};
use crate::ids::Tenant;
use crate::store::Store;

pub const MAX_SKILLS: usize = 256;
/// The session's first event must fit in a page that any client accepts.
const MAX_MERGED_BYTES: usize = 2 << 20;

/// Of two skills or tools with one name the agent's wins, then the earlier pack's, so merging a
/// second time changes nothing.
pub async fn pin(
    store: &Store,
    tenant: &Tenant,
    created: &mut SessionCreated,
) -> Result<(), Status> {
    let Some(mut agent) = created.agent.clone() else { return Ok(()) };
    let mut knowledge = Vec::new();
    for id in agent.pack_ids.clone() {
        let pack = store.definition::<Pack>(tenant, &id, 0).await?.ok_or_else(|| {
            refuse(
                "PACK_NOT_FOUND",
                format!("agent_id: the agent needs the pack {id:?}, and there is none"),
            )
        })?;
        check_requirements(store, tenant, &pack, created).await?;
        knowledge.extend(Some(pack.knowledge.trim().to_owned()).filter(|text| !text.is_empty()));
        merge(&mut agent, pack);
    }
    if agent.skills.len() > MAX_SKILLS {
        return Err(too_large(agent.skills.len(), "skills", MAX_SKILLS));
    }
    created.skills.clear();
    for SkillReference { skill_id, version } in &mut agent.skills {
        let skill = library::find(store, tenant, skill_id, *version).await?.ok_or_else(|| {
            let version =
                if *version == 0 { String::new() } else { format!("version {version} of ") };
            let message =
                format!("agent_id: the agent needs {version}the skill {skill_id:?}; upload it");
            refuse("SKILL_NOT_FOUND", message)
        })?;
        *version = skill.version;
        created.skills.push(skill);
    }
    (created.agent, created.knowledge) = (Some(agent), knowledge.join("\n\n"));
    match created.encoded_len() {
        0..=MAX_MERGED_BYTES => Ok(()),
        bytes => Err(too_large(bytes, "bytes", MAX_MERGED_BYTES)),
    }
}

async fn check_requirements(
    store: &Store,
    tenant: &Tenant,
    pack: &Pack,
    created: &SessionCreated,
) -> Result<(), Status> {
    // Of two secrets with one name the later vault's is used, and it may not be a variable.
    let mut variables = BTreeSet::new();
    for id in &created.vault_ids {
        for secret in store.vault(tenant, id).await?.unwrap_or_default().secrets {
            variables.remove(&secret.name);
            variables.extend(secret.variable.then_some(secret.name));
        }
    }
    let environment = created.environment.clone().unwrap_or_default();
    let unmet = requirements::unmet(pack, &environment, &variables);
    if unmet.is_empty() {
        return Ok(());
    }
    let message = format!(
        "environment_id: the pack {:?} requires what the environment {:?} lacks: {}",
        pack.pack_id,
        environment.environment_id,
        unmet.join("; ")
    );
    Err(refuse("REQUIREMENT_UNMET", message))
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

fn too_large(count: usize, unit: &str, limit: usize) -> Status {
    let message = format!(
        "agent_id: with its skills and packs the agent has {count} {unit}, and the limit is {limit}"
    );
    refuse("AGENT_TOO_LARGE", message)
}

fn refuse(reason: &str, message: String) -> Status {
    with_reason(Code::FailedPrecondition, reason, message)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_agents_own_choices_outrank_a_pack_however_often_it_is_merged() {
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
            toolset: Some(Toolset { default_enabled: Some(false), overrides }),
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

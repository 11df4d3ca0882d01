//! Which of an agent's policy profiles bind a session.

use std::fmt;

use berth_api::v1::{Agent, Policy, PolicyAction, PolicyRule, SessionCreated};

use crate::core::{State, Turn};

const DEFAULT: &str = "default";

#[derive(Debug, thiserror::Error)]
pub struct UnknownProfile {
    agent_id: String,
    wanted: String,
    profiles: Vec<String>,
}

impl fmt::Display for UnknownProfile {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Self { agent_id, wanted, profiles } = self;
        write!(out, "the agent {agent_id:?} has no profile {wanted:?}")?;
        if profiles.is_empty() {
            write!(out, ", nor any other; name none")
        } else {
            write!(out, "; name one of {profiles:?}")
        }
    }
}

/// The message is for the model that made the call.
#[derive(Debug, thiserror::Error)]
#[error("{0} as `tools`")]
pub struct UnknownScope(#[from] UnknownProfile);

pub(super) fn chosen(state: &State) -> &str {
    or_default(&state.created.policy)
}

/// Checks that a session of `agent` may use the profile `name`, which is empty if it names none.
pub fn check_profile(agent: &Agent, name: &str) -> Result<(), UnknownProfile> {
    let wanted = or_default(name);
    if agent.policies.contains_key(wanted) || (agent.policies.is_empty() && wanted == DEFAULT) {
        return Ok(());
    }
    Err(UnknownProfile {
        agent_id: agent.agent_id.clone(),
        wanted: wanted.into(),
        profiles: agent.policies.keys().cloned().collect(),
    })
}

/// Chooses the profile of a sub-agent's `session` that runs a saved agent. `scope` is the `tools`
/// argument that started it, and `is_known` says whether that means anything to the parent.
pub fn choose_for_saved_agent(
    session: &mut SessionCreated,
    scope: &str,
    is_known: bool,
) -> Result<(), UnknownScope> {
    let Some((agent, parent)) = session.agent.as_ref().zip(session.parent.as_mut()) else {
        return Ok(());
    };
    match agent.policies.get(scope) {
        Some(_) if !agent.policies.contains_key(DEFAULT) => session.policy = scope.into(),
        // A model may add to the agent's default profile, but not choose a laxer one instead.
        Some(profile) => parent.policies.push(profile.clone()),
        None => check_profile(agent, if is_known { "" } else { scope })?,
    }
    Ok(())
}

/// Every policy that binds the session.
pub fn binding(state: &State) -> impl Iterator<Item = &Policy> {
    let inherited = state.created.parent.iter().flat_map(|parent| &parent.policies);
    inherited.chain(state.agent.policies.get(chosen(state)))
}

/// The approvals that the turn's tools require, as a policy that can bind a sub-agent.
pub fn approvals(state: &State, turn: &Turn) -> Option<Policy> {
    let asked = turn.catalog(state).all().filter(|tool| tool.requires_approval);
    let rules = Vec::from_iter(asked.map(|tool| PolicyRule {
        tool: tool.name().into(),
        action: PolicyAction::Ask.into(),
        ..Default::default()
    }));
    (!rules.is_empty()).then(|| Policy { rules, ..Default::default() })
}

fn or_default(name: &str) -> &str {
    if name.is_empty() { DEFAULT } else { name }
}

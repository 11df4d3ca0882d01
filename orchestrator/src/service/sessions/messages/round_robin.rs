//! Checks a round-robin turn's options, and fills its participants in from saved agents.

use berth_api::v1::{Agent, ClientTool, Participant, RoundMode, RoundRobin, TurnOptions};
use berth_machine::built_in_tool;
use berth_machine::tools::parse_arguments;
use berth_provider::Providers;

use crate::ids::SessionKey;
use crate::service::checks::{self, Checked};
use crate::service::error::invalid;
use crate::service::{Error, Result, Service, client_view};

const FIELD: &str = "options.round_robin";
const MAX_PARTICIPANTS: usize = 32;
const MAX_SPEECHES: i32 = 1_000;
const MAX_TOOLS: usize = 256;
const MAX_PHRASE_BYTES: usize = 1_024;

pub fn check(providers: &Providers, round: &RoundRobin) -> Checked {
    let field = format!("{FIELD}.participants");
    if round.participants.is_empty() {
        return Err(invalid(field, "is empty; list who is to speak"));
    }
    checks::each(&field, &round.participants, MAX_PARTICIPANTS, |field, participant| {
        check_participant(providers, field, participant)
    })?;
    checks::unique_names(&field, round.participants.iter().map(|it| &it.agent_id))?;
    checks::within(&format!("{FIELD}.max_speeches"), round.max_speeches, 1..=MAX_SPEECHES)?;
    checks::line(&format!("{FIELD}.closing_phrase"), &round.closing_phrase, MAX_PHRASE_BYTES)?;
    checks::known::<RoundMode>(&format!("{FIELD}.mode"), round.mode).map(drop)
}

fn check_participant(providers: &Providers, field: &str, participant: &Participant) -> Checked {
    checks::id(&format!("{field}.agent_id"), &participant.agent_id)?;
    checks::model(providers, &format!("{field}.model"), participant.model.as_ref())?;
    checks::each(&format!("{field}.tools"), &participant.tools, MAX_TOOLS, |field, pattern| {
        checks::id(field, &pattern.replace('*', "x")).map(drop)
    })?;
    let Some(tool) = &participant.required_tool else { return Ok(()) };
    checks::id(&format!("{field}.required_tool.name"), &tool.name)?;
    parse_arguments(&tool.arguments_json)
        .map(drop)
        .map_err(|problem| invalid(format!("{field}.required_tool.arguments_json"), problem))
}

/// Checks that each participant's required tool exists in the session. A participant with no model
/// or system prompt gets that of the saved agent with its name, if there is one.
pub async fn resolve_participants(
    service: &Service,
    session: &SessionKey,
    options: &mut TurnOptions,
) -> Result<()> {
    let Some(round) = &mut options.round_robin else { return Ok(()) };
    let agent = client_view::current_session(service, &session.id).await?.agent;
    check_required_tools(&agent.unwrap_or_default(), round, &options.client_tools)?;
    for participant in &mut round.participants {
        let saved = service.store.agents().get(&session.tenant, &participant.agent_id, 0).await?;
        if let Some(saved) = saved {
            participant.model = participant.model.take().or(saved.model);
            if participant.system_prompt.is_empty() {
                participant.system_prompt = saved.system_prompt;
            }
        }
    }
    Ok(())
}

pub fn check_required_tools(
    agent: &Agent,
    round: &RoundRobin,
    turn_tools: &[ClientTool],
) -> Result<()> {
    for (index, participant) in round.participants.iter().enumerate() {
        if let Some(tool) = &participant.required_tool
            && !has_tool(agent, turn_tools, &tool.name)
        {
            let field = format!("{FIELD}.participants[{index}].required_tool.name");
            let problem = format!("the session has no tool {:?}", tool.name);
            return Err(Error::InvalidRoundRobin(invalid(field, problem)));
        }
    }
    Ok(())
}

fn has_tool(agent: &Agent, turn_tools: &[ClientTool], name: &str) -> bool {
    built_in_tool(name).is_some()
        || agent.mcp_servers.iter().any(|server| name.starts_with(&format!("{}__", server.name)))
        || agent.client_tools.iter().chain(turn_tools).any(|tool| tool.name == name)
}

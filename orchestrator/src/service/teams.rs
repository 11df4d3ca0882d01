//! Checks a turn's round-robin and its outcome.

use std::time::Duration;

use berth_api::v1::{Agent, OutcomeCriteria, Participant, RoundMode, RoundRobin, TurnOptions};
use berth_machine::tools::{Builtin, parse_arguments};
use berth_shared::duration;
use berth_shared::id::ClientId;
use berth_shared::status::{invalid, with_reason};
use tonic::Status;
use tonic_types::StatusExt;

use super::definitions::toolsets;
use super::{Api, Result, checks};
use crate::ids::SessionKey;
use crate::secrets;

const ROUND: &str = "options.round_robin";
const MAX_PARTICIPANTS: usize = 32;
const MAX_SPEECHES: i32 = 1_000;
const MAX_CHECKS: usize = 32;
const MAX_PATHS: usize = 256;
const MAX_LINE_BYTES: usize = 1_024;
const MAX_CHECK_TIME: Duration = Duration::from_secs(3_600);

pub fn check(api: &Api, text_field: &str, text: &str, options: Option<&TurnOptions>) -> Result<()> {
    match options.map(|options| (&options.round_robin, &options.outcome)) {
        Some((Some(_), Some(_))) => Err(invalid(
            "options.outcome",
            "cannot be used with round_robin, which has no one answer",
        )),
        Some((Some(round), None)) => checks::message_text(text_field, text)
            .and_then(|()| round_robin(api, round))
            .map_err(violation),
        Some((None, Some(criteria))) => outcome(api, criteria),
        _ => Ok(()),
    }
}

/// Fills participants in from the agents of their names, and sees that their tools exist.
pub async fn complete(
    api: &Api,
    session: &SessionKey,
    options: Option<&mut TurnOptions>,
) -> Result<()> {
    let Some(TurnOptions { round_robin: Some(round), client_tools, .. }) = options else {
        return Ok(());
    };
    let created = secrets::created(&api.runtime, &session.id).await?;
    let host = created.agent.unwrap_or_default();
    for (index, participant) in round.participants.iter_mut().enumerate() {
        if let Some(name) = participant.required_tool.as_ref().map(|tool| &tool.name) {
            let is_served = host
                .mcp_servers
                .iter()
                .any(|server| name.starts_with(&format!("{}__", server.name)));
            let mut clients = host.client_tools.iter().chain(&*client_tools);
            if Builtin::named(name).is_none()
                && !is_served
                && !clients.any(|tool| tool.name == *name)
            {
                let field = format!("{ROUND}.participants[{index}].required_tool.name");
                return Err(violation(invalid(field, format!("the session has no tool {name:?}"))));
            }
        }
        if let Some(agent) =
            api.store().definition::<Agent>(&session.tenant, &participant.agent_id, 0).await?
        {
            participant.model = participant.model.take().or(agent.model);
            if participant.system_prompt.is_empty() {
                participant.system_prompt = agent.system_prompt;
            }
        }
    }
    Ok(())
}

fn round_robin(api: &Api, round: &RoundRobin) -> Result<()> {
    let field = format!("{ROUND}.participants");
    if round.participants.is_empty() {
        return Err(invalid(field, "is empty; list who is to speak"));
    }
    checks::each(&field, &round.participants, MAX_PARTICIPANTS, |field, one| {
        participant(api, field, one)
    })?;
    toolsets::unique(&field, round.participants.iter().map(|one| &one.agent_id))?;
    checks::within(&format!("{ROUND}.max_speeches"), round.max_speeches, 1..=MAX_SPEECHES)?;
    checks::line(&format!("{ROUND}.closing_phrase"), &round.closing_phrase, MAX_LINE_BYTES)?;
    checks::known::<RoundMode>(&format!("{ROUND}.mode"), round.mode).map(drop)
}

fn participant(api: &Api, field: &str, participant: &Participant) -> Result<()> {
    let tool_name =
        |field: &str, name: &String| ClientId::parse(field, &name.replace('*', "x")).map(drop);
    ClientId::parse(&format!("{field}.agent_id"), &participant.agent_id)?;
    checks::model(&api.runtime.providers, &format!("{field}.model"), participant.model.as_ref())?;
    checks::each(&format!("{field}.tools"), &participant.tools, MAX_PATHS, tool_name)?;
    let Some(tool) = &participant.required_tool else { return Ok(()) };
    ClientId::parse(&format!("{field}.required_tool.name"), &tool.name)?;
    let arguments = parse_arguments(&tool.arguments_json);
    arguments
        .map(drop)
        .map_err(|problem| invalid(format!("{field}.required_tool.arguments_json"), problem))
}

fn outcome(api: &Api, criteria: &OutcomeCriteria) -> Result<()> {
    if criteria.rubric.trim().is_empty() && criteria.checks.is_empty() {
        return Err(invalid("options.outcome", "needs a rubric or a check"));
    }
    checks::size("options.outcome.rubric", criteria.rubric.len(), checks::MAX_NOTE_BYTES)?;
    checks::each("options.outcome.checks", &criteria.checks, MAX_CHECKS, |field, command| {
        if command.trim().is_empty() {
            return Err(invalid(field, "is blank, and would always pass"));
        }
        checks::size(field, command.len(), checks::MAX_NOTE_BYTES)
    })?;
    checks::each(
        "options.outcome.protected_paths",
        &criteria.protected_paths,
        MAX_PATHS,
        protected_path,
    )?;
    checks::within("options.outcome.max_revisions", criteria.max_revisions, 0..=100)?;
    duration::positive("options.outcome.check_timeout", criteria.check_timeout, MAX_CHECK_TIME)?;
    checks::model(&api.runtime.providers, "options.outcome.grader", criteria.grader.as_ref())
}

fn protected_path(field: &str, path: &String) -> Result<()> {
    checks::line(field, path, MAX_LINE_BYTES)?;
    if path.contains(['*', '?']) {
        return Err(invalid(field, format!("is {path:?}; name a file or folder, not a pattern")));
    }
    match berth_machine::workspace_path(path) {
        Some(_) => Ok(()),
        None => {
            Err(invalid(field, format!("is {path:?}; name a file or folder inside /workspace")))
        }
    }
}

/// The same refusal, under the reason that clients of a round-robin look for.
fn violation(status: Status) -> Status {
    let message = format!("POLICY_VIOLATION: {}", status.message());
    let mut details = with_reason(status.code(), "POLICY_VIOLATION", "").get_error_details();
    details.set_bad_request(
        status.get_details_bad_request().map(|bad| bad.field_violations).unwrap_or_default(),
    );
    Status::with_error_details(status.code(), message, details)
}

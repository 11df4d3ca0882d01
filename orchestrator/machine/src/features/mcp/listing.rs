//! What a session keeps of a server's listing, and what the model is told of it.

use std::collections::HashSet;

use berth_api::v1::event::Kind;
use berth_api::v1::{McpListingFinished, McpTool};

use super::names;
use crate::core::feature::Blocked;
use crate::core::notice::notice;
use crate::core::text::{clip, one_line};
use crate::core::{Events, State};

const MAX_INSTRUCTION_CHARACTERS: usize = 16_000;
const MAX_PROBLEM_CHARACTERS: usize = 300;
/// The log has them all.
const MAX_PROBLEMS_IN_NOTICE: usize = 10;

/// Texts are cut here, after masking, so that no part of a secret is left behind.
pub fn finished(state: &State, mut listing: McpListingFinished) -> Events {
    name_tools(&mut listing);
    let instructions = listing.instructions.trim().to_owned();
    listing.instructions = match state.screen_input(instructions) {
        Ok(text) => clip(text, MAX_INSTRUCTION_CHARACTERS),
        Err(Blocked(reason)) => {
            listing.problems.push(format!("its instructions were blocked: {reason}"));
            String::new()
        }
    };
    for problem in &mut listing.problems {
        *problem = one_line(&clip(std::mem::take(problem), MAX_PROBLEM_CHARACTERS));
    }
    let report = report(&listing);
    [Kind::McpListingFinished(listing)].into_iter().chain(report).collect()
}

pub fn own_name(tool: &McpTool) -> &str {
    tool.definition.as_ref().map_or("", |definition| &definition.name)
}

fn name_tools(listing: &mut McpListingFinished) {
    let McpListingFinished { server, tools, problems, .. } = listing;
    let mut keep_first = |tools: &mut Vec<McpTool>, key: fn(&McpTool) -> &str| {
        let mut seen = HashSet::new();
        let repeats = tools.extract_if(.., |tool| !seen.insert(key(tool).to_owned()));
        let problem = |tool| format!("the tool {:?} has the name of another", own_name(&tool));
        problems.extend(repeats.map(problem));
    };
    keep_first(tools, own_name);
    let names = names::assign(server, &Vec::from_iter(tools.iter().map(own_name)));
    for (tool, name) in tools.iter_mut().zip(names) {
        tool.exposed_name = name;
    }
    // Two hashes may be equal.
    keep_first(tools, |tool| &tool.exposed_name);
}

fn report(McpListingFinished { server, problems, .. }: &McpListingFinished) -> Option<Kind> {
    if problems.is_empty() {
        return None;
    }
    let (shown, rest) = problems.split_at(problems.len().min(MAX_PROBLEMS_IN_NOTICE));
    let more = if rest.is_empty() { String::new() } else { format!("; and {} more", rest.len()) };
    let text = format!("Part of the MCP server {server:?} is left out: {}{more}", shown.join("; "));
    Some(notice("mcp", text))
}

/// A section of the system prompt. Every line is quoted, so the server cannot end the quotation.
pub fn instructions(listing: &McpListingFinished) -> String {
    let lines = listing.instructions.lines().flat_map(|line| line.split('\r'));
    let quoted = Vec::from_iter(lines.map(|line| format!("> {line}"))).join("\n");
    include_str!("instructions.txt").replace("{server}", &listing.server) + &quoted
}

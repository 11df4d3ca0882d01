//! `berth apply`: creates or updates agents, environments and packs from YAML files.
//!
//! Each YAML document is one API message, and its id field says which kind. Every file is read and
//! checked before anything is sent, and each error names its file and line.

mod error;
mod fields;
mod scalars;
#[cfg(test)]
mod tests;
mod yaml;

use std::{collections::HashMap, fs::File, io, path::PathBuf};

use anyhow::{Context, Result, anyhow, bail};
use berth_api::v1::{
    Agent, Environment, GetPackRequest, Pack, SavePackRequest, UpdateAgentRequest,
    UpdateEnvironmentRequest,
};
use tonic::Code;

use self::{
    error::{FileError, Problem},
    fields::Lines,
    yaml::{Node, Yaml},
};
use crate::{
    catalog,
    client::{CallError, Client, Connection},
    input,
    schema::{self, Unset},
    view,
};

const MAX_FILE_MIB: u64 = 4;

#[derive(clap::Args)]
pub struct Apply {
    /// YAML or JSON files, or - for standard input
    #[arg(required = true)]
    files: Vec<PathBuf>,
    /// Print what the files say as JSON, and send nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    connection: Connection,
}

#[derive(Debug, PartialEq)]
enum Resource {
    Agent(Box<Agent>),
    Environment(Box<Environment>),
    Pack(Box<Pack>),
}

struct Definition {
    resource: Resource,
    file: String,
    line: usize,
    lines: Lines,
}

impl Apply {
    pub async fn run(self) -> Result<()> {
        let mut definitions = Vec::new();
        for path in &self.files {
            let file = path.display().to_string();
            let text = match file.as_str() {
                "-" => input::text(io::stdin(), MAX_FILE_MIB),
                _ => File::open(path)
                    .map_err(Into::into)
                    .and_then(|it| input::text(it, MAX_FILE_MIB)),
            };
            definitions.extend(read(&file, &text.with_context(|| format!("cannot read {file}"))?)?);
        }
        let mut locations = HashMap::new();
        for Definition { resource, file, line, .. } in &definitions {
            let (kind, id) = resource.name();
            if let Some(first) = locations.insert((kind, id), format!("{file}:{line}")) {
                bail!("{file}:{line}: the {kind} {id} is also defined at {first}; keep one");
            }
        }
        if self.dry_run {
            let all = definitions.iter().map(|definition| match &definition.resource {
                Resource::Agent(agent) => schema::json(&**agent, Unset::Hidden),
                Resource::Environment(environment) => schema::json(&**environment, Unset::Hidden),
                Resource::Pack(pack) => schema::json(&**pack, Unset::Hidden),
            });
            return view::print_json(&all.collect::<Result<_>>()?);
        }
        let client = self.connection.open()?;
        save_all(&client, &definitions).await
    }
}

async fn save_all(client: &Client, definitions: &[Definition]) -> Result<()> {
    for Definition { resource, file, line, lines } in definitions {
        let (kind, id) = resource.name();
        let (before, after) = resource.save(client).await.map_err(|error| {
            let field = berth_shared::status::field(&error.status).unwrap_or_default();
            let field = field.strip_prefix(&format!("{kind}.")).unwrap_or(&field);
            anyhow!("{file}:{}: {error}", lines.of(field).unwrap_or(*line))
        })?;
        let change = match before {
            None => "created",
            Some(before) if before == after => "unchanged",
            Some(_) => "updated",
        };
        view::print(&format!("{kind} {id} {change} (version {after})"))?;
        if let Resource::Agent(agent) = resource {
            likely_mistakes(agent)
                .for_each(|note| view::note(format!("{file}:{line}: note: {note}")));
        }
    }
    Ok(())
}

/// Notes on settings that are valid but probably not what the user meant.
fn likely_mistakes(agent: &Agent) -> impl Iterator<Item = &'static str> {
    let has_tools = agent.toolset.is_some()
        || agent.client_tools.len() + agent.mcp_servers.len() + agent.pack_ids.len() > 0;
    let lacks_default = !agent.policies.is_empty() && !agent.policies.contains_key("default");
    let notes = [
        (!has_tools, "it has no tools; `toolset: {}` gives it the built-in ones"),
        (
            lacks_default,
            "it has no policy named `default`, so each session and sub-agent must name one",
        ),
    ];
    notes.into_iter().filter_map(|(applies, note)| applies.then_some(note))
}

fn read(file: &str, text: &str) -> Result<Vec<Definition>> {
    let located = |FileError { line, problem }| {
        anyhow!("{file}:{line}: {}{problem}", pasting_hint(text, line))
    };
    let mut definitions = Vec::new();
    for document in yaml::documents(text).map_err(located)? {
        let nodes = match &*document.value {
            Yaml::List(nodes) => nodes,
            _ => std::slice::from_ref(&document),
        };
        for node in nodes {
            let mut lines = Lines::default();
            let resource = if has_key(node, "agent_id", "agentId") {
                let message = lines.message(&schema::descriptor("Agent")?, node, "");
                Resource::Agent(message.map_err(located)?.transcode_to()?)
            } else if has_key(node, "environment_id", "environmentId") {
                let message = lines.message(&schema::descriptor("Environment")?, node, "");
                Resource::Environment(message.map_err(located)?.transcode_to()?)
            } else if has_key(node, "pack_id", "packId") {
                let message = lines.message(&schema::descriptor("Pack")?, node, "");
                Resource::Pack(message.map_err(located)?.transcode_to()?)
            } else {
                return Err(located(FileError { line: node.line, problem: Problem::NoId }));
            };
            definitions.push(Definition { resource, file: file.into(), line: node.line, lines });
        }
    }
    if definitions.is_empty() {
        bail!("{file} defines nothing; begin with `agent_id: NAME` or `environment_id: NAME`");
    }
    Ok(definitions)
}

/// A hint about no-break spaces or Markdown fences copied from a web page. It also checks the
/// previous line, because the parser may report the error one line late.
fn pasting_hint(text: &str, line: usize) -> String {
    let nearby = text.lines().zip(1..).skip(line.saturating_sub(2)).take(2);
    let mut hints = nearby.filter_map(|(text, line)| {
        if text.contains(":\u{a0}") || text.trim_start_matches(' ').starts_with('\u{a0}') {
            return Some(format!("line {line} has a no-break space, so retype it; "));
        }
        text.starts_with("```").then(|| "remove the Markdown fence; ".into())
    });
    hints.next().unwrap_or_default()
}

fn has_key(node: &Node, name: &str, json_name: &str) -> bool {
    matches!(&*node.value, Yaml::Map(entries)
        if entries.iter().any(|entry| entry.key == name || entry.key == json_name))
}

impl Resource {
    fn name(&self) -> (&'static str, &str) {
        match self {
            Self::Agent(agent) => ("agent", &agent.agent_id),
            Self::Environment(environment) => ("environment", &environment.environment_id),
            Self::Pack(pack) => ("pack", &pack.pack_id),
        }
    }

    /// Returns the previous version, if there was one, and the current version.
    async fn save(&self, client: &Client) -> Result<(Option<i32>, i32), CallError> {
        let id = self.name().1.to_owned();
        let before = match self {
            Self::Agent(_) => catalog::agent(client, id, 0).await.map(|it| it.version),
            Self::Environment(_) => catalog::environment(client, id, 0).await.map(|it| it.version),
            Self::Pack(_) => {
                let request = GetPackRequest { pack_id: id, version: 0 };
                let get = async || client.skills().get_pack(request.clone()).await;
                client.call(get).await.map(|found| found.pack.unwrap_or_default().version)
            }
        };
        let before = match before {
            Err(error) if error.status.code() == Code::NotFound => None,
            before => Some(before?),
        };
        let after = match self {
            Self::Agent(agent) => {
                let request =
                    UpdateAgentRequest { agent: Some(*agent.clone()), allow_missing: true };
                let update = async || client.agents().update_agent(request.clone()).await;
                client.call(update).await?.agent.unwrap_or_default().version
            }
            Self::Environment(environment) => {
                let environment = Some(*environment.clone());
                let request = UpdateEnvironmentRequest { environment, allow_missing: true };
                let update =
                    async || client.environments().update_environment(request.clone()).await;
                client.call(update).await?.environment.unwrap_or_default().version
            }
            Self::Pack(pack) => {
                let request = SavePackRequest { pack: Some(*pack.clone()) };
                let save = async || client.skills().save_pack(request.clone()).await;
                client.call(save).await?.pack.unwrap_or_default().version
            }
        };
        Ok((before, after))
    }
}

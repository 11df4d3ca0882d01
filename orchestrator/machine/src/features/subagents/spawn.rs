//! Starts a sub-agent, with no more tools, rights or budget than its parent has.

use berth_api::v1::content_block::Block;
use berth_api::v1::event::Kind;
use berth_api::v1::{
    Agent, Delivery, Limits, MessageReceived, ModelSettings, SavePolicy, SessionCreated,
    SessionResource, ThreadParent, ThreadStarted, ThreadTask, ToolOverride, Toolset, TurnOptions,
    session_resource,
};

use super::reporting::TASK;
use super::roster::Roster;
use super::tools::{Arguments, SPAWN, SpawnArguments, Workspace};
use super::{limits, members};
use crate::command::{Command, SendMessage};
use crate::core::calls::Call;
use crate::core::feature::{Boundary, consult};
use crate::core::slots::slot;
use crate::core::text::one_line;
use crate::core::tools::Prepared;
use crate::core::workspace::checkpoints::{self, Saving};
use crate::core::{State, Turn, block, settings};
use crate::features::policy::{self, UnknownScope};

const READ_ONLY: &str = "read_only";
const FULL: &str = "full";
const MAX_TITLE_CHARACTERS: usize = 80;

/// The number of the latest sub-agent. Numbers are never reused, since they name sessions.
#[derive(Clone, Debug, Default, PartialEq)]
struct Latest(i32);
slot!(Latest, Lineage);

/// Whether a checkpoint has started since the last reply or result.
#[derive(Clone, Debug, Default, PartialEq)]
struct HasJustSaved(bool);
slot!(HasJustSaved, Turn);

/// Everything that is needed to create a sub-agent, apart from a saved agent's definition.
#[derive(Clone, Debug, PartialEq)]
pub struct Spawn {
    /// With the parent's agent.
    session: SessionCreated,
    /// With the exact agent id, if the key to it is at hand.
    task: ThreadTask,
    parent_model: ModelSettings,
    grant: Limits,
    traceparent: String,
    options: TurnOptions,
}

pub fn apply(state: &mut State, kind: &Kind) {
    match kind {
        Kind::ThreadStarted(started) => *state.get_mut() = Latest(started.thread),
        Kind::CheckpointStarted(_) => *state.get_mut() = HasJustSaved(true),
        Kind::ModelCallFinished(_) | Kind::ToolCallFinished(_) => {
            *state.get_mut() = HasJustSaved(false)
        }
        _ => {}
    }
}

pub fn prepare(state: &State, turn: &Turn, call: &Call, arguments: SpawnArguments) -> Prepared {
    let refused = |why: &str| Prepared::Refused(format!("Not run: {why}."));
    if let Some(why) = refusal(state, &arguments) {
        return refused(&why);
    }
    let member = members::definition(&state.agent, arguments.agent.as_deref().unwrap_or_default());
    let uses_sandbox = turn.catalog(state).uses_sandbox()
        || member.is_some_and(|member| members::has_sandbox_tools(state, member));
    let shares_workspace = uses_sandbox && arguments.workspace != Some(Workspace::Fork);
    if shares_workspace {
        if let Some(events) = state.workspace.await_running(turn.holds_sandbox(state)) {
            return Prepared::Wait(events);
        }
        // The sub-agent must find there whatever a command of this session's would.
        if let Some(events) = consult(Boundary::BeforeSandboxCall, state, turn) {
            return Prepared::Wait(events);
        }
    } else {
        let others_write = state.workspace.is_borrowed() || state.activity().shares_sandbox;
        match checkpoints::save_now(state, others_write && !state.get::<HasJustSaved>().0) {
            Saving::Wait(events) => return Prepared::Wait(events),
            Saving::Failed => {
                return refused("the workspace could not be saved, so it cannot be forked");
            }
            Saving::Saved(_) => {}
        }
    }
    let number = state.get::<Latest>().0 + 1;
    let parent = link(state, turn, &arguments, number, shares_workspace);
    Prepared::Ready(vec![Kind::ThreadStarted(ThreadStarted {
        thread: number,
        session_id: format!("{}-t{number}", state.id),
        call_id: call.id().into(),
        arguments_json: call.masked.to_string(),
        shares_workspace,
        limits: Some(limits::grant(state, turn, &arguments)),
        task: Some(task(state, call, arguments, parent)),
    })])
}

/// Why the sub-agent may not start, for the model.
fn refusal(state: &State, arguments: &SpawnArguments) -> Option<String> {
    let max_depth = limits::max_depth(state);
    if depth(state) >= max_depth {
        return Some(format!(
            "agents may be nested {max_depth} deep, and you are at that limit. Do the work yourself"
        ));
    }
    let max = limits::max_per_turn(state);
    if state.get::<Roster>().count() >= max {
        return Some(format!(
            "a turn may start {max} agents, and this one has. Do the work yourself"
        ));
    }
    let agent_id = arguments.agent.as_deref().unwrap_or_default();
    if let Some(why) = members::refusal(&state.agent, agent_id) {
        return Some(why);
    }
    // A saved agent's own profiles are not known until it is created.
    let is_copy = is_copy(&state.agent, agent_id);
    let name = profile(arguments.tools.as_deref()?)?;
    if !is_copy || state.agent.policies.contains_key(name) {
        return None;
    }
    let profiles = state.agent.policies.keys().map(String::as_str);
    let scopes: Vec<&str> = [READ_ONLY, FULL].into_iter().chain(profiles).collect();
    Some(format!("there is no tool scope {name:?}; use one of {scopes:?}"))
}

fn is_copy(parent: &Agent, agent_id: &str) -> bool {
    agent_id.is_empty() || (parent.roster.is_some() && agent_id == parent.agent_id)
}

/// The tools and policies that bind the sub-agent.
fn link(
    state: &State,
    turn: &Turn,
    arguments: &SpawnArguments,
    number: i32,
    shares_workspace: bool,
) -> ThreadParent {
    let scope = arguments.tools.as_deref().unwrap_or_default();
    let tools = turn.catalog(state).all().filter(|tool| tool.read_only || scope != READ_ONLY);
    let mut allowed_tools = Vec::from_iter(tools.map(|tool| tool.name().to_owned()));
    let member = members::definition(&state.agent, arguments.agent.as_deref().unwrap_or_default());
    if let Some(member) = member
        && scope != READ_ONLY
    {
        allowed_tools.extend(members::extra_tools(state, turn, member));
    }
    if state.agent.roster.is_some() {
        allowed_tools.retain(|name| name != SPAWN);
    }
    let chosen = profile(scope).and_then(|name| state.agent.policies.get(name));
    let policies = policy::binding(state).chain(chosen).cloned();
    ThreadParent {
        session_id: state.created.session_id.clone(),
        thread: number,
        depth: depth(state) + 1,
        sandbox: if shares_workspace { state.workspace.placement().cloned() } else { None },
        allowed_tools,
        policies: policies.chain(policy::approvals(state, turn)).collect(),
    }
}

fn task(state: &State, call: &Call, masked: SpawnArguments, parent: ThreadParent) -> ThreadTask {
    // Masking may have changed an agent's name that looks like a key.
    let sealed_agent_id = match call.parse_exact() {
        Some(Arguments::SpawnAgent(exact)) if exact.agent != masked.agent => {
            state.seal(&exact.agent.unwrap_or_default())
        }
        _ => Default::default(),
    };
    ThreadTask {
        prompt: masked.prompt,
        agent_id: masked.agent.unwrap_or_default(),
        sealed_agent_id,
        tool_scope: masked.tools.unwrap_or_default(),
        model_name: masked.model.unwrap_or_default(),
        parent: Some(parent),
    }
}

impl Spawn {
    /// Copies what the sub-agent takes from its parent, as it is when the start is logged.
    pub(super) fn capture(state: &State, started: &ThreadStarted) -> Option<Self> {
        let turn = state.turn.as_ref()?;
        let mut task = started.task.clone()?;
        if !task.sealed_agent_id.is_empty()
            && let Some(exact) = state.unseal(&task.sealed_agent_id)
        {
            task.agent_id = exact;
        }
        let files = &state.workspace.files;
        let session = SessionCreated {
            session_id: started.session_id.clone(),
            agent: Some(state.agent.clone()),
            environment: Some(state.environment.clone()),
            checkpoint: if started.shares_workspace { None } else { files.last_checkpoint() },
            parent: task.parent.take(),
            files: given_files(state),
            // Its share of the budget is in its limits.
            budget: None,
            schedule_id: String::new(),
            schedule_run_id: String::new(),
            ..state.created.clone()
        };
        Some(Self {
            session,
            task,
            parent_model: turn.chosen_model().clone(),
            grant: started.limits.unwrap_or_default(),
            traceparent: turn.traceparent.clone(),
            options: TurnOptions {
                client_tools: turn.options.client_tools.clone(),
                ..Default::default()
            },
        })
    }

    /// The saved agent to run. `None` for a copy of the parent's.
    pub fn agent_id(&self) -> Option<&str> {
        let id = &self.task.agent_id;
        (!is_copy(self.session.agent.as_ref()?, id)).then_some(id)
    }

    /// That agent's definition, if the parent's roster has it.
    pub fn member(&self) -> Option<&Agent> {
        members::definition(self.session.agent.as_ref()?, self.agent_id()?)
    }

    /// The sub-agent's first event, given the agent that [`Self::agent_id`] names.
    pub fn session(&self, saved: Option<Agent>) -> SessionCreated {
        let mut session = self.session.clone();
        session.title = one_line(&self.task.prompt).chars().take(MAX_TITLE_CHARACTERS).collect();
        let parent = session.agent.take().unwrap_or_default();
        let mut model = self.parent_model.clone();
        let mut agent = match saved {
            None => Agent { output_schema_json: String::new(), roster: None, ..parent },
            Some(saved) => {
                session.policy.clear();
                session.skills.clear();
                session.knowledge.clear();
                model = settings::instead(saved.model.clone(), &model);
                bound(saved, parent)
            }
        };
        let chosen = ModelSettings { name: self.task.model_name.clone(), ..Default::default() };
        agent.model = Some(settings::instead(Some(chosen), &model));
        agent.limits = Some(limits::capped(agent.limits.unwrap_or_default(), self.grant));
        agent.learn_skills = false;
        if let Some(memory) = &mut agent.memory {
            memory.set_save(SavePolicy::Never);
        }
        SessionCreated { agent: Some(agent), ..session }
    }

    /// Gives the session of a saved agent its policy profile.
    pub fn choose_profile(&self, session: &mut SessionCreated) -> Result<(), UnknownScope> {
        let is_parents = |name| self.session.agent.iter().any(|it| it.policies.contains_key(name));
        let scope = &self.task.tool_scope;
        policy::choose_for_saved_agent(session, scope, profile(scope).is_none_or(is_parents))
    }

    /// The request id and the command that start the sub-agent's turn.
    pub fn task(&self) -> (&'static str, Command) {
        let message = MessageReceived {
            request_id: TASK.into(),
            content: vec![block(Block::Text(self.task.prompt.clone()))],
            delivery: Delivery::NextTurn.into(),
            traceparent: self.traceparent.clone(),
            options: Some(self.options.clone()),
            ..Default::default()
        };
        (TASK, Command::Send(SendMessage { message: Box::new(message), ..Default::default() }))
    }
}

fn given_files(state: &State) -> Vec<SessionResource> {
    let mut resources = state.summary().resources;
    resources.retain(|it| matches!(it.kind, Some(session_resource::Kind::File(_))));
    resources
}

/// A saved agent under its parent's checks. Where both name a hook, server or tool, the parent's wins.
fn bound(mut saved: Agent, parent: Agent) -> Agent {
    saved.hooks.retain(|own| parent.hooks.iter().all(|hook| hook.name != own.name));
    saved.hooks.splice(..0, parent.hooks);
    saved.input_guardrails.extend(parent.input_guardrails);
    saved.output_guardrails.extend(parent.output_guardrails);
    saved.memory = saved.memory.and(parent.memory);
    let mut wanted = std::mem::replace(&mut saved.mcp_servers, parent.mcp_servers);
    saved.mcp_servers.retain(|server| wanted.iter().any(|own| own.name == server.name));
    for server in &mut saved.mcp_servers {
        let own = wanted.iter().find(|own| own.name == server.name);
        server.default_enabled = own.and_then(|own| own.default_enabled);
        server.default_requires_approval = own.is_some_and(|own| own.default_requires_approval);
    }
    // A member of a roster keeps the servers that its coordinator lacks.
    if parent.roster.is_some() {
        wanted.retain(|own| saved.mcp_servers.iter().all(|server| server.name != own.name));
        saved.mcp_servers.extend(wanted);
    }
    for theirs in parent.toolset.into_iter().flat_map(|toolset| toolset.overrides) {
        if theirs.pinned_arguments_json.is_empty() && theirs.max_arguments.is_empty() {
            continue;
        }
        let none = Toolset { default_enabled: Some(false), ..Default::default() };
        let own = &mut saved.toolset.get_or_insert(none).overrides;
        let ToolOverride { enabled, requires_approval, .. } =
            own.iter().find(|own| own.name == theirs.name).cloned().unwrap_or_default();
        own.retain(|own| own.name != theirs.name);
        own.push(ToolOverride { enabled, requires_approval, ..theirs });
    }
    saved
}

fn depth(state: &State) -> i32 {
    state.created.parent.as_ref().map_or(0, |parent| parent.depth)
}

/// The policy profile that a `tools` argument names, unless it is a built-in scope.
fn profile(scope: &str) -> Option<&str> {
    (![READ_ONLY, FULL, ""].contains(&scope)).then_some(scope)
}

//! Starting a sub-agent, with never more rights or budget than its parent has.

use berth_api::v1::content_block::Block;
use berth_api::v1::{
    Agent, Delivery, Limits, MessageReceived, ModelSettings, SavePolicy, SessionCreated,
    ThreadParent, ThreadStarted, TurnOptions,
};

use super::child::TASK;
use crate::calls::sealed;
use crate::sandbox::checkpoints::{self, Saving};
use crate::tools::{Builtin, SessionCall, SpawnArguments, Tool, Workspace};
use crate::turn::Turn;
use crate::{Command, Events, SendMessage, State, block, limits, policy, settings};

const READ_ONLY: &str = "read_only";
const FULL: &str = "full";

/// All that is needed to create a child, but for a named agent's definition.
#[derive(Clone, Debug, PartialEq)]
pub struct Spawn {
    /// With the parent's agent.
    session: SessionCreated,
    arguments: SpawnArguments,
    model: ModelSettings,
    ceiling: Limits,
    message: MessageReceived,
}

/// Whether a spawn can start.
pub enum Prepared {
    Ready(Box<ThreadStarted>),
    /// These events come first, or none while they are under way.
    Wait(Events),
    Refused(String),
}

pub fn prepare(
    state: &State,
    turn: &Turn,
    call_id: &str,
    arguments_json: &str,
    arguments: &SpawnArguments,
) -> Prepared {
    let (max_depth, max_threads) = (limits::max_thread_depth(state), limits::max_threads(state));
    if depth(state) >= max_depth {
        return Prepared::Refused(format!(
            "agents may be nested {max_depth} deep, and you are at that limit. Do the work yourself"
        ));
    }
    if turn.threads.count() >= max_threads {
        return Prepared::Refused(format!(
            "a turn may start {max_threads} agents, and this one has. Do the work yourself"
        ));
    }
    // A saved agent's own profiles are not known until it is created.
    if let Some(name) = profile(arguments).filter(|name| !state.agent.policies.contains_key(*name))
        && arguments.agent.as_deref().unwrap_or_default().is_empty()
    {
        let scopes: Vec<&str> = [READ_ONLY, FULL]
            .into_iter()
            .chain(state.agent.policies.keys().map(String::as_str))
            .collect();
        return Prepared::Refused(format!(
            "there is no tool scope {name:?}; use one of {scopes:?}"
        ));
    }
    let shares_workspace =
        turn.catalog.uses_sandbox() && arguments.workspace != Some(Workspace::Fork);
    let has_begun = turn.holds_sandbox();
    if shares_workspace && state.sandbox.usable_boot(has_begun).is_none() {
        return Prepared::Wait(state.sandbox.request(has_begun).unwrap_or_default());
    }
    let is_stale =
        (state.sandbox.is_borrowed() || turn.threads.share_sandbox()) && !turn.has_just_saved;
    match (!shares_workspace).then(|| checkpoints::save_now(state, is_stale)) {
        Some(Saving::Wait(events)) => return Prepared::Wait(events),
        Some(Saving::Failed) => {
            return Prepared::Refused(
                "the workspace could not be saved, so it cannot be forked".into(),
            );
        }
        Some(Saving::Saved(_)) | None => {}
    }
    let thread = state.threads_started + 1;
    Prepared::Ready(Box::new(ThreadStarted {
        thread,
        session_id: format!("{}-t{thread}", state.id),
        call_id: call_id.into(),
        arguments_json: arguments_json.into(),
        shares_workspace,
        limits: Some(limits::for_thread(state, turn, arguments)),
    }))
}

impl Spawn {
    pub(super) fn new(state: &State, started: &ThreadStarted) -> Option<Self> {
        let turn = state.turn.as_ref()?;
        let Ok(SessionCall::SpawnAgent(mut arguments)) =
            SessionCall::parse(Builtin::SpawnAgent, &started.arguments_json)
        else {
            return None;
        };
        if let Some(SessionCall::SpawnAgent(exact)) =
            sealed::exact_session_call(turn, &started.call_id)
        {
            arguments.agent = exact.agent;
        }
        let is_read_only = arguments.tools.as_deref() == Some(READ_ONLY);
        let tools = turn.catalog.all().filter(|tool| tool.read_only || !is_read_only);
        let scope = profile(&arguments).and_then(|name| state.agent.policies.get(name));
        let parent = ThreadParent {
            session_id: state.created.session_id.clone(),
            thread: started.thread,
            depth: depth(state) + 1,
            sandbox: state.sandbox.placement().filter(|_| started.shares_workspace).cloned(),
            allowed_tools: tools.map(Tool::name).map(Into::into).collect(),
            policies: policy::binding(state).chain(scope).cloned().collect(),
        };
        let session = SessionCreated {
            session_id: started.session_id.clone(),
            title: arguments
                .prompt
                .split_whitespace()
                .collect::<Vec<_>>()
                .join(" ")
                .chars()
                .take(80)
                .collect(),
            agent: Some(state.agent.clone()),
            environment: Some(state.environment.clone()),
            checkpoint: state.sandbox.files.last_checkpoint().filter(|_| !started.shares_workspace),
            parent: Some(parent),
            ..state.created.clone()
        };
        let message = MessageReceived {
            request_id: TASK.into(),
            content: vec![block(Block::Text(arguments.prompt.clone()))],
            delivery: Delivery::NextTurn.into(),
            traceparent: turn.traceparent.clone(),
            options: Some(TurnOptions {
                client_tools: turn.options.client_tools.clone(),
                ..Default::default()
            }),
            ..Default::default()
        };
        let ceiling = started.limits.unwrap_or_default();
        Some(Self { session, arguments, model: turn.model.clone(), ceiling, message })
    }

    pub fn agent_id(&self) -> Option<&str> {
        self.arguments.agent.as_deref().filter(|name| !name.is_empty())
    }

    /// The child's first event, given the agent that [`Self::agent_id`] names.
    pub fn session(&self, named: Option<Agent>) -> SessionCreated {
        let mut session = self.session.clone();
        let caller = session.agent.take().unwrap_or_default();
        let (mut agent, model) = match named {
            None => (Agent { output_schema_json: String::new(), ..caller }, self.model.clone()),
            Some(named) => {
                (session.policy, session.skills, session.knowledge) = Default::default();
                let model = settings::instead(named.model.clone(), &self.model);
                (bound(named, caller), model)
            }
        };
        let chosen =
            self.arguments.model.clone().map(|name| ModelSettings { name, ..Default::default() });
        agent.model = Some(settings::instead(chosen, &model));
        agent.limits = Some(limits::capped(agent.limits.unwrap_or_default(), self.ceiling));
        agent.learn_skills = false;
        agent.memory.iter_mut().for_each(|memory| memory.set_save(SavePolicy::Never));
        SessionCreated { agent: Some(agent), ..session }
    }

    /// Gives the session of a named agent its policy profile, or says why it has none.
    pub fn choose_profile(&self, session: &mut SessionCreated) -> Result<(), String> {
        let is_callers = |name| self.session.agent.iter().any(|it| it.policies.contains_key(name));
        let scope = self.arguments.tools.as_deref().unwrap_or_default();
        policy::for_named_agent(session, scope, profile(&self.arguments).is_none_or(is_callers))
    }

    /// The request id and the command that start the child's turn.
    pub fn task(&self) -> (&'static str, Command) {
        (
            TASK,
            Command::Send(SendMessage {
                message: Box::new(self.message.clone()),
                ..Default::default()
            }),
        )
    }
}

/// A named agent under its caller's checks. Where both name a hook, server or tool, the caller's
/// counts.
fn bound(mut named: Agent, caller: Agent) -> Agent {
    named.hooks.retain(|own| caller.hooks.iter().all(|hook| hook.name != own.name));
    named.hooks.splice(..0, caller.hooks);
    named.input_guardrails.extend(caller.input_guardrails);
    named.output_guardrails.extend(caller.output_guardrails);
    named.memory = named.memory.and(caller.memory);
    let wanted = std::mem::replace(&mut named.mcp_servers, caller.mcp_servers);
    named.mcp_servers.retain(|server| wanted.iter().any(|own| own.name == server.name));
    let overrides = caller.toolset.into_iter().flat_map(|toolset| toolset.overrides);
    for theirs in overrides.filter(|theirs| {
        !theirs.pinned_arguments_json.is_empty() || !theirs.max_arguments.is_empty()
    }) {
        let own = named.toolset.get_or_insert(berth_api::v1::Toolset {
            default_enabled: Some(false),
            overrides: Vec::new(),
        });
        let enabled =
            own.overrides.iter().find(|own| own.name == theirs.name).and_then(|own| own.enabled);
        own.overrides.retain(|own| own.name != theirs.name);
        own.overrides.push(berth_api::v1::ToolOverride { enabled, ..theirs });
    }
    named
}

fn depth(state: &State) -> i32 {
    state.created.parent.as_ref().map_or(0, |parent| parent.depth)
}

fn profile(arguments: &SpawnArguments) -> Option<&str> {
    arguments.tools.as_deref().filter(|scope| ![READ_ONLY, FULL, ""].contains(scope))
}

//! Input guardrails: every text that a client can give a session, and what may be done to each.
//!
//! A command is screened before it is stored. Commands and options are destructured with no `..`, so
//! a new one does not compile until it is listed here.

use std::fmt;

use berth_api::v1::content_block::Block;
use berth_api::v1::{
    Agent, ClientTool, CompactionRequested, ContextSet, Guardrail, MessageReceived,
    OutcomeCriteria, Participant, RoundRobin, TurnOptions,
};

use super::patterns::Patterns;
use crate::command::{ChangeGoal, Command, ResolveApproval, SendMessage, SubmitResult};

/// The field of a message's own text, which a refusal need not name.
const MESSAGE: &str = "";

#[derive(Debug, PartialEq)]
pub struct Blocked {
    pub field: &'static str,
    pub reason: String,
}

impl fmt::Display for Blocked {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.field {
            MESSAGE => write!(out, "{}", self.reason),
            field => write!(out, "{field}: {}", self.reason),
        }
    }
}

/// What a guardrail may do to a text, short of blocking it.
#[derive(Clone, Copy, PartialEq)]
enum Rewrite {
    Freely,
    /// A blank text would mean something else, such as a rubric that is not applied.
    UnlessBlank,
    /// It is a name, a command or a schema, and has to be used as it was written.
    Never,
}

type Text<'a> = (&'static str, Rewrite, &'a mut String);

/// Whether guardrails have anything to read in `command`.
pub fn has_text(command: &mut Command) -> bool {
    !of_command(command, &[]).is_empty()
}

/// A message that is blocked loses its texts but is still stored, so that the log records its refusal.
/// `saved_prompts` came from saved agents rather than from the client. `attachment_names` are those
/// of a message's files, which are yet to be stored.
pub fn screen(
    guardrails: &[Guardrail],
    command: &mut Command,
    saved_prompts: &[String],
    attachment_names: Vec<&mut String>,
) -> Result<(), Blocked> {
    if let Command::Send(send) = command {
        screen_message(guardrails, send, saved_prompts, attachment_names);
        return Ok(());
    }
    apply(guardrails, of_command(command, saved_prompts))
}

/// Screens a message only once, since a guardrail may match its own replacement.
pub(super) fn screen_message(
    guardrails: &[Guardrail],
    send: &mut SendMessage,
    saved_prompts: &[String],
    attachment_names: Vec<&mut String>,
) {
    if std::mem::replace(&mut send.is_screened, true) {
        return;
    }
    let mut texts = of_message(&mut send.message, saved_prompts);
    for name in attachment_names {
        texts.push(("attachments.name", Rewrite::UnlessBlank, name));
    }
    if let Err(blocked) = apply(guardrails, texts) {
        send.message.content.clear();
        send.message.options = None;
        send.refusal = blocked.to_string();
    }
}

/// A title is often the start of the session's first message.
pub fn screen_title(guardrails: &[Guardrail], title: &mut String) -> Result<(), Blocked> {
    apply(guardrails, vec![(MESSAGE, Rewrite::Freely, title)])
        .map_err(|blocked| Blocked { reason: format!("{blocked} (in the title)"), ..blocked })
}

/// Screens the texts for the model that a client has changed in an agent.
pub fn screen_agent(agent: &mut Agent, before: &Agent) -> Result<(), Blocked> {
    let mut texts = Vec::new();
    if agent.system_prompt != before.system_prompt {
        texts.push(("agent.system_prompt", Rewrite::Freely, &mut agent.system_prompt));
    }
    for tool in agent.client_tools.iter_mut().filter(|tool| !before.client_tools.contains(tool)) {
        texts.extend([
            ("agent.client_tools.name", Rewrite::Never, &mut tool.name),
            ("agent.client_tools.description", Rewrite::Freely, &mut tool.description),
            ("agent.client_tools.input_schema_json", Rewrite::Never, &mut tool.input_schema_json),
        ]);
    }
    apply(&agent.input_guardrails, texts)
}

fn apply(guardrails: &[Guardrail], mut texts: Vec<Text<'_>>) -> Result<(), Blocked> {
    texts.retain(|(.., text)| !text.is_empty());
    if guardrails.is_empty() || texts.is_empty() {
        return Ok(());
    }
    let patterns = Patterns::new(guardrails);
    patterns.compiled().map_err(|blocked| Blocked { field: MESSAGE, reason: blocked.0 })?;
    for (field, rewrite, text) in texts {
        let passed =
            patterns.apply(text.clone()).map_err(|blocked| Blocked { field, reason: blocked.0 })?;
        let problem = match rewrite {
            _ if passed == *text => continue,
            Rewrite::Never => "a guardrail would rewrite it, and it must be used as written",
            Rewrite::UnlessBlank if passed.trim().is_empty() => {
                "a guardrail would leave nothing of it"
            }
            Rewrite::Freely | Rewrite::UnlessBlank => {
                *text = passed;
                continue;
            }
        };
        return Err(Blocked { field, reason: format!("{problem}; leave out what it matches") });
    }
    Ok(())
}

fn of_command<'a>(command: &'a mut Command, saved_prompts: &[String]) -> Vec<Text<'a>> {
    match command {
        Command::Send(send) => of_message(&mut send.message, saved_prompts),
        Command::SetContext(ContextSet { name, text }) => {
            vec![("name", Rewrite::Never, name), ("text", Rewrite::Freely, text)]
        }
        Command::Compact(CompactionRequested { instructions }) => {
            vec![("instructions", Rewrite::Freely, instructions)]
        }
        Command::ChangeGoal(ChangeGoal { goal: Some(goal) }) => vec![
            ("objective", Rewrite::UnlessBlank, &mut goal.objective),
            ("note", Rewrite::Freely, &mut goal.note),
        ],
        Command::SubmitResult(SubmitResult { text, call_id: _, is_error: _ }) => {
            vec![("text", Rewrite::Freely, text)]
        }
        Command::ResolveApproval(ResolveApproval { reason, call_id: _, approve: _ }) => {
            vec![("reason", Rewrite::Freely, reason)]
        }
        // Its agent has been through `screen_agent`.
        Command::Update(update) => {
            update.title.iter_mut().map(|title| ("title", Rewrite::Freely, title)).collect()
        }
        // A file is screened when the model is told of it.
        Command::ChangeResource(_) => Vec::new(),
        // This goes to an MCP server, which asked for it, and not to a model.
        Command::AnswerInput(_) => Vec::new(),
        // These hold only ids and settings, or texts that came from a session's log.
        Command::ChangeGoal(ChangeGoal { goal: None })
        | Command::Withdraw(_)
        | Command::Interrupt(_)
        | Command::CancelCall(_)
        | Command::Archive(_)
        | Command::Expire(_)
        | Command::Park(_)
        | Command::Move(_)
        | Command::OpenWorkspace(_)
        | Command::ChangeWorkspace(_)
        | Command::HoldWorkspace(_)
        | Command::ReleaseWorkspace(_)
        | Command::Save(_)
        | Command::SetModel(_)
        | Command::Rewind(_)
        | Command::Report(_) => Vec::new(),
    }
}

fn of_message<'a>(message: &'a mut MessageReceived, saved_prompts: &[String]) -> Vec<Text<'a>> {
    let MessageReceived { content, options, request_id: _, delivery: _, model: _, traceparent: _ } =
        message;
    let mut texts = Vec::new();
    for block in content.iter_mut().filter_map(|part| part.block.as_mut()) {
        match block {
            Block::Text(text) => texts.push((MESSAGE, Rewrite::Freely, text)),
            Block::Document(document) => {
                texts.push(("attachments.name", Rewrite::Freely, &mut document.name))
            }
            Block::Image(_) | Block::Reasoning(_) | Block::ToolCall(_) | Block::ToolResult(_) => {}
        }
    }
    let Some(options) = options else { return texts };
    let TurnOptions { client_tools, output_schema_json, outcome, round_robin, allowed_tools: _ } =
        options;
    texts.push(("options.output_schema_json", Rewrite::Never, output_schema_json));
    for ClientTool { name, description, input_schema_json } in client_tools {
        texts.extend([
            ("options.client_tools.name", Rewrite::Never, name),
            ("options.client_tools.description", Rewrite::Freely, description),
            ("options.client_tools.input_schema_json", Rewrite::Never, input_schema_json),
        ]);
    }
    texts.extend(outcome.iter_mut().flat_map(of_outcome));
    texts.extend(round_robin.iter_mut().flat_map(|round| of_round(round, saved_prompts)));
    texts
}

fn of_outcome(criteria: &mut OutcomeCriteria) -> Vec<Text<'_>> {
    let OutcomeCriteria {
        rubric,
        checks,
        protected_paths,
        max_revisions: _,
        grader: _,
        check_timeout: _,
    } = criteria;
    let mut texts = vec![("options.outcome.rubric", Rewrite::UnlessBlank, rubric)];
    for check in checks {
        texts.push(("options.outcome.checks", Rewrite::Never, check));
    }
    for path in protected_paths {
        texts.push(("options.outcome.protected_paths", Rewrite::Never, path));
    }
    texts
}

fn of_round<'a>(round: &'a mut RoundRobin, saved_prompts: &[String]) -> Vec<Text<'a>> {
    let RoundRobin { participants, closing_phrase, max_speeches: _, mode: _ } = round;
    let mut texts = vec![("options.round_robin.closing_phrase", Rewrite::Never, closing_phrase)];
    for Participant { agent_id, system_prompt, required_tool, model: _, tools: _ } in participants {
        texts.push(("options.round_robin.participants.agent_id", Rewrite::Never, agent_id));
        if !saved_prompts.contains(system_prompt) {
            let field = "options.round_robin.participants.system_prompt";
            texts.push((field, Rewrite::Freely, system_prompt));
        }
        if let Some(tool) = required_tool {
            let field = "options.round_robin.participants.required_tool.arguments_json";
            texts.push((field, Rewrite::Never, &mut tool.arguments_json));
        }
    }
    texts
}
